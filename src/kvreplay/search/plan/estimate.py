"""Each pool's capacity by formula: rough, but enough to rank designs and to say where to start."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Bools, Floats
from kvreplay.cost.cost import Cost
from kvreplay.evaluate.peak import peak_length_ns, peak_rows
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.target import Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import ignore_progress
from kvreplay.search.curve.lru import OnePassCurve
from kvreplay.search.plan.bounds import least_prefill_s
from kvreplay.search.plan.space import Design
from kvreplay.serving.replica.footprint import never_fits
from kvreplay.serving.spec import ReplicaSpec

_SAMPLE = 1500  # requests
_USABLE = 0.8  # of the TPOT limit and of the KV pool, as the load is uneven


class Need(NamedTuple):
    hopeless: float  # the share of requests that miss the SLO at any size
    layout: Layout  # it may exceed --gpus


class _Prefills(NamedTuple):
    alone_s: Floats
    work_s: float  # of a replica, on average and at its best rate


class Estimator:
    def __init__(self, traffic: Traffic, target: Target, speedup: float = 1.0) -> None:
        trace = traffic.trace
        self._traffic, self._target = traffic, target
        count = min(_SAMPLE, traffic.requests)
        self._rows = rows = np.linspace(traffic.warmup, traffic.end - 1, count).astype(np.int64)
        self._prompt, self._output = trace.input_tokens[rows], trace.output_tokens[rows]
        self._ttft_s, self._tpot_s = (limits[rows] for limits in traffic.limits_s(target))
        self._context = float(np.average(self._prompt + self._output / 2, weights=self._output + 1))
        length_s = max(peak_length_ns(traffic) / 1e9 / traffic.load.speedup, target.slo.ttft_s)
        self._per_s = speedup * len(peak_rows(traffic)) / length_s
        if clients := traffic.load.clients:  # if each takes half of what the SLO allows
            self._per_s = 2 * clients / (self._ttft_s + self._tpot_s * self._output).mean()
        self._curve = OnePassCurve(traffic, ignore_progress) if trace.block_size else None
        self._prefills = cache(self._prefills_with)
        self._tpot_alone_s = cache(self._tpot_alone)
        self._known: dict[object, int] = {}

    def need(self, design: Design) -> Need:
        spec, costs = design.spec, [replica.cost for replica in design.replicas]
        hopeless: Bools = never_fits(spec, self._traffic.block_size, self._prompt, self._output)
        hopeless |= self._prefills(costs[0], None).alone_s > self._ttft_s
        hopeless |= self._tpot_alone_s(costs[-1]) > self._tpot_s
        share, cost, kind = float(hopeless.mean()), costs[0], spec.pools[0]
        key = cost, kind.tiers, kind.idle_limit_blocks, design.group.family
        if len(spec.pools) == 1:
            return Need(share, Layout(self._least(key, lambda n: self._serves(cost, kind, n))))
        decoder = spec.pools[-1]
        prefill = self._least(key, lambda n: self._starts_in_time(cost, kind, n))
        decode = self._least(costs[-1], lambda n: self._decodes(decoder, n, 0.0))
        return Need(share, design.sizes.smallest._replace(prefill=prefill, decode=decode))

    def _least(self, key: object, is_enough: Callable[[int], bool]) -> int:
        if key not in self._known:
            top = next((1 << power for power in range(17) if is_enough(1 << power)), 1 << 17)
            self._known[key] = bisect_left(range(top), True, top // 2 + 1, key=is_enough)
        return self._known[key]

    def _serves(self, cost: Cost, kind: ReplicaSpec, replicas: int) -> bool:
        alone_s, work_s = self._prefills(cost, _room(kind, replicas))
        busy = self._per_s * work_s / replicas
        if kind.ranks > 1:  # every rank waits while any of them prefills
            busy = max(busy, -math.expm1(-self._per_s * float(alone_s.mean()) / replicas))
        return self._starts_in_time(cost, kind, replicas) and self._decodes(kind, replicas, busy)

    def _starts_in_time(self, cost: Cost, kind: ReplicaSpec, replicas: int) -> bool:
        """Waits are taken to have the exponential tail of a queue with several servers."""
        alone_s, work_s = self._prefills(cost, _room(kind, replicas))
        if (busy := self._per_s * work_s / replicas) >= 1:
            return False
        residual_s = float((alone_s**2).mean() / (2 * alone_s.mean()))
        slack_s = np.maximum(self._ttft_s - alone_s, 0)
        late = busy ** math.sqrt(replicas) * np.exp(-(1 - busy) * slack_s / residual_s)
        least = float((self._prefills(cost, None).alone_s > self._ttft_s).mean())
        allowed = 1 - self._target.attainment
        missed = float(np.where(slack_s > 0, late, 1).mean())
        return missed <= max(allowed, least + allowed / 5, 1e-3)

    def _decodes(self, kind: ReplicaSpec, replicas: int, prefilling: float) -> bool:
        """Whether the replicas keep up at the largest batch that TPOT and the KV pool allow."""
        table, context = kind.table, self._context
        held = context + kind.state_tokens + kind.window_tokens
        fitting = int(_USABLE * kind.capacity_blocks * self._traffic.block_size / held)
        stages = len(table.stage_shares)  # each has a step of its own in flight
        batch = np.arange(1, max(1, min(kind.max_seqs, fitting) // stages) + 1)
        fixed, per_token, per_local, per_longest = (term[batch] for term in table.time.decode)
        step_s = (
            fixed
            + per_longest * context
            + batch * (per_token * context + per_local * min(context, table.window))
        )
        if pooled := table.data_parallel:
            step_s = np.maximum(
                step_s + pooled.decodes[batch * kind.ranks], pooled.least_decode[batch]
            )
        step_s /= max(1e-6, 1 - prefilling)
        alone_s = step_s[0] * (1 - prefilling)
        is_allowed = step_s <= max(_USABLE * float(self._tpot_s.min()), alone_s * 1.2)
        tokens_per_s = (batch * kind.ranks * stages / step_s).max(where=is_allowed, initial=0)
        return bool(replicas * tokens_per_s >= self._per_s * self._output.mean())

    def _prefills_with(self, cost: Cost, room_blocks: int | None) -> _Prefills:
        cached = np.zeros_like(self._prompt)
        if self._curve is not None:
            cached = self._curve.hit_tokens(room_blocks)[self._rows]
        table = cost.table()
        alone_s = cost.prefill(self._prompt, cached).seconds
        work_s = least_prefill_s(table, self._prompt, cached).mean()
        return _Prefills(alone_s + table.front_end_s, float(work_s))

    def _tpot_alone(self, cost: Cost) -> Floats:
        return cost.decode(self._prompt, self._output).seconds / np.maximum(self._output - 1, 1)


def _room(kind: ReplicaSpec, replicas: int) -> int:
    """All the pool's blocks for prefixes, down to a power of two, as no router is perfect."""
    return 1 << min(max(1, kind.room_blocks(replicas)).bit_length() - 1, 50)
