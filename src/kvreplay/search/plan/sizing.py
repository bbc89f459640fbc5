"""The least size of one design that meets the target, by bisection. A worker does all of it."""

from fractions import Fraction
from typing import NamedTuple

from kvreplay.experiment.layouts import Layout
from kvreplay.search.plan.sizes import A_LITTLE, DesignSizes, unlikeness
from kvreplay.search.plan.space import Point
from kvreplay.search.plan.trials import Attempt, Trial, TrialRunner, attempt

_FIRST_STEP = Fraction(1, 10)  # of the cost; it doubles


class Sizing(NamedTuple):
    guess: Point
    sizes: DesignSizes
    precision: Fraction  # as a share of the cost
    splits: int  # the most to try at one cost
    below: Fraction | None = None  # given: only what costs less is of interest
    factor: float = 1.0


def least_size(runner: TrialRunner, sizing: Sizing) -> dict[Point, Attempt]:
    """Bisect for the least size, and return every attempt made."""
    return _Bisection(runner, sizing).run()


class _Bisection:
    def __init__(self, runner: TrialRunner, sizing: Sizing) -> None:
        self.runner, self.sizing, self.sizes = runner, sizing, sizing.sizes
        self.tried: dict[Layout, Attempt] = {}
        self.shape = sizing.guess.layout  # the proportion of the pools that has done best

    def run(self) -> dict[Point, Attempt]:
        sizing, sizes = self.sizing, self.sizes
        top = sizes.most_cost if sizing.below is None else sizing.below - A_LITTLE
        first = min(top, sizes.cost(sizing.guess.layout)) if sizing.below is None else top
        low, high = self._bracket(first, min(top, sizes.most_cost))
        grain = min(sizes.hourly.replicas) / 4
        while high is not None and high - low > max(sizing.precision * high, grain):
            middle = (low + high) / 2
            low, high = (middle, high) if (cost := self._meeting(middle)) is None else (low, cost)
        guess = sizing.guess
        return {guess._replace(layout=layout): each for layout, each in self.tried.items()}

    def _bracket(self, budget: Fraction, top: Fraction) -> tuple[Fraction, Fraction | None]:
        """A budget that is too little, and a cost that is enough."""
        step, high = max(_FIRST_STEP, self.sizing.precision), self._meeting(budget)
        if high is None:
            while budget < top:
                low, budget = budget, min(top, budget * (1 + step))
                if (high := self._meeting(budget)) is not None:
                    return low, high
                step *= 2
            return budget, None
        while (cost := self._meeting(low := high * (1 - step))) is not None:
            high, step = cost, min(2 * step, Fraction(1, 2))
        return low, high

    def _meeting(self, budget: Fraction) -> Fraction | None:
        """The cost of a layout within the budget that meets the target, by hill-climbing splits."""
        if not (layouts := self.sizes.within(budget)):
            return None
        place = min(range(len(layouts)), key=lambda n: unlikeness(self.shape, layouts[n]))
        step, seen = max(1, len(layouts) // 10), {place}
        while not self._meets(layouts[place]):
            near = [n for n in (place + step, place - step) if 0 <= n < len(layouts)]
            other = next((n for n in near if n not in seen), None)
            if len(seen) >= self.sizing.splits or (other is None and step == 1):
                break
            if other is None:
                step //= 2
                continue
            seen.add(other)
            if self._merit(layouts[other]) > self._merit(layouts[place]):
                place = other
        if len(layouts) > 2:
            self.shape = layouts[place]
        return self.sizes.cost(layouts[place]) if self._meets(layouts[place]) else None

    def _merit(self, layout: Layout) -> tuple[bool, float]:
        return self._meets(layout), self.tried[layout].progress

    def _meets(self, layout: Layout) -> bool:
        sizing, target = self.sizing, self.runner.target
        if layout not in self.tried:
            point = sizing.guess._replace(layout=layout)
            trial = Trial(point, target.allowed_missed, sizing.factor)
            self.tried[layout] = attempt(self.runner, trial)
        score = self.tried[layout].score
        return score is not None and target.meets(score)
