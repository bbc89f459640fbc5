"""What a router knows of a pool. Routers read nothing else, and never touch a replica."""

# Compiled by mypyc.

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.serving.pool import ReplicaPool
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.routing.prefixes import RecentPrefixes, SentPrefixes
from kvreplay.vectors import filled


class RouterView:
    """Its arrays have an element for each rank in the pool, which to a router is a replica.

    The cluster reports each change of load as it happens, and the caches are read when asked, so
    the view is exact. A request counts as load from the instant that it is routed.
    """

    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool
        self.size = pool.size
        self.block_size = pool.block_size
        self.requests = filled(self.size, 0)  # routed there and not finished
        self.prefill_tokens = filled(self.size, 0)  # that those have yet to compute
        self.blocks = filled(self.size, 0)  # of their prompts
        self._hits = filled(self.size, 0)
        self._tier_weights = vec[float]()
        self._active: SentPrefixes | None = None
        self._unshared_blocks = filled(self.size, 0)

    def weigh_tiers(self, host: float, other: float) -> None:
        """Count a tier's blocks at a fixed weight, instead of by the time that they save."""
        levels = self._pool.ranks[0].kv_cache.tiers.levels
        self._tier_weights = vec[float]([host if level.is_host else other for level in levels])

    def recent_prefixes(self) -> RecentPrefixes:
        """An empty record, with the room of a replica's HBM or its largest tier."""
        kv_cache = self._pool.ranks[0].kv_cache
        blocks = kv_cache.block_pool.capacity
        for level in kv_cache.tiers.levels:
            blocks = max(blocks, level.tier.capacity)
        return RecentPrefixes(self._pool.directory, self.size, blocks)

    def track_sharing(self) -> None:
        """For `distinct_blocks_with`. Only a router that needs that pays for the bookkeeping."""
        self._active = SentPrefixes(self._pool.directory, self.size)

    def assigned(self, place: i64, sequence: Sequence) -> None:
        self.requests[place] += 1
        self.prefill_tokens[place] += sequence.num_queued_tokens
        self._count_blocks(place, sequence, 1)

    def prefilled(self, place: i64, tokens: i64) -> None:
        self.prefill_tokens[place] -= tokens

    def released(self, place: i64, sequence: Sequence) -> None:
        self.requests[place] -= 1
        self._count_blocks(place, sequence, -1)

    def distinct_blocks_with(self, sequence: Sequence, blocks: vec[i64]) -> None:
        """Fill `blocks` with each replica's prompt blocks, were the sequence there too.

        A block that several unfinished requests share counts once.
        """
        active = self._active
        assert active is not None
        active.match(sequence.chain, sequence.cacheable, blocks)
        own, shareable, unshared = (
            self._prompt_blocks(sequence),
            active.blocks,
            self._unshared_blocks,
        )
        for place in range(self.size):
            blocks[place] = shareable[place] + unshared[place] + own - blocks[place]

    def waiting(self, place: i64) -> i64:
        """As the engine's own gauge has it: those that its last step left in the queue."""
        return self._pool.ranks[place].scheduler.num_left_waiting

    def kv_usage(self, place: i64, now: i64) -> float:
        """The share of a replica's KV blocks that requests hold."""
        rank = self._pool.ranks[place]
        rank.catch_up(now, now)
        blocks = rank.block_pool
        return float(blocks.capacity - blocks.free - blocks.idle) / float(blocks.capacity)

    def exact_hits(self, sequence: Sequence, now: i64) -> vec[i64]:
        """What each replica's caches are worth, in blocks; valid until the next look-up."""
        hits = self.estimate_hits(sequence, now)
        for place in range(self.size):
            self.confirm(hits, place, sequence, now)
        return hits

    def estimate_hits(self, sequence: Sequence, now: i64) -> vec[i64]:
        """Upper bounds on what each replica's caches are worth, in blocks; valid until the next.

        A router that confirms its choice, and chooses again if that fails, is exact.
        """
        pool, hits = self._pool, self._hits
        if pool.has_tiers:
            for place in range(self.size):
                hits[place] = pool.hit_worth(place, sequence, now, self._tier_weights)
        else:
            pool.bound_hits(sequence, hits)
        return hits

    def confirm(self, hits: vec[i64], place: i64, sequence: Sequence, now: i64) -> bool:
        """Make one of the estimates exact. True if it already was."""
        estimate = hits[place]
        if estimate > 0 and not self._pool.has_tiers:
            hits[place] = self._pool.hit_worth(place, sequence, now, self._tier_weights)
        return hits[place] == estimate

    def least_loaded(self) -> i64:
        best: i64 = 0
        for place in range(1, self.size):
            if self.requests[place] < self.requests[best]:
                best = place
        return best

    def best_hit(self, sequence: Sequence, now: i64) -> tuple[i64, i64]:
        """The place with the longest prefix, the least loaded on ties, and that prefix's worth."""
        hits, requests = self.estimate_hits(sequence, now), self.requests
        while True:
            best: i64 = 0
            for place in range(1, self.size):
                gain = hits[place] - hits[best]
                if gain > 0 or (gain == 0 and requests[place] < requests[best]):
                    best = place
            if self.confirm(hits, best, sequence, now):
                return best, hits[best]

    def _count_blocks(self, place: i64, sequence: Sequence, requests: i64) -> None:
        blocks, active = self._prompt_blocks(sequence), self._active
        self.blocks[place] += requests * blocks
        if active is not None:
            active.change(place, sequence.chain, sequence.cacheable, requests)
            self._unshared_blocks[place] += requests * (blocks - sequence.cacheable)

    def _prompt_blocks(self, sequence: Sequence) -> i64:
        return (sequence.num_prompt_tokens + self.block_size - 1) // self.block_size
