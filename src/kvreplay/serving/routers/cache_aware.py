"""SGLang's router, with its default thresholds and a true view of the caches."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.serving.job import Job
from kvreplay.serving.routers.base import FleetRouter

BALANCE_ABSOLUTE: Final = 64
BALANCE_RELATIVE: Final = 1.5
LEAST_MATCH: Final = 0.3


class CacheAware(FleetRouter):
    def route(self, job: Job, now: i64) -> i64:
        fleet = self.fleet
        idlest = fleet.least_loaded()
        least = most = fleet.requests[idlest]
        for load in fleet.requests:
            most = max(most, load)
        if most - least > BALANCE_ABSOLUTE and float(most) > BALANCE_RELATIVE * float(least):
            return idlest
        best = fleet.best_cached(job, now)
        match = float(fleet.cached[best] * fleet.block_size) / float(job.prompt)
        return best if match > LEAST_MATCH else idlest
