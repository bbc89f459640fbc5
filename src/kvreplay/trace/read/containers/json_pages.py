"""JSON as pages: an object a line, or objects in any other arrangement, such as an array."""

import codecs
import json
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import msgspec
import numpy as np

from kvreplay.arrays import Lists
from kvreplay.tables.cells import shown
from kvreplay.tables.streams import (
    MAX_RECORD_BYTES,
    PIECE_BYTES,
    TOO_LONG,
    BrokenStream,
    Lines,
    Stream,
)
from kvreplay.trace.read.containers.scanning import scan
from kvreplay.trace.read.formats.records import Record
from kvreplay.trace.read.log import PER_ITEM, FileLog
from kvreplay.trace.read.pages import Column, Page, as_list, page_of_records

_decode_line = msgspec.json.Decoder(dict).decode
_decode_at = json.JSONDecoder().raw_decode
_REFUSALS = (ValueError, msgspec.MsgspecError, RecursionError)
_PAIR = re.compile(
    rb'(?P<key> *(?P<mark>[{,]) *"(?P<name>[ !#-\[\]-~]*)" *: *)'
    rb'(?:(?P<list>\[[\d, ]*\])|"[^"\\\n]*"|[-.\w]+)'
)
_LINE_END = re.compile(rb" *} *\r?\n")
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_TOO_DEEP = "the JSON is nested too deeply (the limit is about 1,000 levels)"


def json_pages(text: Stream, file: FileLog) -> Iterator[Page]:
    if _is_an_object_a_line(text.head):
        lines = Lines(text, file.reject)
        return line_pages(lines, lines.blocks())
    return _Document(text.pieces(), file).pages()


def _is_an_object_a_line(head: bytes) -> bool:
    first, *others = [line.rstrip() for line in head.lstrip().split(b"\n", 8)]
    if first.startswith(b"["):
        return False
    # An object that fills the head is a long line; one that is left open goes on below, indented.
    if first.count(b"{") == first.count(b"}") or not any(others):
        return True
    return first[-1:] not in b"[{" and next(filter(None, others)).startswith(b'{"')


def line_pages(lines: Lines, blocks: Iterator[bytes]) -> Iterator[Page]:
    # Interpreted, the scanner is far slower than the parser that it stands in for.
    can_scan = not isinstance(scan, FunctionType)
    for block in blocks:
        if can_scan and (page := scan_lines(lines.number, block)):
            lines.number += len(page.places)
        else:
            texts = block.split(b"\n")[:-1]
            page = parse_lines(lines.number, texts)
            lines.number += len(texts)
        yield page


def scan_lines(first: int, block: bytes) -> Page | None:
    """Several times as fast as a parser, but only for lines that are shaped like the first."""
    befores: list[bytes] = []
    names: list[str] = []
    at = 0
    while pair := _PAIR.match(block, at):
        if (pair["mark"] == b"{") != (at == 0):
            return None
        is_list = pair["list"] is not None
        befores.append(block[at - _closes(befores) : pair.end("key") + is_list])
        names.append(pair["name"].decode())
        at = pair.end()
    ending = _LINE_END.match(block, at)
    if not (names and ending) or len(set(names)) < len(names):
        return None
    scanned = scan(block, befores, block[at - _closes(befores) : ending.end()])
    if scanned is None:
        return None
    columns: dict[str, Column] = {
        name: Lists(*column) if isinstance(column, tuple) else column
        for name, column in zip(names, scanned, strict=True)
    }
    count = len(scanned[0][1] if isinstance(scanned[0], tuple) else scanned[0])

    def records() -> list[Record]:
        rows = zip(*map(as_list, columns.values()), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]

    return Page(names, np.arange(first, first + count), columns.__getitem__, records)


def _closes(befores: list[bytes]) -> bool:
    """Whether the last value was a list, whose `]` then counts among the bytes that follow."""
    return bool(befores) and befores[-1].endswith(b"[")


def parse_lines(first: int, lines: list[bytes]) -> Page:
    try:
        records = list(map(_decode_line, lines))
    except _REFUSALS:
        return parse_lines_carefully(first, lines)
    return page_of_records(records, np.arange(first, first + len(lines)), [])


