"""Events on their way to the plug-ins that listen."""

# Compiled by mypyc.
from collections import deque
from collections.abc import Callable
from typing import Any

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.plugins.interfaces import Event
from kvreplay.serving.events import NEWS, TICK, EventQueue
from kvreplay.serving.replica.listener import (
    ON_ADMITTED,
    ON_PREEMPTED,
    ON_REJECTED,
    ON_SHED,
    ON_TICK,
    Listener,
)
from kvreplay.serving.replica.replica import Rank
from kvreplay.serving.replica.sequence import Sequence


class Reporter:
    def __init__(self, ranks: list[Rank], machine_of_rank: vec[i64]) -> None:
        self.ranks = ranks
        self.machine_of_rank = machine_of_rank

    def event(self, kind: str, sequence: Sequence, now: i64, lag: i64 = 0) -> Any:
        replica: int | None = None
        front_end_s = 0.0
        if sequence.rank != NONE:
            replica = self.machine_of_rank[sequence.rank]
            front_end_s = float(self.ranks[sequence.rank].front_end(sequence)) / 1e12
        heard_s, happened_s = float(now + lag) / 1e12, float(now) / 1e12
        fields = (kind, heard_s, sequence.as_request(), replica, happened_s, front_end_s)
        return tuple.__new__(Event, fields)


class AtOnce(Listener):
    """For a queue's plug-in, which is part of its replica, or for an open cluster's driver."""

    def __init__(self, tell: Callable[[Any], None], reporter: Reporter, unheard: str = "") -> None:
        self.tell = tell
        self.reporter = reporter
        self.unheard = unheard  # a kind

    def hear(self, kind: str, sequence: Sequence, now: i64) -> None:
        if kind is not self.unheard:
            self.tell(self.reporter.event(kind, sequence, now))


class News(Listener):
    """For the router and the autoscaler, which may act on it. So it comes between steps."""

    def __init__(self, events: EventQueue, reporter: Reporter, lag: i64) -> None:
        self.events = events
        self.reporter = reporter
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
        if not self.subscribers or kind is ON_ADMITTED or kind is ON_SHED or kind is ON_REJECTED:
            return
        # A preemption happens as a step starts, which is the last thing in its instant.
        due = now + max(self.lag, 1 if kind is ON_PREEMPTED else 0)
        if due != self.last_due:
            self.events.push(due, NEWS, 0)
            self.last_due = due
        self.inbox.append((due, self.reporter.event(kind, sequence, now, self.lag)))

    def deliver(self, now: i64) -> None:
        inbox = self.inbox
        while inbox and inbox[0][0] <= now:
            _, event = inbox.popleft()
            for tell in self.subscribers:
                tell(event)
        if not inbox:
            self.last_due = -1

    def tick(self, listener: i64, now: i64) -> None:
        now_s = float(now) / 1e12
        self.subscribers[listener](Event(ON_TICK, now_s, happened_s=now_s))
        self.events.push(now + self.tick_every[listener], TICK, listener)
