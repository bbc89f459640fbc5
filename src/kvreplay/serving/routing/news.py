"""Events on their way to the plug-ins that listen."""

# Compiled by mypyc.
from collections import deque
from collections.abc import Callable
from typing import Any

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.plugins.interfaces import Event
from kvreplay.serving.events import NEWS, TICK, EventQueue
from kvreplay.serving.replica.listener import ON_ADMITTED, ON_PREEMPTED, ON_TICK, Listener
from kvreplay.serving.replica.sequence import Sequence


def event_of(kind: str, sequence: Sequence, now: i64, machine_of_rank: vec[i64]) -> Any:
    fields = (kind, float(now) / 1e12, sequence.as_request(), machine_of_rank[sequence.rank])
    return tuple.__new__(Event, fields)


class AtOnce(Listener):
    """For a queue's plug-in, which is part of its replica."""

    def __init__(self, tell: Callable[[Any], None], machine_of_rank: vec[i64]) -> None:
        self.tell = tell
        self.machine_of_rank = machine_of_rank

    def hear(self, kind: str, sequence: Sequence, now: i64) -> None:
        self.tell(event_of(kind, sequence, now, self.machine_of_rank))


class News(Listener):
    """For the router and the autoscaler, which may act on it. So it comes between steps."""

    def __init__(self, events: EventQueue, machine_of_rank: vec[i64], lag: i64) -> None:
        self.events = events
        self.machine_of_rank = machine_of_rank
        self.lag = lag
        self.subscribers: list[Callable[[Any], None]] = []
        self.tick_every: list[int] = []  # for each of those; 0 for never
        self.num_ticking: i64 = 0
        self.inbox: deque[tuple[int, Any]] = deque()  # with the time at which each is due
        self.last_due: i64 = -1

    def subscribe(self, tell: Callable[[Any], None], tick_every: int) -> None:
        if tick_every > 0:
            self.events.push(0, TICK, len(self.subscribers))
            self.num_ticking += 1
        self.subscribers.append(tell)
        self.tick_every.append(tick_every)

    def hear(self, kind: str, sequence: Sequence, now: i64) -> None:
        if kind is ON_ADMITTED or not self.subscribers:
            return
        # A preemption happens as a step starts, which is the last thing in its instant.
        due = now + max(self.lag, 1 if kind is ON_PREEMPTED else 0)
        if due != self.last_due:
            self.events.push(due, NEWS, 0)
            self.last_due = due
        self.inbox.append((due, event_of(kind, sequence, now, self.machine_of_rank)))

    def deliver(self, now: i64) -> None:
        inbox = self.inbox
        while inbox and inbox[0][0] <= now:
            _, event = inbox.popleft()
            for tell in self.subscribers:
                tell(event)
        if not inbox:
            self.last_due = -1

    def tick(self, listener: i64, now: i64) -> None:
        self.subscribers[listener](Event(ON_TICK, float(now) / 1e12))
        self.events.push(now + self.tick_every[listener], TICK, listener)
