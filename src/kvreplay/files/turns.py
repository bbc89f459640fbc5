"""Processes and threads that use one folder take turns."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from kvreplay.errors import DataError

LOCK = ".kvreplay.lock"


@contextmanager
def turn_in(folder: Path) -> Iterator[None]:
    """Wait until nobody else has the folder. A process that is killed gives up its turn."""
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire()
    except OSError as error:
        raise DataError(f"{folder}: cannot write: {error.strerror or error}") from error
    try:
        yield
    finally:
        # While it is still held: filelock tries again if the file that it locked has been unlinked.
        with suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()
