"""The tiers below one replica's HBM."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.pool import BlockPool
from kvreplay.cache.tier import Tier
from kvreplay.serving.clock import Link
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.spec import TierSpec

ALL_PAGES: Final = 1 << 60
DISCARD: Final = 0
RENEW: Final = 1
PUT: Final = 2


class TierLink:
    """A tier, which other replicas may share, and this replica's own link to it."""

    def __init__(self, number: i64, tier: Tier, spec: TierSpec) -> None:
        self.number = number
        self.tier = tier
        self.link = Link(spec.block_s)
        self.shared: bool = spec.shared
        self.write_through: bool = spec.write_through
        self.is_host: bool = spec.is_host


class TierStack:
    """A write-back tier takes what the level above evicts; a write-through one, every prompt."""

    def __init__(self, pool: BlockPool, levels: list[TierLink]) -> None:
        self.pool = pool
        self.levels = levels
        for level in levels:
            if level.write_through:
                continue
            if level.number == 0:
                pool.below = level.tier
            else:
                levels[level.number - 1].tier.below = level.tier

    def shares_evictions(self) -> bool:
        return any(level.shared and not level.write_through for level in self.levels)

    def lookup(self, chain: i64, depth: i64, limit: i64) -> tuple[i64, i64]:
        """The nearest level that continues a prefix from `depth`, and how far towards `limit`.

        The level is NONE if none does. Changes nothing.
        """
        directory, fresh_after = self.pool.directory, self._fresh_after()
        for level in self.levels:
            found = end = depth
            while found == end and end < limit:
                run = directory.chain_at(chain, end)
                end = directory.run_end(chain, end, limit)
                found = level.tier.reach(run, found, end, fresh_after)
            if found > depth:
                return level.number, found
        return NONE, depth

    def has_checkpoint(self, key: i64, furthest: i64) -> bool:
        """In any level up to the one with this number. Changes nothing."""
        for level in self.levels:
            if level.number <= furthest and level.tier.reach(key, 0, 1, self._fresh_after()) > 0:
                return True
        return False

    def saved_checkpoint(self, key: i64, pages: i64, is_in_hbm: bool) -> None:
        """For a checkpoint, what `claim` and `write_through` do for a prompt."""
        for level in self.levels:
            if level.write_through:
                level.tier.renew(key, 0, ALL_PAGES)
                level.tier.put(key, 0, pages, self.pool.now)
            elif is_in_hbm and not level.shared:
                level.tier.discard(key, 0, ALL_PAGES)

    def claim(self, sequence: Sequence) -> None:
        """Its prompt is coming into HBM, so the replica's own write-back tiers let it go."""
        for level in self.levels:
            if not level.shared and not level.write_through:
                self._each_run(sequence, level.tier, DISCARD)

    def write_through(self, sequence: Sequence) -> None:
        for level in self.levels:
            if level.write_through:
                # Discarded first, or writing the tail could evict the head to the next tier.
                self._each_run(sequence, level.tier, RENEW)
                self._each_run(sequence, level.tier, PUT)

    def _fresh_after(self) -> i64:
        return max(-1, self.pool.now - self.pool.ttl) if self.pool.ttl > 0 else -1

    def _each_run(self, sequence: Sequence, tier: Tier, action: i64) -> None:
        directory = self.pool.directory
        chain, end = sequence.chain, sequence.cacheable
        while chain != NONE:
            start = directory.start[chain]
            if start < end and action == PUT:
                tier.put(chain, start, end, self.pool.now)
            elif start < end and action == RENEW:
                tier.renew(chain, start, end)
            elif start < end:
                tier.discard(chain, start, end)
            chain, end = directory.parent[chain], min(start, end)
