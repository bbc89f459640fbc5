"""A file's content, unpacked and as UTF-8. A damaged stream ends early, and says why."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import zstandard

from kvreplay.errors import DataError

# Small enough that the objects parsed from one piece stay in the processor's cache.
PIECE_BYTES = 2**19
MAX_RECORD_BYTES = 256 * 2**20  # a line, a JSON object, or a stretch of blank lines
TOO_LONG = f"the limit of {MAX_RECORD_BYTES // 2**20} MiB for one line or JSON object is passed"

_HEAD_BYTES = 2**16
_MAX_LAYERS = 2
_BINARY = re.compile(rb"[\0-\x08]|.{0,1024}\0", re.DOTALL)
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # pzstd begins with a skippable frame
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
}
# Not a CSV title in brackets, such as "[2024-05-31] export".
_JSON_START = re.compile(rb'$|[{\x1e]|\[\s*($|[][{"]|(null|[-.\d]+)\s*,)')
_DAMAGE = (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_REFUSED = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "this is a pickle, which can run code and is never loaded; save it as JSONL or CSV"
    ),
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): (
        "this is a zip archive or a workbook; unpack it, or save the sheet as CSV"
    ),
    (b"version https://git-lfs",): "this is a Git LFS pointer; fetch the data with `git lfs pull`",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "this is a web page; download the raw file",
}


class BrokenStream(Exception):
    """The bytes end early or cannot be decoded. Whoever counts the lines adds the place."""


class Stream(io.RawIOBase):
    """Pieces as a file, with its first bytes in `head`.

    It ends quietly at a BrokenStream, since a buffered reader would lose the rows that it holds.
    Whoever reaches the end calls `check`.
    """

    def __init__(self, name: str, pieces: Iterator[bytes], under: "Stream | None" = None) -> None:
        self.name = name
        self.under = under
        self._pieces = filter(None, pieces)
        self._fault: BrokenStream | None = None
        self.head = b""
        while len(self.head) < _HEAD_BYTES and (piece := self._next_piece()):
            self.head += piece
        self._held = io.BytesIO(self.head)
        self.head = self.head[:_HEAD_BYTES]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._held.readinto(buffer):
            return size
        self._held = io.BytesIO(self._next_piece())
        return self._held.readinto(buffer)

    def check(self) -> None:
        """Raise the first reason why the stream ended early."""
        if self.under:
            self.under.check()
        if self._fault:
            raise self._fault

    def pieces(self) -> Iterator[bytes]:
        yield from iter(partial(self.read, PIECE_BYTES), b"")
        self.check()

    def error(self, cause: str, line: int | None = None) -> DataError:
        return DataError(f"{self.name}{f', line {line}' if line else ''}: {cause}")

    def _next_piece(self) -> bytes:
        try:
            return next(self._pieces, b"")
        except BrokenStream as fault:
            self._fault = fault
            return b""


def unpacked(name: str, file: IO[bytes]) -> Stream:
    stream = Stream(name, iter(partial(file.read, PIECE_BYTES), b""))
    for _ in range(_MAX_LAYERS + 1):
        kinds = [kind for magic, kind in _COMPRESSIONS.items() if stream.head.startswith(magic)]
        if not kinds:
            return stream
        stream = Stream(name, _inflate(io.BufferedReader(stream), kinds[0]), stream)
    raise stream.error(f"compressed more than {_MAX_LAYERS} times over")


def _inflate(file: IO[bytes], kind: str) -> Iterator[bytes]:
    try:
        if kind == "gzip":
            yield from iter(partial(gzip.GzipFile(fileobj=file).read1, PIECE_BYTES), b"")
        elif kind == "zstd":
            zstd = zstandard.ZstdDecompressor(max_window_size=2**31)
            yield from _frames(file, zstd.decompressobj, 2**10)
        elif kind == "xz":
            yield from _frames(file, lzma.LZMADecompressor, 2**10)
        else:
            yield from _frames(file, bz2.BZ2Decompressor, 2**5)
    except EOFError:
        raise BrokenStream(f"the {kind} data is cut off") from None
    except _DAMAGE as error:
        raise BrokenStream(f"the {kind} data is damaged ({error})") from None


def _frames(file: IO[bytes], decompressor: Callable[[], Any], step: int) -> Iterator[bytes]:
    """Decompress frame by frame, `step` bytes at a time, which unpack to under 50 MB.

    These libraries' file objects lose data without an error: zstandard's in a file that is cut
    off, and bz2's and lzma's from the first frame that is damaged or follows padding.
    """
    frame = None
    while piece := file.read(step):
        while piece := piece if frame else piece.lstrip(b"\0"):
            frame = frame or decompressor()
            yield frame.decompress(piece)
            piece, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError


def as_text(stream: Stream) -> Stream:
    """As UTF-8 without a byte order mark, and with line feeds where it had only returns."""
    for magics, cause in _REFUSED.items():
        if stream.head.startswith(magics):
            raise stream.error(cause)
    if stream.head[257:262] == b"ustar":
        raise stream.error("this is a tar archive; unpack it and name the folder")
    encoding = json.detect_encoding(stream.head)
    newline = None if b"\r" in stream.head[:-1] and b"\n" not in stream.head else ""
    if (encoding, newline) != ("utf-8", ""):
        text = io.TextIOWrapper(io.BufferedReader(stream), encoding, "surrogateescape", newline)
        stream = Stream(stream.name, _recoded(text), stream)
    if _BINARY.match(stream.head):
        raise stream.error("this is binary data; expected rows of JSON or CSV")
    return stream


def _recoded(text: io.TextIOWrapper) -> Iterator[bytes]:
    try:
        while line := text.readline(PIECE_BYTES):
            yield line.encode(errors="surrogateescape")
    except UnicodeError:
        raise BrokenStream(f"the {text.encoding.upper()} text is damaged or cut off") from None


def is_json(text: Stream) -> bool:
    """A first line that was cut, as by `tail -c`, or a comment, is a bad row and no CSV title."""
    first, *others = text.head.lstrip().split(b"\n", 3)[:3]
    return bool(_JSON_START.match(first)) or any(line.startswith(b'{"') for line in others)


class Lines:
    """Text in blocks of whole lines. Whoever takes a block adds its lines to `number`."""

    def __init__(self, text: Stream, reject: Callable[[int, str], None]) -> None:
        self.text = text
        self.reject = reject  # is told the line at which the text breaks off, and why
        self.number = 1  # of the next line

    def blocks(self) -> Iterator[bytes]:
        """Each block ends in a line feed."""
        file = io.BufferedReader(self.text)
        blank_bytes = 0
        last = b""  # a line with no end, which is whole only if the stream is
        while block := file.read(PIECE_BYTES) + file.readline(MAX_RECORD_BYTES):
            blank_bytes = blank_bytes + len(block) if block.isspace() else 0
            if max(len(block) - PIECE_BYTES, blank_bytes) >= MAX_RECORD_BYTES:
                raise self.text.error(TOO_LONG, self.number + block.count(b"\n"))
            end = block.rfind(b"\n") + 1
            last = block[end:]
            if blank_bytes:
                self.number += block.count(b"\n")
            elif end:
                yield block[:end]
        try:
            self.text.check()
        except BrokenStream as fault:
            self.reject(self.number, str(fault))
            return
        if last:
            yield last + b"\n"
