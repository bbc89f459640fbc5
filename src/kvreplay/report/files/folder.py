"""A folder of saved results: how its files are replaced together, and how they are read back."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from kvreplay.errors import DataError
from kvreplay.evaluate.summary import SCHEMA_VERSION, SavedSummary, Summary
from kvreplay.files.outputs import check_output, has_mark
from kvreplay.files.saved import (
    COMMANDS,
    CURVE,
    DIFFERENCES,
    LATENCIES,
    MANIFEST,
    MARKS,
    REQUESTS,
    SEEDS,
    SUMMARY,
    TASKS,
    TIMELINE,
    VERSION_KEY,
)
from kvreplay.files.turns import turn_in
from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.report.files.migration import migrated, migrated_table
from kvreplay.search.curve.summary import CurveSummary
from kvreplay.search.diff.summary import DiffSummary
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.search.plan.summary import PlanSummary
from kvreplay.search.sweep.summary import SweepSummary

# Keys of a Parquet file's metadata.
_SUMMARY_KEY, _COMMAND_KEY = "kvreplay.summary_sha256", "kvreplay.command"
_CUT_PARQUET = rb"(?s)\APAR1.*(?<!PAR1)\Z"  # its mark was at its end
# By the command that saves it: the key of summary.json that tells it, and its type.
_KINDS: dict[str, tuple[str, type[SavedSummary]]] = {
    "sweep": ("grid", SweepSummary),
    "plan": ("frontier", PlanSummary),
    "curve": ("targets", CurveSummary),
    "run": ("serving", Summary),
    "compare": ("parts", CompareSummary),
    "frontier": ("load", FrontierSummary),
    "diff": ("changed_settings", DiffSummary),
}
# Files that only some results have, and that must not outlast them.
_OPTIONAL = (REQUESTS, LATENCIES, TASKS, CURVE, TIMELINE, SEEDS, DIFFERENCES, MANIFEST, COMMANDS)
_READ_ERRORS = (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException)


def write_parquet(frame: pl.DataFrame, path: Path, stamp: Mapping[str, str]) -> None:
    try:
        frame.write_parquet(path, metadata={VERSION_KEY: str(SCHEMA_VERSION), **stamp})
    except pl.exceptions.PolarsError as error:  # how polars reports a full disk
        raise OSError(str(error)) from error


def stamp_of(figures: Mapping[str, Any], command: str) -> dict[str, str]:
    """Metadata that ties a table to the summary beside it, and says how both were made."""
    return {_SUMMARY_KEY: _digest(figures), _COMMAND_KEY: command}


@contextmanager
def whole_folder(folder: Path, force: bool = False) -> Iterator[Path]:
    """Give an empty folder to write to, whose files replace the results in `folder` together.

    Files of an earlier run or curve go, even those with no successor. Any other file stays.
    Whoever else saves there waits until the block ends.
    """
    is_new = not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with turn_in(folder):
            _clear_leftovers(folder)
            work = Path(tempfile.mkdtemp(prefix=".partial.", dir=folder))
            try:
                new, old = work / "new", work / "old"
                new.mkdir()
                old.mkdir()
                yield new
                if not force:
                    check_replaceable(folder, os.listdir(new))
                _swap(folder, new, old)
            finally:
                shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise DataError(f"{folder}: cannot write: {why or error}") from error
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if it stayed empty


def _clear_leftovers(folder: Path) -> None:
    """Remove the work folders of a process that was killed."""
    for work in folder.glob(".partial.*"):
        if work.is_dir() and {each.name for each in work.iterdir()} <= {"new", "old"}:
            shutil.rmtree(work, ignore_errors=True)


def _swap(folder: Path, new: Path, old: Path) -> None:
    """Every old file leaves before a new one comes, so even SIGKILL cannot mix the two.

    The summary leaves first and comes last: a folder that has one is complete.
    """
    coming = sorted((path.name for path in new.iterdir()), key=lambda name: name == SUMMARY)
    stale = [name for name in _OPTIONAL if has_mark(folder / name, MARKS[name])]
    leaving = [n for n in dict.fromkeys([*reversed(coming), *stale]) if os.path.lexists(folder / n)]
    for name in leaving:
        if (folder / name).is_dir():
            raise DataError(f"{folder / name}: cannot write: it is not a regular file")
    moves = [(folder / name, old / name) for name in leaving]
    moves += [(new / name, folder / name) for name in coming]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target):
                target.replace(source)
        raise


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    has_results = has_mark(folder / SUMMARY, MARKS[SUMMARY])
    for name in names:
        if not (has_results and has_mark(folder / name, _CUT_PARQUET)):  # ours, but damaged
            check_output(folder / name, MARKS[name])


def kind_of(figures: Mapping[str, Any]) -> str | None:
    return next((kind for kind, (key, _) in _KINDS.items() if key in figures), None)


class Saved:
    """The results in a folder. Whatever is missing, damaged or too new is a `DataError`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._path = self.folder / SUMMARY
        self._figures = self._read_summary()
        if (kind := kind_of(self._figures)) is None:
            raise DataError(
                f"{self._path}: expected the summary of a run, compare, curve, plan, frontier, "
                "sweep or diff"
            )
        self.kind = kind

    def summary(self) -> SavedSummary:
        try:
            return msgspec.convert(migrated(self._figures), _KINDS[self.kind][1])
        except (msgspec.ValidationError, AttributeError, LookupError, TypeError) as error:
            raise self.damaged(SUMMARY, error) from None

    def table(self, name: str, columns: Sequence[str] | None = None) -> pl.DataFrame:
        self._metadata(name)
        try:
            with (self.folder / name).open("rb") as file:  # a path would be read as a glob
                frame = migrated_table(name, pl.scan_parquet(file), self._figures)
                return frame.select(pl.all() if columns is None else columns).collect()
        except _READ_ERRORS as error:
            raise self.damaged(name, error) from None

    def command(self) -> str:
        """The command that made these results, from the summary or else from a table's metadata."""
        if "command" in self._figures:
            return str(self._figures["command"])
        return self._metadata(CURVE if self.kind == "curve" else REQUESTS).get(_COMMAND_KEY, "")

    def damaged(self, name: str, why: object) -> DataError:
        first_line = str(why).partition("\n")[0]
        return DataError(f"{self.folder / name} is damaged: {first_line}. {self._remedy()}")

    def _remedy(self) -> str:
        return f"Save the results again with `kvreplay {self.kind} --out`."

    def _read_summary(self) -> dict[str, Any]:
        try:
            figures = json.loads(self._path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            found = f"it has no {SUMMARY}" if self.folder.is_dir() else "no such folder"
            raise DataError(f"{self.folder}: {found}; expected what --out saved") from None
        except OSError as error:
            raise DataError(f"{self._path}: cannot read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self._path} is damaged: it is not JSON ({error})") from None
        if not isinstance(figures, dict):
            raise DataError(f"{self._path} is damaged: expected a JSON object")
        _check_version(self._path, figures.get("schema_version"))
        return figures

    def _metadata(self, name: str) -> dict[str, str]:
        path = self.folder / name
        try:
            with path.open("rb") as file:
                metadata = pl.read_parquet_metadata(file)
        except FileNotFoundError:
            raise DataError(f"{path} is missing. {self._remedy()}") from None
        except _READ_ERRORS as error:
            raise self.damaged(name, error) from None
        version = metadata.get(VERSION_KEY, "")
        _check_version(path, int(version) if version.isdecimal() else None)
        if metadata.get(_SUMMARY_KEY) != _digest(self._figures):
            raise DataError(
                f"{path} does not belong with {self._path}: they come from different runs, or "
                f"the summary was edited. {self._remedy()}"
            )
        return metadata


def _check_version(path: Path, version: object) -> None:
    if type(version) is not int or version < 1:
        raise DataError(f"{path} was not saved by kvreplay: it has no valid schema_version")
    if version > SCHEMA_VERSION:
        raise DataError(
            f"{path} has schema_version {version}, and this kvreplay reads up to "
            f"{SCHEMA_VERSION}. Upgrade kvreplay."
        )


def _digest(figures: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(figures, sort_keys=True).encode()).hexdigest()
