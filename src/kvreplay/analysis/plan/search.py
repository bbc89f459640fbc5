"""Branch and bound over the space, in order of cost.

One more GPU can lower attainment, so nothing is inferred from a neighbour. A deployment is passed
over only if a bound, or its own run, shows more misses than could change the answer. What is
simulated depends only on cheaper and simpler deployments, never on which worker ended first.
"""

from collections import Counter
from fractions import Fraction
from itertools import takewhile
from typing import NamedTuple

from kvreplay.analysis.plan.bounds import Bound
from kvreplay.analysis.plan.space import Point, Space
from kvreplay.analysis.plan.summary import SearchCounts
from kvreplay.analysis.plan.trials import EXACT, Factors, Score, Trial, TrialRunner, scaled, score
from kvreplay.executors.executor import Executor, values
from kvreplay.progress import Progress
from kvreplay.scenario.traffic import Traffic

FIRST_PASS_FLOOR = 0.5  # a run that cannot attain this much is stopped
FRONTIER_REACH = Fraction(3, 2)  # times the winner's cost
ALL = Fraction(1)
_LESS = Fraction(1, 10**30)  # than any difference between two shares of requests


class Found(NamedTuple):
    cost: Fraction
    score: Score
    point: Point


class Answer(NamedTuple):
    winner: Found | None
    best: dict[str, Found]  # by family: the cheapest that meets the SLO, or else the closest
    frontier: list[Found]
    counts: SearchCounts


