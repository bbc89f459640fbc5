"""Paths, globs and directories as a list of files."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from kvreplay.errors import DataError, UsageError
from kvreplay.files.saved import is_own_result

STDIN = "-"
_TRACE_NAME = re.compile(
    r".*\.(jsonl?|ndjson|csv|tsv|parquet|pq|arrow|feather)(\.\d+|-[\d-]+)?(\.(gz|zstd?|bz2|xz))?",
    re.IGNORECASE,
)
_ROTATED = re.compile(r"(.*?\.[a-z]+)(?:\.(\d{1,4}))?(?:\.(?:gz|zstd?|bz2|xz))?", re.IGNORECASE)


def list_files(
    paths: Iterable[object], is_trace: Callable[[str], bool] = lambda path: True
) -> tuple[list[str], list[str]]:
    """The files to read, in order, and those in a directory that do not look like traces.

    `is_trace` is asked about a directory's files whose names do not say.
    Results that kvreplay saved are passed over, unless the file itself is named.
    """
    files: list[str] = []
    ignored: list[str] = []
    name = None
    for given in paths:
        if not isinstance(given, str | os.PathLike):
            raise UsageError(
                "a trace is a path, a list of paths or of dicts, or a polars or Arrow table; "
                f"got {type(given).__name__}"
            )
        for path in _matches(name := os.fsdecode(given)):
            if path != STDIN and os.path.isdir(path):
                files += _in_directory(path, is_trace, ignored)
            elif path == name or not is_own_result(Path(path)):
                files.append(path)
    if name is None:
        raise UsageError("no trace was given")
    if not files:
        raise DataError(f"{name}: holds results that kvreplay saved, and no trace")
    if files.count(STDIN) > 1:
        raise UsageError("standard input (-) can be read only once")
    return files, ignored


def _matches(path: str) -> list[str]:
    if path == STDIN or os.path.lexists(path):
        return [path]
    if "\0" not in path:
        pattern = os.path.expanduser(path)
        if found := sorted(glob.glob(pattern, recursive=True), key=_natural_order):
            # `**` matches folders as well as the files in them.
            return [one for one in found if "**" not in path or not os.path.isdir(one)]
    raise DataError(f"{path}: no such file" + (", and no match" if glob.has_magic(path) else ""))


def _in_directory(directory: str, is_trace: Callable[[str], bool], ignored: list[str]) -> list[str]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: cannot read: {error.strerror}")

    paths: list[str] = []
    has_results = False
    for folder, subfolders, names in os.walk(directory, onerror=refuse):
        # Spark, Hive and editors keep their own files under names like these.
        subfolders[:] = [name for name in subfolders if name[0] not in "._"]
        for name in sorted(names):
            if name[0] in "._":
                continue
            if is_own_result(Path(folder, name)):
                has_results = True
            elif _TRACE_NAME.fullmatch(name):
                paths.append(str(Path(folder, name)))
            elif not name.upper().startswith(("README", "LICENSE", "LICENCE", "NOTICE")):
                path = str(Path(folder, name))
                if os.path.isfile(path) and is_trace(path):
                    paths.append(path)
                else:
                    ignored.append(name)
    if not (paths or has_results):
        raise DataError(f"{directory}: holds no trace")
    return sorted(paths, key=_natural_order)


def _natural_order(path: str) -> tuple[list[str], int, str]:
    """part-2 comes before part-10. Rotated logs come oldest first: a.log.2, a.log.1, a.log."""
    rotated = _ROTATED.fullmatch(path)
    name, age = (rotated[1], int(rotated[2] or 0)) if rotated else (path, 0)
    return [part.zfill(20) for part in re.split(r"(\d+)", name)], -age, path
