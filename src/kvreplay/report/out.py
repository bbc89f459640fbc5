"""What `--out` and `kvreplay.save` write."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from kvreplay.analysis.command import command_line, worth_naming
from kvreplay.analysis.curve import Curve, curve_with
from kvreplay.analysis.lru_curve import LruCurve
from kvreplay.analysis.options import CurveOptions
from kvreplay.analysis.planning.plan import Plan
from kvreplay.analysis.result import Result
from kvreplay.analysis.run import run_with
from kvreplay.analysis.settings import RUN_OPTIONS, Settings
from kvreplay.analysis.sweeps.sweep import Sweep
from kvreplay.errors import DataError, UsageError
from kvreplay.files import write_whole
from kvreplay.progress import Progress, ignore_progress
from kvreplay.report import saved
from kvreplay.report.csv import to_csv
from kvreplay.report.html.page import write_report
from kvreplay.report.timeline import Window, write_timeline

# The command names these even at their defaults: a reader looks for them, and defaults can change.
_ALWAYS_NAMED = ("model", "gpu", "gpus")


def save(result: Result | Curve | Plan | Sweep, folder: str | os.PathLike[str]) -> Path:
    """Save what `run`, `curve`, `plan` or `sweep` returned, as `--out` does. Gives the page's path.

    The files replace those of an earlier run together; after an error the folder is as it was.
    """
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"save: expected the path of a folder, got {type(folder).__name__}")
    if isinstance(result, Result):
        return save_run(result, Path(folder))
    if isinstance(result, Curve):
        return save_curve(result, Path(folder))
    if isinstance(result, Plan):
        return _save(Path(folder), result.to_dict(), result.summary.command, {}, {})
    if isinstance(result, Sweep):
        return save_sweep(result, Path(folder))
    raise UsageError(
        f"save: expected what run, curve, plan or sweep returned, got {type(result).__name__}"
    )


def run_and_save(
    sources: list[str], settings: Settings, folder: Path, timeline: str | None, progress: Progress
) -> Result:
    window = None if timeline is None else Window.parse(timeline)
    check_folder(folder, [saved.REQUESTS])
    result = run_with(sources, settings, progress, window or (0.0, 0.0))
    save_run(result, folder, window, progress)
    return result


def curve_and_save(
    sources: list[str], options: dict[str, Any], folder: Path, progress: Progress
) -> Curve:
    check_folder(folder, [saved.CURVE])
    curve = curve_with(sources, options, progress)
    save_curve(curve, folder, progress)
    return curve


def save_run(
    result: Result, folder: Path, window: Window | None = None, progress: Progress = ignore_progress
) -> Path:
    """A `window` must be the one in which the run logged its steps."""
    traffic, engine, sources = result._traffic, result._engine, result.summary.sources
    tables = {saved.REQUESTS: result.requests}
    if result.latencies:
        tables[saved.LATENCIES] = pl.concat(
            frame.select(pl.lit(layout).alias("layout"), pl.all())
            for layout, frame in result.latencies.items()
        )
    if traffic.trace.block_size is not None:
        tables[saved.CURVE] = LruCurve(traffic, progress).table(engine.block_bytes)
    # As given, not as resolved: a block size that is given, for one, is no longer an assumption.
    options = worth_naming(engine.settings.to_dict(), *RUN_OPTIONS, always=_ALWAYS_NAMED)
    command = command_line("run", sources, options)
    others: dict[str, Callable[[Path], None]] = {}
    if window is not None:
        others[saved.TIMELINE] = lambda path: write_timeline(result, window, path)
    return _save(folder, result.to_dict(), command, tables, others, progress)


def save_curve(curve: Curve, folder: Path, progress: Progress = ignore_progress) -> Path:
    resolved, given = curve.summary.settings, curve._scale.engine.settings.to_dict()
    options = {name: given.get(name) for name in resolved}
    options |= {name: resolved[name] for name in CurveOptions.__struct_fields__}
    options = worth_naming(options, CurveOptions, *RUN_OPTIONS, always=_ALWAYS_NAMED)
    command = command_line("curve", curve.summary.sources, options)
    return _save(folder, curve.to_dict(), command, {saved.CURVE: curve.corners}, {}, progress)


def save_sweep(sweep: Sweep, folder: Path) -> Path:
    csv = {saved.TABLE_CSV: lambda path: write_whole(path, to_csv(sweep.table))}
    return _save(folder, sweep.to_dict(), sweep.summary.command, {saved.TABLE: sweep.table}, csv)


def check_folder(folder: Path, tables: Collection[str] = ()) -> None:
    """Refuse a folder where saving would fail, or would replace what may be a trace or a sweep."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise DataError(f"{folder}: cannot write: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise DataError(f"{folder}: cannot write: no permission to write in {nearest}")
    foreign = [name for name in tables if saved.is_ours(folder / name) is False]
    if saved.TABLE in tables and saved.is_foreign_csv(folder / saved.TABLE_CSV):
        foreign.append(saved.TABLE_CSV)
    if foreign:
        raise UsageError(
            f"saving would replace {folder / foreign[0]}, which kvreplay did not write; move it, "
            "or choose another folder"
        )
    with suppress(DataError):  # what is damaged or missing can be replaced
        if saved.TABLE not in tables and saved.Saved(folder).kind == "sweep":
            raise UsageError(f"{folder} holds a sweep, which saving there would spoil")


def _save(
    folder: Path,
    figures: Mapping[str, Any],
    command: str,
    tables: Mapping[str, pl.DataFrame],
    others: Mapping[str, Callable[[Path], None]],
    progress: Progress = ignore_progress,
) -> Path:
    check_folder(folder, tables)
    with saved.whole_folder(folder) as new:
        progress("Saving", 0.0)
        for name, table in tables.items():
            saved.write_parquet(table, new / name, saved.stamp_of(figures, command))
        for name, write in others.items():
            write(new / name)
        write_whole(new / saved.SUMMARY, json.dumps(figures, indent=2) + "\n")
        progress("Drawing the report", 0.5)
        write_report(new)
    return folder / saved.REPORT
