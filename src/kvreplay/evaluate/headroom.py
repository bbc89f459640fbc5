"""The most load that a deployment bears within the SLO, as a multiple of the trace's."""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Bools
from kvreplay.evaluate.idle import IdleReplicas
from kvreplay.evaluate.judge import Judge, score
from kvreplay.evaluate.stretch import scaled
from kvreplay.evaluate.summary import Headroom
from kvreplay.evaluate.windows import busiest, completed_rows
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.target import USUAL_WINDOW_S, Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.clock import LAST_TICK, TICKS_PER_S
from kvreplay.serving.spec import ClusterSpec, Outcome

_FASTER = (1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1000.0)
_FEWEST_LEFT = 100  # requests; fewer could pass by luck
_MOST_GROWN = 400_000  # requests, beyond which no more users are tried
_SLOWER = (0.9, 0.8, 0.65, 0.5, 0.3, 0.2, 0.1, 0.03, 0.01)
_PRECISION, _RANGE_PRECISION = 1.02, 1.05


class Throughput(NamedTuple):
    tokens_per_s: float  # in and out
    output_tokens_per_s: float


class LoadLimit(NamedTuple):
    headroom: Headroom
    throughput: Throughput  # in the busiest five minutes, where it holds
    requests: int  # in those minutes


class Tried(NamedTuple):
    traffic: Traffic
    run: Outcome


class Stress(NamedTuple):
    """All that the search for a load limit needs, so that a worker can run it."""

    traffic: Traffic
    target: Target
    spec: ClusterSpec
    misses_when_idle: Bools

    @classmethod
    def of(cls, traffic: Traffic, scenario: Scenario, layout: Layout) -> "Stress":
        misses = IdleReplicas(traffic).misses(scenario, layout).any
        return cls(traffic, scenario.experiment.target, scenario.spec(layout), misses)

    @property
    def has_a_rate(self) -> bool:
        """False for a closed loop, and for a fleet that fails or scales during the run."""
        return not (self.traffic.load.clients or self.spec.failures or self.spec.autoscale)

    def judge(self, load: float) -> Judge:
        return Judge(self.traffic.times(load), self.target, [self.spec.router])

    def run_at(self, load: float) -> Tried:
        """Simulate this multiple of the load, stopping as soon as the target is missed."""
        judge = self.judge(load)
        return Tried(judge.traffic, judge.simulate(self.spec, self.target.allowed_missed))

    def holds(self, tried: Tried) -> bool:
        traffic, run = tried
        return not run.gave_up and self.target.meets(score(traffic, self.target, run))


def load_limit(stress: Stress, planned: Tried, load: float = 1.0) -> LoadLimit | None:
    """Step the load from the `planned` run until the verdict changes, and then bisect.

    That run may be at a `load` above 1, if it holds there. The limit is None in a closed loop,
    which has no rate, and if no rate holds.
    """
    if not stress.has_a_rate:
        return None
    allowed, held, traffic = stress.target.allowed_missed, planned, stress.traffic

    def holds(load: float) -> bool:
        nonlocal held
        if is_held := stress.holds(tried := stress.run_at(load)):
            held = tried
        return is_held

    if stress.holds(planned):
        most = max(2, _MOST_GROWN / traffic.end) if traffic.grows_by_users else math.inf
        steps = [each for each in _FASTER if load < each <= most]
        if load > 1 or traffic.grows_by_users:  # it is near, or each step takes longer
            high = next((each for each in steps if not holds(each)), None)
        else:
            high = next(iter(steps[bisect_left(steps, True, key=lambda s: not holds(s)) :]), None)
        low = max(each for each in (load, *steps) if high is None or each < high)
    else:
        hopeless = stress.misses_when_idle[traffic.measured]
        slowest = 2 * int(planned.run.arrival.max()) / LAST_TICK
        if traffic.grows_by_users and not traffic.load.sessions:  # it leaves conversations out
            slowest = _FEWEST_LEFT / traffic.requests
        rates = [] if hopeless.mean() > allowed else [s for s in _SLOWER if s > slowest]
        if not (low := next(filter(holds, rates), 0.0)):
            return None
        high = min(each for each in (1.0, *_SLOWER) if each > low)
    while high is not None and high > low * _PRECISION:
        middle = float(f"{(low + high) / 2:.3g}")
        low, high = (middle, high) if holds(middle) else (low, middle)
    headroom = Headroom(holds_at=low, breaks_at=high)
    return LoadLimit(headroom, *_peak_throughput(*held))


def stretched_limit(stress: Stress, holds_at: float, factor: float) -> float:
    """The most load if steps took `factor` times as long, to within 5%; 0 if none holds."""
    stress = stress._replace(spec=scaled(stress.spec, factor))
    traffic, is_slower = stress.traffic, factor > 1
    least, most = _SLOWER[-1], _FASTER[-1]
    if traffic.grows_by_users:
        most = max(holds_at, 2, _MOST_GROWN / traffic.end)
        least = least if traffic.load.sessions else min(holds_at, _FEWEST_LEFT / traffic.requests)
    least = max(least * min(1.0, holds_at), 2 * _span_ticks(traffic) / LAST_TICK)

    def is_past(load: float) -> bool:
        return stress.holds(stress.run_at(load)) == is_slower

    near, step = holds_at, factor**-2
    while not is_past(far := min(max(near * step, least), most)):
        if far in (least, most):
            return 0.0 if is_slower else float(f"{most:.3g}")
        near, step = far, step * step
    while max(near, far) > min(near, far) * _RANGE_PRECISION:
        middle = math.sqrt(near * far)
        near, far = (near, middle) if is_past(middle) else (middle, far)
    return float(f"{min(near, far):.3g}")


def _span_ticks(traffic: Traffic) -> float:
    return int(traffic.trace.arrival_ns.max()) / 1e9 / traffic.load.speedup * TICKS_PER_S


def _peak_throughput(traffic: Traffic, run: Outcome) -> tuple[Throughput, int]:
    """Each token rate in its own busiest window, and the requests in the first window."""
    rows = completed_rows(run)
    rows = rows[np.argsort(run.finish[rows], kind="stable")]
    output = traffic.trace.output_tokens[rows]
    whole = int(run.finish[rows[-1]] - run.arrival[run.measured].min())
    length = min(whole, round(USUAL_WINDOW_S * TICKS_PER_S))
    kinds = traffic.trace.input_tokens[rows] + output, output
    peaks = [each[slice(*busiest(run.finish[rows], each, length))] for each in kinds]
    return Throughput(*(int(each.sum()) * TICKS_PER_S / length for each in peaks)), len(peaks[0])
