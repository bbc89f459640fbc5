"""Numbers and names as text: the same in warnings, sentences, the terminal and pages."""

import math
import re
from collections.abc import Sequence
from typing import Any

UNKNOWN = "n/a"
_FINEST_SHARE = 1e-4
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def share(fraction: float | None, target: float | None = None, digits: int = 1) -> str:
    """A percentage, with enough digits that it reads as none, all or `target` only if it is."""
    if fraction is None:
        return UNKNOWN
    if target is None and 0 < fraction < _FINEST_SHARE:
        return f"<{_FINEST_SHARE:.2%}"
    if target is None and 0 < 1 - fraction < _FINEST_SHARE:
        return f">{1 - _FINEST_SHARE:.2%}"
    gap = min(abs(fraction - mark) for mark in (0, 1, target or 1) if fraction != mark)
    digits = max(digits, math.ceil(round(-math.log10(gap), 6)) - 2)
    return f"{fraction:.{digits}%}"


def given_share(fraction: float) -> str:
    """A share that the user chose, with the digits that it was given."""
    return f"{fraction * 100:.10g}%"


def signed_share(fraction: float) -> str:
    return f"{fraction:+.1%}"


def count(number: int | None) -> str:
    return "" if number is None else f"{number:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def replica_words(
    gpu: str, tp: int, ep: int | None = None, attention_dp: bool | None = None, pp: int = 1
) -> str:
    """As in "h100 at TP 8, EP 8, DP attention"."""
    return f"{gpu} at {parallelism_words(tp, ep, attention_dp, pp)}"


def parallelism_words(tp: int, ep: int | None, attention_dp: bool | None, pp: int = 1) -> str:
    parts = [f"TP {tp}", *[f"PP {pp}"] * (pp > 1)]
    if ep is not None and ep > 1:
        parts.append(f"EP {ep}")
    if attention_dp:
        parts.append("DP attention")
    return ", ".join(parts)


def flag(name: str, pool: str = "") -> str:
    """An option's flag, or that of one PD pool's own."""
    return "--" + f"{pool and pool + '_'}{name}".removesuffix("_").replace("_", "-")


def capitalized(words: str) -> str:
    return words[:1].upper() + words[1:]


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def amount(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return UNKNOWN
    if 0 < value < 0.001:
        return f"{value:.7f}".rstrip("0").rstrip(".")
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def latency(milliseconds: float | None) -> str:
    return UNKNOWN if milliseconds is None else format_seconds(round(milliseconds, 9) / 1000)


def duration(seconds: float) -> str:
    for unit, length, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 3)):
        if seconds >= least * length:
            return f"{amount(seconds / length)} {unit}"
    return format_seconds(seconds)


def size(capacity_bytes: int | None) -> str:
    return "endless" if capacity_bytes is None else format_bytes(capacity_bytes)


def listed(value: Any) -> str:
    """An option's value."""
    if isinstance(value, list | tuple):
        return ", ".join(map(listed, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "not set" if value is None else str(value)


def price(value: float | None) -> str:
    """To the cent, and to three significant digits at least."""
    if value is None:
        return UNKNOWN
    digits = max(2, 2 - math.floor(math.log10(abs(value)))) if value else 2
    return f"{value:,.{digits}f}"


def money(value: float | None) -> str:
    """A large sum has no cents."""
    return f"{value:,.0f}" if value and abs(value) >= 100 else price(value)


def format_bytes(value: float) -> str:
    for unit, scale in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if value >= scale:
            return f"{value / scale:.4g} {unit}"
    return f"{value:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    if seconds >= 0.9995 or seconds == 0:
        return f"{seconds:.3g} s"
    if seconds >= 0.0009995:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def format_flops(value: float, unit: str = "") -> str:
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.99995 * scale:
            return f"{value / scale:.4g} {prefix}{unit}"
    return f"{value:.0f} {unit}".strip()


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
