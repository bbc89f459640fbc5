"""The built-in routers. options.py has their weights and thresholds."""

# Compiled by mypyc.

import math
from random import Random
from typing import Final

from librt.vecs import vec
from mypy_extensions import i64, u8

from kvreplay.arrays import Ints
from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import as_vector, filled
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.routing.options import (
    LLMD_MATCHED_TOKENS,
    CacheAwareOptions,
    KvAwareOptions,
    LlmdOptions,
    ScorerOptions,
)
from kvreplay.serving.routing.view import RouterView

LOW_HALF: Final = 0xFFFFFFFF
LONGEST_QUEUE: Final = 1 << 62
HELD: Final = -2
TURNED_AWAY: Final = -3


class PoolRouter:
    """What the cluster asks of a router. Unless it says otherwise, ties go to the lowest place."""

    def __init__(self, view: RouterView) -> None:
        self.view = view
        self.can_wait = False  # it is asked even when no replica is active

    def route(self, sequence: Sequence, now: i64) -> i64:
        """An active place in the pool. A plug-in's may also be HELD, TURNED_AWAY or NONE."""
        raise NotImplementedError


class LeastCost(PoolRouter):
    """Picks the least of `costs`, and breaks ties at random, so that idle replicas share work."""

    def __init__(self, view: RouterView, seed: int) -> None:
        super().__init__(view)
        self.seed: i64 = scramble(seed & LOW_HALF ^ seed >> 32)
        self.costs = vec[float]([0.0] * view.size)

    def cheapest(self, request: i64) -> i64:
        """The draw depends only on the seed, the request and the place, so it can be repeated."""
        costs, active, salt = self.costs, self.view.active, scramble(self.seed ^ request)
        best: i64 = NONE
        ticket: i64 = LOW_HALF + 1
        least = math.inf
        for place in range(len(costs)):
            if costs[place] <= least and active[place]:
                drawn = scramble(salt + place)
                if costs[place] < least or drawn < ticket:
                    best, least, ticket = place, costs[place], drawn
        return best


def scramble(number: i64) -> i64:
    """32 well-mixed bits. No product passes 63 bits, so compiled and interpreted builds agree."""
    number &= LOW_HALF
    number = ((number ^ (number >> 16)) * 0x45D9F3B) & LOW_HALF
    number = ((number ^ (number >> 16)) * 0x45D9F3B) & LOW_HALF
    return number ^ (number >> 16)


class KvAware(LeastCost):
    """Dynamo's: the blocks left to prefill, plus the distinct blocks that would be active.

    A prefill pool has only the first term, as its requests do not stay to decode.
    """

    def __init__(self, view: RouterView, seed: int, options: KvAwareOptions, decodes: bool) -> None:
        super().__init__(view, seed)
        self.prefill_load_scale: float = options.prefill_load_scale
        self.credit_tokens: float = options.overlap_credit * float(view.block_size)
        self.counts_blocks = decodes and view.size > 1
        self.active_blocks = filled(view.size, 0)
        view.weigh_tiers(options.host_weight, options.disk_weight)
        if self.counts_blocks:
            view.load.track_sharing()

    def route(self, sequence: Sequence, now: i64) -> i64:
        view, costs, active = self.view, self.costs, self.active_blocks
        if self.counts_blocks:
            view.load.distinct_blocks(sequence, active)
        hits, queued = view.estimate_hits(sequence, now), view.prefill_tokens
        size, prompt = view.block_size, float(sequence.num_prompt_tokens)
        scale, credit = self.prefill_load_scale, self.credit_tokens
        while True:
            for place in range(view.size):
                # In tokens, so that ties are exact.
                prefill = float(queued[place]) + prompt - credit * float(hits[place])
                costs[place] = scale * max(0.0, prefill) + float(active[place] * size)
            best = self.cheapest(sequence.request)
            if view.confirm(hits, best, sequence, now):
                return best


