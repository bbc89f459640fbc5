"""Dates as people and programs write them, to the nanosecond. Without a zone, a date is UTC."""

import re
from datetime import UTC, datetime, timedelta

EXPECTED = "a number, or a date such as 2024-05-31 18:00:03.25"

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = (
    r"(?:[T_:,@ ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?P<seconds>:\d\d(?:[.,]\d+)?)?"
    r" ?(?P<half>[AP]M)? ?(?:Z|UTC|GMT)?(?P<zone>[+-]\d\d(?::?\d\d)?)?(?: UTC)?)?"
)
_FORMS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
    r"(?P<day>\d\d?)(?P<either_order>[-/])(?P<month>\d\d?)[-/](?P<year>\d{4})",
    r"(?:[a-z]+, )?(?P<day>\d\d?)[-/ ](?P<month>[a-z]{3})[a-z]*[-/ ](?P<year>\d{4})",
    r"(?:[a-z]+, )?(?P<month>[a-z]{3})[a-z]* (?P<day>\d\d?),? (?P<year>\d{4})",
)
# `fromisoformat` takes any character for the T, and would read a date's zone as its time of day.
_ISO = re.compile(r"\d{4}-?\d\d-?\d\d[T _]\d\d:?\d\d:?\d\d(?:[.,]\d+)?(?:Z|[+-][\d:]+)?")
_NANOSECONDS = re.compile(r"[.,]\d{6}(\d{1,3})")  # which a datetime does not hold
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def date_ns(text: str, day_first: bool | None = None) -> int:
    """Nanoseconds since the epoch. A ValueError says what was expected."""
    text = text.upper()
    text = text if _ISO.fullmatch(text) else _as_iso(text, day_first)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(EXPECTED) from None
    microseconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta.resolution
    rest = _NANOSECONDS.search(text)
    return 1000 * microseconds + (int(rest[1].ljust(3, "0")) if rest else 0)


def _as_iso(text: str, day_first: bool | None) -> str:
    matches = (re.fullmatch(form + _CLOCK, text, re.IGNORECASE | re.ASCII) for form in _FORMS)
    if (match := next(filter(None, matches), None)) is None:
        raise ValueError(EXPECTED)
    parts = match.groupdict("")
    name = parts["month"].lower()
    month = int(name) if name.isdigit() else _MONTHS.index(name) + 1 if name in _MONTHS else 0
    day, hour = int(parts["day"]), int(parts["hour"] or 0)
    if "either_order" in parts and day != month and day <= 12:
        if month <= 12 and day_first is None:
            raise ValueError(
                "the year first, as in 2024-05-31: no row shows whether day or month comes first"
            )
        if month > 12 or not day_first:
            day, month = month, day
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"] == "PM" else 0)
    clock = f"{hour:02}:{parts['minute'] or '00'}{parts['seconds']}{parts['zone']}"
    return f"{parts['year']}-{month:02}-{day:02}T{clock}"
