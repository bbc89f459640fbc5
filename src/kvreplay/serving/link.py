"""A path that KV travels over, one transfer at a time."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.serving.clock import checked, ticks


class Link:
    def __init__(self, unit_s: float) -> None:
        self.unit_s = unit_s
        self.free_at: i64 = 0

    def duration(self, units: i64) -> i64:
        return ticks(self.unit_s * float(units))

    def send(self, units: i64, ready_at: i64) -> i64:
        """Queue a transfer, and return when it ends."""
        self.free_at = checked(max(self.free_at, ready_at) + self.duration(units))
        return self.free_at
