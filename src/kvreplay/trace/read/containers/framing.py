"""JSON lines in a logger's or a container runtime's log, which puts something around each line."""

import re
from collections.abc import Iterator

import msgspec

from kvreplay.tables.streams import MAX_RECORD_BYTES, TOO_LONG, Lines, Stream
from kvreplay.trace.read.containers.json_pages import line_pages
from kvreplay.trace.read.log import FileLog
from kvreplay.trace.read.pages import Page
from kvreplay.words.notices import notice

# Such as a date, a level, kubectl's [pod/a/b] or Compose's "web-1  | ". With a quote or a bracket
# of its own, it is rather the end of a line that was cut, or a cell of a table.
_PREFIX = rb'(?:[^\s{}",][^{}"\n]{0,300}[ \t:|m])'
_ROW = re.compile(_PREFIX + rb'?(\{ ?".*)', re.DOTALL)
_PREFIXED = re.compile(rb"^" + _PREFIX + rb'\{ ?"', re.MULTILINE)
_PLAIN = re.compile(rb"\s*(\{|\[\s*[{\[]|\[\s*$)")
# containerd and CRI-O cut a long line into pieces, tagged P (partial), and the last F (full).
_CRI = re.compile(rb"\S+ (stdout|stderr) ([PF])\S* ?(.*)", re.DOTALL)
_DOCKER = re.compile(rb'\s*\{ ?"(log|stream|time)": ?"')


class _Wrapped(msgspec.Struct):
    """Docker's json-file. A piece of a long line has no line feed at its end."""

    log: str
    stream: str
    time: str


_unwrap = msgspec.json.Decoder(_Wrapped).decode


def is_framed(text: Stream) -> bool:
    if _DOCKER.match(text.head):
        return _piece(text.head.lstrip().partition(b"\n")[0])[0] != ""
    return not _PLAIN.match(text.head) and _PREFIXED.search(text.head) is not None


def framed_pages(text: Stream, file: FileLog) -> Iterator[Page]:
    """Each row keeps the number of the line that ends it. Lines of other output are counted."""
    lines, others = Lines(text, file.reject), 0
    begun: dict[str, bytes] = {}  # by stream

    def row_in(line: bytes) -> bytes:
        nonlocal others
        stream, piece, is_last = _piece(line)
        whole = begun.pop(stream, b"") + piece
        if len(whole) > MAX_RECORD_BYTES:
            raise text.error(TOO_LONG, lines.number)
        if not is_last:
            begun[stream] = whole
        elif row := _ROW.match(whole.strip()):
            return row[1]
        elif whole.strip():
            others += 1
        return b""

    def blocks() -> Iterator[bytes]:
        for block in lines.blocks():
            yield b"".join(row_in(line) + b"\n" for line in block.split(b"\n")[:-1])
        if begun:
            file.reject(lines.number - 1, "the log ends within a line")

    yield from line_pages(lines, blocks())
    if others:
        file.log.warn(notice("skipped_lines", count=others, name=file.name))


def _piece(line: bytes) -> tuple[str, bytes, bool]:
    """A log line's stream, what the program wrote, and whether that ends the program's line."""
    if cri := _CRI.match(line):
        return cri[1].decode(), cri[3].removesuffix(b"\r"), cri[2] == b"F"
    if _DOCKER.match(line):
        try:
            wrapped = _unwrap(line)
        except (ValueError, msgspec.MsgspecError):
            return "", line, True
        return wrapped.stream, wrapped.log.encode().replace(b"\n", b" "), wrapped.log.endswith("\n")
    return "", line, True
