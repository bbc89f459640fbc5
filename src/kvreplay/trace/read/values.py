"""One value from a file, read with care. A ValueError says what was expected."""

import math
import re
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from kvreplay.tables import dates
from kvreplay.tables.cells import shown
from kvreplay.tables.notation import Notation
from kvreplay.trace.limits import MAX_TIME_NS, MAX_TOKENS
from kvreplay.trace.read.packing import LARGE_ID_MASK

EXACT_FLOATS = 2**53

_UNSETTLED = Notation()  # for a value with no rows around it
_INTEGER_ID = re.compile(r"(0|-?[1-9][0-9]{0,19})(\.0+)?")
_ROUNDED_ID = re.compile(r"-?\d[.,]\d+e\+?\d+", re.IGNORECASE)


class Time(NamedTuple):
    """`whole + fraction` of the column's unit, or of nanoseconds if the value had its own."""

    whole: int
    fraction: float = 0.0
    is_ns: bool = False


def read_count(value: Any, notation: Notation = _UNSETTLED) -> int:
    number = notation.number(value, is_whole=True)
    if number is None or not 0 <= number <= MAX_TOKENS or number != int(number):
        raise ValueError(f"a whole number from 0 to {MAX_TOKENS:,}")
    return int(number)


def read_time(value: Any, notation: Notation = _UNSETTLED) -> Time:
    number = notation.number(value)
    if number is not None:
        if not abs(number) < MAX_TIME_NS:
            raise ValueError("a finite time of a plausible size")
        whole = math.floor(number)
        return Time(whole, float(number - whole))
    if isinstance(value, np.timedelta64):
        return Time(int(value.astype("timedelta64[ns]").astype(np.int64)), is_ns=True)
    if not isinstance(value, str | date):
        raise ValueError(dates.EXPECTED)
    ns = dates.date_ns(str(value).strip(), notation.day_first)
    if not 0 <= ns < MAX_TIME_NS:
        raise ValueError("a date from 1970 to 2115")
    return Time(ns, is_ns=True)


def read_id(value: Any) -> int:
    """An id as a signed 64-bit integer. 7, 7.0 and "7" are one id; other strings are hashed."""
    if isinstance(value, Decimal):
        value = str(value)
    if isinstance(value, str):
        if match := _INTEGER_ID.fullmatch(value := value.strip()):
            value = int(match[1])
        elif _ROUNDED_ID.fullmatch(value):
            raise ValueError("an id with all its digits: this one has been rounded")
        elif value and value != "...":
            return hash_bytes(value.encode(errors="surrogatepass"))
    elif isinstance(value, float) and value.is_integer():
        if abs(value) >= EXACT_FLOATS:
            raise ValueError("an id with all its digits: a float this large has lost some")
        value = int(value)
    elif isinstance(value, bytes):
        return hash_bytes(value)
    if not isinstance(value, int) or isinstance(value, bool):
        raise ValueError("an integer or a string")
    if -(2**63) <= value < 2**63:
        return value
    return (value - 2**64) ^ LARGE_ID_MASK if 0 < value < 2**64 else hash_bytes(b"%d" % value)


def hash_bytes(data: bytes | memoryview) -> int:
    return xxh3_64_intdigest(data) - 2**63


def read_ids(value: Any) -> list[int]:
    """A list of ids, or one written as text: [1, 2], 1 2, 1;2 and so on."""
    if isinstance(value, str):
        text = value.strip()
        if text[:1] + text[-1:] in ("[]", "()", "{}"):
            text = text[1:-1]
        elif text[:1] in tuple("[({"):
            raise ValueError("a list of ids, and this one is cut off")
        value = [item.strip("'\"") for item in re.split(r"[\s,;|]+", text) if item]
    if not isinstance(value, list):
        raise ValueError("a list of ids")
    ids = []
    for item in value:
        try:
            ids.append(read_id(item))
        except ValueError as error:
            found = "null" if item is None else shown(item)
            raise ValueError(f"each id to be {error}, but one is {found}") from None
    return ids
