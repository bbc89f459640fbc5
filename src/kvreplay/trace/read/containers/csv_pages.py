"""Delimited text as pages."""

from collections.abc import Iterator

import numpy as np

from kvreplay.tables.cells import plain_name
from kvreplay.tables.delimited import SUMS, Delimited
from kvreplay.trace.read.formats.records import Record
from kvreplay.trace.read.log import FileLog
from kvreplay.trace.read.pages import Column, Page


def csv_pages(table: Delimited, file: FileLog) -> Iterator[Page]:
    rows: list[list[str]] = []
    places: list[int] = []
    broken: list[tuple[int, str]] = []
    page_start = table.bytes_read  # which grows by a block of lines at a time
    for line, row in table.rows(lambda line, cause: broken.append((line, cause))):
        if rows and table.bytes_read != page_start:
            yield _page(table.names, rows, places, broken.copy(), file)
            rows, places, page_start = [], [], table.bytes_read
            broken.clear()
        rows.append(row)
        places.append(line)
    if rows and rows[-1][0].strip().lower() in SUMS:
        broken.append((places.pop(), f"this is a row of totals, by its {rows.pop()[0].strip()!r}"))
    yield _page(table.names, rows, places, broken, file)


def _page(
    names: list[str],
    rows: list[list[str]],
    places: list[int],
    broken: list[tuple[int, str]],
    file: FileLog,
) -> Page:
    def column(name: str) -> Column:
        if list(map(plain_name, names)).count(plain_name(name)) > 1:
            raise file.error(f"the header has {name!r} more than once")
        index = names.index(name)
        return [row[index] or None for row in rows]

    def records() -> list[Record]:
        return [dict(zip(names, row, strict=False)) for row in rows]

    return Page(names, np.array(places, dtype=np.int64), column, records, broken)
