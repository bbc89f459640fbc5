"""The tiers below one replica's HBM."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.pool import Pool
from kvreplay.cache.tier import Tier
from kvreplay.serving.job import Job
from kvreplay.serving.link import Link
from kvreplay.serving.spec import TierSpec


class Level:
    """A tier, which other replicas may share, and this replica's own link to it."""

    def __init__(self, number: i64, tier: Tier, spec: TierSpec) -> None:
        self.number = number
        self.tier = tier
        self.link = Link(spec.block_s)
        self.shared: bool = spec.shared
        self.write_through: bool = spec.write_through


class Storage:
    """A write-back tier takes what the level above evicts; a write-through one, every prompt."""

    def __init__(self, pool: Pool, levels: list[Level]) -> None:
        self.pool = pool
        self.levels = levels
        self.found: i64 = 0  # how deep the level that `source` returned goes
        for level in levels:
            if level.write_through:
                continue
            if level.number == 0:
                pool.below = level.tier
            else:
                levels[level.number - 1].tier.below = level.tier

    def shares_evictions(self) -> bool:
        return any(level.shared and not level.write_through for level in self.levels)

    def source(self, chain: i64, depth: i64, limit: i64) -> Level | None:
        """The first level that holds a prefix's block `depth`, if that is above `limit`."""
        directory, pool = self.pool.directory, self.pool
        fresh_after = max(-1, pool.now - pool.ttl) if pool.ttl > 0 else -1
        for level in self.levels:
            self.found = end = depth
            while self.found == end and end < limit:
                run = directory.chain_at(chain, end)
                end = directory.run_end(chain, end, limit)
                self.found = level.tier.reach(run, self.found, end, fresh_after)
            if self.found > depth:
                return level
        return None

    def claim(self, job: Job) -> None:
        """The job's prompt is coming into HBM, so a replica's own write-back tiers let it go."""
        for level in self.levels:
            if not level.shared and not level.write_through:
                self._each_run(job, level.tier, write=False)

    def write_through(self, job: Job) -> None:
        for level in self.levels:
            if level.write_through:
                # Discarded first, or writing the tail could evict the head to the next tier.
                self._each_run(job, level.tier, write=False)
                self._each_run(job, level.tier, write=True)

    def _each_run(self, job: Job, tier: Tier, write: bool) -> None:
        directory = self.pool.directory
        chain, end = job.chain, job.cacheable
        while chain != NONE:
            start = directory.start[chain]
            if start < end and write:
                tier.put(chain, start, end, self.pool.now)
            elif start < end:
                tier.discard(chain, start, end)
            chain, end = directory.parent[chain], min(start, end)
