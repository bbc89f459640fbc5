"""Outputs that appear whole or not at all, and replace only what is ours by its content."""

import filecmp
import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvreplay.errors import DataError, UsageError

_EDGE_BYTES = 1 << 16


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary path to write to, which takes the place of `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise DataError(f"{os.fspath(path)}: cannot write: it is not a regular file")
    temporary = target.with_name(f".{os.urandom(4).hex()}.partial.{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        for leftover in target.parent.glob(f".{'[0-9a-f]' * 8}.partial.{glob.escape(target.name)}"):
            leftover.unlink(missing_ok=True)  # of a process that was killed
        yield temporary
        temporary.replace(target)
    except OSError as error:
        raise DataError(f"{os.fspath(path)}: cannot write: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_whole(path: str | os.PathLike[str], content: str | bytes) -> None:
    with whole_file(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def output_file(
    path: str | os.PathLike[str], mark: bytes = b"", force: bool = False
) -> Iterator[Path]:
    """As `whole_file`, for a file that the user named. `mark` is as in `has_mark`."""
    with whole_file(path) as temporary:
        yield temporary
        if not (force or (os.path.exists(path) and filecmp.cmp(temporary, path, shallow=False))):
            check_output(path, mark)


def write_output(
    path: str | os.PathLike[str], content: str | bytes, mark: bytes, force: bool = False
) -> None:
    with output_file(path, mark, force) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def check_output(path: str | os.PathLike[str], mark: bytes) -> None:
    """Refuse to replace a user's file. Call it before long work."""
    if is_foreign(Path(path), mark):
        raise UsageError(
            f"saving would replace {os.fspath(path)}, which is not known to be kvreplay's own; "
            "save somewhere else, or give --force to replace it"
        )


def is_foreign(path: Path, mark: bytes) -> bool:
    """Whether there is a file, with something in it, that lacks the mark."""
    return os.path.isfile(path) and path.stat().st_size > 0 and not has_mark(path, mark)


def has_mark(path: Path, mark: bytes) -> bool:
    """`mark` is a pattern that every file of one kind of ours has near its start or its end."""
    try:
        with path.open("rb") as file:
            start = file.read(_EDGE_BYTES)
            file.seek(max(len(start), path.stat().st_size - _EDGE_BYTES))
            return bool(mark and re.search(mark, start + file.read()))
    except OSError:
        return False
