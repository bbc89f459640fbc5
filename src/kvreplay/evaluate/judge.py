"""Whether a run meets the target: in each class and, with `--window`, in each window."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.evaluate.figures import completed_rows
from kvreplay.evaluate.windows import is_overloaded, window_numbers
from kvreplay.experiment.options import ServingOptions
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import ClusterSpec, Outcome, Watch, class_numbers

ALL = Fraction(1)


class Score(NamedTuple):
    """The least is best."""

    overloaded: bool
    missed: Fraction  # the share of the group that fares worst
    e2e_p90_ticks: float
    missed_overall: Fraction  # the same, of whole classes

    def meets(self, allowed_missed: Fraction) -> bool:
        return not self.overloaded and self.missed <= allowed_missed


def missed_at(attainment: float) -> Fraction:
    return 1 - Fraction(repr(attainment))


class Judge:
    """Of many deployments on one traffic."""

    def __init__(
        self, traffic: Traffic, serving: ServingOptions, routers: Iterable[object], first: int = 0
    ) -> None:
        """The requests before row `first` are not held against it."""
        self.traffic, self.serving = traffic, serving
        self.workload = workload = traffic.workload(serving, routers)
        self._judged = slice(max(first, traffic.warmup), None)
        self._class_of = class_numbers(workload.classes, len(workload.arrival))
        is_clocked = workload.clients == 0 and workload.previous_turn is None
        # Otherwise a request's window is known only when it is sent.
        groups = self._groups(workload.arrival) if is_clocked else self._class_of
        self._group_sizes: list[int] = np.bincount(groups[self._judged]).tolist()
        self._group_of = groups.copy()
        self._group_of[: self._judged.start] = len(self._group_sizes)  # a group that may all miss

    def simulate(self, spec: ClusterSpec, most_missed: Fraction = ALL) -> Outcome:
        """It gives up as soon as a larger share of some group has missed the SLO."""
        most_misses = [math.floor(most_missed * size) for size in self._group_sizes]
        watch = Watch(
            self.serving.slo, [*most_misses, len(self._group_of)], group_of=self._group_of
        )
        return simulate(self.workload, spec, watch)

    def in_full(self, spec: ClusterSpec) -> Outcome:
        """As `run` simulates it."""
        watch = Watch(self.serving.slo, load_window_s=self.serving.load_window_s)
        return simulate(self.workload, spec, watch)._replace(plugins={})

    def score(self, run: Outcome) -> Score:
        traffic, serving = self.traffic, self.serving
        rows = completed_rows(run, traffic.warmup)
        e2e = run.finish[rows] - run.arrival[rows]
        is_missed = ~run.met_slo[self._judged]
        return Score(
            is_overloaded(run, traffic.trace.lead_in, serving, traffic.limits_s(serving)[0]),
            worst_share(is_missed, self._groups(run.arrival)[self._judged]),
            float(np.percentile(e2e, 90)) if len(rows) else math.inf,
            worst_share(is_missed, self._class_of[self._judged]),
        )

    def _groups(self, arrival: Ints) -> Ints:
        if self.serving.window is None:
            return self._class_of
        measured, groups = self.traffic.measured, np.zeros_like(arrival)
        windows = window_numbers(arrival[measured], self.serving.window_s)
        keys = windows * (int(self._class_of.max()) + 1) + self._class_of[measured]
        groups[measured] = np.unique(keys, return_inverse=True)[1]
        return groups


def worst_share(is_missed: np.ndarray, group_of: Ints) -> Fraction:
    sizes, misses = np.maximum(np.bincount(group_of), 1), np.bincount(group_of, is_missed)
    worst = int(np.argmax(misses / sizes))
    return Fraction(int(misses[worst]), int(sizes[worst]))
