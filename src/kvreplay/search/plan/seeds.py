"""The same traffic under other seeds."""

from dataclasses import replace
from typing import Any

from kvreplay.errors import DataError
from kvreplay.evaluate.judge import Judge
from kvreplay.executors.executor import Executor, values
from kvreplay.experiment.experiment import LoadSettings, nth_seed
from kvreplay.experiment.sources import ReadSource, read_source
from kvreplay.experiment.target import Score
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress
from kvreplay.search.plan.space import Point, Space
from kvreplay.search.plan.summary import SeedSpread
from kvreplay.search.plan.trials import TrialRunner
from kvreplay.trace.model import Trace
from kvreplay.trace.tools.starts import redraw

_MOST_SEEDS, _FEWEST_SEEDS, _SPREAD_REQUESTS = 8, 3, 150_000


class Draws:
    """The traffic that `run` simulates for each `--seed`; with `--resample` if none is random."""

    def __init__(self, source: Any, load: LoadSettings, progress: Progress) -> None:
        self._trace, self._load = read_source(source, load, progress), load
        self._trace.require_load()
        if self._trace.has_notice("all_at_once") and not load.reading.time_unit:
            raise DataError(
                "every request has the same time, so the trace shows no load to plan for. Give "
                "--rate or --concurrency or, if they really came at once, --time-unit ms"
            )
        # `run` takes a `Trace` as it is, whatever its seed.
        is_given = source.is_given if isinstance(source, ReadSource) else isinstance(source, Trace)
        self._redraws = self._trace.drawn_per_s is not None and not is_given
        draws_more = bool(load.sessions or load.resample or load.growth != 1)
        self.is_random = self._trace.has_notice("arrivals_made_up") or draws_more
        self.resamples = not (self._redraws or draws_more)
        self._made = [Traffic(self._trace, load)]

    def first(self, count: int) -> list[Traffic]:
        load = replace(self._load, resample=self._load.resample or self.resamples)
        while len(self._made) < count:
            seed = nth_seed(load.seed, len(self._made))
            trace = redraw(self._trace, seed) if self._redraws else self._trace
            self._made.append(Traffic(trace, replace(load, seed=seed)))
        return self._made[:count]


def seed_spread(
    draws: Draws, seeds: int, space: Space, winner: Point, executor: Executor
) -> SeedSpread | None:
    """The winner's attainment on `seeds` seeds or, if that is 1 and arrivals are random, a few."""
    if seeds == 1 and not draws.is_random:
        return None
    if seeds == 1:
        affordable = _SPREAD_REQUESTS // len(draws.first(1)[0].trace)
        seeds = min(_MOST_SEEDS, max(_FEWEST_SEEDS, affordable))
    runner = TrialRunner.of(space, draws.first(seeds))
    runner = replace(runner, specs=[runner.specs[winner.design]])  # less to send
    tasks = [(winner._replace(design=0), draw) for draw in range(seeds)]
    scores: list[Score] = values(executor, _score_of_draw, runner, tasks)
    return SeedSpread(
        first_seed=runner.draws[0].load.seed,
        resampled=draws.resamples,
        slo_attainment=[float(1 - score.missed) for score in scores],
        meets_slo=list(map(runner.target.meets, scores)),
    )


def _score_of_draw(runner: TrialRunner, task: tuple[Point, int]) -> Score:
    point, draw = task
    judge = Judge(runner.draws[draw], runner.target, runner.routers)
    return judge.score(judge.simulate(runner.spec(point, draw=draw)))
