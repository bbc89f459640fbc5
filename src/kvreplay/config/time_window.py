"""The part of a simulation whose steps are kept for a timeline."""

from typing import NamedTuple

from kvreplay.config.units import BARE_INTERVAL, parse_seconds
from kvreplay.errors import UsageError


class TimeWindow(NamedTuple):
    """Its times are on the simulation's clock, which starts at the first arrival."""

    from_s: float
    until_s: float

    @classmethod
    def parse(cls, given: str | tuple[float | str, float | str]) -> "TimeWindow":
        """From FROM:UNTIL, or a pair in which a number is seconds."""
        parts = given if isinstance(given, tuple | list) else [given]
        text = ":".join(each if isinstance(each, str) else f"{each}s" for each in parts)
        start, colon, end = text.partition(":")
        if not colon or not start.strip() or not end.strip():
            raise UsageError(f"--timeline: expected FROM:UNTIL, such as 60s:70s, got {text!r}")
        window = cls(*(parse_seconds(each, "--timeline", BARE_INTERVAL) for each in (start, end)))
        if window.until_s <= window.from_s:
            raise UsageError(f"--timeline: the window must end after it starts, got {text!r}")
        return window
