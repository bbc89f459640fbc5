"""Simulations of one trace on many deployments: the part of a plan that workers run."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from kvreplay.evaluate.judge import Judge, missed_at_worst
from kvreplay.evaluate.peak import peak_rows
from kvreplay.evaluate.stretch import scaled
from kvreplay.experiment.experiment import nth_seed
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.nodes import Nodes
from kvreplay.experiment.target import ALL, Score, Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.plugins.interfaces import Router
from kvreplay.plugins.loading import Plugin
from kvreplay.search.plan.space import Point, Space
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.fleet.options import Failure
from kvreplay.serving.spec import ClusterSpec


class Trial(NamedTuple):
    point: Point
    most_missed: Fraction  # stop as soon as a larger share of some group has missed the SLO
    factor: float = 1.0


class Attempt(NamedTuple):
    score: Score | None  # the worst of its runs; None if one was stopped early
    missed_overall: Fraction  # of the worst class, in the run that `run` repeats
    progress: float  # how far it got: the runs that ended, and the share of the stopped one


@dataclass
class TrialRunner:
    """A trial is a run on each draw of the traffic, with all that a plan must survive."""

    draws: list[Traffic]  # the first is that of --seed, and each other that of the next seed
    target: Target
    specs: list[ClusterSpec]  # by design
    routers: tuple[str | Plugin[Router], ...]
    spare: int = 0
    headroom: float = 1.0
    nodes: list[Nodes] | None = None  # by design, where a spare is a node

    @classmethod
    def of(cls, space: Space, draws: list[Traffic]) -> "TrialRunner":
        specs = [design.spec for design in space.designs]
        nodes = [whole for design in space.designs if (whole := design.sizes.whole)] or None
        target = space.asked.base.experiment.target
        return cls(draws, target, specs, space.asked.routers, nodes=nodes)

    def spec(self, point: Point, factor: float = 1.0, draw: int = 0) -> ClusterSpec:
        spec = scaled(self.specs[point.design], factor)
        pools = zip(spec.pools, point.layout.counts, strict=True)
        return spec._replace(
            pools=tuple(pool._replace(replicas=count) for pool, count in pools),
            router=self.routers[point.router],
            seed=nth_seed(spec.seed, draw),
        )

    def runs(self, trial: Trial) -> Iterator[tuple[Judge, ClusterSpec]]:
        """Each run of a trial. The last has no failure or headroom, and is what `run` repeats."""
        for draw, (judge, peak_s) in reversed(list(enumerate(self._strained))):
            spec = self.spec(trial.point, trial.factor, draw)
            for replicas in self.losses(trial.point):
                lost = tuple(Failure(peak_s, each, None) for each in replicas)
                yield judge, spec._replace(failures=lost)
        if self.spare or self.headroom > 1:
            yield self.plain, self.spec(trial.point, trial.factor)

    def losses(self, point: Point) -> list[tuple[int, ...]]:
        """The replicas that fail together, for each pool."""
        layout, pools = point.layout, _replicas_by_pool(point.layout)
        if self.nodes is None:
            lost = [tuple(each[: self.spare]) for each in pools]
        else:
            nodes = self.nodes[point.design]
            lost = [tuple(nodes.lost_with(layout, n, self.spare)) for n in range(len(pools))]
        return list(dict.fromkeys(lost))

    def loses_a_pool(self, point: Point) -> bool:
        pools = _replicas_by_pool(point.layout)
        return any({*pool} <= {*lost} for lost in self.losses(point) for pool in pools)

    @cached_property
    def plain(self) -> Judge:
        return Judge(self.draws[0], self.target, self.routers)

    @cached_property
    def _strained(self) -> list[tuple[Judge, float]]:
        """Each draw's judge at the headroom, and when spares fail. Later requests alone count."""
        found = []
        for traffic in (each.times(self.headroom) for each in self.draws):
            first = peak_rows(traffic).start if self.spare and not traffic.load.clients else 0
            judge = Judge(traffic, self.target, self.routers, first)
            found.append((judge, int(judge.workload.arrival[first]) / TICKS_PER_S))
        return found


def _replicas_by_pool(layout: Layout) -> list[range]:
    ends = [0, *accumulate(layout.counts)]
    return [range(*pair) for pair in pairwise(ends)]


def attempt(runner: TrialRunner, trial: Trial) -> Attempt:
    scores: list[Score] = []
    for judge, spec in runner.runs(trial):
        run = judge.simulate(spec, trial.most_missed)
        if run.gave_up or (score := judge.score(run)).missed > trial.most_missed:
            return Attempt(None, ALL, len(scores) + float(run.sent.mean()))
        scores.append(score)
    worst = scores[-1]._replace(
        overloaded=any(each.overloaded for each in scores),
        missed=max(each.missed for each in scores),
    )
    if runner.loses_a_pool(trial.point):
        worst = worst._replace(missed=ALL)
    overall = missed_at_worst(judge.traffic, judge.target, run, judge.first, by_window=False)
    return Attempt(worst if worst.missed <= trial.most_missed else None, overall, len(scores))
