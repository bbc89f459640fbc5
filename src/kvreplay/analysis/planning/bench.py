"""Simulations of one trace on many deployments: the part of a plan that workers run."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import structs

from kvreplay.analysis.options import ReplayOptions, ServingOptions
from kvreplay.analysis.planning.scaling import EXACT, Factors, scaled
from kvreplay.analysis.planning.space import Point
from kvreplay.analysis.planning.summary import Headroom
from kvreplay.analysis.serving_figures import completed_rows, is_overloaded
from kvreplay.analysis.traffic import Traffic
from kvreplay.interfaces import Router
from kvreplay.plugins import Plugin
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import ClusterSpec, Outcome, Watch, Workload
from kvreplay.trace.model import Trace

_SPEEDUPS = (1.1, 1.25, 1.5, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000)
_HEADROOM_PRECISION = 1.02


class Trial(NamedTuple):
    point: Point
    most_misses: int  # stop as soon as there are more
    factors: Factors = EXACT
    speedup: float = 1.0  # on top of --speedup


class Score(NamedTuple):
    """The least is best."""

    overloaded: bool
    misses: int
    e2e_p90_ticks: float


@dataclass
class Bench:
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
        watch = Watch(self.serving.slo_ttft_s, self.serving.slo_tpot_s, trial.most_misses)
        return simulate(workload, spec, watch)

    @cached_property
    def workload(self) -> Workload:
        return self._workload_at(1.0)

    def _workload_at(self, speedup: float) -> Workload:
        replay = structs.replace(self.replay, growth=1.0, speedup=self.replay.speedup * speedup)
        return Traffic(self.trace, replay).workload(self.serving)


def score(bench: Bench, trial: Trial) -> Score | None:
    """None if the run was stopped early."""
    run, warmup = bench.simulate(trial), bench.workload.warmup_requests
    if run.gave_up:
        return None
    rows = completed_rows(run, warmup)
    e2e = run.finish[rows] - run.arrival[rows]
    return Score(
        overloaded=is_overloaded(run, bench.serving),
        misses=int((run.met_slo[warmup:] == 0).sum()),
        e2e_p90_ticks=float(np.percentile(e2e, 90)) if len(rows) else np.inf,
    )


def headroom(bench: Bench, trial: Trial) -> Headroom:
    """Climb to the first speed-up that breaks a deployment, and bisect the last step."""

    def holds(speedup: float) -> bool:
        found = score(bench, trial._replace(speedup=speedup))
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
