"""Opens a file, tells from its first bytes what holds the rows, and gives its pages."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Protocol

import numpy as np

from kvreplay.errors import DataError, UnknownFormatError
from kvreplay.tables.delimited import Delimited
from kvreplay.tables.notation import Notation
from kvreplay.tables.streams import BrokenStream, Lines, Stream, as_text, is_json, unpacked
from kvreplay.trace.read.containers.csv_pages import csv_pages
from kvreplay.trace.read.containers.framing import framed_pages, is_framed
from kvreplay.trace.read.containers.json_pages import json_pages
from kvreplay.trace.read.log import FileLog
from kvreplay.trace.read.pages import Page, page_of_records
from kvreplay.trace.read.sources import STDIN

PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_MAX_SPOOLED_BYTES = 2**32


class Chooser(Protocol):
    """What a container must know before it gives a page: a CSV's header, and Parquet's columns."""

    def is_header(self, names: Sequence[str]) -> bool: ...
    def unknown_format(self, page: Page) -> DataError: ...
    def columns_to_read(self, sample: Page, metadata: dict[bytes, bytes]) -> Sequence[str]: ...


def file_pages(
    path: str, file: FileLog, chooser: Chooser, report: Callable[[float], None]
) -> Generator[Page, None, None]:
    try:
        with ExitStack() as stack:
            source = sys.stdin.buffer if path == STDIN else stack.enter_context(open(path, "rb"))
            size = os.path.getsize(path) if path != STDIN and os.path.isfile(path) else 0
            content = unpacked(file.name, source)
            if content.head.startswith((PARQUET, _ARROW_FILE, _ARROW_STREAM)):
                if content.under or not size:
                    path = os.path.join(stack.enter_context(TemporaryDirectory()), "trace")
                    _spool(content, path)
                file.container, pages = _binary_pages(content.head, path, file, chooser, report)
                size = 0
            else:
                file.container, pages = _text_pages(as_text(content), file, chooser)
            for page in pages:
                yield page
                if size:
                    report(source.tell() / size)
    except BrokenStream as error:
        raise file.error(str(error)) from None
    except OSError as error:
        raise file.error(f"cannot read: {error.strerror or error}") from None


def _spool(content: Stream, path: str) -> None:
    """Parquet is read from its end, which a pipe or a compressed stream does not allow."""
    with open(path, "wb") as target:
        for piece in content.pieces():
            target.write(piece)
            if content.under and target.tell() > _MAX_SPOOLED_BYTES:
                raise content.error("unpack it first: Parquet is unpacked only up to 4 GiB")


def _binary_pages(
    head: bytes, path: str, file: FileLog, chooser: Chooser, report: Callable[[float], None]
) -> tuple[str, Iterator[Page]]:
    from kvreplay.trace.read.containers.arrow_pages import ipc_pages, parquet_pages

    file.unit = "row"
    if head.startswith(PARQUET):
        return "Parquet", parquet_pages(path, file, chooser.columns_to_read, report)
    return "Arrow", ipc_pages(path, file, is_stream=head.startswith(_ARROW_STREAM))


def _has_header(text: Stream, chooser: Chooser) -> bool:
    head = Stream(text.name, iter([text.head]))
    return (
        not is_json(text) and Delimited(Lines(head, lambda *_: None), chooser.is_header).has_header
    )


def _text_pages(text: Stream, file: FileLog, chooser: Chooser) -> tuple[str, Iterator[Page]]:
    if is_framed(text) and not _has_header(text, chooser):
        return "JSON", framed_pages(text, file)
    if is_json(text):
        return "JSON", json_pages(text, file)
    table = Delimited(Lines(text, file.reject), chooser.is_header)
    if not table.has_header:
        header = page_of_records([dict.fromkeys(table.names)], np.array([table.header_line]), [])
        raise UnknownFormatError(f"{chooser.unknown_format(header)}{table.limit_note}")
    file.notation = Notation(table.delimiter)
    return "CSV", csv_pages(table, file)
