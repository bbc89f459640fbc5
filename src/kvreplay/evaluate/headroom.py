"""The most load that a deployment bears within the SLO, as a multiple of the trace's."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Bools
from kvreplay.evaluate.idle import IdleReplicas
from kvreplay.evaluate.judge import Judge, score
from kvreplay.evaluate.summary import Headroom
from kvreplay.evaluate.windows import LEAST_IN_WINDOW, busiest, completed_rows, worst_window
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.target import USUAL_WINDOW_S, Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.clock import LAST_TICK, TICKS_PER_S
from kvreplay.serving.spec import ClusterSpec, Outcome

_FASTER = (1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1000.0)
_SLOWER = (0.9, 0.8, 0.65, 0.5, 0.3, 0.2, 0.1, 0.03, 0.01)
_PRECISION = 1.02


class Throughput(NamedTuple):
    tokens_per_s: float  # in and out
    output_tokens_per_s: float


class LoadLimit(NamedTuple):
    headroom: Headroom
    throughput: Throughput  # in the busiest five minutes, where it holds
    requests: int  # in those


class Stress(NamedTuple):
    """All that the search for the limit needs, so that a worker can make it."""

    traffic: Traffic
    target: Target
    spec: ClusterSpec
    misses_when_idle: Bools

    @classmethod
    def of(cls, traffic: Traffic, scenario: Scenario, layout: Layout) -> "Stress":
        misses = IdleReplicas(traffic).misses(scenario, layout).any
        return cls(traffic, scenario.experiment.target, scenario.spec(layout), misses)

    def judge(self, speedup: float) -> Judge:
        return Judge(self.traffic.sped_up(speedup), self.target, [self.spec.router])

    def holds(self, run: Outcome) -> bool:
        """The worst window counts too, but not for the requests that would miss at any rate."""
        if run.gave_up:
            return False
        traffic, target = self.traffic, self.target
        rows = np.flatnonzero(~self.misses_when_idle[traffic.measured]) + traffic.warmup
        start = int(run.arrival[traffic.measured].min())
        worst = worst_window(run, rows, start, target.shown_window_s, LEAST_IN_WINDOW)
        whole = score(traffic, target, run)
        missed = max(whole.missed, Fraction(worst.missed, worst.requests or 1))
        return target.meets(whole._replace(missed=missed))


def load_limit(stress: Stress, planned: Outcome) -> LoadLimit | None:
    """Step away from the `planned` run to the first change, and bisect the last step.

    None in a closed loop, which has no rate, and if no rate holds.
    """
    if stress.traffic.load.clients or stress.spec.failures or stress.spec.autoscale:
        return None
    allowed, held = stress.target.allowed_missed, planned

    def holds(speedup: float) -> bool:
        nonlocal held
        if is_held := stress.holds(run := stress.judge(speedup).simulate(stress.spec, allowed)):
            held = run
        return is_held

    if stress.holds(planned):
        high = next((speedup for speedup in _FASTER if not holds(speedup)), None)
        low = max(each for each in (1.0, *_FASTER) if high is None or each < high)
    else:
        hopeless = stress.misses_when_idle[stress.traffic.measured]
        slowest = 2 * int(planned.arrival.max()) / LAST_TICK
        rates = [] if hopeless.mean() > allowed else [s for s in _SLOWER if s > slowest]
        if not (low := next(filter(holds, rates), 0.0)):
            return None
        high = min(each for each in (1.0, *_SLOWER) if each > low)
    while high is not None and high > low * _PRECISION:
        middle = float(f"{(low + high) / 2:.3g}")
        low, high = (middle, high) if holds(middle) else (low, middle)
    headroom = Headroom(holds_at=low, breaks_at=high)
    return LoadLimit(headroom, *_peak_throughput(stress.traffic, held))


def _peak_throughput(traffic: Traffic, run: Outcome) -> tuple[Throughput, int]:
    """Each rate in the window where most of those tokens end, and the requests of the first."""
    rows = completed_rows(run, traffic.warmup)
    rows = rows[np.argsort(run.finish[rows], kind="stable")]
    output = traffic.trace.output_tokens[rows]
    whole = int(run.finish[rows[-1]] - run.arrival[traffic.measured].min())
    length = min(whole, round(USUAL_WINDOW_S * TICKS_PER_S))
    kinds = traffic.trace.input_tokens[rows] + output, output
    peaks = [each[slice(*busiest(run.finish[rows], each, length))] for each in kinds]
    return Throughput(*(int(each.sum()) * TICKS_PER_S / length for each in peaks)), len(peaks[0])
