"""A column of a page as an array.

Each function first tries the whole column at once. That succeeds only where every value is plainly
right; otherwise values.py reads them one by one, and the faults are listed by row.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kvreplay.arrays import MISSING, Bools, Floats, Ints, Lists
from kvreplay.tables.cells import is_null, shown
from kvreplay.tables.notation import Notation
from kvreplay.trace.limits import MAX_TIME_NS, MAX_TOKENS
from kvreplay.trace.read.formats.usage import as_count
from kvreplay.trace.read.packing import pack_ids, pack_ints
from kvreplay.trace.read.pages import Column, as_list
from kvreplay.trace.read.values import (
    EXACT_FLOATS,
    Time,
    hash_bytes,
    read_count,
    read_id,
    read_ids,
    read_time,
)

T = TypeVar("T")

_DECIMALS = re.compile(r"(?:\d{1,15}(?:\.\d{1,20})?\n)++", re.ASCII)
_UTC_DATES = re.compile(
    r"(?:20\d\d-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|\+00:00)?\n)++", re.ASCII
)


class Times(NamedTuple):
    """A column of `values.Time`. None stands for all zero."""

    whole: Ints
    fraction: Floats | None = None
    is_ns: Bools | None = None


@dataclass
class Field:
    """One column, bound to a field. A null, or a value with a fault, reads as MISSING."""

    name: str  # as the file spells it
    column: Column
    faults: dict[int, str]  # by row; shared by the fields of a page, and the first one stays
    notation: Notation = field(default_factory=Notation)

    def counts(self) -> Ints:
        if (whole := self._integers(0, MAX_TOKENS)) is not None:
            return whole
        counts = self.each(lambda value: read_count(value, self.notation), MISSING)
        return np.array(counts, dtype=np.int64)

    def times(self) -> Times:
        if (whole := self._integers(1 - MAX_TIME_NS, MAX_TIME_NS - 1)) is not None:
            return Times(whole)
        column = self.column
        if isinstance(column, list):
            column = _plain_times(column, self.notation)
        if isinstance(column, np.ndarray):
            if column.dtype.kind == "f" and (np.abs(column) < EXACT_FLOATS).all():
                return Times(np.floor(column).astype(np.int64), column - np.floor(column))
            if column.dtype.kind == "M":
                ticks = column.view(np.int64)
                tick_ns = int(np.ones(1, column.dtype).astype("datetime64[ns]").view(np.int64)[0])
                if ticks.min() >= 0 and ticks.max() < MAX_TIME_NS // tick_ns:
                    return Times(ticks * tick_ns, is_ns=np.ones(len(ticks), dtype=np.bool_))
        times = self.each(lambda value: read_time(value, self.notation), Time(MISSING))
        wholes, fractions, is_ns = zip(*times, strict=True)
        return Times(np.array(wholes, dtype=np.int64), np.array(fractions), np.array(is_ns))

    def keys(self) -> Ints:
        """One id a row."""
        if (whole := self._integers(-(2**63), 2**63 - 1, from_text=False)) is not None:
            return whole
        return np.array(self.each(read_id, MISSING), dtype=np.int64)

    def labels(self) -> Ints:
        """A number for each value of any kind, equal where they are. A null or empty one is 0."""
        return np.array(list(map(label, as_list(self.column))), dtype=np.int64)

    def id_lists(self) -> Lists:
        """A null reads as an empty list."""
        if isinstance(self.column, Lists):
            return self.column
        packed = pack_ids(as_list(self.column)) or pack_ids(self.each(read_ids, []))
        assert packed is not None
        return Lists(*packed)

    def each(self, read: Callable[[Any], T], null: T, words_are_null: bool = True) -> list[T]:
        """`words_are_null`: so are strings such as "" and "NULL", as in a CSV file."""
        results = []
        for row, value in enumerate(as_list(self.column)):
            try:
                missing = is_null(value) if words_are_null else value is None
                results.append(null if missing else read(value))
            except ValueError as error:
                self.faults.setdefault(row, f"{self.name} is {shown(value)}; expected {error}")
                results.append(null)
        return results

    def _integers(self, least: int, most: int, from_text: bool = True) -> Ints | None:
        column = self.column
        if not isinstance(column, list):
            if isinstance(column, Lists) or column.dtype != np.int64:
                return None
            return column if least <= column.min() and column.max() <= most else None
        if from_text and type(column[0]) is str and set(map(type, column)) == {str}:
            digits = "".join(column)
            lengths = set(map(len, column))
            if digits.isascii() and digits.isdigit() and lengths <= set(range(1, 19)):
                column = list(map(int, column))
        return pack_ints(column, least, most, MISSING)


def values_of(fields: Mapping[str, Field], name: str, rows: int) -> list[Any]:
    """A field's unchecked values, or all None if the page lacks the field."""
    return as_list(fields[name].column) if name in fields else [None] * rows


def counts_of(fields: Mapping[str, Field], name: str, rows: int) -> Ints:
    """A field's counts, or all MISSING if the page lacks the field."""
    return fields[name].counts() if name in fields else np.full(rows, MISSING)


def label(value: Any) -> int:
    if is_null(value) or value in ([], {}):
        return 0
    return hash_bytes(str(as_count(value)).encode(errors="surrogatepass"))


def _plain_times(values: list[Any], notation: Notation) -> Column:
    """An array if all are floats, or all are decimals, or all are ISO dates in UTC."""
    kinds = set(map(type, values))
    if kinds == {float}:
        return np.array(values)
    if kinds != {str} or (text := "\n".join(values) + "\n").count("\n") != len(values):
        return values
    if notation.decimal_mark != "," and _DECIMALS.fullmatch(text):
        return np.array(list(map(float, values)))
    if _UTC_DATES.fullmatch(text):
        with suppress(ValueError):
            return np.array(text.replace("Z", "").replace("+00:00", "").split("\n")[:-1], "M8[ns]")
    return values
