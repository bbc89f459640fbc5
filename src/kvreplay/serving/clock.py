"""Integer time, and the agenda of what happens next.

A tick is a picosecond. Whole ticks keep an arrival on a step boundary on the same side of it,
whether the steps before it were run one by one or skipped.
"""

# Compiled by mypyc.
from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.errors import DeploymentError

TICKS_PER_S: Final = 1_000_000_000_000
DAY: Final = 86_400 * TICKS_PER_S
LAST_TICK: Final = 100 * DAY  # a few days more still fit in 63 bits
NEVER: Final = LAST_TICK + 5 * DAY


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


class Agenda:
    """A heap of (time, event number), earliest first and then by number."""

    def __init__(self) -> None:
        self.times = vec[i64]([NEVER])
        self.events = vec[i64]([0])
        self.size: i64 = 0

    def next_time(self) -> i64:
        return self.times[0] if self.size > 0 else NEVER

    def push(self, time: i64, event: i64) -> None:
        checked(time)
        if self.size == len(self.times):
            self.times = append(self.times, 0)
            self.events = append(self.events, 0)
        slot = self.size
        self.size += 1
        while slot > 0 and not self._before((slot - 1) >> 1, time, event):
            self._move((slot - 1) >> 1, slot)
            slot = (slot - 1) >> 1
        self.times[slot] = time
        self.events[slot] = event

    def pop(self) -> i64:
        first = self.events[0]
        self.size -= 1
        time, event = self.times[self.size], self.events[self.size]
        slot: i64 = 0
        while 2 * slot + 1 < self.size:
            child = 2 * slot + 1
            if self._before(child + 1, self.times[child], self.events[child]):
                child += 1
            if not self._before(child, time, event):
                break
            self._move(child, slot)
            slot = child
        self._move(self.size, slot)
        return first

    def _before(self, slot: i64, time: i64, event: i64) -> bool:
        return self.times[slot] < time or (self.times[slot] == time and self.events[slot] < event)

    def _move(self, source: i64, target: i64) -> None:
        self.times[target] = self.times[source]
        self.events[target] = self.events[source]
