"""Sizes, bandwidths and durations as people write them.

Units ignore case, except that `B` is bytes and `b` is bits. A value that could well mean two
things is refused, with the spelling of each.
"""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Literal, NamedTuple

from kvreplay.errors import UsageError

_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_BINARY = {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40, "pi": 2**50}
_TOKENS = {p + word: n for p, n in _DECIMAL.items() for word in ("tok", "token", "tokens")}
_BLOCKS = {p + word: n for p, n in _DECIMAL.items() for word in ("block", "blocks")}
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400} | {
    unit: Fraction(1, 10**digits) for unit, digits in (("ms", 3), ("us", 6), ("µs", 6), ("ns", 9))
}
_QUANTITY = re.compile(
    r"\s*((?:\d{1,24}\.?\d{0,24}|\.\d{1,24})(?:e[+-]?\d{1,2})?)\s*(\S*)\s*", re.IGNORECASE
)
_DATA_UNIT = re.compile(r"([kmgtp]i?|)(bit|b)(/s|ps|)", re.IGNORECASE | re.ASCII)


class Bare(NamedTuple):
    """Which numbers without a unit an option refuses. Smaller ones are seconds."""

    refused_from: float  # the least number that is a plausible value in one of `units`
    units: tuple[str, ...] = ("ms",)


BARE_KERNEL = Bare(0.001, ("us", "ms"))
BARE_STEP = Bare(1)  # a TPOT, or the age of a router's view
BARE_LATENCY = Bare(50)  # a TTFT, or the time between two looks at a fleet
BARE_INTERVAL = Bare(1000)  # a moment in a run, or a part of one
BARE_PERIOD = Bare(5000)  # the length of a trace, or a prefix's lifetime
BARE_SAVED = Bare(math.inf)  # a saved result ran with its bare numbers as seconds


class Size(NamedTuple):
    """An amount of KV cache in the unit that the user chose."""

    amount: int
    unit: Literal["bytes", "tokens", "blocks"]

    def blocks(self, block_size: int, bytes_per_token: float) -> int:
        """The whole blocks that fit."""
        if self.unit == "blocks":
            return self.amount
        per_token = bytes_per_token if self.unit == "bytes" else 1
        return int(self.amount // (block_size * per_token))


def _read(text: str, units: Mapping[str, int | Fraction]) -> Fraction | None:
    match = _QUANTITY.fullmatch(text.lower())
    if match is None or match[2] not in units:
        return None
    return Fraction(match[1]) * units[match[2]]


def _read_bytes(text: str, flag: str, is_rate: bool) -> Fraction | None:
    quantity = _QUANTITY.fullmatch(text)
    unit = quantity and _DATA_UNIT.fullmatch(quantity[2])
    if not quantity or not unit or bool(unit[3]) != is_rate:
        return None
    number, (prefix, symbol, per_second) = quantity[1], unit.groups()
    # In `gb/s` and `GBPS` the writer has ignored case, so the b's case says nothing.
    if (symbol == "b" and not prefix[:1].isupper()) or (symbol, per_second) == ("B", "PS"):
        amount, rate = number + prefix.capitalize(), "/s" if is_rate else ""
        raise UsageError(
            f"{flag}: {text.strip()} could be bytes or bits; write {amount}B{rate} or "
            f"{amount}bit{rate}"
        )
    scale = (_DECIMAL | _BINARY)[prefix.lower()]
    return Fraction(number) * scale / (1 if symbol == "B" else 8)


def parse_size(text: str, flag: str) -> Size:
    if (amount := _read_bytes(text, flag, is_rate=False)) is not None:
        return Size(int(amount), "bytes")
    if (amount := _read(text, _TOKENS)) is not None:
        return Size(int(amount), "tokens")
    if (amount := _read(text, _BLOCKS)) is not None:
        return Size(int(amount), "blocks")
    raise UsageError(f"{flag}: expected a size such as 64GB, 3Mtok or 1000blocks, got {text!r}")


def parse_bandwidth(text: str, flag: str) -> float:
    """Bytes a second."""
    if amount := _read_bytes(text, flag, is_rate=True):
        return float(amount)
    raise UsageError(
        f"{flag}: expected a bandwidth above 0, as in 50GB/s or 400Gbit/s, got {text!r}"
    )


def parse_seconds(value: str | float, flag: str, bare: Bare) -> float:
    """A duration with its unit, or a number of seconds that is plausible in no other unit."""
    text = str(value).strip()
    if (seconds := _read(text, _SECONDS)) is not None:
        return float(seconds)
    if (seconds := _read(text, {"": 1})) is None:
        raise UsageError(f"{flag}: expected a duration such as 2s, 50ms or 5min, got {value!r}")
    if float(seconds) >= bare.refused_from:
        number = text.removesuffix(".0")
        spellings = " or ".join(number + unit for unit in (*bare.units, "s"))
        raise UsageError(f"{flag}: {number} needs a unit; write {spellings}")
    return float(seconds)
