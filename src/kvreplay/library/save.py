"""What `--out` and `kvreplay.save` write."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvreplay.errors import DataError, UsageError
from kvreplay.files.saved import REPORT, SUMMARY, TABLE, TABLE_CSV
from kvreplay.files.turns import turn_in
from kvreplay.library.result import Analysis
from kvreplay.progress import Progress, ignore_progress
from kvreplay.report.charts.render import ChartError
from kvreplay.report.files import folder as saved
from kvreplay.report.files.csv import to_csv
from kvreplay.report.html.page import page_html, without_charts
from kvreplay.report.terminal.console import warn


def save(result: Analysis[Any], folder: str | os.PathLike[str], force: bool = False) -> Path:
    """Save a result, such as `run` or `plan` returns, as `--out` does. Gives the page's path.

    The files replace those of an earlier run together; after an error the folder is as it was.
    With `force` they also replace files of the same names that are not known to be ours.
    If only the charts fail, all the rest is saved before the error is raised.
    """
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"save: expected the path of a folder, got {type(folder).__name__}")
    if not isinstance(result, Analysis):
        raise UsageError(
            "save: expected what run, compare, curve, plan, frontier, sweep or diff returned, "
            f"got {type(result).__name__}"
        )
    if failure := _write(result, Path(folder), force):
        raise without_charts(Path(folder), failure) from failure
    return Path(folder) / REPORT


def save_with(
    result: Analysis[Any], folder: Path, force: bool, progress: Progress = ignore_progress
) -> Path:
    """Save for `--out`, which only warns on a machine where the chart library cannot run."""
    failure = _write(result, folder, force, progress)
    if isinstance(failure, ChartError):
        warn([without_charts(folder, failure)])
    elif failure:
        raise without_charts(folder, failure) from failure
    return folder / REPORT


def _write(
    result: Analysis[Any], folder: Path, force: bool, progress: Progress = ignore_progress
) -> Exception | None:
    """Save everything. Returns the error that kept the charts off the page, if any."""
    failure = None
    if os.path.realpath(folder) in map(os.path.realpath, result.saved_from):
        raise UsageError(f"{folder} holds what is compared, which saving there would replace")
    figures, tables = result.to_dict(), result.saved_tables(progress)
    texts = result.saved_texts()
    check_folder(folder, [*tables, *texts], force)
    with saved.whole_folder(folder, force) as new:
        _check_contents(folder, [*tables, *texts], force)  # another run may have saved meanwhile
        progress("Saving", 0.0)
        for name, table in tables.items():
            saved.write_parquet(table, new / name, saved.stamp_of(figures, result.command))
        if TABLE in tables:
            (new / TABLE_CSV).write_bytes(to_csv(tables[TABLE]).encode())
        for name, pieces in texts.items():
            with (new / name).open("w", encoding="utf-8") as file:
                file.writelines(pieces)
        (new / SUMMARY).write_bytes(f"{json.dumps(figures, indent=2)}\n".encode())
        progress("Drawing the report", 0.5)
        try:
            page = page_html(saved.Saved(new))
        except Exception as error:
            page, failure = page_html(saved.Saved(new), error), error
        (new / REPORT).write_bytes(page.encode())
    return failure


def check_folder(folder: Path, tables: Collection[str], force: bool) -> None:
    """Refuse a folder where saving would fail, or would replace a user's file or a sweep."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise DataError(f"{folder}: cannot write: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise DataError(f"{folder}: cannot write: no permission to write in {nearest}")
    if folder.is_dir():
        with turn_in(folder):
            _check_contents(folder, tables, force)


def _check_contents(folder: Path, tables: Collection[str], force: bool) -> None:
    with suppress(DataError):  # what is damaged or missing can be replaced
        if TABLE not in tables and saved.Saved(folder).kind == "sweep":
            raise UsageError(f"{folder} holds a sweep, which saving there would spoil")
    if not force:
        beside = [TABLE_CSV] if TABLE in tables else []
        saved.check_replaceable(folder, [SUMMARY, REPORT, *tables, *beside])
