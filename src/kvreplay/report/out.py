"""What `--out` and `kvreplay.save` write for a run or a curve."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from kvreplay.analysis.curve import Curve, curve_with
from kvreplay.analysis.lru_curve import LruCurve
from kvreplay.analysis.options import CurveOptions
from kvreplay.analysis.result import Result
from kvreplay.analysis.run import run_with
from kvreplay.analysis.settings import RUN_OPTIONS, Settings
from kvreplay.errors import DataError, UsageError
from kvreplay.files import write_whole
from kvreplay.progress import Progress, ignore_progress
from kvreplay.report import saved
from kvreplay.report.command import command_line
from kvreplay.report.html.page import write_report
from kvreplay.report.timeline import Window, write_timeline

# The command names these even at their defaults: a reader looks for them, and defaults can change.
_ALWAYS_NAMED = ("model", "gpu", "gpus")


def save(result: Result | Curve, folder: str | os.PathLike[str]) -> Path:
    """Save what `run` or `curve` returned, as `--out` does. Gives the path of report.html.

    The files replace those of an earlier run together; after an error the folder is as it was.
    """
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"save: expected the path of a folder, got {type(folder).__name__}")
    if isinstance(result, Result):
        return save_run(result, Path(folder))
    if isinstance(result, Curve):
        return save_curve(result, Path(folder))
    raise UsageError(f"save: expected what run or curve returned, got {type(result).__name__}")


def run_and_save(
    sources: list[str], settings: Settings, folder: Path, timeline: str | None, progress: Progress
) -> Result:
    window = None if timeline is None else Window.parse(timeline)
    _check_folder(folder, [saved.REQUESTS])
    result = run_with(sources, settings, progress, window or (0.0, 0.0))
    save_run(result, folder, window, progress)
    return result


def curve_and_save(
    sources: list[str], options: dict[str, Any], folder: Path, progress: Progress
) -> Curve:
    _check_folder(folder, [saved.CURVE])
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
    command = command_line("run", sources, engine.settings.to_dict(), RUN_OPTIONS, _ALWAYS_NAMED)
    others: dict[str, Callable[[Path], None]] = {}
    if window is not None:
        others[saved.TIMELINE] = lambda path: write_timeline(result, window, path)
    return _save(folder, result.to_dict(), command, tables, others, progress)


def save_curve(curve: Curve, folder: Path, progress: Progress = ignore_progress) -> Path:
    resolved, given = curve.summary.settings, curve._scale.engine.settings.to_dict()
    options = {name: given.get(name) for name in resolved}
    options |= {name: resolved[name] for name in CurveOptions.__struct_fields__}
    groups = (CurveOptions, *RUN_OPTIONS)
    command = command_line("curve", curve.summary.sources, options, groups, _ALWAYS_NAMED)
    return _save(folder, curve.to_dict(), command, {saved.CURVE: curve.corners}, {}, progress)


def _check_folder(folder: Path, tables: Iterable[str]) -> None:
    """Refuse a folder where saving would fail, or would replace what may be a trace or a sweep."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise DataError(f"{folder}: cannot write: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise DataError(f"{folder}: cannot write: no permission to write in {nearest}")
    for name in tables:
        if saved.is_ours(folder / name) is False:
            raise UsageError(
                f"saving would replace {folder / name}, which kvreplay did not write; move it, or "
                "choose another folder"
            )
    with suppress(DataError):  # what is damaged or missing can be replaced
        if saved.Saved(folder).kind == "sweep":
            raise UsageError(f"{folder} holds a sweep, which saving there would spoil")


def _save(
    folder: Path,
    figures: Mapping[str, Any],
    command: str,
    tables: Mapping[str, pl.DataFrame],
    others: Mapping[str, Callable[[Path], None]],
    progress: Progress,
) -> Path:
    _check_folder(folder, tables)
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
