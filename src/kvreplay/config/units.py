"""Sizes, bandwidths and durations as people write them. Units ignore case."""

import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Literal, NamedTuple

from kvreplay.errors import UsageError
from kvreplay.words.notices import Notice, notice

_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_BINARY = {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40, "pi": 2**50}
_BYTES = {f"{prefix}b": scale for prefix, scale in (_DECIMAL | _BINARY).items()}
_TOKENS = {p + word: n for p, n in _DECIMAL.items() for word in ("tok", "token", "tokens")}
_BLOCKS = {p + word: n for p, n in _DECIMAL.items() for word in ("block", "blocks")}
_BANDWIDTHS = {f"{unit}/s": scale for unit, scale in _BYTES.items()} | {
    prefix + bits: Fraction(scale, 8)
    for prefix, scale in _DECIMAL.items()
    for bits in ("bps", "bit/s")
}
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400} | {
    unit: Fraction(1, 10**digits) for unit, digits in (("ms", 3), ("us", 6), ("µs", 6), ("ns", 9))
}
_QUANTITY = re.compile(r"\s*((?:\d{1,24}\.?\d{0,24}|\.\d{1,24})(?:e[+-]?\d{1,2})?)\s*(\S*)\s*")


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


def parse_size(text: str, flag: str) -> Size:
    if (amount := _read(text, _BYTES)) is not None:
        return Size(int(amount), "bytes")
    if (amount := _read(text, _TOKENS)) is not None:
        return Size(int(amount), "tokens")
    if (amount := _read(text, _BLOCKS)) is not None:
        return Size(int(amount), "blocks")
    raise UsageError(f"{flag}: expected a size such as 64GB, 3Mtok or 1000blocks, got {text!r}")


def parse_bandwidth(text: str, flag: str) -> float:
    """Bytes a second."""
    if amount := _read(text, _BANDWIDTHS):
        return float(amount)
    raise UsageError(
        f"{flag}: expected a bandwidth above 0, as in 50GB/s or 400Gbit/s, got {text!r}"
    )


def bare_seconds(value: str | float, option: str, least_s: float, unit: str) -> Iterator[Notice]:
    """For a number with no unit that is so large that it was probably meant in `unit`."""
    if (seconds := _read(str(value), {"": 1})) is not None and seconds >= least_s:
        yield notice("bare_seconds", option=option, number=float(seconds), unit=unit)


def parse_seconds(value: str | float, flag: str) -> float:
    """A duration with its unit, or a bare number of seconds."""
    if (amount := _read(str(value), _SECONDS | {"": 1})) is not None:
        return float(amount)
    raise UsageError(f"{flag}: expected a duration such as 2s, 50ms or 5min, got {value!r}")
