"""The replica with the fewest unfinished requests."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.serving.job import Job
from kvreplay.serving.routers.base import FleetRouter


class LeastLoaded(FleetRouter):
    def route(self, job: Job, now: i64) -> i64:
        return self.fleet.least_loaded()
