"""Simulations of one trace on many deployments: the part of a plan that workers run."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import structs

from kvreplay.analysis.plan.space import Point
from kvreplay.analysis.plan.summary import Headroom
from kvreplay.analysis.run.figures import completed_rows, is_overloaded
from kvreplay.arrays import Ints
from kvreplay.cost.table import AttentionTerms, DecodeTerms, StepTerms
from kvreplay.interfaces import Router
from kvreplay.plugins import Plugin
from kvreplay.scenario.options import ReplayOptions, ServingOptions
from kvreplay.scenario.traffic import Traffic
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import ClusterSpec, Outcome, ReplicaSpec, Watch, Workload, limits_s
from kvreplay.trace.model import Trace

_SPEEDUPS = (1.1, 1.25, 1.5, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000)
_HEADROOM_PRECISION = 1.02


class Factors(NamedTuple):
    prefill: float  # a step with a prefill chunk, and the front end
    decode: float  # a step of decodes alone


EXACT = Factors(1.0, 1.0)


def scaled(spec: ClusterSpec, factors: Factors) -> ClusterSpec:
    if factors == EXACT:
        return spec
    decode = spec.decode and _scaled_replicas(spec.decode, factors)
    return spec._replace(prefill=_scaled_replicas(spec.prefill, factors), decode=decode)


def _scaled_replicas(replicas: ReplicaSpec, factors: Factors) -> ReplicaSpec:
    table, time, prefill = replicas.table, replicas.table.time, factors.prefill
    pooled = table.data_parallel
    table = table._replace(
        time=StepTerms(
            decode=DecodeTerms(*(term * factors.decode for term in time.decode)),
            tokens=time.tokens * prefill,
            sampled=time.sampled * prefill,
            beside_prefill=DecodeTerms(*(term * prefill for term in time.beside_prefill)),
            full=AttentionTerms(*(term * prefill for term in time.full)),
            local=AttentionTerms(*(term * prefill for term in time.local)),
        ),
        prefill_floor_s=table.prefill_floor_s * prefill,
        front_end_s=table.front_end_s * prefill,
        front_end_token_s=table.front_end_token_s * prefill,
        hand_over_s=table.hand_over_s * prefill,
        hand_over_token_s=table.hand_over_token_s * prefill,
        data_parallel=pooled
        and pooled._replace(
            tokens=pooled.tokens * prefill,
            decodes=pooled.decodes * factors.decode,
            least_prefill=pooled.least_prefill * prefill,
            least_decode=pooled.least_decode * factors.decode,
        ),
    )
    return replicas._replace(table=table)


class Trial(NamedTuple):
    point: Point
    most_missed: Fraction  # stop as soon as a larger share of some class has missed the SLO
    factors: Factors = EXACT
    speedup: float = 1.0  # on top of --speedup


class Score(NamedTuple):
    """The least is best."""

    overloaded: bool
    missed: Fraction  # the share of the class that fares worst, or of all requests
    e2e_p90_ticks: float


@dataclass
class TrialRunner:
    trace: Trace  # after --growth
    replay: ReplayOptions
    serving: ServingOptions
    specs: list[ClusterSpec]  # by design
    routers: tuple[str | Plugin[Router], ...]

    def simulate(self, trial: Trial) -> Outcome:
        design, layout, router = trial.point
        spec = scaled(self.specs[design], trial.factors)
        spec = spec._replace(
            prefill=spec.prefill._replace(replicas=layout.prefill),
            decode=spec.decode and spec.decode._replace(replicas=layout.decode),
            router=self.routers[router],
        )
        workload = self.workload if trial.speedup == 1 else self._workload_at(trial.speedup)
        most_misses = [math.floor(trial.most_missed * size) for size in self.group_sizes.tolist()]
        watch = Watch(self.serving.slo, most_misses, group_of=self.group_of)
        return simulate(workload, spec, watch)

    @cached_property
    def workload(self) -> Workload:
        return self._workload_at(1.0)

    @cached_property
    def group_of(self) -> Ints:
        """Each group must meet the target by itself."""
        classes = self.workload.classes
        return classes.of_request if classes else np.zeros(len(self.trace), dtype=np.int64)

    @cached_property
    def group_sizes(self) -> Ints:
        measured = self.group_of[self.workload.warmup_requests :]
        return np.bincount(measured, minlength=int(self.group_of.max()) + 1)

    def _workload_at(self, speedup: float) -> Workload:
        replay = structs.replace(self.replay, speedup=self.replay.speedup * speedup)
        return Traffic(self.trace, replay).workload(self.serving, self.routers)


def score(runner: TrialRunner, trial: Trial) -> Score | None:
    """None if the run was stopped early."""
    run, warmup = runner.simulate(trial), runner.workload.warmup_requests
    if run.gave_up:
        return None
    rows = completed_rows(run, warmup)
    e2e = run.finish[rows] - run.arrival[rows]
    sizes = runner.group_sizes.tolist()
    misses = np.bincount(runner.group_of[warmup:][~run.met_slo[warmup:]], minlength=len(sizes))
    ttft_s = np.broadcast_to(
        limits_s(runner.serving.slo, runner.workload.classes)[0], len(run.finish)
    )
    return Score(
        overloaded=is_overloaded(run, runner.serving, ttft_s),
        missed=max(Fraction(n, size or 1) for n, size in zip(misses.tolist(), sizes, strict=True)),
        e2e_p90_ticks=float(np.percentile(e2e, 90)) if len(rows) else np.inf,
    )


def headroom(runner: TrialRunner, trial: Trial) -> Headroom:
    """Climb to the first speed-up that breaks a deployment, and bisect the last step."""

    def holds(speedup: float) -> bool:
        found = score(runner, trial._replace(speedup=speedup))
        return found is not None and not found.overloaded

    low = 1.0
    for high in map(float, _SPEEDUPS):
        if holds(high):
            low = high
            continue
        while high > low * _HEADROOM_PRECISION:
            middle = float(f"{(low + high) / 2:.3g}")
            low, high = (middle, high) if holds(middle) else (low, middle)
        return Headroom(holds_at=low, breaks_at=high)
    return Headroom(holds_at=low, breaks_at=None)
