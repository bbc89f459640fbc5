"""Opens a file, tells from its first bytes what holds the rows, and gives its pages."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Protocol

from kvreplay.trace.read.containers.csv_pages import csv_pages
from kvreplay.trace.read.containers.json_pages import json_pages
from kvreplay.trace.read.containers.streams import (
    BrokenStream,
    as_utf8,
    decompressed,
    peek,
    read_pieces,
)
from kvreplay.trace.read.log import FileLog
from kvreplay.trace.read.pages import Page
from kvreplay.trace.read.sources import STDIN

PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
# Not a CSV title in brackets, such as "[2024-05-31] export".
_JSON_START = re.compile(rb'$|[{\x1e]|\[\s*($|[][{"]|(null|[-.\d]+)\s*,)')
_MAX_SPOOLED_BYTES = 2**32
_REFUSED = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "this is a pickle, which can run code and is never loaded; save it as JSONL or Parquet"
    ),
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): (
        "this is a zip archive or a workbook; unpack it, or save the sheet as CSV"
    ),
    (b"version https://git-lfs",): "this is a Git LFS pointer; fetch the data with `git lfs pull`",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "this is a web page; download the raw file",
}


class Chooser(Protocol):
    """What a container must know before it gives a page: a CSV's header, and Parquet's columns."""

    def is_header(self, names: Sequence[str]) -> bool: ...
    def columns_to_read(self, sample: Page, metadata: dict[bytes, bytes]) -> Sequence[str]: ...


def file_pages(
    path: str, file: FileLog, chooser: Chooser, report: Callable[[float], None]
) -> Iterator[Page]:
    try:
        with ExitStack() as stack:
            source = sys.stdin.buffer if path == STDIN else stack.enter_context(open(path, "rb"))
            size = os.path.getsize(path) if path != STDIN and os.path.isfile(path) else 0
            layers, pieces = decompressed(read_pieces(source))
            head, pieces = peek(pieces, 512)
            if head.startswith((PARQUET, _ARROW_FILE, _ARROW_STREAM)):
                if layers or not size:
                    path = os.path.join(stack.enter_context(TemporaryDirectory()), "trace")
                    _spool(pieces, path, bool(layers), file)
                file.container, pages = _binary_pages(head, path, file, chooser, report)
                size = 0
            else:
                file.container, pages = _text_pages(head, pieces, file, chooser)
            for page in pages:
                yield page
                if size:
                    report(source.tell() / size)
    except BrokenStream as error:
        raise file.error(str(error)) from None
    except OSError as error:
        raise file.error(f"cannot read: {error.strerror or error}") from None


def _spool(pieces: Iterator[bytes], path: str, is_compressed: bool, file: FileLog) -> None:
    """Parquet is read from its end, which a pipe or a compressed stream does not allow."""
    with open(path, "wb") as target:
        for piece in pieces:
            target.write(piece)
            if is_compressed and target.tell() > _MAX_SPOOLED_BYTES:
                raise file.error("unpack it first: Parquet is unpacked only up to 4 GiB")


def _binary_pages(
    head: bytes, path: str, file: FileLog, chooser: Chooser, report: Callable[[float], None]
) -> tuple[str, Iterator[Page]]:
    from kvreplay.trace.read.containers.arrow_pages import ipc_pages, parquet_pages

    file.unit = "row"
    if head.startswith(PARQUET):
        return "Parquet", parquet_pages(path, file, chooser.columns_to_read, report)
    return "Arrow", ipc_pages(path, file, is_stream=head.startswith(_ARROW_STREAM))


def _text_pages(
    head: bytes, pieces: Iterator[bytes], file: FileLog, chooser: Chooser
) -> tuple[str, Iterator[Page]]:
    for magics, cause in _REFUSED.items():
        if head.startswith(magics):
            raise file.error(cause)
    if head[257:262] == b"ustar":
        raise file.error("this is a tar archive; unpack it and name the folder")
    head, pieces = peek(as_utf8(pieces), 2**16)
    if b"\0" in head[:256]:
        raise file.error("this is binary data; expected JSON, CSV, Parquet or Arrow")
    # A first line that was cut, as by `tail -c`, or a comment, is a bad row and not a CSV title.
    first, *others = head.lstrip().split(b"\n", 3)[:3]
    if _JSON_START.match(first) or any(line.startswith(b'{"') for line in others):
        return "JSON", json_pages(pieces, file)
    return "CSV", csv_pages(pieces, file, chooser.is_header)