class Search:
    def __init__(
        self, space: Space, traffic: Traffic, executor: Executor, progress: Progress
    ) -> None:
        asked = space.asked
        self.space = space
        self.traffic = traffic
        self.executor = executor
        self.progress = progress
        specs = [design.spec for design in space.designs]
        serving = asked.base.serving
        self.runner = TrialRunner(
            traffic.trace, traffic.options_once_applied, serving, specs, asked.routers
        )
        self.requests = len(traffic.trace) - traffic.warmup
        self.allowed_missed = _missed_at(asked.own.attainment)
        self.floor = min(FIRST_PASS_FLOOR, asked.own.attainment)
        self._outcomes = Counter[str]()

    def meets(self, found: Score) -> bool:
        return not found.overloaded and found.missed <= self.allowed_missed

    def attainment(self, found: Score) -> float:
        return float(1 - found.missed)

    def answer(self) -> Answer:
        floor = _missed_at(self.floor)
        bounds = self._bounds(EXACT)
        families: set[str] = {design.family for design in self.space.designs}
        if all(bound.least_missed_at_any_size > self.allowed_missed for bound in bounds):
            self._outcomes["pruned"] = len(self.space)  # finding the closest would take them all
            largest = {family: self._best_of_the_largest(family) for family in families}
            return Answer(None, largest, [], self._counts())
        best: dict[str, Found] = {}
        frontier: list[Found] = []
        winner = None
        for cost, points in self.space.levels():
            settled = {name for name, found in best.items() if self.meets(found.score)}
            on_frontier = winner is None or cost <= winner.cost * FRONTIER_REACH
            if settled == families and not on_frontier:
                break
            for family, wave in self._waves(points, "Searching"):
                if family in settled and not on_frontier:
                    continue
                rival = frontier[-1] if family in settled else best.get(family)
                most_missed = floor if rival is None else rival.score.missed - _LESS
                if (found := _best(self._try(cost, wave, most_missed, bounds, EXACT))) is None:
                    continue
                if family not in settled:
                    best[family] = found
                frontier = _extended(frontier, found)
            if winner is None and frontier and self.meets(frontier[-1].score):
                winner = frontier[-1]
        counts = self._counts()
        if winner is not None:
            frontier = [found for found in frontier if found.cost <= winner.cost * FRONTIER_REACH]
            frontier = [*self._frontier_below(frontier[0].cost, bounds), *frontier]
        for family in families - set(best):
            best[family] = self._best_of_the_largest(family)
        return Answer(winner, best, frontier, counts)

    def cheapest(self, factors: Factors) -> Found | None:
        """The winner alone, if steps took so many times as long."""
        bounds = self._bounds(factors)
        for cost, points in self.space.levels():
            winner = None
            for _, wave in self._waves(points, "Allowing for the cost model's error"):
                most_missed = self.allowed_missed if winner is None else winner.score.missed - _LESS
                winner = _best(self._try(cost, wave, most_missed, bounds, factors)) or winner
            if winner is not None:
                return winner
        return None

    def in_full(self, points: list[Point], factors: Factors = EXACT) -> list[Score]:
        trials = [Trial(point, ALL, factors) for point in points]
        return values(self.executor, score, self.runner, trials)

    def _frontier_below(self, limit: Fraction, bounds: list[Bound]) -> list[Found]:
        """What less would attain. All of these are overloaded, or under the first pass's floor."""
        frontier: list[Found] = []
        for cost, points in takewhile(lambda level: level[0] < limit, self.space.levels()):
            for _, wave in self._waves(points, "Trying fewer GPUs"):
                most_missed = (frontier[-1].score.missed if frontier else ALL) - _LESS
                if ended := self._try(cost, wave, most_missed, bounds, EXACT):
                    frontier = _extended(frontier, min(ended, key=lambda f: (f.score.missed, f)))
        return frontier

    def _bounds(self, factors: Factors) -> list[Bound]:
        runner, ceiling = self.runner, self.traffic.tokens(self.traffic.ceiling)
        specs = (scaled(spec, factors) for spec in runner.specs)
        return [Bound(runner.workload, ceiling, spec, runner.serving.slo) for spec in specs]

    def _waves(self, points: list[Point], stage: str) -> list[tuple[str, list[Point]]]:
        """One cost's deployments by kind, with their family. The simpler kind wins a tie."""
        space, designs = self.space, self.space.designs
        gpus = space.gpus(points[0].design, points[0].layout)
        self.progress(f"{stage}: {gpus} GPUs", gpus / space.most_gpus)
        waves = ([p for p in points if designs[p.design].kind == k] for k in space.asked.kinds)
        return [(designs[wave[0].design].family, wave) for wave in waves if wave]

    def _try(
        self,
        cost: Fraction,
        wave: list[Point],
        most_missed: Fraction,
        bounds: list[Bound],
        factors: Factors,
    ) -> list[Found]:
        """Those that have at most so many misses."""
        hopeful = [p for p in wave if bounds[p.design].least_missed(p.layout) <= most_missed]
        trials = [Trial(point, most_missed, factors) for point in hopeful]
        scores: list[Score | None] = values(self.executor, score, self.runner, trials)
        self._outcomes["pruned"] += len(wave) - len(hopeful)
        self._outcomes.update("simulated" if each else "stopped_early" for each in scores)
        return [Found(cost, s, p) for s, p in zip(scores, hopeful, strict=True) if s]

    def _best_of_the_largest(self, family: str) -> Found:
        """For a family that comes nowhere near, something to show and to explain."""
        space = self.space
        points = [p for p in space.largest() if space.designs[p.design].family == family]
        ended, point = min(zip(self.in_full(points), points, strict=True))
        return Found(space.cost(point.design, point.layout), ended, point)

    def _counts(self) -> SearchCounts:
        counts = {name: self._outcomes[name] for name in ("simulated", "stopped_early", "pruned")}
        size = len(self.space)
        return SearchCounts(deployments=size, dearer=size - sum(counts.values()), **counts)


def _missed_at(attainment: float) -> Fraction:
    return 1 - Fraction(repr(attainment))


def _best(ended: list[Found]) -> Found | None:
    return min((found for found in ended if not found.score.overloaded), default=None)


def _extended(frontier: list[Found], found: Found) -> list[Found]:
    """`found` costs no less than any of them, and joins if it has fewer misses than all."""
    if frontier and found.score.missed >= frontier[-1].score.missed:
        return frontier
    return [*(other for other in frontier if other.cost < found.cost), found]
