"""Branch and bound over the space, in order of cost.

One more GPU can lower attainment, so nothing is inferred from a neighbour. A deployment is passed
over only if a bound, or its own run, shows more misses than could change the answer. What is
simulated depends only on cheaper and simpler deployments, never on which worker ended first.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from itertools import takewhile

from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.target import ALL, missed_at
from kvreplay.search.plan.search import FRONTIER_REACH, Answer, Factors, Found, Search, extended
from kvreplay.search.plan.sizes import A_LITTLE
from kvreplay.search.plan.space import Group, Point
from kvreplay.search.plan.summary import SearchCounts
from kvreplay.search.plan.trials import Trial


class ExhaustiveSearch(Search):
    def answer(self) -> Answer:
        space, floor = self.space, missed_at(self.floor)
        if self.is_hopeless():
            self._outcomes["pruned"] = len(space)  # finding the closest would take them all
            largest = {group: self._best_of_the_largest(group) for group in space.groups}
            return Answer(largest, [], self._counts())
        best: dict[Group, Found] = {}
        frontier: list[Found] = []
        winner = None
        for cost, points in space.levels():
            settled = {group for group, found in best.items() if self.meets(found)}
            on_frontier = winner is None or cost <= winner.cost * FRONTIER_REACH
            if len(settled) == len(space.groups) and not on_frontier:
                break
            for wave in self._waves(points, "Searching"):
                trials = []
                for point in wave:
                    group = self.space.group(point)
                    rival = frontier[-1] if group in settled else best.get(group)
                    if on_frontier or group not in settled:
                        most_missed = rival.score.missed - A_LITTLE if rival else floor
                        trials.append(Trial(point, most_missed))
                steady = sorted(each for each in self._try(trials) if not each.score.overloaded)
                best |= {
                    g: each
                    for each in steady[::-1]
                    if (g := self.space.group(each.point)) not in settled
                }
                frontier = extended(frontier, steady[0]) if steady else frontier
            if winner is None and frontier and self.meets(frontier[-1]):
                winner = frontier[-1]
        counts = self._counts()
        if winner is not None:
            frontier = [found for found in frontier if found.cost <= winner.cost * FRONTIER_REACH]
            frontier = [*self._frontier_below(frontier[0].cost), *frontier]
        best = {
            group: best.get(group) or self._best_of_the_largest(group) for group in space.groups
        }
        return Answer(best, frontier, counts)

    def cheapest(self, cases: list[Factors]) -> list[Found | None]:
        return [self._cheapest(factors) for factors in cases]

    @cached_property
    def _outcomes(self) -> Counter[str]:
        return Counter()

    def _cheapest(self, factors: Factors) -> Found | None:
        for _, points in self.space.levels():
            winner = None
            for wave in self._waves(points, "Allowing for the cost model's error"):
                most = winner.score.missed - A_LITTLE if winner else self.target.allowed_missed
                ended = self._try(Trial(point, most, factors(point.design)) for point in wave)
                winner = min(filter(self.meets, ended), default=winner)
            if winner is not None:
                return winner
        return None

    def _frontier_below(self, limit: Fraction) -> list[Found]:
        """The frontier under this cost, where all are overloaded or attain less than the floor."""
        frontier: list[Found] = []
        for _, points in takewhile(lambda level: level[0] < limit, self.space.levels()):
            for wave in self._waves(points, "Trying fewer GPUs"):
                most_missed = (frontier[-1].score.missed if frontier else ALL) - A_LITTLE
                if ended := self._try(Trial(point, most_missed) for point in wave):
                    frontier = extended(frontier, min(ended, key=lambda f: (f.score.missed, f)))
        return frontier

    def _waves(self, points: list[Point], stage: str) -> Iterator[list[Point]]:
        """One cost's deployments by kind. The simpler kind wins a tie."""
        space, designs = self.space, self.space.designs
        self.progress(stage, space.gpus(points[0]) / space.most_gpus)
        return ([p for p in points if designs[p.design].kind == k] for k in space.asked.kinds)

    def _try(self, wave: Iterable[Trial]) -> list[Found]:
        """Run the trials that no bound rules out, and return those within their allowed misses."""
        hopeful = []
        for point, most_missed, factor in wave:
            if self.bound(point.design, factor).least_missed(point.layout) <= most_missed:
                hopeful.append(Trial(point, most_missed, factor))
            else:
                self._outcomes["pruned"] += 1
        attempts = self.attempts(hopeful)
        self._outcomes.update("simulated" if each.score else "stopped_early" for each in attempts)
        return self.found(zip((trial.point for trial in hopeful), attempts, strict=True))

    def _best_of_the_largest(self, group: Group) -> Found:
        """A deployment to show for a group far from the target. PD pools get half the GPUs each."""
        points = []
        for number, design in enumerate(self.space.designs):
            if design.group == group:
                gpus = design.sizes.gpus
                layout = design.sizes.largest_like(Layout(gpus[-1], gpus[0]))
                points.append(Point(number, layout, design.routers[0]))
        return self.leader(self.in_full(points))

    def _counts(self) -> SearchCounts:
        size, seen = len(self.space), self._outcomes
        return SearchCounts(
            deployments=size,
            simulated=seen["simulated"],
            stopped_early=seen["stopped_early"],
            pruned=seen["pruned"],
            dearer=size - seen.total(),
        )
