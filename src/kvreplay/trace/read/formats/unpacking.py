"""For formats whose records must be taken apart to give a flat row a request."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

from kvreplay.tables.cells import shown
from kvreplay.tables.dates import date_ns
from kvreplay.trace.limits import EPOCH_NS
from kvreplay.trace.read.formats.history import ResponseStore
from kvreplay.trace.read.formats.records import Record, plain_key
from kvreplay.words.notices import Notice

# For the formats that unpack to rows with the fields' own names.
OWN_NAMES = {
    name: (name,)
    for name in (
        *("token_ids", "messages", "text", "output_text", "tools", "system", "request_key"),
        *("cache_inside", "follows", "output_estimate", "prefix_length", "prefix_group"),
    )
}


# The key of a row under which it has the objects that it came from, the innermost first.
SOURCES = "its sources"
# Why requests are left out. Each follows "skipped 3 requests".
FAILED = "that failed"
NOT_GENERATION = "of other calls than generation"
COPIED_BY_FORK = "that a fork copied from its parent"


class OtelSpan(NamedTuple):
    """An OpenTelemetry span, which may have requests inside it."""

    inside: str | None
    is_agent: bool
    is_tool: bool


@dataclass
class Unpacking:
    """One file, while its records are unpacked in order."""

    file_number: int
    warn: Callable[[Notice], None]
    renamed: frozenset[str]  # the fields that --column names
    responses: ResponseStore  # of all the trace's files
    has_given_format: bool = False
    number: int = 0  # of the record, from 1
    memory: dict[Any, Any] = field(default_factory=dict)  # what a format keeps for later records
    left_out: Counter[str] = field(default_factory=Counter)  # requests, by why
    spans: dict[str, OtelSpan] = field(default_factory=dict)  # by name

    def refuse_others(self, record: Record, pattern: str, known: Collection[str]) -> None:
        """A field whose name fits the pattern changes the requests, so it must be one of these."""
        for name, value in record.items():
            key = plain_key(name)
            is_unknown = re.search(pattern, key) and key not in map(plain_key, known)
            if is_unknown and value and not self.has_given_format:
                raise ValueError(
                    f"{shown(name)} is not read, and could change the requests. If it changes "
                    "nothing, give --format"
                )

    @property
    def record_name(self) -> str:
        """A name for the current record, distinct among all of a trace's records."""
        return f"record {self.number} of file {self.file_number}"


def elapsed_ns(start: Any, end: Any, unit_ns: int = 10**9) -> int | None:
    """The time between two dates, or two numbers. None if either cannot be read.

    A number counts `unit_ns`, unless it has the size of a date since the epoch in another unit.
    """
    try:
        return _ns(end, unit_ns) - _ns(start, unit_ns)
    except (ValueError, TypeError, OverflowError):
        return None


def _ns(time: Any, unit_ns: int) -> int:
    if isinstance(time, str | date) and not str(time).replace(".", "", 1).isdecimal():
        return date_ns(str(time).strip())
    number = int(time) if str(time).isdecimal() else float(time)
    units = (1, 10**3, 10**6, 10**9)
    unit_ns = next((unit for unit in units if EPOCH_NS[0] <= number * unit < EPOCH_NS[1]), unit_ns)
    if isinstance(number, int):
        return number * unit_ns
    return round(number * unit_ns / 1000) * 1000  # a float's date is good to 1 µs
