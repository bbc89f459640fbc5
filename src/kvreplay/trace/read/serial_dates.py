"""Dates that look like numbers: a spreadsheet's 45246.76, and 20250301100000."""

import numpy as np

from kvreplay.arrays import Floats, Ints

_DAY_NS = 86400 * 10**9
_SERIAL_OF_EPOCH = 25569  # a spreadsheet counts days from 1899-12-30
_SERIALS = (36892, 73051)  # from 2001 to 2100


def numbers_as_dates(
    whole: Ints, fraction: Floats, unit: str | None, expects_dates: bool
) -> tuple[Ints, str] | None:
    """Nanoseconds since the epoch and the kind of date, if they can be nothing else.

    `unit` is the value of --time-unit.
    """
    least, most = int(whole.min()), int(whole.max())
    if _SERIALS[0] <= least and most < _SERIALS[1] and unit in (None, "d"):
        # Seconds since midnight have this size too. They are seldom finer than microseconds, would
        # not all be within one second, and as parts of a day would not fall on whole seconds.
        seconds = fraction * 86400
        is_fine = (np.abs(fraction * 1e6 - np.rint(fraction * 1e6)) > 1e-3).any()
        on_seconds = (np.abs(seconds - np.rint(seconds)) < 1e-3).all()
        if unit or (is_fine and (expects_dates or on_seconds or np.ptp(whole + fraction) < 1)):
            within_ns = np.rint(seconds * 1e5).astype(np.int64) * 10**4  # as exact as 15 digits are
            return (whole - _SERIAL_OF_EPOCH) * _DAY_NS + within_ns, "a spreadsheet's dates"
    digits = len(str(most))
    if unit is None and digits in (12, 14, 17) and least >= 2001 * 10 ** (digits - 4):
        dates = _compact(whole * 10 ** (17 - digits))
        if dates is not None:
            rest_ns = np.rint(fraction * 100).astype(np.int64) * 10**7 * (digits == 14)
            return dates + rest_ns, "compact dates"
    return None


def _compact(numbers: Ints) -> Ints | None:
    """Nanoseconds since the epoch, from YYYYMMDDhhmmss and three digits of milliseconds."""
    year, month, day, hour, minute = (numbers // 10**place for place in (13, 11, 9, 7, 5))
    month, day, hour, minute, ms = month % 100, day % 100, hour % 100, minute % 100, numbers % 10**5
    months = (12 * (year - 1970) + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1)
    is_date = (year < 2100) & (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
    if not (is_date & (hour < 24) & (minute < 60) & (ms < 61_000)).all():
        return None
    dates: Ints = days.astype(np.int64) * _DAY_NS + ((60 * hour + minute) * 60_000 + ms) * 10**6
    return dates
