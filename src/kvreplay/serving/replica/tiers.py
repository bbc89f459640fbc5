"""The tiers below one replica's HBM."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.pool import BlockPool
from kvreplay.cache.ranked_tier import RankedTier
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
        self.name: str = spec.name


class TierStack:
    """A write-back tier takes what the level above evicts; a write-through one, every prompt."""

    def __init__(self, pool: BlockPool, levels: list[TierLink]) -> None:
        self.pool = pool
        self.levels = levels
        self.are_ranked = bool(levels) and isinstance(levels[0].tier, RankedTier)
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

    def saved_checkpoint(self, sequence: Sequence, key: i64, pages: i64, is_in_hbm: bool) -> None:
        """For a checkpoint, what `claim` and `write_through` do for a prompt."""
        for level in self.levels:
            tier = level.tier
            if level.write_through and isinstance(tier, RankedTier):
                tier.discard(key, pages, ALL_PAGES)
                tier.write(self._new_use(sequence, key), 0, pages, self.pool.now, 1)
                tier.trim(self.pool.now)
            elif level.write_through:
                level.tier.renew(key, 0, ALL_PAGES)
                level.tier.put(key, 0, pages, self.pool.now)
            elif is_in_hbm and not level.shared:
                level.tier.discard(key, 0, ALL_PAGES)

    def history(self, chain: i64, start: i64, end: i64) -> list[Extent]:
        """What ranked tiers know of these blocks of one chain. Changes nothing."""
        found: list[Extent] = []
        for level in self.levels:
            tier = level.tier
            if isinstance(tier, RankedTier):
                found += tier.history(chain, start, end, self._fresh_after())
        return found

    def claim(self, sequence: Sequence) -> None:
        """Its prompt is coming into HBM, so the replica's own write-back tiers let it go."""
        if self.are_ranked:
            history: list[Extent] = []
            for chain, start, end in self._runs(sequence):
                history += self.history(chain, start, end)
            sequence.tier_history = history
        for level in self.levels:
            if not level.shared and not level.write_through:
                self._each_run(sequence, level.tier, DISCARD)

    def write_through(self, sequence: Sequence) -> None:
        for level in self.levels:
            tier = level.tier
            if level.write_through and isinstance(tier, RankedTier):
                use = self._new_use(sequence, NONE)
                for chain, start, end in self._runs(sequence):
                    use.chain = chain
                    tier.write(use, start, end, self.pool.now, 1)
                tier.trim(self.pool.now)
            elif level.write_through:
                # Discarded first, or writing the tail could evict the head to the next tier.
                self._each_run(sequence, level.tier, RENEW)
                self._each_run(sequence, level.tier, PUT)

    def _new_use(self, sequence: Sequence, chain: i64) -> Extent:
        """The history of blocks that only this request has used, just now."""
        use, operations = Extent(NONE, chain, 0, 0, None), self.pool.operations
        operations.count += 1
        use.created = use.used = operations.count
        use.uses, use.used_at = 1, self.pool.now
        use.request, use.prompt_blocks = sequence.request, sequence.cacheable
        return use

    def _runs(self, sequence: Sequence) -> list[tuple[i64, i64, i64]]:
        """Each chain of its prompt, with a start and an end; the deepest first."""
        directory = self.pool.directory
        runs: list[tuple[i64, i64, i64]] = []
        chain, end = sequence.chain, sequence.cacheable
        while chain != NONE:
            start = directory.start_of(chain)
            if start < end:
                runs.append((chain, start, end))
            chain, end = directory.parent_of(chain), min(start, end)
        return runs

    def _fresh_after(self) -> i64:
        return max(-1, self.pool.now - self.pool.ttl) if self.pool.ttl > 0 else -1

    def _each_run(self, sequence: Sequence, tier: Tier, action: i64) -> None:
        directory = self.pool.directory
        chain, end = sequence.chain, sequence.cacheable
        while chain != NONE:
            start = directory.start_of(chain)
            if start < end and action == PUT:
                tier.put(chain, start, end, self.pool.now)
            elif start < end and action == RENEW:
                tier.renew(chain, start, end)
            elif start < end:
                tier.discard(chain, start, end)
            chain, end = directory.parent_of(chain), min(start, end)
