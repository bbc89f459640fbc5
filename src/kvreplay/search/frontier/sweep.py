"""Runs deployments under each load, and keeps those that no other beats."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from kvreplay.cost.cost import Cost
from kvreplay.evaluate.figures import served_figures
from kvreplay.evaluate.summary import Served
from kvreplay.evaluate.windows import completed_rows
from kvreplay.executors.executor import Executor, values
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.prices import HourlyCost
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress
from kvreplay.search.plan.estimate import Estimator
from kvreplay.search.plan.guided import ranked_designs
from kvreplay.search.plan.sizes import DesignSizes
from kvreplay.search.plan.space import Group, Point, Space
from kvreplay.search.plan.trials import TrialRunner

_PREFILL_KINDS = 2  # of replica, in each group's PD designs
_PREFILL_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of the GPUs
_TURNS, _LEAST_REQUESTS = 8, 500  # a screening run has so many requests a client, and in all
_MOST_QUEUED = 1 / 3  # of all latency
_NEARLY = 1.05  # a screened point goes on unless another is this much better in both figures


class OfferedLoad(NamedTuple):
    amount: int
    traffic: Traffic


class Measured(NamedTuple):
    load: int
    point: Point
    figures: Served
    meets_slo: bool
    group: Group

    @property
    def throughput(self) -> float:
        return self.figures.output_tokens_per_s_per_gpu or 0.0

    @property
    def speed(self) -> float:
        return self.figures.tokens_per_s_per_user or 0.0


class LoadSweep:
    def __init__(self, space: Space, executor: Executor, progress: Progress) -> None:
        self.space, self.executor, self.progress = space, executor, progress
        self.simulated = 0

    def frontier(self, loads: list[OfferedLoad]) -> list[Measured]:
        """The Pareto points. A closed loop on a long trace is screened on its first requests."""
        points, screened = list(self._deployments(loads[len(loads) // 2])), []
        parts = [_opening(load) for load in loads]
        for number, part in enumerate(parts):
            self.progress("Trying each load", number / len(loads))
            screened += self._measured(part, points)
        hopeful, found = pareto(screened, _NEARLY), []
        for number, (load, part) in enumerate(zip(loads, parts, strict=True)):
            self.progress("Running the best on the whole trace", number / len(loads))
            own = [each for each in hopeful if each.load == load.amount]
            found += own if part is load else self._measured(load, [each.point for each in own])
        return sorted(pareto(found), key=lambda m: (self.space.groups.index(m.group), m.speed))

    def _measured(self, load: OfferedLoad, points: list[Point]) -> list[Measured]:
        """Leaves out deployments that do not keep up, and those with no reply of two tokens."""
        space, runner = self.space, TrialRunner.of(self.space, [load.traffic])
        figures = values(self.executor, _figures, runner, [(p, space.gpus(p)) for p in points])
        self.simulated += len(points)
        return [
            Measured(load.amount, point, each[0], each[1], space.group(point))
            for point, each in zip(points, figures, strict=True)
            if each is not None and each[0].tokens_per_s_per_user
        ]

    def _deployments(self, load: OfferedLoad) -> Iterator[Point]:
        """Deployments that fill the GPUs. PD tries only the likeliest kinds of prefill replica."""
        space, target = self.space, self.space.asked.base.experiment.target
        prefills: dict[Group, list[Cost]] = {}
        for group, ranked in ranked_designs(space, Estimator(load.traffic, target)).items():
            costs = (space.designs[each.design].replicas[0].cost for each in ranked)
            prefills[group] = [*dict.fromkeys(costs)][:_PREFILL_KINDS]
        for number, design in enumerate(space.designs):
            if design.kind == "colocated" or design.replicas[0].cost in prefills[design.group]:
                for layout in _filling(design.sizes):
                    for router in space.routers(design, layout.prefill):
                        yield Point(number, layout, router)


def pareto(measured: Iterable[Measured], margin: float = 1.0) -> list[Measured]:
    """The points that none in their group beats by the margin in both figures, without repeats."""
    distinct = list({(m.group, m.throughput, m.speed): m for m in [*measured][::-1]}.values())
    return [
        one
        for one in distinct[::-1]
        if not any(
            other.group == one.group
            and other is not one
            and other.throughput >= margin * one.throughput
            and other.speed >= margin * one.speed
            for other in distinct
        )
    ]


def _filling(sizes: DesignSizes) -> list[Layout]:
    by_gpus = HourlyCost(tuple(map(Fraction, sizes.gpus)), Fraction(0))
    layouts = sizes._replace(hourly=by_gpus).within(Fraction(sizes.most_gpus))
    shares = np.array([one.prefill * sizes.gpus[0] / one.total(sizes.gpus) for one in layouts])
    return list(dict.fromkeys(layouts[np.argmin(abs(shares - s))] for s in _PREFILL_SHARES))


def _opening(load: OfferedLoad) -> OfferedLoad:
    traffic, count = load.traffic, max(_LEAST_REQUESTS, _TURNS * load.amount)
    if traffic.load.clients is None or len(traffic.trace) <= 3 * count:
        return load
    return load._replace(traffic=traffic.part(np.arange(0), np.arange(count)))


def _figures(runner: TrialRunner, task: tuple[Point, int]) -> tuple[Served, bool] | None:
    point, gpus = task
    run = runner.plain.simulate(runner.spec(point))
    done = completed_rows(run)
    # A closed loop that is stuck in a queue decodes few requests at once, and so looks fast.
    queued, whole = (t[done].sum(dtype=np.float64) for t in (run.queue, run.finish - run.arrival))
    if queued > _MOST_QUEUED * whole or (score := runner.plain.score(run)).overloaded:
        return None
    figures = served_figures(runner.draws[0], runner.target, run, gpus)
    return figures, runner.target.meets(score)
