"""What can happen in a cluster, the queue of what happens next, and the states of a request."""

# Compiled by mypyc.

from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.serving.clock import checked

# The kinds of event. Those of one instant happen in this order, and then by their subject's number.
STEP_END: Final = 0  # of a replica
KV_READY: Final = 1  # for a request, from a tier or another replica
MOVE: Final = 2  # a call that ends a transfer, or takes a request out between two steps
RECOVERY: Final = 3  # from one of the spec's failures
FAILURE: Final = 4
FLEET_CHANGE: Final = 5  # a machine may have started, or drained
NEWS: Final = 6  # is due to reach the router
TICK: Final = 7  # of a listener
ARRIVAL: Final = 8  # of a request
DRIVER: Final = 9  # a call from the program that drives an open cluster
STEP_START: Final = 10  # of a replica

# The status of a request. Plain integers, as compiled code compares those fastest.
WAITING: Final = 0  # for its first admission
LOADING: Final = 1  # admitted, while a tier sends its prefix
PREFILLING: Final = 2
PREFILLED: Final = 3  # on a prefill replica, and waiting to be admitted by a decode replica
PULLING: Final = 4  # admitted there, while the prefill replica sends its KV
DECODING: Final = 5
PREEMPTED: Final = 6
FINISHED: Final = 7
REJECTED: Final = 8  # it exceeds the model's context or a replica's whole KV cache
SHED: Final = 9  # by the router, or as no replica was left
# Under SGLang's PD, a request has a second sequence, which keeps its room on the decode replica.
RESERVING: Final = 10  # waiting to be admitted there
RESERVED: Final = 11  # admitted, so that the prefill can begin
ABORTED: Final = 12  # by its client

PREFILL_POOL: Final = 0  # which also decodes, in a colocated cluster
DECODE_POOL: Final = 1

# The state of a replica.
STOPPED: Final = 0
STARTING: Final = 1
SERVING: Final = 2
DRAINING: Final = 3

SUBJECT_BITS: Final = 48


class EventQueue:
    """A STEP_START is always for the present instant, so those have a small heap of their own."""

    def __init__(self) -> None:
        self.size: i64 = 0
        self.now: i64 = 0  # the time of the last event taken
        self.starts: Final = EventHeap()
        self.others: Final = EventHeap()

    def push(self, time: i64, kind: i64, subject: i64) -> None:
        self.size += 1
        heap = self.starts if kind == STEP_START else self.others
        heap.push(checked(time), kind << SUBJECT_BITS | subject)

    def has_any_by(self, time: i64) -> bool:
        starts, others = self.starts, self.others
        return (starts.size > 0 and starts.times[0] <= time) or (
            others.size > 0 and others.times[0] <= time
        )

    def next_time(self) -> i64:
        """There must be an event."""
        return self.starts.times[0] if self.starts.size > 0 else self.others.times[0]

    def pop(self) -> tuple[i64, i64, i64]:
        """The next event's time, kind and subject."""
        self.size -= 1
        heap = self.others
        if self.starts.size > 0 and (heap.size == 0 or heap.times[0] > self.starts.times[0]):
            heap = self.starts
        time, event = heap.pop()
        self.now, kind = time, event >> SUBJECT_BITS
        return time, kind, event - (kind << SUBJECT_BITS)


class EventHeap:
    """Pairs of a time and an event, whose kind and subject are packed into one integer."""

    def __init__(self) -> None:
        self.times = vec[i64]()
        self.events = vec[i64]()
        self.size: i64 = 0

    def push(self, time: i64, event: i64) -> None:
        if self.size == len(self.times):
            self.times = append(self.times, 0)
            self.events = append(self.events, 0)
        times, events, slot = self.times, self.events, self.size
        self.size += 1
        while slot > 0:
            above = (slot - 1) >> 1
            if _is_before(times[above], events[above], time, event):
                break
            times[slot], events[slot] = times[above], events[above]
            slot = above
        times[slot], events[slot] = time, event

    def pop(self) -> tuple[i64, i64]:
        self.size -= 1
        times, events, size = self.times, self.events, self.size
        first_time, first, time, event = times[0], events[0], times[size], events[size]
        slot: i64 = 0
        while (child := 2 * slot + 1) < size:
            if _is_before(times[child + 1], events[child + 1], times[child], events[child]):
                child += 1
            if not _is_before(times[child], events[child], time, event):
                break
            times[slot], events[slot] = times[child], events[child]
            slot = child
        times[slot], events[slot] = time, event
        return first_time, first


def _is_before(time: i64, event: i64, other_time: i64, other_event: i64) -> bool:
    return time < other_time or (time == other_time and event < other_event)
