"""One value from a file, read with care. A ValueError says what was expected."""

import json
import math
import re
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from kvreplay.trace.limits import MAX_TIME_NS, MAX_TOKENS
from kvreplay.trace.read import dates
from kvreplay.trace.read.log import shown
from kvreplay.trace.read.packing import LARGE_ID_MASK

EXACT_FLOATS = 2**53

_NULL_WORDS = {"", "null", "none", "na", "n/a", "\\n"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(([.,' \u00a0\u202f\u2019])\d{3})(?:\2\d{3})*([.,]\d+)?")
_INTEGER_ID = re.compile(r"(0|-?[1-9][0-9]{0,19})(\.0+)?")
_ROUNDED_ID = re.compile(r"-?\d[.,]\d+e\+?\d+", re.IGNORECASE)


class Time(NamedTuple):
    """`whole + fraction` of the column's unit, or of nanoseconds if the value had its own."""

    whole: int
    fraction: float = 0.0
    is_ns: bool = False


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _NULL_WORDS)


def read_count(value: Any, decimal_comma: bool = False) -> int:
    number = _number(value, decimal_comma, is_whole=True)
    if number is None or not 0 <= number <= MAX_TOKENS or number != int(number):
        raise ValueError(f"a whole number from 0 to {MAX_TOKENS:,}")
    return int(number)


def read_time(value: Any, decimal_comma: bool = False) -> Time:
    number = _number(value, decimal_comma, is_whole=False)
    if number is not None:
        if not abs(number) < MAX_TIME_NS:
            raise ValueError("a finite time of a plausible size")
        whole = math.floor(number)
        return Time(whole, float(number - whole))
    if isinstance(value, np.timedelta64):
        return Time(int(value.astype("timedelta64[ns]").astype(np.int64)), is_ns=True)
    if not isinstance(value, str | date):
        raise ValueError(dates.EXPECTED)
    ns = dates.date_ns(str(value).strip())
    if not 0 <= ns < MAX_TIME_NS:
        raise ValueError("a date from 1970 to 2115")
    return Time(ns, is_ns=True)


def _number(value: Any, decimal_comma: bool, is_whole: bool) -> int | float | None:
    if isinstance(value, int | float):
        return None if isinstance(value, bool) else value
    if not isinstance(value, str | Decimal) or len(text := str(value).strip()) > 64:
        return None
    if grouped := _GROUPED.fullmatch(text):
        mark, decimals = grouped[2], grouped[3]
        if mark not in ".," or decimals or text.count(mark) > 1:
            text = text.replace(mark, "")
        elif mark != ("," if decimal_comma else "."):
            # Not the file's decimal mark. 4,808 tokens can only be thousands; a time can be either.
            if is_whole and (mark == "," or not text.endswith("000")):
                text = text.replace(mark, "")
            elif is_whole or mark == ",":
                raise ValueError(f"plain digits: {mark!r} could mark decimals or thousands")
        elif is_whole and decimal_comma:
            raise ValueError("plain digits: ',' could mark decimals or thousands")
    if not _NUMBER.fullmatch(text := text.replace(",", ".")):
        return None
    return int(text) if text.lstrip("+-").isdigit() else float(text)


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


def embedded_json(value: Any) -> Any:
    """A list or object that a CSV cell or a log line holds as a string."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value
