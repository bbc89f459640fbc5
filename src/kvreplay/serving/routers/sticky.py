"""A conversation stays where its first request went, which was the least loaded replica."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.serving.fleet import Fleet
from kvreplay.serving.job import Job
from kvreplay.serving.routers.base import FleetRouter


class Sticky(FleetRouter):
    def __init__(self, fleet: Fleet, seed: int) -> None:
        super().__init__(fleet, seed)
        self.homes: dict[int, int] = {}

    def route(self, job: Job, now: i64) -> i64:
        if job.conversation not in self.homes:
            self.homes[job.conversation] = self.fleet.least_loaded()
        return self.homes[job.conversation]
