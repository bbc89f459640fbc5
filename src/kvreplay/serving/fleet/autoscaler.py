"""`--autoscale`. It uses only what a user's `Router.on_event` can."""

import math
from dataclasses import dataclass

import numpy as np

from kvreplay.plugins.interfaces import Cluster, Event, Replicas, Role, Router
from kvreplay.serving.fleet.options import AutoscaleOptions


@dataclass
class _ScaledPool:
    role: Role
    ids: list[int]
    most: int
    needed_s: float = 0.0  # when it last had no replica to spare


class Autoscaler(Router):
    """Holds each pool's pressure near the target: the p90 of latency over its limit.

    TTFT presses on a prefill pool, TPOT on a decode pool, and the greater on colocated replicas.
    """

    def __init__(self, options: AutoscaleOptions) -> None:
        self.options = options
        self.tick_s = options.every
        self.pools: list[_ScaledPool] = []
        self.first_token_s: dict[int, float] = {}
        self.ttfts: list[float] = []  # as shares of their limits, since the last tick
        self.tpots: list[float] = []

    def on_event(self, event: Event, cluster: Cluster) -> None:
        request = event.request
        if request is None:
            self._on_tick(cluster)
        elif event.kind == "aborted":
            self.first_token_s.pop(request.request, None)
        elif event.kind == "first_token":
            self.first_token_s[request.request] = event.happened_s
            self.ttfts.append((event.happened_s - request.arrival_s) / request.slo.ttft_s)
        elif event.kind == "finished":
            decode_s = event.happened_s - self.first_token_s.pop(request.request)
            if request.output_tokens > 1:
                self.tpots.append(decode_s / (request.output_tokens - 1) / request.slo.tpot_s)

    def _on_tick(self, cluster: Cluster) -> None:
        ttft, tpot = (float(np.quantile(each or [0], 0.9)) for each in (self.ttfts, self.tpots))
        self.ttfts, self.tpots = [], []
        views: dict[Role, tuple[Replicas, float]] = {
            "colocated": (cluster.prefill, max(ttft, tpot))
        }
        if cluster.decode is not None:
            views = {"prefill": (cluster.prefill, ttft), "decode": (cluster.decode, tpot)}
        self.pools = self.pools or [self._pool(role, view) for role, (view, _) in views.items()]
        for pool in self.pools:
            self._scale(pool, *views[pool.role], cluster)

    def _pool(self, role: Role, view: Replicas) -> _ScaledPool:
        ids = list(dict.fromkeys(view.ids.tolist()))
        return _ScaledPool(role, ids, self.options.most(len(ids)))

    def _scale(self, pool: _ScaledPool, view: Replicas, pressure: float, cluster: Cluster) -> None:
        options, roles, now_s = self.options, cluster.roles, cluster.now_s
        serving = len(set(view.ids[view.active].tolist()))
        on = [each for each in pool.ids if roles[each] == pool.role]  # with those that are starting
        wanted = len(on)
        if pressure > options.target:
            wanted = max(wanted, math.ceil(serving * min(2.0, pressure / options.target)))
        # One goes if the others would have borne the load for the whole cooldown.
        is_spare = len(on) == serving and pressure * serving < options.target * (serving - 1)
        if not is_spare or view.waiting.sum() > view.running.sum():
            pool.needed_s = now_s
        elif now_s - pool.needed_s >= options.cooldown:
            wanted, pool.needed_s = wanted - 1, now_s
        wanted = min(max(wanted, options.min), pool.most)
        for each in on[wanted:]:
            cluster.set_role(each, "off")
        off = [each for each in pool.ids if roles[each] == "off"]
        for each in off[: max(0, wanted - len(on))]:
            cluster.set_role(each, pool.role, options.startup)
