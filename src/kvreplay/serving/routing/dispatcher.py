"""Where each request goes: the pools' routers, and the rule of conditional PD."""

# Compiled by mypyc.

from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.serving.events import DECODE_POOL, PREFILL_POOL
from kvreplay.serving.replica.listener import ON_PREFILLED, Listener
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.routing.routers import TURNED_AWAY, PoolRouter

AWAITED: Final = -4  # the driver has yet to say where it decodes


class Dispatcher:
    def __init__(self, routers: list[PoolRouter], local_prefill: i64) -> None:
        self.routers = routers
        self.local_prefill: i64 = local_prefill if len(routers) > 1 else 0
        # By request, where the router is outside: the ranks that prefill and decode it, by index.
        # It waits, stranded, while the second is NONE.
        self.placed: Final[dict[int, tuple[int, int]]] = {}
        self.driver: Listener | None = None

    def choose(self, sequence: Sequence, now: i64) -> i64:
        """A rank's index, HELD, TURNED_AWAY or AWAITED; NONE if no replica is active."""
        if len(self.placed) > 0 and sequence.request in self.placed:
            return self._as_placed(sequence, now)
        if sequence.is_pulling():
            return self._routed(DECODE_POOL, sequence, now)
        if sequence.placed_on != NONE and (placed := self._rank_of(sequence.placed_on)) != NONE:
            return placed
        if self.local_prefill != 0:
            local = self._local_rank(sequence, now)
            if local != NONE:
                return local
        return self._routed(PREFILL_POOL, sequence, now)

    def _as_placed(self, sequence: Sequence, now: i64) -> i64:
        prefill, decode = self.placed[sequence.request]
        index = decode if sequence.is_pulling() else prefill
        if index == NONE:
            assert self.driver is not None
            self.driver.hear(ON_PREFILLED, sequence, now)
            return AWAITED
        for router in self.routers:
            members = router.view.members
            if members.place_of[index] != NONE and members.active[members.place_of[index]]:
                return index
        return TURNED_AWAY

    def _rank_of(self, machine: i64) -> i64:
        """Its rank with the fewest requests; NONE if it is not active."""
        for router in self.routers:
            view, best = router.view, NONE
            for place in range(view.size):
                is_its = view.members.machine[place] == machine and view.active[place]
                if is_its and (best == NONE or view.requests[place] < view.requests[best]):
                    best = place
            if best != NONE:
                return view.members.ranks[best].index
        return NONE

    def _routed(self, pool: i64, sequence: Sequence, now: i64) -> i64:
        router = self.routers[pool]
        members = router.view.members
        if members.num_active == 0 and not router.can_wait:
            return NONE
        place = router.route(sequence, now)
        return place if place < 0 else members.ranks[place].index

    def _local_rank(self, sequence: Sequence, now: i64) -> i64:
        """The decode rank with most of the prefix, if it finds that little is left to do."""
        view, prompt = self.routers[DECODE_POOL].view, sequence.num_prompt_tokens
        if sequence.num_output_tokens == 0 or view.members.num_active == 0:
            return NONE
        place, _ = view.best_hit(sequence, now)
        rank = view.members.ranks[place]
        rank.catch_up(now, now)
        cached = min(rank.kv_cache.hit_tokens(sequence), prompt - 1)
        if self.local_prefill > 0:
            is_little = prompt - cached <= self.local_prefill
        else:
            is_little = rank.replica.timer.is_memory_bound(sequence.request, cached, prompt)
        return rank.index if is_little else NONE
