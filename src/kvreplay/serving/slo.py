"""The service level objective."""

from typing import NamedTuple

from kvreplay.formatting import format_seconds
from kvreplay.units import parse_seconds


class Slo(NamedTuple):
    """A request meets it if it completes within both limits."""

    ttft_s: float
    tpot_s: float

    @classmethod
    def parse(cls, ttft: str | float, tpot: str | float) -> "Slo":
        return cls(parse_seconds(ttft, "--slo-ttft"), parse_seconds(tpot, "--slo-tpot"))

    def __str__(self) -> str:
        return f"TTFT {format_seconds(self.ttft_s)} and TPOT {format_seconds(self.tpot_s)}"
