"""When requests arrive: by the trace's clock, or in answer to completions."""

# Compiled by mypyc.
from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import filled
from kvreplay.serving.clock import LAST_TICK
from kvreplay.serving.events import ARRIVAL, EventQueue
from kvreplay.serving.spec import Workload


class Arrivals:
    """Schedules each request's ARRIVAL.

    An opener is a request that waits for no other, and a follower is a later turn that does. In a
    closed loop, a client sends an opener and all its followers before it takes the next opener.
    """

    def __init__(self, workload: Workload, events: EventQueue) -> None:
        self.time = vec[i64](workload.arrival)
        self.total: i64 = len(self.time)
        self.clients: i64 = workload.clients
        self.events = events
        self.next_opener: i64 = 0
        self.has_turns = workload.previous_turn is not None
        linked = self.total if self.has_turns else 0
        self.previous = filled(linked, NONE)
        self.think = filled(linked, NONE)
        self.opener = filled(linked, NONE)
        self.unfinished = filled(linked, 0)  # by opener
        self.first_follower = filled(linked, NONE)
        self.next_follower = filled(linked, NONE)
        if workload.previous_turn is not None and workload.think is not None:
            self.previous = vec[i64](workload.previous_turn)
            self.think = vec[i64](workload.think)
            self._link_turns()
        for _ in range(min(max(self.clients, 1), self.total)):
            self._open(0)

    def arrived(self, request: i64) -> None:
        """By the trace's clock, each opener's arrival schedules the next one's."""
        if self.clients == 0 and not self._follows(request):
            self._open(0)

    def finished(self, request: i64, now: i64) -> None:
        """The client has the whole reply, or the rejection."""
        if self.has_turns:
            follower = self.first_follower[request]
            while follower != NONE:
                think = self.think[follower]
                if think != NONE:
                    due = now + min(think, LAST_TICK + 1 - now)
                else:
                    due = now if self.clients else max(now, self.time[follower])
                self.events.push(due, ARRIVAL, follower)
                follower = self.next_follower[follower]
            self.unfinished[self.opener[request]] -= 1
            if self.unfinished[self.opener[request]] > 0:
                return
        if self.clients > 0:
            self._open(now)

    def _follows(self, request: i64) -> bool:
        return self.has_turns and self.previous[request] != NONE

    def _open(self, now: i64) -> None:
        while self.next_opener < self.total and self._follows(self.next_opener):
            self.next_opener += 1
        if self.next_opener < self.total:
            due = now if self.clients else self.time[self.next_opener]
            self.events.push(due, ARRIVAL, self.next_opener)
            self.next_opener += 1

    def _link_turns(self) -> None:
        for request in range(self.total):
            previous = self.previous[request]
            self.opener[request] = request if previous == NONE else self.opener[previous]
            self.unfinished[self.opener[request]] += 1
            if previous != NONE:
                self.next_follower[request] = self.first_follower[previous]
                self.first_follower[previous] = request
