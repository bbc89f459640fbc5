"""Dates as people and programs write them, to the nanosecond. Without a zone, a date is UTC."""

import re
from datetime import UTC, datetime, timedelta

EXPECTED = "a number, or a date such as 2024-05-31 18:00:03.25"

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = (
    r"(?:[T_:, ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<digits>\d+))?)?"
    r" ?(?P<half>[AP]M)? ?(?:Z|UTC|GMT)?(?P<zone>[+-]\d\d(?::?\d\d)?)?(?: UTC)?)?"
)
_FORMS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)" + _CLOCK,
    r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})" + _CLOCK,
    r"(?P<day>\d\d?)(?P<either_order>[-/])(?P<month>\d\d?)[-/](?P<year>\d{4})" + _CLOCK,
    r"(?:[a-z]+, )?(?P<day>\d\d?)[-/ ](?P<month>[a-z]{3})[a-z]*[-/ ](?P<year>\d{4})" + _CLOCK,
    r"(?:[a-z]+, )?(?P<month>[a-z]{3})[a-z]* (?P<day>\d\d?),? (?P<year>\d{4})" + _CLOCK,
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)T(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)"
    r"(?:[.,](?P<digits>\d+))?Z?(?P<zone>[+-]\d\d(?::?\d\d)?)?",
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def date_ns(text: str) -> int:
    """Nanoseconds since the epoch. A ValueError says what was expected."""
    matches = (re.fullmatch(form, text, re.IGNORECASE | re.ASCII) for form in _FORMS)
    if (match := next(filter(None, matches), None)) is None:
        raise ValueError(EXPECTED)
    parts = match.groupdict("")
    name = parts["month"].lower()
    month = int(name) if name.isdigit() else _MONTHS.index(name) + 1 if name in _MONTHS else 0
    day = int(parts["day"])
    if "either_order" in parts and day != month and day <= 12:
        if month <= 12:
            raise ValueError("the year first, as in 2024-05-31: day and month could be either way")
        day, month = month, day
    hour, minute, second = (int(parts[part] or 0) for part in ("hour", "minute", "second"))
    if half := parts.get("half"):
        hour = hour % 12 + (12 if half.upper() == "PM" else 0)
    try:
        moment = datetime(int(parts["year"]), month, day, hour, minute, second, tzinfo=UTC)
    except ValueError:
        raise ValueError(EXPECTED) from None
    seconds = (moment - _EPOCH) // timedelta(seconds=1)
    if zone := parts["zone"].replace(":", ""):
        ahead_s = int(zone[1:3]) * 3600 + int(zone[3:] or 0) * 60
        seconds += ahead_s if zone[0] == "-" else -ahead_s
    return seconds * 10**9 + int(parts["digits"][:9].ljust(9, "0"))
