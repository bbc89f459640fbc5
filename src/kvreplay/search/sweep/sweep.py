"""Every trace of a sweep file at every point of its grid."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from kvreplay.errors import KvreplayError, UsageError
from kvreplay.evaluate.run import Evaluation
from kvreplay.executors.executor import Call, Executor
from kvreplay.executors.options import ExecutorOptions, open_executor
from kvreplay.experiment.command import command_line
from kvreplay.experiment.experiment import Experiment, nth_seed
from kvreplay.experiment.models import ModelPart, reading_of
from kvreplay.experiment.sources import ReadSource
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.sweep.best import recommendations
from kvreplay.search.sweep.file import read_sweep_file, study_of
from kvreplay.search.sweep.grid import Settled, SweepGrid, common_experiment, grid_of
from kvreplay.search.sweep.repeats import over_seeds, with_differences
from kvreplay.search.sweep.store import (
    PointStore,
    code_digests,
    joined_key,
    point_key,
    trace_digest,
)
from kvreplay.search.sweep.summary import SweepRow, SweepSummary
from kvreplay.search.sweep.task import Task, TaskPart, run_point
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.pipeline import load_trace
from kvreplay.version import VERSION
from kvreplay.words.notices import Notice, notice, restored, worded

_MOST_WARNINGS = 5  # of each kind; the table has them all


def run_sweep(
    file: Path | Mapping[str, Any],
    out: Path | None,
    options: ExecutorOptions,
    as_result: Callable[[Evaluation], object],
    progress: Progress = ignore_progress,
) -> tuple[SweepSummary, int]:
    """The summary, and how many points an earlier sweep had saved. Metrics see `as_result`."""
    grid = grid_of(read_sweep_file(file) if isinstance(file, Path) else study_of(file), as_result)
    with closing(open_executor(options)) as executor:
        runner = _Runner(grid, PointStore(out and out / "points"), progress)
        runner.run(executor)
    rows = [row for point in range(len(grid)) for row in runner.mean_rows(point)]
    seed_rows = [row for key in sorted(runner.rows) for row in runner.rows[key]]
    advised = recommendations(rows, grid)
    doubts = (each.about(", ".join(names)) for each, names in runner.doubted.items())
    summary = SweepSummary(
        version=VERSION,
        sources=[source.name for source in grid.sources],
        settings=grid.fixed,
        grid=grid.axes,
        command=command_line("sweep", [str(file)], {"out": out}) if isinstance(file, Path) else "",
        **worded([*doubts, *_notices(rows, len(grid))]),
        sentence=advised.sentence,
        runs=grid.command,
        ranked_by=advised.ranked_by,
        recommendations=advised.each,
        points=len(grid),
        failed=sum(row.error is not None for row in rows),
        seeds=grid.seeds,
        rows=rows,
        baseline=grid.baseline,
        seed_rows=seed_rows if grid.seeds > 1 else [],
        best_point=advised.each[0].point if len(advised.each) == 1 else None,
    )
    return summary, runner.reused // grid.seeds


class _Runner:
    def __init__(self, grid: SweepGrid, store: PointStore, progress: Progress) -> None:
        self.grid = grid
        self.store = store
        self.progress = progress
        self.rows: dict[tuple[int, int], list[SweepRow]] = {}  # by point and repeat
        self.doubted: dict[Notice, dict[str, None]] = defaultdict(dict)  # the traces, in order
        self.reused = 0

    def run(self, executor: Executor) -> None:
        for task, rows, error in executor.map(run_point, self._calls()):
            if error is None:
                self.store.save(task.key, rows)
                self._record(task.point, task.repeat, rows)
            else:  # not saved: the cause, such as a lost worker, may be gone next time
                is_ours = isinstance(error, KvreplayError)
                why = str(error) if is_ours else f"internal error: {error!r}"
                self._record(task.point, task.repeat, _failed(why))

    def mean_rows(self, point: int) -> list[SweepRow]:
        rows, baseline = over_seeds(self._repeats(point)), self.grid.baseline_of(point)
        if baseline == point:
            return rows
        return [with_differences(r, self._repeats(point), self._repeats(baseline)) for r in rows]

    def _repeats(self, point: int) -> list[list[SweepRow]]:
        return [self.rows[point, repeat] for repeat in range(self.grid.seeds)]

    def _calls(self) -> Iterator[Call]:
        """A trace is read when its turn comes, while the workers finish the one before."""
        by_reading: dict[TraceOptions, list[int]] = defaultdict(list)
        count = len(self.grid.setups)
        for number, setup in enumerate(self.grid.setups):
            if isinstance(setup.settled, UsageError):
                for point in range(number, len(self.grid), count):
                    self._fail(point, str(setup.settled))
            else:
                by_reading[reading_of(setup.options)].append(number)
        for source in range(len(self.grid.sources)):
            for reading, setups in by_reading.items():
                yield from self._trace_calls(source, reading, setups)

    def _trace_calls(self, source: int, reading: TraceOptions, setups: list[int]) -> Iterator[Call]:
        name, given_trace = self.grid.sources[source]
        first_point = source * len(self.grid.setups)
        try:
            trace = load_trace(given_trace, reading, lambda *_: self._show(f"Reading {name}"))
        except KvreplayError as error:
            for number in setups:
                self._fail(first_point + number, str(error))
            return
        doubts = [each for each in trace.doubts if each.code != "several_models"]
        for each in doubts:
            self.doubted[each][name] = None
        # Other notices hold paths and change no figure, so they stay out of the digest.
        needed = ("assumed", "unknown") if self.grid.command == "plan" else ()
        kept = [e for e in trace.notices if e.code == "several_models" or e.group in needed]
        trace = replace(trace, notices=tuple(kept))
        digest, read = trace_digest(trace), ReadSource(trace, [], is_given=True)
        for number in setups:
            try:
                parts = self.grid.parts(self.grid.setups[number], read)
            except KvreplayError as error:
                self._fail(first_point + number, str(error))
                continue
            for repeat in range(self.grid.seeds):
                task = self._task(first_point + number, repeat, digest, parts)
                if (rows := self.store.load(task.key)) is None:
                    yield Call(trace, task)
                else:
                    self.reused += 1
                    self._record(task.point, repeat, rows)

    def _task(self, point: int, repeat: int, digest: str, parts: list[ModelPart[Settled]]) -> Task:
        setup, metrics = self.grid.setups[point % len(self.grid.setups)], self.grid.metrics
        own, keys = [], []
        for name, source, settled in parts:
            if isinstance(settled, Experiment):
                resample = settled.load.resample or self.grid.seeds > 1
                seed = nth_seed(settled.load.reading.seed, repeat)
                load = replace(settled.load, seed=seed, resample=resample)
                settled = replace(settled, load=load)
            code = setup.code or code_digests(common_experiment(settled), metrics.functions)
            keys.append(point_key(f"{digest} {source.models}", settled, code, metrics.functions))
            own.append(TaskPart(name, source.models, settled))
        return Task(point, repeat, joined_key(keys), own, metrics)

    def _record(self, point: int, repeat: int, rows: list[SweepRow]) -> None:
        source, setup = divmod(point, len(self.grid.setups))
        values, options, *_ = self.grid.setups[setup]
        place: dict[str, Any] = {"trace": self.grid.sources[source].name, "options": values}
        if self.grid.seeds > 1 and not isinstance(self.grid.setups[setup].settled, UsageError):
            place["seed"] = nth_seed(reading_of(options).seed, repeat)
        self.rows[point, repeat] = [structs.replace(row, point=point, **place) for row in rows]
        self._show("Sweeping")

    def _fail(self, point: int, why: str) -> None:
        for repeat in range(self.grid.seeds):
            self._record(point, repeat, _failed(why))

    def _show(self, stage: str) -> None:
        self.progress(stage, len(self.rows) / (len(self.grid) * self.grid.seeds))


def _failed(why: str) -> list[SweepRow]:
    return [SweepRow(point=0, trace="", options={}, error=why)]


def _notices(rows: list[SweepRow], points: int) -> Iterator[Notice]:
    by_point = {row.point: row for row in rows}.values()
    errors = Counter(row.error for row in by_point if row.error)
    for why, count in errors.most_common(_MOST_WARNINGS):
        yield notice("points_failed", count=count, points=points, why=why)
    if len(errors) > _MOST_WARNINGS:
        yield notice("more_in_table", count=len(errors) - _MOST_WARNINGS, column="error")
    warnings = Counter(each for _, each in {(r.point, n): None for r in rows for n in r.notices})
    for each, count in warnings.most_common(_MOST_WARNINGS):
        yield restored(each).about(f"{count:,} of {points:,} points warned")
    if len(warnings) > _MOST_WARNINGS:
        yield notice("more_in_table", count=len(warnings) - _MOST_WARNINGS, column="warnings")
