"""A search that takes more GPUs to do no worse, and then checks the answer's neighbours.

In each group it sizes the design that the estimate likes best. Other routers and designs then need
only be tried just under that cost, where most fail early. A long trace has all this done on a
sample, and its finalists sized again on the whole. What is tried never depends on the workers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import islice, takewhile
from typing import TypeVar

from kvreplay.evaluate.idle import IdleReplicas
from kvreplay.evaluate.peak import sample_rows
from kvreplay.executors.executor import Executor, values
from kvreplay.experiment.target import ALL
from kvreplay.progress import Progress
from kvreplay.search.plan.estimate import Estimator
from kvreplay.search.plan.search import FRONTIER_REACH, Answer, Factors, Found, Search, extended
from kvreplay.search.plan.sizes import A_LITTLE, unlikeness
from kvreplay.search.plan.sizing import Sizing, least_size
from kvreplay.search.plan.space import Group, Point, Space
from kvreplay.search.plan.summary import SearchCounts
from kvreplay.search.plan.trials import Attempt, Trial, TrialRunner

NEIGHBOUR_REQUESTS = 300_000  # the effort that checks may take, with each run counted as...
_RUN_REQUESTS = 200  # ...so many more than it has
_SAMPLED_FROM, _SAMPLE = 25_000, 5_000  # requests
_RIVALS = 5  # designs that challenge the first in a group near the lead
_RIVAL_ROUTERS = 3  # each with so many: the best router for one design need not be another's
_SIBLINGS = 2  # and those that then challenge the best in each of its pools
_NEAR = Fraction(13, 10)  # times the lead's cost
_FINE, _COARSE = Fraction(1, 100), Fraction(1, 20)
_FRONTIER_TENTHS = (8, 12, 6, 15, 9, 11, 4, 7, 5, 3, 2, 1, 14)  # of the winner's cost


T = TypeVar("T")


class _Bench:
    """One runner, and what has been tried on it."""

    def __init__(self, runner: TrialRunner) -> None:
        self.runner = runner
        self.tried: dict[Point, Attempt] = {}

    def note(self, attempts: Iterable[tuple[Point, Attempt]]) -> None:
        for point, each in attempts:
            if each.score or point not in self.tried:
                self.tried[point] = each


class GuidedSearch(Search):
    def __init__(
        self, space: Space, runner: TrialRunner, executor: Executor, progress: Progress
    ) -> None:
        super().__init__(space, runner, executor, progress)
        self._whole = _Bench(runner)
        effort = (len(self.traffic.trace) + _RUN_REQUESTS) * len(runner.draws)
        self._checks = NEIGHBOUR_REQUESTS // effort
        estimator = Estimator(self.traffic, runner.target, runner.headroom)
        self._guesses = ranked_designs(space, estimator)

    def answer(self) -> Answer:
        whole, groups = self._whole, self.space.groups
        if self.is_hopeless():
            size = len(self.space)
            counts = SearchCounts(deployments=size, pruned=size, method="guided")
            return Answer(self._closest(), [], counts)
        bench = self._sample() if self.requests > _SAMPLED_FROM else whole
        self._screen(bench)
        if bench is not whole:
            self.progress("Sizing the finalists on the whole trace", 0.5)
            finalists = {group: self._leading(bench, group) for group in groups}
            sizings = [
                self._sizing(whole, p, self._is_near(bench, g)) for g, p in finalists.items()
            ]
            self._size(whole, sizings)
        self.progress("Checking the neighbours", 0.7)
        for family in dict.fromkeys(group.family for group in groups):
            self._check_neighbours([group for group in groups if group.family == family])
        frontier, best = self._frontier(), self._closest()
        ended = sum(each.score is not None for each in whole.tried.values())
        counts = SearchCounts(
            deployments=(size := len(self.space)),
            simulated=ended,
            stopped_early=len(whole.tried) - ended,
            passed_over=size - len(whole.tried),
            sampled=0 if bench is whole else len(bench.tried),
            method="guided",
        )
        return Answer(best, frontier, counts)

    def cheapest(self, cases: list[Factors]) -> list[Found | None]:
        """Resize the leading designs, and then those whose smaller error may put them ahead.

        If none will do at any size, each group's likeliest others are tried.
        """
        whole, groups = self._whole, self.space.groups
        leading = sorted((self._leading(whole, group) for group in groups), key=self.space.cost)
        near = [p for p in leading if self._is_near(whole, self.space.group(p))]
        first = near[: 2 if self._checks > 8 else 1]
        others = [
            each._replace(router=point.router)
            for point in leading
            for each in self._guesses[self.space.group(point)][:_RIVALS]
            if each.design != point.design
        ]
        meeting: list[list[Found]] = [[] for _ in cases]

        def may_lead(case: int, point: Point) -> bool:
            cost = self.space.cost(point) * cases[case](point.design)
            return all(cost < found.cost for found in meeting[case])

        for wave in (first, [point for point in leading if point not in first], others):
            tasks = [
                (n, point)
                for n, found in enumerate(meeting)
                for point in wave
                if may_lead(n, point) and not (found and wave is others)
            ]
            sizings = [
                self._sizing(whole, point, self._checks > 8)._replace(factor=cases[n](point.design))
                for n, point in tasks
            ]
            tried = values(self.executor, least_size, self.runner, sizings)
            for (n, _), attempts in zip(tasks, tried, strict=True):
                meeting[n] += filter(self.meets, self.found(attempts.items()))
        return [self.leader(found) if found else None for found in meeting]

    def _screen(self, bench: _Bench) -> None:
        groups = self.space.groups
        self.progress("Sizing the likeliest designs", 0.1)
        self._size(bench, [self._sizing(bench, self._guesses[g][0], True) for g in groups])

        self.progress("Trying other routers", 0.2)
        first = [self._leading(bench, group) for group in groups]
        self._challenge(bench, [each for point in first for each in self._rerouted(point)])

        self.progress("Trying other designs", 0.3)
        rivals = []
        for group in groups:
            is_near, ranked = self._is_near(bench, group), self._routers_by_merit(bench, group)
            for each in self._guesses[group][1 : 1 + (_RIVALS if is_near else 2)]:
                own = [n for n in ranked if n in self.space.designs[each.design].routers]
                routers = own[: _RIVAL_ROUTERS if is_near else 1] or [each.router]
                rivals += [each._replace(router=router) for router in routers]
        self._challenge(bench, rivals)

        self.progress("Trying other replicas in one pool", 0.35)
        near = [self._leading(bench, group) for group in groups if self._is_near(bench, group)]
        self._challenge(bench, [each for point in near for each in self._siblings(bench, point)])

        self.progress("Trying caches and routers again", 0.4)
        rivals = []
        for group, before in zip(groups, first, strict=True):
            rivals += self._variants(point := self._leading(bench, group))
            if point.design != before.design and self._is_near(bench, group):
                rivals += self._rerouted(point)
        self._challenge(bench, rivals)

    def _rerouted(self, point: Point) -> list[Point]:
        routers = self.space.designs[point.design].routers
        return [point._replace(router=each) for each in routers if each != point.router]

    def _routers_by_merit(self, bench: _Bench, group: Group) -> list[int]:
        """The leader's router, and then the others by how far their runs got."""
        own = [point for point in bench.tried if self.space.group(point) == group]
        own.sort(key=lambda point: -bench.tried[point].progress)
        return list(dict.fromkeys(point.router for point in (self._leading(bench, group), *own)))

    def _leading(self, bench: _Bench, group: Group) -> Point:
        """The group's best point or, if none meets the SLO, the one whose run got furthest."""
        own = [point for point in bench.tried if self.space.group(point) == group]
        furthest = max(own, key=lambda p: bench.tried[p].progress, default=self._guesses[group][0])
        return self._best(bench, [group]) or furthest

    def _siblings(self, bench: _Bench, point: Point) -> Iterator[Point]:
        """The likeliest untried designs that keep one PD pool, and give the other its GPUs."""
        designs, (prefill, decode, _) = self.space.designs, point.layout
        own, tried = designs[point.design], {each.design for each in bench.tried}
        fresh = [each.design for each in self._guesses[own.group] if each.design not in tried]
        for pool, kept in enumerate(own.replicas if decode else ()):
            alike = [n for n in fresh if designs[n].replicas[pool].cost is kept.cost]
            for number in alike[:_SIBLINGS]:
                before, after = own.sizes.gpus, designs[number].sizes.gpus
                layout = designs[number].sizes.smallest._replace(
                    prefill=-(-prefill * before[0] // after[0]),
                    decode=-(-decode * before[1] // after[1]),
                )
                yield Point(number, layout, point.router)

    def _variants(self, point: Point) -> Iterator[Point]:
        """The same replicas under another kind of PD, or with other caches."""
        own = self.space.designs[point.design]
        for number, design in enumerate(self.space.designs):
            if number != point.design and design.shape == own.shape:
                layout = point.layout._replace(conditional=design.sizes.smallest.conditional)
                yield point._replace(design=number, layout=layout)

    def _challenge(self, bench: _Bench, points: list[Point]) -> None:
        """Size each point, looking only at costs below the best of its group."""
        sizings = []
        for point in points:
            group = self.space.group(point)
            best, sizing = self._best(bench, [group]), self._sizing(bench, point, True)
            below = self.space.cost(best) if best else sizing.sizes.most_cost + A_LITTLE
            sizings.append(sizing._replace(below=below, splits=3))
        self._size(bench, sizings)

    def _sizing(self, bench: _Bench, guess: Point, is_fine: bool) -> Sizing:
        precision = _FINE if is_fine and bench is self._whole else 3 * _FINE if is_fine else _COARSE
        design = self.space.designs[guess.design]
        if guess.router not in design.routers:
            guess = guess._replace(router=design.routers[0])
        return Sizing(guess, design.sizes, precision, splits=4 if is_fine else 2)

    def _size(self, bench: _Bench, sizings: list[Sizing]) -> None:
        for attempts in values(self.executor, least_size, bench.runner, sizings):
            bench.note((self._plainest(point), each) for point, each in attempts.items())

    def _plainest(self, point: Point) -> Point:
        routers = self.space.routers(self.space.designs[point.design], point.layout.prefill)
        return point if point.router in routers else point._replace(router=routers[0])

    def _ended(self, bench: _Bench, groups: list[Group]) -> list[Found]:
        group = self.space.group
        return self.found(pair for pair in bench.tried.items() if group(pair[0]) in groups)

    def _best(self, bench: _Bench, groups: list[Group]) -> Point | None:
        """The cheapest point in these groups that is known to meet the SLO."""
        meeting = [f for f in self._ended(bench, groups) if bench.runner.target.meets(f.score)]
        return min(meeting).point if meeting else None

    def _is_near(self, bench: _Bench, group: Group) -> bool:
        own, lead = self._best(bench, [group]), self._best(bench, self.space.groups)
        return lead is None or bool(own and self.space.cost(own) <= _NEAR * self.space.cost(lead))

    def _sample(self) -> _Bench:
        """A bench on the trace's peak. Its target allows for its share of hopeless requests."""
        traffic, first = self.traffic, next(iter(self._guesses.values()))[0]
        lead_in, rows = sample_rows(traffic, _SAMPLE)
        scenario = self.space.designs[first.design].scenario
        hopeless = IdleReplicas(traffic).misses(scenario, first.layout).any
        more = Fraction(int(hopeless[rows].sum()), len(rows))
        more -= min(Fraction(traffic.total(hopeless), self.requests), self.target.allowed_missed)
        target = replace(self.target, allowed_missed=self.target.allowed_missed + more)
        return _Bench(replace(self.runner, draws=[traffic.part(lead_in, rows)], target=target))

    def _check_neighbours(self, groups: list[Group]) -> None:
        """Try the best point's neighbours while the effort allows. A small space is covered."""
        whole, left = self._whole, max(4, self._checks // 2)
        while left > 0:
            best = self._best(whole, groups)
            fresh = (p for p in _distinct(self._neighbours(best, groups)) if p not in whole.tried)
            if not (points := list(islice(fresh, min(left, max(8, self._checks // 8))))):
                return
            left -= len(points)
            attempts = self.attempts([Trial(point, self.target.allowed_missed) for point in points])
            whole.note(zip(points, attempts, strict=True))

    def _neighbours(self, best: Point | None, groups: list[Group]) -> Iterator[Point]:
        """Cheaper points, the likeliest to meet the SLO first, and then those of equal cost."""
        space, limit = self.space, best and self.space.cost(best)
        guesses = [each for group in groups for each in self._guesses[group]]
        guesses += [twin for guess in guesses for twin in self._variants(guess)]
        for guess in [best, *guesses] if best else guesses:
            sizes = space.designs[guess.design].sizes
            layouts = sizes.within(limit - A_LITTLE if limit else sizes.most_cost)
            for layout in sorted(layouts, key=lambda each: unlikeness(guess.layout, each))[:3]:
                yield self._plainest(Point(guess.design, layout, best.router if best else 0))
        levels = takewhile(lambda level: not limit or level[0] <= limit, space.levels())
        nearest = list(islice(levels, 64))  # more than that is no neighbourhood
        for _, points in [*nearest[-2::-1], *nearest[-1:]] if len(nearest) < 64 else ():
            for point in points:
                if space.group(point) in groups:
                    least = self.bound(point.design, 1.0).least_missed(point.layout)
                    yield from [point] if least <= self.target.allowed_missed else ()

    def _frontier(self) -> list[Found]:
        """The frontier of all finished runs, after running more sizes of the winner's design."""
        whole, groups = self._whole, self.space.groups
        if (winner := self._best(whole, groups)) is None:
            self._closest()
        else:
            self.progress("Trying fewer and more GPUs", 0.8)
            sizes, cost = self.space.designs[winner.design].sizes, self.space.cost(winner)
            tenths = _FRONTIER_TENTHS[: max(2, self._checks // 4)]
            layouts = filter(None, (sizes.like(winner.layout, cost * n / 10) for n in tenths))
            self._run_to_the_end(self._plainest(winner._replace(layout=each)) for each in layouts)
        lead, frontier = self.leader(ended := self._ended(whole, groups)), list[Found]()
        for each in sorted(ended, key=lambda f: (f.cost, f.score.missed, f is not lead, f)):
            is_known_to_keep_up = not each.score.overloaded or (winner and each.cost < lead.cost)
            is_in_reach = not winner or each.cost <= lead.cost * FRONTIER_REACH
            if is_known_to_keep_up and is_in_reach and each.score.missed < ALL:
                frontier = extended(frontier, each)
        return frontier

    def _closest(self) -> dict[Group, Found]:
        """Each group's best. One that never meets the SLO first runs its likeliest at full size."""
        whole, points = self._whole, []
        for group in self.space.groups:
            if self._best(whole, [group]) is None:
                for guess in self._guesses[group][: min(8, 1 + self._checks // 16)]:
                    sizes = self.space.designs[guess.design].sizes
                    points.append(guess._replace(layout=sizes.largest_like(guess.layout)))
        self._run_to_the_end(points)
        return {group: self.leader(self._ended(whole, [group])) for group in self.space.groups}

    def _run_to_the_end(self, points: Iterable[Point]) -> None:
        tried = self._whole.tried
        fresh = [p for p in _distinct(points) if p not in tried or tried[p].score is None]
        self._whole.note(zip(fresh, self.attempts([Trial(p, ALL) for p in fresh]), strict=True))


def ranked_designs(space: Space, estimator: Estimator) -> dict[Group, list[Point]]:
    """Each group's designs at estimated sizes, the likeliest first, one for each `shape`.

    The estimate is least sure between kinds of attention, so the best of each kind comes early.
    """
    needs = [estimator.need(design) for design in space.designs]
    allowed = 1 - space.asked.base.experiment.target.attainment
    ranked = {}
    for group in space.groups:
        own = [number for number, design in enumerate(space.designs) if design.group == group]
        bearable = max(allowed, min(needs[number].hopeless for number in own))
        cost = {n: space.designs[n].sizes.cost(needs[n].layout) for n in own}
        by_replicas: dict[int, int] = {}
        for number in sorted(own, key=lambda n: (max(bearable, needs[n].hopeless), cost[n])):
            by_replicas.setdefault(space.designs[number].shape, number)
        by_attention: dict[object, int] = {}
        for number in by_replicas.values():
            pools = [replica.deployment for replica in space.designs[number].replicas]
            if needs[number].hopeless <= bearable:
                by_attention.setdefault(tuple(d.sharding.attention_dp for d in pools), number)
        order = _distinct([*by_attention.values(), *by_replicas.values()])
        ranked[group] = [Point(n, needs[n].layout, space.designs[n].routers[0]) for n in order]
    return ranked


def _distinct(values: Iterable[T]) -> Iterator[T]:
    seen: set[T] = set()
    for value in values:
        if value not in seen:
            seen.add(value)
            yield value
