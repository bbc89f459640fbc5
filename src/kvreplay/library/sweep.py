"""`kvreplay.sweep`, and what it returns."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from kvreplay.config.options import known_options
from kvreplay.errors import UsageError
from kvreplay.executors.options import ExecutorOptions
from kvreplay.files.saved import DIFFERENCES, SEEDS, TABLE
from kvreplay.library.keywords import SweepKeywords
from kvreplay.library.result import Analysis
from kvreplay.library.run import Result
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.sweep.summary import SweepSummary, differences_table, tidy_table
from kvreplay.search.sweep.sweep import run_sweep

if TYPE_CHECKING:
    import polars as pl


class Sweep(Analysis[SweepSummary]):
    """What `kvreplay.sweep` returns."""

    def __init__(self, summary: SweepSummary, reused: int) -> None:
        self.summary = summary
        self.reused = reused  # points that an earlier sweep had saved

    def __repr__(self) -> str:
        return f"<Sweep: {self.summary.points:,} points, {self.summary.failed:,} failed>"

    def saved_tables(self, progress: Progress = ignore_progress) -> "dict[str, pl.DataFrame]":
        tables = {TABLE: self.table}
        tables |= {SEEDS: self.by_seed} if self.summary.seed_rows else {}
        return tables | ({DIFFERENCES: self.differences} if self.summary.baseline else {})

    @cached_property
    def table(self) -> "pl.DataFrame":
        """A row for each layout of each point."""
        return tidy_table(self.summary)

    @cached_property
    def by_seed(self) -> "pl.DataFrame":
        """The rows that `table` averages, with their `seed`."""
        return tidy_table(self.summary, by_seed=True)

    @cached_property
    def differences(self) -> "pl.DataFrame":
        """A row for each figure of each of `table`'s: its paired difference from the baseline."""
        return differences_table(self.summary)


def sweep(
    file: str | os.PathLike[str] | Mapping[str, Any],
    resume: str | os.PathLike[str] | None = None,
    **options: Unpack[SweepKeywords],
) -> Sweep:
    """Run a sweep file. A point that fails has its reason in the table, and raises nothing.

    In place of the file, a dict may have its keys. There a trace or a value is anything that
    `run` takes, a metric is a function, and a dict in place of a list gives labels.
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
    folder = None if resume is None else Path(resume)
    return Sweep(*run_sweep(given, folder, ExecutorOptions.take(known), Result))
