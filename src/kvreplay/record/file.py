"""The recording's file, which only ever grows by whole lines."""

import mmap
import os
import re
import stat
from contextlib import suppress
from io import FileIO
from pathlib import Path

from kvreplay.errors import DataError, UsageError
from kvreplay.files.outputs import has_mark, is_foreign
from kvreplay.record.lines import LINE_START

_MARK = rb"\A" + re.escape(LINE_START) + rb'[12],"block_size":'


class RecordingFile:
    def __init__(self, path: str, block_size: int, key: str) -> None:
        if is_foreign(Path(path), _MARK):
            raise _not_a_recording(path)
        had_lines = os.path.isfile(path) and os.path.getsize(path) > 0
        if had_lines and not has_mark(Path(path), _MARK + b"%d," % block_size):
            raise UsageError(
                f"{path} was recorded with another block size than {block_size}; "
                "give the same --block-size, or another --out"
            )
        if had_lines and has_mark(Path(path), _MARK + b'\\d+,"key":"(?!%s)' % key.encode()):
            raise UsageError(
                f"{path} was recorded with another key, so new requests would share nothing with "
                "those in it; give the same --key-file, or another --out"
            )
        try:
            if had_lines:
                _drop_cut_line(path)
            self._path = os.path.abspath(path)
            self._file = _opened(self._path)
        except OSError as error:
            raise DataError(f"{path}: cannot write it ({error.strerror})") from None

    def append(self, lines: bytes) -> None:
        """One system call, so that neither a kill nor another recorder comes between the bytes."""
        if self._has_moved():
            if is_foreign(Path(self._path), _MARK):
                raise OSError(0, "another file has taken its place")
            moved, self._file = self._file, _opened(self._path)
            moved.close()
        written = self._file.write(lines)
        if written < len(lines):
            with suppress(OSError):
                self._file.truncate(self._file.tell() - written)
            raise OSError(0, "no room for a whole line")

    def close(self) -> None:
        self._file.close()

    def _has_moved(self) -> bool:
        """Whether the path no longer names our open file, as after log rotation."""
        try:
            return not os.path.samestat(os.stat(self._path), os.fstat(self._file.fileno()))
        except FileNotFoundError:
            return True


def _opened(path: str) -> FileIO:
    """Open to append, readable only by its owner, even if log rotation made the file."""
    file = FileIO(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600))
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        with suppress(PermissionError):  # another user owns it, and lets us write
            os.fchmod(file.fileno(), 0o600)
    return file


def _not_a_recording(path: str) -> UsageError:
    return UsageError(f"{path} holds something that kvreplay did not record; give another --out")


def _drop_cut_line(path: str) -> None:
    """A power cut can leave half a line, which would spoil the next one too."""
    with open(path, "r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            rest = content[end:]
        if not LINE_START.startswith(rest[: len(LINE_START)]):
            raise _not_a_recording(path)
        if rest:
            file.truncate(end)
