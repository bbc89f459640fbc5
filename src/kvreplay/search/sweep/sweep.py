"""Every trace of a sweep file at every point of its grid."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from msgspec import structs

from kvreplay.config.options import known_options
from kvreplay.errors import KvreplayError, UsageError
from kvreplay.evaluate.analysis import Analysis
from kvreplay.executors.executor import Call, Executor
from kvreplay.executors.options import ExecutorOptions, open_executor
from kvreplay.experiment.command import command_line
from kvreplay.experiment.settings import Settings
from kvreplay.files.saved import TABLE
from kvreplay.library.keywords import SweepKeywords
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.sweep.best import best_point
from kvreplay.search.sweep.file import read_sweep_file, study_of
from kvreplay.search.sweep.grid import SweepGrid, grid_of
from kvreplay.search.sweep.repeats import over_seeds
from kvreplay.search.sweep.store import PointStore, point_key, trace_digest
from kvreplay.search.sweep.summary import BETWEEN_WARNINGS, SweepRow, SweepSummary, tidy_table
from kvreplay.search.sweep.task import Task, run_point
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.pipeline import load
from kvreplay.version import VERSION

if TYPE_CHECKING:
    import polars as pl

_MOST_WARNINGS = 5  # of each kind; the table has them all


class Sweep(Analysis[SweepSummary]):
    """What `kvreplay.sweep` returns."""

    def __init__(self, summary: SweepSummary, reused: int) -> None:
        self.summary = summary
        self.reused = reused  # points that an earlier sweep had saved

    def __repr__(self) -> str:
        return f"<Sweep: {self.summary.points:,} points, {self.summary.failed:,} failed>"

    @property
    def command(self) -> str:
        return self.summary.command

    def saved_tables(self, progress: Progress = ignore_progress) -> "dict[str, pl.DataFrame]":
        return {TABLE: self.table}

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each layout of each point."""

        return tidy_table(self.summary)


def sweep(
    file: str | os.PathLike[str] | Mapping[str, Any],
    resume: str | os.PathLike[str] | None = None,
    **options: Unpack[SweepKeywords],
) -> Sweep:
    """Run a sweep file. A point that fails has its reason in the table, and raises nothing.

    In place of the file, a dict may have its keys: `traces`, `options`, `grid` and `seeds`. There
    a trace or a value is anything that `run` takes, and a dict in place of a list gives labels.
    Finished points are kept under the folder `resume`, as under `--out`, and are not run again.
    The options are `workers` and `dask`.
    """
    known = known_options(options, ExecutorOptions)
    is_given = isinstance(file, str | os.PathLike | Mapping)
    if not (is_given and isinstance(resume or "", str | os.PathLike)):
        raise UsageError(
            "sweep takes the path of a sweep file or a dict, and a folder to resume in"
        )
    given = file if isinstance(file, Mapping) else Path(file)
    return sweep_with(given, None if resume is None else Path(resume), ExecutorOptions.take(known))