class FewestBlocks(LeastCost):
    """Dynamo's for a decode pool: the prompt blocks of unfinished requests, shared or not."""

    def route(self, sequence: Sequence, now: i64) -> i64:
        for place in range(self.view.size):
            self.costs[place] = float(self.view.blocks[place])
        return self.cheapest(sequence.request)


class LMetric(LeastCost):
    """The tokens to prefill times the batch size, each with this request counted in."""

    def route(self, sequence: Sequence, now: i64) -> i64:
        view, prompt = self.view, sequence.num_prompt_tokens
        hits = view.estimate_hits(sequence, now)
        while True:
            for place in range(view.size):
                tokens = view.prefill_tokens[place] + max(1, prompt - hits[place] * view.block_size)
                self.costs[place] = float(tokens) * float(view.requests[place] + 1)
            best = self.cheapest(sequence.request)
            if view.confirm(hits, best, sequence, now):
                return best


class Llmd(LeastCost):
    """llm-d's default: the fewest tokens to prefill, among those that were sent most of the prompt.

    That filter is lifted if it leaves none, or only replicas with far longer queues.
    """

    def __init__(self, view: RouterView, seed: int, options: LlmdOptions) -> None:
        super().__init__(view, seed)
        self.affinity: float = options.affinity
        self.penalty_tokens: i64 = options.penalty_tokens
        self.most_blocks: i64 = max(1, LLMD_MATCHED_TOKENS // int(view.block_size))
        self.sent = view.recent_prefixes()
        self.matched = filled(view.size, 0)

    def route(self, sequence: Sequence, now: i64) -> i64:
        view, matched, queued = self.view, self.matched, self.view.prefill_tokens
        head = min(sequence.cacheable, self.most_blocks)
        self.sent.match(sequence.chain, head, matched)
        total = float(max(1, head))
        least_warm: i64 = LONGEST_QUEUE
        least_cold: i64 = LONGEST_QUEUE
        for place in range(view.size):
            if view.active[place] and float(matched[place]) / total >= self.affinity:
                least_warm = min(least_warm, queued[place])
            elif view.active[place]:
                least_cold = min(least_cold, queued[place])
        filters = least_warm - least_cold <= self.penalty_tokens
        for place in range(view.size):
            is_out = filters and float(matched[place]) / total < self.affinity
            tokens = queued[place] - matched[place] * view.block_size
            self.costs[place] = math.inf if is_out else float(tokens)
        best = self.cheapest(sequence.request)
        self.sent.add(best, sequence.chain, head)
        return best


class Scorers(LeastCost):
    """llm-d's: weighted scores from 0 to 1 for the prefix, a short queue and free KV.

    A cold request, whose prefix no replica has, also favours the replica that had none for longest.
    """

    def __init__(self, view: RouterView, seed: int, options: ScorerOptions) -> None:
        super().__init__(view, seed)
        self.prefix_weight: float = options.prefix
        self.queue_weight: float = options.queue
        self.kv_weight: float = options.kv
        self.cold_weight: float = options.cold / max(1, int(view.size) - 1)  # of each turn
        self.guess_blocks: i64 = -(-options.guess_tokens // int(view.block_size))
        self.sent = view.recent_prefixes() if self.guess_blocks > 0 else None
        self.matched = filled(view.size, 0)
        self.waiting = filled(view.size, 0)
        self.cold_turn = vec[i64](list(range(view.size)))  # 0 for the replica that is next

    def route(self, sequence: Sequence, now: i64) -> i64:
        view, sent, waiting = self.view, self.sent, self.waiting
        head = min(sequence.cacheable, self.guess_blocks)
        if sent is None:  # its precise scorer, which scales the hits from the least to the most
            hits = view.exact_hits(sequence, now)
            least_hit, hit_range = _extent(hits, view.active)
        else:  # its approximate one, which gives the share of the prompt's head that matches
            hits = self.matched
            sent.match(sequence.chain, head, hits)
            least_hit, hit_range = 0, max(1, head)
        is_cold = True
        for place in range(view.size):
            waiting[place] = view.left_waiting(place)
            is_cold = is_cold and (hits[place] == 0 or not view.active[place])
        least_waiting, waiting_range = _extent(waiting, view.active)
        cold_weight = self.cold_weight if is_cold else 0.0
        for place in range(view.size):
            prefix_score = float(hits[place] - least_hit) / float(hit_range)
            queue_score = 1.0 - float(waiting[place] - least_waiting) / float(waiting_range)
            kv_score = 1.0 - float(view.kv_used(place, now)) / float(view.capacity_blocks)
            score = self.prefix_weight * prefix_score + self.queue_weight * queue_score
            score += self.kv_weight * kv_score
            self.costs[place] = cold_weight * float(self.cold_turn[place]) - score
        best = self.cheapest(sequence.request)
        if sent is not None:
            sent.add(best, sequence.chain, head)
        if is_cold:
            self._move_to_back(best)
        return best

    def _move_to_back(self, moved: i64) -> None:
        turns, turn = self.cold_turn, self.cold_turn[moved]
        for place in range(self.view.size):
            if turns[place] > turn:
                turns[place] -= 1
        turns[moved] = self.view.size - 1


def _extent(values: vec[i64], active: vec[u8]) -> tuple[i64, i64]:
    """The least of the active, and the distance from there to the most; 1 if all are equal."""
    least: i64 = 1 << 62
    most: i64 = 0
    for place in range(len(values)):
        if active[place]:
            least, most = min(least, values[place]), max(most, values[place])
    return least, max(1, most - least)


class CacheAware(PoolRouter):
    """SGLang's: the longest prefix, unless that is short or the load is uneven."""

    def __init__(self, view: RouterView, options: CacheAwareOptions) -> None:
        super().__init__(view)
        self.least_match: float = options.cache_threshold
        self.most_gap: i64 = options.balance_abs_threshold
        self.most_ratio: float = options.balance_rel_threshold

    def route(self, sequence: Sequence, now: i64) -> i64:
        view = self.view
        idlest = view.least_loaded()
        least = most = view.requests[idlest]
        for place in range(view.size):
            if view.active[place]:
                most = max(most, view.requests[place])
        if most - least > self.most_gap and float(most) > self.most_ratio * float(least):
            return idlest
        best, hit = view.best_hit(sequence, now)
        match = float(hit * view.block_size) / float(sequence.num_prompt_tokens)
        return best if match > self.least_match else idlest


class LeastLoaded(PoolRouter):
    """The fewest unfinished requests."""

    def route(self, sequence: Sequence, now: i64) -> i64:
        return self.view.least_loaded()


class Sticky(PoolRouter):
    """A conversation stays where its first request went, the least loaded, while that is active."""

    def __init__(self, view: RouterView, inferred: Ints | None) -> None:
        super().__init__(view)
        self.inferred = vec[i64]() if inferred is None else as_vector(inferred)  # by request
        self.homes: dict[int, int] = {}

    def route(self, sequence: Sequence, now: i64) -> i64:
        is_inferred = len(self.inferred) > 0
        conversation = self.inferred[sequence.request] if is_inferred else sequence.conversation
        if conversation not in self.homes or not self.view.active[self.homes[conversation]]:
            self.homes[conversation] = self.view.least_loaded()
        return self.homes[conversation]


class RoundRobin(PoolRouter):
    def __init__(self, view: RouterView) -> None:
        super().__init__(view)
        self.last: i64 = -1

    def route(self, sequence: Sequence, now: i64) -> i64:
        while True:
            self.last = (self.last + 1) % self.view.size
            if self.view.active[self.last]:
                return self.last


class AtRandom(PoolRouter):
    def __init__(self, view: RouterView, seed: int) -> None:
        super().__init__(view)
        self.draw = Random(seed).random

    def route(self, sequence: Sequence, now: i64) -> i64:
        while True:
            place = i64(self.draw() * float(self.view.size))
            if self.view.active[place]:
                return place
