"""Outputs that replace only what kvreplay wrote."""

import filecmp
import glob
import hashlib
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
def output_file(path: str | os.PathLike[str], mark: bytes = b"") -> Iterator[Path]:
    """As `whole_file`, for a file that the user named. `mark` is as in `has_mark`.

    Formats that others read, such as JSONL and images, have no place for a mark. So each output's
    size and time are noted in the user's cache folder, and a file that still has them is ours.
    """
    target = Path(os.path.realpath(path))
    with whole_file(path) as temporary:
        yield temporary
        if not (target.exists() and filecmp.cmp(temporary, target, shallow=False)):
            check_output(path, mark)
    with suppress(OSError):  # without the note, the next run asks for the file to be moved
        note = _note_of(target)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(_stamp(target))


def write_output(path: str | os.PathLike[str], content: str | bytes, mark: bytes = b"") -> None:
    with output_file(path, mark) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def check_output(path: str | os.PathLike[str], mark: bytes = b"") -> None:
    """Refuse to replace a user's file. Call it before long work."""
    target = Path(os.path.realpath(path))
    with suppress(OSError):
        if _note_of(target).read_text() == _stamp(target):
            return
    if is_foreign(target, mark):
        raise not_ours(path)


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


def not_ours(path: str | os.PathLike[str]) -> UsageError:
    return UsageError(
        f"saving would replace {os.fspath(path)}, which kvreplay did not write or which has "
        "changed since; move or delete it, or save somewhere else"
    )


def _note_of(target: Path) -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("kvreplay") / "outputs" / hashlib.sha256(bytes(target)).hexdigest()


def _stamp(target: Path) -> str:
    status = target.stat()
    return f"{status.st_size} {status.st_mtime_ns}"
