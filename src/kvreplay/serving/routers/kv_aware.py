"""Dynamo's router: the least prefill left to do, plus the blocks of unfinished requests."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.serving.job import Job
from kvreplay.serving.routers.base import FleetRouter


class KvAware(FleetRouter):
    def route(self, job: Job, now: i64) -> i64:
        fleet = self.fleet
        fleet.estimate(job, now)
        queued, blocks, cached = fleet.prefill_tokens, fleet.blocks, fleet.cached
        size, prompt = fleet.block_size, job.prompt
        while True:
            best: i64 = 0
            least: i64 = -1
            for place in range(fleet.size):
                # In tokens, so that ties are exact.
                cost = queued[place] + max(0, prompt - cached[place] * size) + blocks[place] * size
                if cost < least or least < 0:
                    best, least = place, cost
            if fleet.confirm(best, job, now):
                return best
