"""Delimited text as pages. The header is the first line whose names make a trace."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from kvreplay.formatting import counted
from kvreplay.trace.limits import MAX_RECORD_BYTES, MAX_TITLE_LINES
from kvreplay.trace.read.containers.streams import PIECE_BYTES, Lines
from kvreplay.trace.read.formats.format import Record, plain_name
from kvreplay.trace.read.log import FileLog
from kvreplay.trace.read.pages import Column, Page

DELIMITERS = ",;\t|"


def csv_pages(
    pieces: Iterator[bytes], file: FileLog, is_header: Callable[[Sequence[str]], bool]
) -> Iterator[Page]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    source = Lines(pieces, file)
    size = 0

    def texts() -> Iterator[str]:
        nonlocal size
        for block in source.blocks():
            for line in block.decode(errors="surrogateescape").split("\n")[:-1]:
                source.number += 1
                size += len(line)
                yield line + "\n"

    lines = texts()
    names, delimiter = _find_header((line for line in lines if line.strip()), is_header)
    rows: list[list[str]] = []
    places: list[int] = []
    broken: list[tuple[int, str]] = []
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    width = len(names)
    # A header that names no trace is handed on by itself, to be refused with its names.
    is_trace = is_header(names)
    while is_trace:
        start = source.number
        try:
            row = next(reader, None)
        except csv.Error as error:
            # A quote that was left open has swallowed an unknown number of rows.
            if source.number > start + 1:
                raise file.error(f"a quote is not closed ({error})", start) from None
            broken.append((start, f"not valid CSV: {str(error).partition(' - ')[0]}"))
            continue
        if row is None:
            break
        if not "".join(row).strip(" \t\x1a") or row[1:width] == names[1:] != []:
            continue  # blank, or the header again where files were joined
        if len(row) < width or "".join(row[width:]).strip():
            found = counted(len(row), "field")
            broken.append((start, f"found {found}; the header has {width}"))
        else:
            rows.append(row)
            places.append(start)
        if size >= PIECE_BYTES:
            yield _page(names, rows, places, broken, delimiter, file)
            rows, places, broken, size = [], [], [], 0
    yield _page(names, rows, places, broken, delimiter, file)


def _find_header(
    lines: Iterator[str], is_header: Callable[[Sequence[str]], bool]
) -> tuple[list[str], str]:
    """The names and the delimiter; failing that, those of the line that splits into most."""
    widest: tuple[list[str], str] = ([], ",")
    for line in islice(lines, MAX_TITLE_LINES + 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            try:
                row = next(csv.reader([line[: 2**16]], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            names = [name.strip().removeprefix("#").strip() for name in row]
            while names and not names[-1]:
                names.pop()
            if len(names) > 1 and is_header(names):
                return names, delimiter
            if len(names) > len(widest[0]):
                widest = names, delimiter
    return widest


def _page(
    names: list[str],
    rows: list[list[str]],
    places: list[int],
    broken: list[tuple[int, str]],
    delimiter: str,
    file: FileLog,
) -> Page:
    def column(name: str) -> Column:
        if list(map(plain_name, names)).count(plain_name(name)) > 1:
            raise file.error(f"the header has {name!r} more than once")
        index = names.index(name)
        return [row[index] or None for row in rows]

    def records() -> list[Record]:
        return [dict(zip(names, row, strict=False)) for row in rows]

    return Page(names, np.array(places, dtype=np.int64), column, records, broken, delimiter == ";")
