"""A run's score: how it does in each class and, with `--window`, in each window."""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from kvreplay.arrays import Bools, Ints
from kvreplay.evaluate.windows import (
    completed_rows,
    dense,
    is_overloaded,
    merged_windows,
    window_numbers,
)
from kvreplay.experiment.target import ALL, Score, Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import ClusterSpec, Outcome, Watch, class_numbers


def score(traffic: Traffic, target: Target, run: Outcome, first: int = 0) -> Score:
    """The requests before row `first` are not held against it."""
    rows = completed_rows(run, traffic.warmup)
    return Score(
        is_overloaded(run, traffic, target),
        worst_missed(traffic, target, ~run.met_slo, run.arrival, first),
        float(np.percentile(run.finish[rows] - run.arrival[rows], 90)) if len(rows) else math.inf,
    )


def worst_missed(
    traffic: Traffic, target: Target, is_missed: Bools, arrival: Ints | None = None, first: int = 0
) -> Fraction:
    """The share of the group that fares worst. Without `arrival`, groups are whole classes."""
    judged = slice(max(first, traffic.warmup), None)
    return worst_share(is_missed[judged], _groups(traffic, target, arrival, judged.start)[judged])


def worst_share(is_missed: Bools, group_of: Ints) -> Fraction:
    sizes, misses = np.maximum(np.bincount(group_of), 1), np.bincount(group_of, is_missed)
    worst = int(np.argmax(misses / sizes))
    return Fraction(int(misses[worst]), int(sizes[worst]))


def _groups(traffic: Traffic, target: Target, arrival: Ints | None, first: int) -> Ints:
    """From row `first` on. Each class has its own windows, merged by its own requests."""
    class_of = class_numbers(traffic.classes(target), len(traffic.trace))
    if target.window_s is None or arrival is None:
        return class_of
    groups, count = np.zeros_like(arrival), 0
    windows = window_numbers(arrival[traffic.measured], target.window_s)[first - traffic.warmup :]
    order = np.argsort(class_of[first:], kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(class_of[first:][order])) + 1):
        numbers, place = dense(merged_windows(windows[rows], target.fewest_in_window))
        groups[first + rows], count = count + place, count + len(numbers)
    return groups


class Judge:
    """Simulates and scores many deployments on one traffic."""

    def __init__(
        self, traffic: Traffic, target: Target, routers: Iterable[object], first: int = 0
    ) -> None:
        self.traffic, self.target, self.first = traffic, target, max(first, traffic.warmup)
        self.workload = workload = traffic.workload(target, routers)
        # Where clients wait for replies, a request's window is known only when it is sent.
        is_clocked = workload.clients == 0 and workload.previous_turn is None
        self._group_of = _groups(
            traffic, target, workload.arrival if is_clocked else None, self.first
        ).copy()
        self._group_sizes: list[int] = np.bincount(self._group_of[self.first :]).tolist()
        self._group_of[: self.first] = len(self._group_sizes)  # a group that may all miss

    def simulate(self, spec: ClusterSpec, most_missed: Fraction = ALL) -> Outcome:
        """It gives up as soon as a larger share of some group has missed the SLO."""
        most_misses = [math.floor(most_missed * size) for size in self._group_sizes]
        watch = Watch(self.target.slo, [*most_misses, len(self._group_of)], group_of=self._group_of)
        return simulate(self.workload, spec, watch)

    def in_full(self, spec: ClusterSpec) -> Outcome:
        """As `run` simulates it."""
        watch = Watch(self.target.slo, load_window_s=self.target.load_window_s)
        return simulate(self.workload, spec, watch)._replace(plugins={})

    def score(self, run: Outcome) -> Score:
        return score(self.traffic, self.target, run, self.first)
