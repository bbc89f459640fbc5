"""The same traffic under other seeds."""

from dataclasses import replace
from typing import Any

from msgspec import structs

from kvreplay.evaluate.judge import Judge, Score, missed_at
from kvreplay.executors.executor import Executor, values
from kvreplay.experiment.settings import Settings
from kvreplay.experiment.traffic import Traffic, read_source
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.plan.space import Point, Space
from kvreplay.search.plan.summary import SeedSpread
from kvreplay.search.plan.trials import TrialRunner
from kvreplay.trace.model import Trace
from kvreplay.trace.read.arrivals import has_drawn_starts
from kvreplay.trace.read.sources import STDIN

_MOST_SEEDS, _FEWEST_SEEDS, _SPREAD_REQUESTS = 8, 3, 150_000


class Draws:
    """Each is what `run` simulates with that `--seed`; if nothing is random, with `--resample`."""

    def __init__(self, source: Any, settings: Settings, progress: Progress) -> None:
        self._source, self._settings = source, settings
        self._trace = trace = read_source(source, settings, progress)
        replay, paths = settings.replay, source if isinstance(source, list | tuple) else [source]
        can_be_read_again = not any(
            isinstance(p, Trace) or (isinstance(p, str) and p == STDIN) for p in paths
        )
        self._reads_again = has_drawn_starts(trace) and can_be_read_again
        draws_more = bool(replay.sessions or replay.resample or replay.growth != 1)
        self.is_random = has_drawn_starts(trace) or draws_more
        self.resamples = not (self._reads_again or draws_more)
        self._made = [Traffic(trace, replay, settings.trace.seed)]

    def first(self, count: int) -> list[Traffic]:
        settings = self._settings
        replay = structs.replace(
            settings.replay, resample=settings.replay.resample or self.resamples
        )
        while len(self._made) < count:
            seed, trace = (settings.trace.seed + len(self._made)) % 2**63, self._trace
            if self._reads_again:
                reading = replace(settings, trace=structs.replace(settings.trace, seed=seed))
                trace = read_source(self._source, reading, ignore_progress)
            self._made.append(Traffic(trace, replay, seed))
        return self._made[:count]


def seed_spread(
    draws: Draws, seeds: int, space: Space, winner: Point, executor: Executor
) -> SeedSpread | None:
    """Over `seeds` if there are several; or else over a few, if the arrivals are random."""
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
        first_seed=space.asked.base.trace.seed,
        resampled=draws.resamples,
        slo_attainment=[float(1 - score.missed) for score in scores],
        meets_slo=[score.meets(missed_at(runner.serving.attainment)) for score in scores],
    )


def _score_of_draw(runner: TrialRunner, task: tuple[Point, int]) -> Score:
    point, draw = task
    judge = Judge(runner.draws[draw], runner.serving, runner.routers)
    return judge.score(judge.simulate(runner.spec(point, draw=draw)))
