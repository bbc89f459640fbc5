"""Each replica in turn."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.serving.fleet import Fleet
from kvreplay.serving.job import Job
from kvreplay.serving.routers.base import FleetRouter


class RoundRobin(FleetRouter):
    def __init__(self, fleet: Fleet, seed: int) -> None:
        super().__init__(fleet, seed)
        self.last: i64 = -1

    def route(self, job: Job, now: i64) -> i64:
        self.last = (self.last + 1) % self.fleet.size
        return self.last
