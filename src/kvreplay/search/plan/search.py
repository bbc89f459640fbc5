"""What the guided and the exhaustive search have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from kvreplay.evaluate.stretch import scaled
from kvreplay.executors.executor import Executor, values
from kvreplay.experiment.target import ALL, Score, rank
from kvreplay.progress import Progress
from kvreplay.search.plan.bounds import Bound
from kvreplay.search.plan.options import LAYOUT_KINDS
from kvreplay.search.plan.space import Group, Point, Space
from kvreplay.search.plan.summary import SearchCounts
from kvreplay.search.plan.trials import Attempt, Trial, TrialRunner, attempt

FRONTIER_REACH = Fraction(3, 2)  # times the winner's cost
FLOOR = 0.5  # of attainment, under which deployments are not told apart


Factors = Callable[[int], float]  # of the time of a design's steps, by its number


class Found(NamedTuple):
    cost: Fraction
    score: Score
    missed_overall: Fraction
    point: Point


class Answer(NamedTuple):
    best: dict[Group, Found]  # the cheapest that meets the SLO, or else the closest
    frontier: list[Found]
    counts: SearchCounts


class Search(ABC):
    def __init__(
        self, space: Space, runner: TrialRunner, executor: Executor, progress: Progress
    ) -> None:
        self.space = space
        self.runner = runner
        self.traffic = runner.draws[0]
        self.executor = executor
        self.progress = progress
        self.requests = self.traffic.requests
        self.target = runner.target
        self.floor = min(FLOOR, self.target.attainment)
        self.bound = cache(self._bound)

    @abstractmethod
    def answer(self) -> Answer: ...

    @abstractmethod
    def cheapest(self, cases: list[Factors]) -> list[Found | None]:
        """The winner in each case of longer or shorter steps. Call it after `answer`."""

    def meets(self, found: Found) -> bool:
        return self.target.meets(found.score)

    def leader(self, found: Iterable[Found]) -> Found:
        """The cheapest that meets the SLO, or else the closest. The simpler kind wins a tie."""

        def order(each: Found) -> tuple[object, ...]:
            kind = LAYOUT_KINDS.index(self.space.designs[each.point.design].kind)
            return *rank(each.score, self.meets(each), each.cost), kind, each

        return min(found, key=order)

    def attempts(self, trials: list[Trial]) -> list[Attempt]:
        return values(self.executor, attempt, self.runner, trials)

    def in_full(self, points: list[Point]) -> list[Found]:
        ended = self.attempts([Trial(point, ALL) for point in points])
        return self.found(zip(points, ended, strict=True))

    def found(self, attempts: Iterable[tuple[Point, Attempt]]) -> list[Found]:
        """The attempts that ran to the end, with their costs."""
        return [
            Found(self.space.cost(p), score, overall, p)
            for p, (score, overall, _) in attempts
            if score
        ]

    def is_hopeless(self) -> bool:
        """Whether no size of any design can meet the SLO."""
        bounds = (self.bound(design, 1.0) for design in range(len(self.space.designs)))
        return all(bound.least_missed_at_any_size > self.target.allowed_missed for bound in bounds)

    def _bound(self, design: int, factor: float) -> Bound:
        runner, ceiling = self.runner, self.traffic.tokens(self.traffic.ceiling)
        spec = scaled(runner.specs[design], factor)
        return Bound(runner.plain.workload, ceiling, spec, runner.target.slo)


def extended(frontier: list[Found], found: Found) -> list[Found]:
    """Add `found` to the frontier if it has the fewest misses. It must cost at least as much."""
    if frontier and found.score.missed >= frontier[-1].score.missed:
        return frontier
    return [*(other for other in frontier if other.cost < found.cost), found]
