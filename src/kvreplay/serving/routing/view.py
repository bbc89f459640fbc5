"""What a router knows of a pool. Routers read nothing else, and never touch a replica."""

# Compiled by mypyc.

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import filled
from kvreplay.plugins.interfaces import ActiveRequest
from kvreplay.serving.pool import ReplicaPool
from kvreplay.serving.replica.replica import Rank
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.routing.prefixes import RecentPrefixes


class RouterView:
    """Its arrays have an element for each rank in the pool, which to a router is a replica.

    With a `lag`, `pool` is a copy of `members` that runs so far behind. Which replicas are active
    is known at once.
    """

    def __init__(self, pool: ReplicaPool, members: ReplicaPool, lag: i64 = 0) -> None:
        self._pool = pool
        self._lag = lag
        self.members: Final = members
        self.active: Final = members.active
        self.size = pool.size
        self.block_size = pool.block_size
        self.load: Final = pool.load
        self.requests = pool.load.requests
        self.prefill_tokens: Final = pool.load.prefill_tokens
        self.blocks: Final = pool.load.blocks
        self.capacity_blocks: i64 = pool.ranks[0].block_pool.capacity
        self._hits = filled(self.size, 0)
        self._tier_weights = vec[float]()

    def weigh_tiers(self, host: float, other: float) -> None:
        """Count a tier's blocks at a fixed weight, instead of by the time that they save."""
        levels = self._pool.ranks[0].kv_cache.tiers.levels
        self._tier_weights = vec[float]([host if e.name == "host" else other for e in levels])

    def recent_prefixes(self) -> RecentPrefixes:
        """An empty record, with the room of a replica's HBM or its largest tier."""
        kv_cache = self._pool.ranks[0].kv_cache
        blocks = kv_cache.block_pool.capacity
        for level in kv_cache.tiers.levels:
            blocks = max(blocks, level.tier.capacity)
        return RecentPrefixes(self._pool.directory, self.size, blocks)

    def waiting(self, place: i64) -> i64:
        return self._pool.ranks[place].scheduler.waiting.size

    def left_waiting(self, place: i64) -> i64:
        """As the engine's own gauge has it: those that its last step left in the queue."""
        return self._pool.ranks[place].scheduler.num_left_waiting

    def running(self, place: i64) -> i64:
        scheduler = self._pool.ranks[place].scheduler
        return len(scheduler.running) + len(scheduler.receiving)

    def kv_used(self, place: i64, now: i64) -> i64:
        return self._seen(place, now).block_pool.used()

    def hits_by_tier(self, sequence: Sequence | None, now: i64) -> dict[str, vec[i64]]:
        """In tokens, for HBM and then each tier."""
        levels = self._pool.ranks[0].kv_cache.tiers.levels
        found = [filled(self.size, 0) for _ in range(1 + len(levels))]
        for place in range(self.size):
            if sequence is not None:
                kv_cache, hit = self._seen(place, now).kv_cache, 0
                for level, end in kv_cache.hit_ends(sequence):
                    tokens = min(end * int(self.block_size), int(sequence.num_prompt_tokens))
                    found[level + 1][place] += tokens - hit
                    hit = tokens
        return dict(zip(["hbm", *[level.name for level in levels]], found, strict=True))

    def would_evict(self, place: i64, sequence: Sequence, now: i64) -> i64:
        return self._seen(place, now).kv_cache.would_evict(sequence)

    def requests_on(self, machine: i64, now: i64, are_running: bool) -> list[ActiveRequest]:
        found: list[ActiveRequest] = []
        for place in range(self.size):
            if self.members.machine[place] == machine:
                rank = self._seen(place, now)
                found += rank.admitted(now - self._lag) if are_running else rank.waiting()
        return found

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
                hits[place] = self._worth(place, sequence, now)
        else:
            pool.bound_hits(sequence, hits)
        return hits

    def confirm(self, hits: vec[i64], place: i64, sequence: Sequence, now: i64) -> bool:
        """Make one of the estimates exact. True if it already was."""
        estimate = hits[place]
        if estimate > 0 and not self._pool.has_tiers:
            hits[place] = self._worth(place, sequence, now)
        return hits[place] == estimate

    def least_loaded(self) -> i64:
        """Here and below, of the active replicas; NONE if there is none."""
        best: i64 = NONE
        for place in range(self.size):
            if self.active[place] and (best == NONE or self.requests[place] < self.requests[best]):
                best = place
        return best

    def best_hit(self, sequence: Sequence, now: i64) -> tuple[i64, i64]:
        """The place with the longest prefix, the least loaded on ties, and that prefix's worth."""
        hits, requests = self.estimate_hits(sequence, now), self.requests
        while True:
            best = self.least_loaded()
            for place in range(self.size):
                gain = hits[place] - hits[best]
                is_better = gain > 0 or (gain == 0 and requests[place] < requests[best])
                if is_better and self.active[place]:
                    best = place
            if self.confirm(hits, best, sequence, now):
                return best, hits[best]

    def _worth(self, place: i64, sequence: Sequence, now: i64) -> i64:
        return self._seen(place, now).kv_cache.weigh(sequence, self._tier_weights)[1]

    def _seen(self, place: i64, now: i64) -> Rank:
        """An instant that is past is seen with the steps that started in it."""
        rank, then = self._pool.ranks[place], now - self._lag
        rank.catch_up(then, then + 1 if self._lag > 0 else then)
        return rank