def parse_lines_carefully(first: int, lines: list[bytes]) -> Page:
    """Also takes blank lines, NaN, stray bytes in strings, and files joined without a newline."""
    records: list[Record] = []
    places: list[int] = []
    broken = []
    for number, line in enumerate(lines, first):
        try:
            found = _objects(line.decode(errors="surrogateescape")) if line else []
        except (ValueError, RecursionError) as error:
            broken.append((number, _cause(error)))
        else:
            records += found
            places += [number] * len(found)
    return page_of_records(records, np.array(places, dtype=np.int64), broken)


def _objects(text: str) -> list[Record]:
    found = []
    position = _next_value(text, 0)
    while position < len(text):
        value, end = _decode_at(text, position)
        found.append(_as_record(value))
        position = _next_value(text, end)
    return found


def _next_value(text: str, position: int) -> int:
    gap = _BETWEEN_OBJECTS.match(text, position)
    return gap.end() if gap else position


def _as_record(value: Any) -> Record:
    if not isinstance(value, dict):
        raise ValueError(
            f"expected a JSON object, found {'null' if value is None else shown(value)}"
        )
    return value


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        return "the JSON is cut off"
    found = shown(error.doc[error.pos : error.pos + 20])
    return f"not valid JSON at {found}: {error.msg.removesuffix(' at').lower()}"


class _Document:
    """Reads objects one at a time from a window on the text, so a huge array also streams."""

    def __init__(self, pieces: Iterator[bytes], file: FileLog) -> None:
        self.texts = codecs.iterdecode(pieces, "utf-8", errors="surrogateescape")
        self.file = file
        self.text = ""
        self.position = 0
        self.line = 1

    def pages(self) -> Iterator[Page]:
        records: list[Record] = []
        places: list[int] = []
        broken: list[tuple[int, str]] = []
        size = items = last_line = 0
        in_array = False
        try:
            while mark := self._next_mark():
                if mark == ("]" if in_array else "["):
                    in_array = not in_array
                    self._advance(self.position + 1)
                    continue
                items += 1
                place = self.line + (items * PER_ITEM if self.line == last_line else 0)
                value, length = self._next_value()
                last_line = self.line
                try:
                    records.append(_as_record(value))
                    places.append(place)
                except ValueError as error:
                    broken.append((place, str(error)))
                size += length
                if size >= PIECE_BYTES:
                    yield page_of_records(records, np.array(places, dtype=np.int64), broken)
                    records, places, broken, size = [], [], [], 0
            if in_array:
                broken.append((self.line, "the JSON is cut off: the array has no closing ]"))
        except BrokenStream as error:
            broken.append((self.line, str(error)))
        yield page_of_records(records, np.array(places, dtype=np.int64), broken)

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Double what is held, so that a long object is parsed only a few times."""
        held = [self.text[self.position :]]
        if len(held[0]) > MAX_RECORD_BYTES:
            raise self.file.error(TOO_LONG, self.line)
        wanted = min(len(held[0]), MAX_RECORD_BYTES - len(held[0]))
        while wanted >= 0 and (text := next(self.texts, None)) is not None:
            held.append(text)
            wanted -= len(text)
        if len(held) > 1:
            self.text, self.position = "".join(held), 0
        return len(held) > 1

    def _next_mark(self) -> str:
        """The first character of the next value, or nothing at the end."""
        skipped = 0
        while skipped <= MAX_RECORD_BYTES:
            start = _next_value(self.text, self.position)
            skipped += start - self.position
            self._advance(start)
            if start < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]
        raise self.file.error(TOO_LONG, self.line)

    def _next_value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = _decode_at(self.text, self.position)
            except json.JSONDecodeError as error:
                # A value that the window cuts fails in its last few characters, or in a string.
                at_edge = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if at_edge and self._read_more():
                    continue
                self._advance(error.pos)
                if at_edge and not self.text.rstrip().endswith(("}", "]")):
                    raise BrokenStream(_cause(error)) from None
                # There is no telling where the next object starts, so this cannot be skipped.
                raise self.file.error(_cause(error), self.line) from None
            except (ValueError, RecursionError) as error:
                raise self.file.error(_cause(error), self.line) from None
            length = end - self.position
            self._advance(end)
            return value, length
