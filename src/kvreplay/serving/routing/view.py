"""What a router knows of a pool. Routers read nothing else, and never touch a replica."""

# Compiled by mypyc.

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.serving.pool import ReplicaPool
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.vectors import filled


class RouterView:
    """Its arrays have an element for each place in the pool.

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

    def assigned(self, place: i64, sequence: Sequence) -> None:
        self.requests[place] += 1
        self.prefill_tokens[place] += sequence.num_queued_tokens
        self.blocks[place] += self._prompt_blocks(sequence)

    def prefilled(self, place: i64, tokens: i64) -> None:
        self.prefill_tokens[place] -= tokens

    def released(self, place: i64, sequence: Sequence) -> None:
        self.requests[place] -= 1
        self.blocks[place] -= self._prompt_blocks(sequence)

    def estimate_hits(self, sequence: Sequence, now: i64) -> vec[i64]:
        """Upper bounds on what each replica's caches are worth, in blocks; valid until the next.

        A router that confirms its choice, and chooses again if that fails, is exact.
        """
        pool, hits = self._pool, self._hits
        if pool.has_tiers:
            for place in range(self.size):
                hits[place] = pool.hit_worth(place, sequence, now)
        else:
            pool.bound_hits(sequence, hits)
        return hits

    def confirm(self, hits: vec[i64], place: i64, sequence: Sequence, now: i64) -> bool:
        """Make one of the estimates exact. True if it already was."""
        estimate = hits[place]
        if estimate > 0 and not self._pool.has_tiers:
            hits[place] = self._pool.hit_worth(place, sequence, now)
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

    def _prompt_blocks(self, sequence: Sequence) -> i64:
        return (sequence.num_prompt_tokens + self.block_size - 1) // self.block_size
