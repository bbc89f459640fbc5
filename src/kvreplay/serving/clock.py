"""Integer time, and links that are busy for a while.

A tick is a picosecond. Whole ticks keep an arrival on a step boundary on the same side of it,
whether the steps before it were run one by one or skipped.
"""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.errors import DeploymentError

TICKS_PER_S: Final = 1_000_000_000_000
TICKS_PER_MS: Final = 1_000_000_000
TICKS_PER_NS: Final = 1000
DAY: Final = 86_400 * TICKS_PER_S
LAST_TICK: Final = 100 * DAY  # a few days more still fit in 63 bits
REMEMBERED_SPELLS: Final = 512  # of a receiving link's past, for transfers that overlap a prefill


def on_clock(seconds: float) -> i64:
    """A time that the user gave, or the clock's last tick if it is later."""
    return min(round(seconds * 1e12), LAST_TICK)


def ticks(seconds: float) -> i64:
    """The nearest tick to the duration of one event."""
    if not -86_400.0 <= seconds <= 86_400.0:
        raise DeploymentError(
            f"one step or transfer would take {seconds:.3g} s; the limit is a day. "
            "Check the GPU, the cost model and the bandwidths"
        )
    half = 0.5 if seconds >= 0.0 else -0.5
    return i64(seconds * 1e12 + half)


def checked(time: i64) -> i64:
    if time > LAST_TICK:
        raise DeploymentError("the simulation passed 100 days, which is the limit of its clock")
    return time


class Link:
    """A path that KV travels over, one transfer at a time."""

    def __init__(self, unit_s: float) -> None:
        self.unit_s = unit_s
        self.free_at: i64 = 0

    def duration(self, units: i64) -> i64:
        return ticks(self.unit_s * float(units))

    def send(self, units: i64, ready_at: i64) -> i64:
        """Queue a transfer, and return when it ends."""
        self.free_at = checked(max(self.free_at, ready_at) + self.duration(units))
        return self.free_at


class ReceivingLink:
    """The end of a link at which KV arrives, from any number of senders.

    A transfer takes the link's free time from when its sender starts. So one that still queues at
    its sender does not hold up those of other senders.
    """

    def __init__(self, unit_s: float) -> None:
        self.unit_s = unit_s
        # The spells in which it is busy, in order.
        self.starts: list[int] = []
        self.ends: list[int] = []

    def duration(self, units: i64) -> i64:
        return ticks(self.unit_s * float(units))

    def receive(self, sender: Link, units: i64, ready_at: i64, now: i64) -> i64:
        """Queue a transfer at both ends, and return when both have carried it."""
        start = max(sender.free_at, ready_at)
        sent_at, duration = sender.send(units, ready_at), self.duration(units)
        if duration == 0:
            return sent_at
        if len(self.ends) > 2 * REMEMBERED_SPELLS and self.ends[REMEMBERED_SPELLS] <= int(now):
            del self.starts[1 : REMEMBERED_SPELLS + 1]  # the oldest become one
            del self.ends[:REMEMBERED_SPELLS]
        return max(sent_at, self._book(start, duration))

    def _book(self, start: i64, duration: i64) -> i64:
        starts, ends = self.starts, self.ends
        place: i64 = len(ends)
        while place > 0 and i64(ends[place - 1]) >= start:
            place -= 1
        end = start + duration
        while place < len(starts) and i64(starts[place]) < end:
            busy_from, busy_until = i64(starts.pop(place)), i64(ends.pop(place))
            end += busy_until - max(busy_from, start)
            start = min(start, busy_from)
        starts.insert(place, start)
        ends.insert(place, checked(end))
        return end
