"""A run's score: how it does in each class and, with `--window`, in each window."""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property

import numpy as np

from kvreplay.arrays import Bools, Ints
from kvreplay.evaluate.windows import (
    completed_rows,
    dense,
    is_overloaded,
    lags,
    merged_windows,
    window_numbers,
)
from kvreplay.experiment.target import ALL, Score, Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import ClusterSpec, Outcome, Watch, class_numbers


def score(traffic: Traffic, target: Target, run: Outcome, first: int = 0) -> Score:
    """Score a run. Misses before row `first` do not count."""
    rows = completed_rows(run)
    return Score(
        is_overloaded(run, traffic, target),
        missed_at_worst(traffic, target, run, first),
        float(np.percentile(run.finish[rows] - run.arrival[rows], 90)) if len(rows) else math.inf,
    )


def missed_at_worst(
    traffic: Traffic, target: Target, run: Outcome, first: int = 0, by_window: bool = True
) -> Fraction:
    """The share that misses the SLO in the worst group: a class, or its part of a window."""
    rows = np.flatnonzero(run.measured)
    if rows[-1] < first:  # its users never got so far
        return ALL
    groups = _groups(traffic, target, rows, run.arrival if by_window else None, first)
    return worst_share(~run.met_slo[rows[-len(groups) :]], groups)


def worst_class_share(traffic: Traffic, target: Target, is_missed: Bools) -> Fraction:
    class_of = class_numbers(traffic.classes(target), len(is_missed))
    return worst_share(is_missed[traffic.measured], class_of[traffic.measured])


def worst_share(is_missed: Bools, group_of: Ints) -> Fraction:
    sizes = np.maximum(np.bincount(group_of), 1)
    misses = np.bincount(group_of[is_missed], minlength=len(sizes))
    worst = int(np.argmax(misses / sizes))
    return Fraction(int(misses[worst]), int(sizes[worst]))


def _groups(traffic: Traffic, target: Target, rows: Ints, arrival: Ints | None, first: int) -> Ints:
    """The group of each of these rows from `first` on. Each class merges its own windows."""
    judged = slice(int(np.searchsorted(rows, first)), None)
    classes = traffic.classes(target)
    if target.window_s is None or arrival is None:
        return class_numbers(classes, len(traffic.trace))[rows[judged]]
    windows = window_numbers(arrival[rows], target.window_s)[judged]
    if classes is None:
        return dense(merged_windows(windows, target.fewest_in_window))[1]
    class_of = classes.of_request[rows[judged]]
    groups, count = np.zeros_like(windows), 0
    order = np.argsort(class_of, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(class_of[order])) + 1):
        numbers, place = dense(merged_windows(windows[own], target.fewest_in_window))
        groups[own], count = count + place, count + len(numbers)
    return groups


class Judge:
    """Simulates and scores many deployments on one traffic."""

    def __init__(
        self, traffic: Traffic, target: Target, routers: Iterable[object], first: int = 0
    ) -> None:
        self.traffic, self.target, self.first = traffic, target, first
        self.workload = traffic.workload(target, routers)

    @cached_property
    def _grouping(self) -> tuple[Ints, list[int]]:
        """Each request's group, and each group's size. Unjudged requests are in an extra group."""
        workload = self.workload
        # Where clients wait for replies, a request's window is known only when it is sent.
        rows = np.arange(0 if workload.period else workload.warmup_requests, len(workload.arrival))
        arrival = workload.arrival if workload.is_clocked else None
        groups = _groups(self.traffic, self.target, rows, arrival, self.first)
        sizes: list[int] = np.bincount(groups).tolist()
        return np.append(np.full(len(workload.arrival) - len(groups), len(sizes)), groups), sizes

    def simulate(self, spec: ClusterSpec, most_missed: Fraction = ALL) -> Outcome:
        """Simulate, stopping as soon as over `most_missed` of some group has missed the SLO."""
        group_of, sizes = self._grouping
        most_misses = [*(math.floor(most_missed * size) for size in sizes), len(group_of)]
        return self.watched(spec, Watch(self.target.slo, most_misses, group_of=group_of))

    def in_full(self, spec: ClusterSpec) -> Outcome:
        """Simulate to the end with the load meter, as `run` does."""
        watch = Watch(self.target.slo, load_window_s=self.target.load_window_s)
        return self.watched(spec, watch)._replace(plugins={})

    def watched(
        self, spec: ClusterSpec, watch: Watch, progress: Progress = ignore_progress, stage: str = ""
    ) -> Outcome:
        """Conversations start at their own rate, however slowly they are served. So where a log's
        clients fall behind its pace, a longer log would have more of them at once, and the
        deployment is overloaded if it could not take the requests at their logged times.
        """
        traffic, workload = self.traffic, self.workload
        run = simulate(workload, spec, watch, progress, stage)
        if run.gave_up or not (traffic.has_logged_pace and lags(run, traffic.paced_ticks)):
            return run
        by_clock = traffic.with_load(follow_turns=False)
        workload = workload._replace(waits=by_clock.waits())
        other = simulate(workload, spec, Watch(watch.slo), progress, stage)
        return run._replace(falls_behind=is_overloaded(other, by_clock, self.target))

    def score(self, run: Outcome) -> Score:
        return score(self.traffic, self.target, run, self.first)
