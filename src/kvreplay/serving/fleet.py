"""Replicas that are alike, as a router sees them."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.serving.job import Job
from kvreplay.serving.ledger import filled
from kvreplay.serving.replica import Replica


class Fleet:
    """A job counts as load from the instant that it is routed. Places count from 0."""

    def __init__(self, replicas: list[Replica]) -> None:
        memory = replicas[0].memory
        self.replicas = replicas
        self.size: i64 = len(replicas)
        self.first = replicas[0].index
        self.directory = memory.pool.directory
        self.block_size = memory.block_size
        self.has_tiers = memory.has_tiers
        self.requests = filled(self.size, 0)
        self.prefill_tokens = filled(self.size, 0)
        self.blocks = filled(self.size, 0)
        self.cached = filled(self.size, 0)  # what its caches are worth to a job, in blocks

    def count(self, index: i64, job: Job, sign: i64) -> None:
        """Add a job to the load of the replica with this cluster-wide index, or take it off."""
        place = index - self.first
        self.requests[place] += sign
        self.blocks[place] += sign * ((job.prompt + self.block_size - 1) // self.block_size)

    def least_loaded(self) -> i64:
        best: i64 = 0
        for place in range(1, self.size):
            if self.requests[place] < self.requests[best]:
                best = place
        return best

    def best_cached(self, job: Job, now: i64) -> i64:
        """The replica with the longest prefix, the least loaded on ties. Fills `cached` for it."""
        self.estimate(job, now)
        cached, requests = self.cached, self.requests
        while True:
            best: i64 = 0
            for place in range(1, self.size):
                gain = cached[place] - cached[best]
                if gain > 0 or (gain == 0 and requests[place] < requests[best]):
                    best = place
            if self.confirm(best, job, now):
                return best

    def estimate(self, job: Job, now: i64) -> None:
        """Fill `cached` with upper bounds: skipped steps may have evicted blocks unseen.

        A router that confirms its choice, and chooses again if that fails, is exact.
        """
        cached, directory = self.cached, self.directory
        if self.has_tiers:
            for place in range(self.size):
                self._look(place, job, now)
            return
        for place in range(self.size):
            cached[place] = 0
        chain, depth = job.chain, job.hittable
        while chain != NONE:
            extent = directory.holders[chain] if directory.start[chain] < depth else None
            while extent is not None:
                place = extent.pool - self.first
                if 0 <= place < self.size and cached[place] == 0:
                    cached[place] = min(depth, extent.end)
                extent = extent.rival
            chain, depth = directory.parent[chain], min(depth, directory.start[chain])

    def confirm(self, place: i64, job: Job, now: i64) -> bool:
        """Make one element of `cached` exact. True if it already was."""
        estimate = self.cached[place]
        if estimate > 0 and not self.has_tiers:
            self._look(place, job, now)
        return self.cached[place] == estimate

    def best_elsewhere(self, job: Job, now: i64, best: i64) -> i64:
        """The longest prefix beyond `best` on another replica, as the job's own starts a step."""
        if not self.has_tiers:
            self.estimate(job, now)
        for place in range(self.size):
            if (self.has_tiers or self.cached[place] > best) and self.first + place != job.replica:
                replica = self.replicas[place]
                # Steps that start at one instant do so in the order of their replicas.
                replica.catch_up(now, now + 1 if replica.index < job.replica else now)
                best = max(best, replica.memory.reach(job))
                if best == job.once_cached:
                    break
        return best

    def _look(self, place: i64, job: Job, now: i64) -> None:
        replica = self.replicas[place]
        replica.catch_up(now, now)
        replica.memory.reach(job)
        self.cached[place] = replica.memory.credit
