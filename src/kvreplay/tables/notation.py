"""How one file writes numbers and dates. `2.500` and `6/1/2024` are read as its other rows show."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from kvreplay.tables.cells import shown
from kvreplay.words.notices import Notice, notice

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(([.,' \u00a0\u202f\u2019])\d{3})(?:\2\d{3})*([.,]\d+)?")

_EITHER_MARK = r"[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_DAY_OR_MONTH, _DAY = r"(0?[1-9]|1[0-2])[-/]", r"(1[3-9]|2\d|3[01])[-/]"
_EITHER_ORDER = rf"0?([1-9]|1[0-2])[-/](?!0?\1[-/]){_DAY_OR_MONTH}\d{{4}}"
_POINT, _COMMA = "a decimal point", "a decimal comma"
_DAY_FIRST, _MONTH_FIRST = "the day first", "the month first"

# Gives the first value of a column that begins with a pattern, and its place.
_Search = Callable[[str], str | None]


def _shows(decimal: str, thousands: str) -> str:
    with_decimals = rf"[\d{thousands}' \u00a0\u202f\u2019]*+[{decimal}]\d+([eE][+-]?\d+)?"
    with_millions = rf"[1-9]\d{{0,2}}([{thousands}]\d{{3}}){{2,}}"
    return rf"(?!{_EITHER_MARK})[+-]?({with_decimals}|{with_millions})$"


class _Question:
    """Which of two ways a file writes something in. Some values show it, and others need it."""

    def __init__(self, in_doubt: str, ways: dict[str, str]) -> None:
        self._in_doubt = in_doubt
        self._ways = ways
        self.doubt: str | None = None  # the first value that could be read either way
        self.shown_by: dict[str, str] = {}  # the first value that shows each way

    def observe(self, search: _Search, also: dict[str, str] | None = None) -> None:
        self.doubt = self.doubt or search(self._in_doubt)
        for way, pattern in (*self._ways.items(), *(also or {}).items()):
            if way not in self.shown_by and (example := search(pattern)):
                self.shown_by[way] = example
        if self.doubt and len(self.shown_by) > 1:
            both = ", and ".join(f"{value} implies {way}" for way, value in self.shown_by.items())
            raise ValueError(f"{self.doubt} can be read in two ways: {both}")

    @property
    def answer(self) -> str | None:
        return next(iter(self.shown_by), None)

    @property
    def is_open(self) -> bool:
        return self.doubt is not None and not self.shown_by


class Notation:
    """One file's notation. `observe` its values until it is not `in_doubt`, then read them."""

    def __init__(self, delimiter: str = ",") -> None:
        self._delimiter = delimiter
        self._marks = _Question(_EITHER_MARK, {_POINT: _shows(".", ","), _COMMA: _shows(",", ".")})
        day_first, month_first = rf"{_DAY}{_DAY_OR_MONTH}\d{{4}}", rf"{_DAY_OR_MONTH}{_DAY}\d{{4}}"
        self._order = _Question(_EITHER_ORDER, {_DAY_FIRST: day_first, _MONTH_FIRST: month_first})
        # A whole number shows thousands, but only by the mark that goes with the delimiter.
        self._in_counts = (
            {_COMMA: r"[1-9]\d{0,2}\.(?!000)\d{3}$"}
            if delimiter == ";"
            else {_POINT: r"[1-9]\d{0,2},\d{3}$"}
        )

    def observe(self, column: Sequence[Any], place: Callable[[int], str], are_whole: bool) -> None:
        """`place` names a row. A ValueError says that the rows disagree where it matters."""
        cells = [cell if type(cell) is str else "" for cell in column]
        if not any(map("".join(cells).__contains__, ".,/-")):
            return
        text = "\n".join(["", *map(str.strip, cells)])
        if text.count("\n") > len(cells):  # a value of several lines is no number or date
            one_line_each = ("" if "\n" in cell else cell for cell in map(str.strip, cells))
            text = "\n".join(["", *one_line_each])

        def search(pattern: str) -> str | None:
            if match := re.search(f"\n{pattern}", text, re.MULTILINE | re.ASCII):
                row = text.count("\n", 0, match.start())
                return f"{shown(cells[row])} ({place(row)})"
            return None

        if search(r"-?[^-/:.,\n]*+[.,]"):
            self._marks.observe(search, self._in_counts if are_whole else None)
        if search(r"\d\d?[-/]"):
            self._order.observe(search)

    @property
    def in_doubt(self) -> bool:
        return self._marks.is_open or self._order.is_open

    @property
    def decimal_mark(self) -> str | None:
        return {_POINT: ".", _COMMA: ","}.get(self._marks.answer or "")

    @property
    def day_first(self) -> bool | None:
        return None if self._order.answer is None else self._order.answer == _DAY_FIRST

    def warnings(self) -> list[Notice]:
        """Call it once the file is read. In a comma-separated file, a point is a decimal mark."""
        if self._delimiter == "," or not self._marks.is_open:
            return []
        return [notice("decimal_mark_unknown", example=self._marks.doubt)]

    def number(self, value: Any, is_whole: bool = False) -> int | float | None:
        """None for what is no number. A ValueError says what was expected of a doubtful one."""
        if isinstance(value, int | float):
            return None if isinstance(value, bool) else value
        if not isinstance(value, str | Decimal) or len(text := str(value).strip()) > 64:
            return None
        if isinstance(value, str) and (grouped := _GROUPED.fullmatch(text)):
            mark, decimals = grouped[2], grouped[3]
            is_clear = mark not in ".," or decimals or text.count(mark) > 1
            if is_clear or self._marks_thousands(mark, is_whole):
                text = text.replace(mark, "")
        if not _NUMBER.fullmatch(text := text.replace(",", ".")):
            return None
        return int(text) if text.lstrip("+-").isdigit() else float(text)

    def _marks_thousands(self, mark: str, is_whole: bool) -> bool:
        if self.decimal_mark:
            return mark != self.decimal_mark
        is_doubtful = is_whole if self._delimiter == ";" else mark == ","
        if is_doubtful:
            raise ValueError(
                f"plain digits: no row shows whether {mark!r} marks decimals or thousands"
            )
        return False