def sweep_with(
    file: Path | Mapping[str, Any],
    out: Path | None,
    options: ExecutorOptions,
    progress: Progress = ignore_progress,
) -> Sweep:
    grid = grid_of(read_sweep_file(file) if isinstance(file, Path) else study_of(file))
    with closing(open_executor(options)) as executor:
        runner = _Runner(grid, PointStore(out and out / "points"), progress)
        runner.run(executor)
    rows = [row for point in range(len(grid)) for row in runner.mean_rows(point)]
    best, sentence = best_point(rows, grid)
    summary = SweepSummary(
        version=VERSION,
        sources=[source.name for source in grid.sources],
        settings=grid.fixed,
        grid=grid.axes,
        command=command_line("sweep", [str(file)], {"out": out}) if isinstance(file, Path) else "",
        warnings=[*runner.trace_warnings, *_warnings(rows, len(grid))],
        sentence=sentence,
        points=len(grid),
        failed=sum(row.error is not None for row in rows),
        seeds=grid.seeds,
        rows=rows,
        best_point=best.point if best else None,
    )
    return Sweep(summary, runner.reused // grid.seeds)


class _Runner:
    def __init__(self, grid: SweepGrid, store: PointStore, progress: Progress) -> None:
        self.grid = grid
        self.store = store
        self.progress = progress
        self.rows: dict[tuple[int, int], list[SweepRow]] = {}  # by point and repeat
        self.trace_warnings: dict[str, None] = {}  # a set, in order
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
        return over_seeds([self.rows[point, repeat] for repeat in range(self.grid.seeds)])

    def _calls(self) -> Iterator[Call]:
        """A trace is read when its turn comes, while the workers finish the one before."""
        by_reading: dict[TraceOptions, list[tuple[int, Settings]]] = defaultdict(list)
        count = len(self.grid.setups)
        for number, setup in enumerate(self.grid.setups):
            if setup.settings is not None:
                by_reading[setup.settings.trace].append((number, setup.settings))
            else:
                for point in range(number, len(self.grid), count):
                    self._fail(point, str(setup.error))
        for source in range(len(self.grid.sources)):
            for reading, setups in by_reading.items():
                yield from self._trace_calls(source, reading, setups)

    def _trace_calls(
        self, source: int, reading: TraceOptions, setups: list[tuple[int, Settings]]
    ) -> Iterator[Call]:
        name, given_trace = self.grid.sources[source]
        first_point = source * len(self.grid.setups)
        try:
            trace = load(given_trace, reading, lambda *_: self._show(f"Reading {name}"))
        except KvreplayError as error:
            for number, _ in setups:
                self._fail(first_point + number, str(error))
            return
        self.trace_warnings |= dict.fromkeys(f"{name}: {each}" for each in trace.warnings)
        trace = replace(trace, notes=(), warnings=())  # they hold paths, and change no figure
        digest = trace_digest(trace)
        for (number, given), repeat in product(setups, range(self.grid.seeds)):
            settings = replace(given, trace=TraceOptions(seed=(reading.seed + repeat) % 2**63))
            if self.grid.seeds > 1:
                settings = replace(settings, replay=structs.replace(given.replay, resample=True))
            setup = self.grid.setups[number]
            key = point_key(digest, settings, setup.attachments, setup.code)
            if (rows := self.store.load(key)) is None:
                yield Call(
                    trace, Task(first_point + number, repeat, key, settings, setup.attachments)
                )
            else:
                self.reused += 1
                self._record(first_point + number, repeat, rows)

    def _record(self, point: int, repeat: int, rows: list[SweepRow]) -> None:
        source, setup = divmod(point, len(self.grid.setups))
        place = {"trace": self.grid.sources[source].name, "options": self.grid.setups[setup].values}
        self.rows[point, repeat] = [structs.replace(row, point=point, **place) for row in rows]
        self._show("Sweeping")

    def _fail(self, point: int, why: str) -> None:
        for repeat in range(self.grid.seeds):
            self._record(point, repeat, _failed(why))

    def _show(self, stage: str) -> None:
        self.progress(stage, len(self.rows) / (len(self.grid) * self.grid.seeds))


def _failed(why: str) -> list[SweepRow]:
    return [SweepRow(point=0, trace="", options={}, error=why)]


def _warnings(rows: list[SweepRow], points: int) -> Iterator[str]:
    by_point = {row.point: row for row in rows}.values()
    errors = Counter(row.error for row in by_point if row.error)
    warnings = Counter(
        w for row in by_point if row.warnings for w in row.warnings.split(BETWEEN_WARNINGS)
    )
    for column, verb, counts in (("error", "failed", errors), ("warnings", "warned", warnings)):
        for text, count in counts.most_common(_MOST_WARNINGS):
            yield f"{count:,} of {points:,} points {verb}: {text}"
        if (others := len(counts) - _MOST_WARNINGS) > 0:
            yield f"and {others:,} more, in the table's {column} column"
