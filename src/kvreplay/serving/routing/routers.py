"""The built-in routers. Ties go to the lowest place."""

# Compiled by mypyc.

from random import Random
from typing import Final

from mypy_extensions import i64

from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.routing.view import RouterView

# The default thresholds of SGLang's router.
BALANCE_ABSOLUTE: Final = 64
BALANCE_RELATIVE: Final = 1.5
LEAST_MATCH: Final = 0.3


class PoolRouter:
    """What the cluster asks of a router."""

    def __init__(self, view: RouterView, seed: int) -> None:
        self.view = view

    def route(self, sequence: Sequence, now: i64) -> i64:
        """A place in the pool."""
        raise NotImplementedError


class KvAware(PoolRouter):
    """Dynamo's: the least prefill left to do, plus the blocks of unfinished requests."""

    def route(self, sequence: Sequence, now: i64) -> i64:
        view = self.view
        hits = view.estimate_hits(sequence, now)
        queued, blocks = view.prefill_tokens, view.blocks
        size, prompt = view.block_size, sequence.num_prompt_tokens
        while True:
            best: i64 = 0
            least: i64 = -1
            for place in range(view.size):
                # In tokens, so that ties are exact.
                cost = queued[place] + max(0, prompt - hits[place] * size) + blocks[place] * size
                if cost < least or least < 0:
                    best, least = place, cost
            if view.confirm(hits, best, sequence, now):
                return best


class CacheAware(PoolRouter):
    """SGLang's: the longest prefix, unless that is short or the load is uneven."""

    def route(self, sequence: Sequence, now: i64) -> i64:
        view = self.view
        idlest = view.least_loaded()
        least = most = view.requests[idlest]
        for load in view.requests:
            most = max(most, load)
        if most - least > BALANCE_ABSOLUTE and float(most) > BALANCE_RELATIVE * float(least):
            return idlest
        best, hit = view.best_hit(sequence, now)
        match = float(hit * view.block_size) / float(sequence.num_prompt_tokens)
        return best if match > LEAST_MATCH else idlest


class LeastLoaded(PoolRouter):
    """The fewest unfinished requests."""

    def route(self, sequence: Sequence, now: i64) -> i64:
        return self.view.least_loaded()


class Sticky(PoolRouter):
    """A conversation stays where its first request went, which was the least loaded replica."""

    def __init__(self, view: RouterView, seed: int) -> None:
        super().__init__(view, seed)
        self.homes: dict[int, int] = {}

    def route(self, sequence: Sequence, now: i64) -> i64:
        if sequence.conversation not in self.homes:
            self.homes[sequence.conversation] = self.view.least_loaded()
        return self.homes[sequence.conversation]


class RoundRobin(PoolRouter):
    def __init__(self, view: RouterView, seed: int) -> None:
        super().__init__(view, seed)
        self.last: i64 = -1

    def route(self, sequence: Sequence, now: i64) -> i64:
        self.last = (self.last + 1) % self.view.size
        return self.last


class AtRandom(PoolRouter):
    def __init__(self, view: RouterView, seed: int) -> None:
        super().__init__(view, seed)
        self.draw = Random(seed).random

    def route(self, sequence: Sequence, now: i64) -> i64:
        return i64(self.draw() * float(self.view.size))


ROUTERS: dict[str, type[PoolRouter]] = {
    "kv-aware": KvAware,
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "random": AtRandom,
    "sticky": Sticky,
    "cache-aware": CacheAware,
}
