"""Runs a user's `Router`, and shows it a pool."""

# Compiled by mypyc.
from __future__ import annotations

from typing import Any

import numpy as np
from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.arrays import Bools, Ints
from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import as_array, filled
from kvreplay.errors import CallError
from kvreplay.plugins.answers import failure, illegal, whole
from kvreplay.plugins.interfaces import HOLD, REJECT, Place, Request
from kvreplay.serving.events import EventQueue
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.routing.routers import HELD, TURNED_AWAY, LeastCost, PoolRouter
from kvreplay.serving.routing.view import RouterView


class ShownPool:
    """What the views of one pool share. Its arrays share the simulator's memory."""

    def __init__(
        self, view: RouterView, seed: int, events: EventQueue, held: dict[int, Sequence]
    ) -> None:
        view.load.track_sharing()
        self.view = view
        self.events = events
        self.held = held
        self.least_cost = LeastCost(view, seed)
        self.requests = as_array(view.requests)
        self.prefill_tokens = as_array(view.prefill_tokens)
        self.blocks = as_array(view.blocks)
        self.ids = as_array(view.members.machine)
        self.active: Bools = np.frombuffer(memoryview(view.active), dtype=np.bool_)
        self.redirected: i64 = 0

    def shown(self, array: Any) -> Any:
        count = self.view.members.num_shown
        return array if count == self.view.size else array[:count]

    def place_of(self, plugin: object, sequence: Sequence, answer: object, is_decode: bool) -> i64:
        """What an answer of a plug-in means. A replica that is not active is passed over."""
        view, count = self.view, int(self.view.members.num_shown)
        source: object = None
        replica = answer
        if not is_decode:
            if answer is HOLD or answer is REJECT:
                return HELD if answer is HOLD else TURNED_AWAY
            if isinstance(answer, Place):
                replica, source = tuple(answer)
        place, source_place = whole(replica), 0 if source is None else whole(source)
        if not (0 <= place < count and 0 <= source_place < count):
            others = "" if is_decode else ", a Place of those, REJECT or HOLD"
            raise illegal(plugin, sequence.request, answer, f"0 to {count - 1}{others}")
        if not view.active[place]:
            place = view.least_loaded()
            self.redirected += 0 if place == NONE else 1
        if source is not None and place != NONE and source_place != place:
            sequence.source = view.members.ranks[source_place]
        return place


class PoolReplicas:
    """An `interfaces.Replicas`. Only what a plug-in reads is worked out."""

    def __init__(self, pool: ShownPool, sequence: Sequence | None) -> None:
        self._pool = pool
        self._view = pool.view
        self._sequence = sequence
        self._cached_tokens: Ints | None = None

    def __len__(self) -> int:
        return int(self._view.members.num_shown)

    def __repr__(self) -> str:
        return f"<Replicas: {len(self)}, at {self.now_s:g} s>"

    @property
    def now_s(self) -> float:
        return float(self._pool.events.now) / 1e12

    @property
    def block_size(self) -> int:
        return int(self._view.block_size)

    @property
    def requests(self) -> Any:
        return self._pool.shown(self._pool.requests)

    @property
    def prefill_tokens(self) -> Any:
        return self._pool.shown(self._pool.prefill_tokens)

    @property
    def blocks(self) -> Any:
        return self._pool.shown(self._pool.blocks)

    @property
    def active(self) -> Any:
        return self._pool.shown(self._pool.active)

    @property
    def ids(self) -> Any:
        return self._pool.shown(self._pool.ids)

    @property
    def cached_tokens(self) -> Any:
        if self._cached_tokens is None:
            view, sequence, tokens = self._view, self._sequence, self._blank()
            if sequence is not None:
                hits = view.exact_hits(sequence, self._pool.events.now)
                for place in range(view.size):
                    tokens[place] = min(hits[place] * view.block_size, sequence.num_prompt_tokens)
            self._cached_tokens = self._shown(tokens)
        return self._cached_tokens

    @property
    def cached_tokens_by_tier(self) -> Any:
        found = self._view.hits_by_tier(self._sequence, self._pool.events.now)
        return {name: self._shown(tokens) for name, tokens in found.items()}

    @property
    def would_evict(self) -> Any:
        view, sequence, blocks = self._view, self._sequence, self._blank()
        if sequence is not None:
            for place in range(view.size):
                blocks[place] = view.would_evict(place, sequence, self._pool.events.now)
        return self._shown(blocks)

    @property
    def distinct_blocks(self) -> Any:
        blocks = self._blank()
        self._view.load.distinct_blocks(self._sequence, blocks)
        return self._shown(blocks)

    @property
    def waiting(self) -> Any:
        return self._shown(vec[i64]([self._view.waiting(n) for n in range(self._view.size)]))

    @property
    def left_waiting(self) -> Any:
        return self._shown(vec[i64]([self._view.left_waiting(n) for n in range(self._view.size)]))

    @property
    def running(self) -> Any:
        return self._shown(vec[i64]([self._view.running(n) for n in range(self._view.size)]))

    @property
    def kv_used(self) -> Any:
        view, now = self._view, self._pool.events.now
        return self._shown(vec[i64]([view.kv_used(n, now) for n in range(view.size)]))

    @property
    def kv_capacity(self) -> Any:
        return self._shown(filled(self._view.size, self._view.capacity_blocks))

    def cheapest(self, costs: Any) -> int:
        pool, sequence = self._pool, self._sequence
        pool.least_cost.costs = vec[float](np.ascontiguousarray(costs, dtype=np.float64))
        if len(pool.least_cost.costs) != self._view.members.num_shown:
            raise CallError(f"expected a cost for each of {len(self)} replicas")
        best = pool.least_cost.cheapest(pool.events.now if sequence is None else sequence.request)
        if best == NONE and self._view.members.num_active > 0:
            raise CallError("every active replica's cost is NaN")
        return max(0, int(best))

    def about(self, request: Request) -> PoolReplicas:
        sequence = self._pool.held.get(request.request)
        if sequence is None:
            raise CallError(f"request {request.request} is not held")
        return PoolReplicas(self._pool, sequence)

    def _blank(self) -> vec[i64]:
        return vec[i64]([0] * self._view.size)

    def _shown(self, values: vec[i64]) -> Any:
        return self._pool.shown(as_array(values))


class PluginRouter(PoolRouter):
    def __init__(self, pool: ShownPool, plugin: Any, is_decode: bool) -> None:
        super().__init__(pool.view)
        self.can_wait = not is_decode
        self.pool = pool
        self.plugin = plugin
        self.is_decode = is_decode
        self.ask = plugin.route_decode if is_decode else plugin.route

    def route(self, sequence: Sequence, now: i64) -> i64:
        try:
            answer = self.ask(sequence.as_request(), PoolReplicas(self.pool, sequence))
        except Exception as error:
            raise failure(self.plugin, sequence.request, error) from error
        return self.pool.place_of(self.plugin, sequence, answer, self.is_decode)
