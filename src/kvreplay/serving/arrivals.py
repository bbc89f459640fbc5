"""When requests arrive: by the trace's clock, or when their waits for others are over."""

# Compiled by mypyc.
from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import as_vector, filled
from kvreplay.serving.clock import LAST_TICK
from kvreplay.serving.columns import InputColumn
from kvreplay.serving.events import ARRIVAL, EventQueue
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.spec import Workload


class Arrivals:
    """Schedules each request's ARRIVAL.

    An opener is a request that waits for no other. In a closed loop, a client sends an opener and
    all that follows from it before it takes the next opener.
    """

    def __init__(self, workload: Workload, events: EventQueue) -> None:
        self.time = InputColumn(workload.arrival, is_in_order=True)
        self.total: i64 = self.time.size
        self.clients: i64 = workload.clients
        self.events = events
        self.next_opener: i64 = 0
        self.num_open: i64 = 0  # scheduled or under way; with none, no other can come
        self.expects_more = False  # from the program that drives an open cluster
        self.period: i64 = NONE if workload.period is None else workload.period.length
        self.last_send: i64 = LAST_TICK + 1  # set by the first measured request
        waits = workload.waits
        self.has_waits = waits is not None
        linked = self.total if self.has_waits else 0
        # By request.
        self.due = filled(linked, 0)
        self.waits_left = filled(linked, 0)
        self.opener = filled(linked, NONE)
        self.unfinished = filled(linked, 0)  # of an opener's
        self.first_wait = filled(2 * linked, NONE)  # for its end, and then for its sending
        # By wait.
        self.waiter = vec[i64]() if waits is None else as_vector(waits.request)
        self.delay = vec[i64]() if waits is None else as_vector(waits.delay)
        self.next_wait = filled(len(self.waiter), NONE)
        if waits is not None:
            self._link(as_vector(2 * waits.other + waits.from_send))
        for _ in range(min(max(self.clients, 1), self.total)):
            self._open(0)

    def is_under_way(self) -> bool:
        return self.num_open > 0 or self.expects_more

    def arrived(self, sequence: Sequence, now: i64) -> bool:
        """Whether it is sent. By the trace's clock, each opener schedules the next one."""
        if now > self.last_send:
            self.num_open -= 1
            return False
        if self.period != NONE and sequence.measured:
            self.last_send, self.period = now + min(self.period, LAST_TICK - now), NONE
        if self.has_waits:
            self._release(2 * sequence.request + 1, now)
        if self.clients == 0 and not self._waits(sequence.request):
            self._open(0)
        return True

    def finished(self, request: i64, now: i64) -> None:
        """The client has the whole reply, or the rejection."""
        self.num_open -= 1
        if self.has_waits:
            self._release(2 * request, now)
            self.unfinished[self.opener[request]] -= 1
            if self.unfinished[self.opener[request]] > 0:
                return
        if self.clients > 0:
            self._open(now)

    def _release(self, happening: i64, now: i64) -> None:
        wait = self.first_wait[happening]
        while wait != NONE:
            request, delay = self.waiter[wait], min(self.delay[wait], LAST_TICK + 1 - now)
            self.due[request] = max(self.due[request], now + delay)
            self.waits_left[request] -= 1
            if self.waits_left[request] == 0:
                self._schedule(request, self.due[request])
            wait = self.next_wait[wait]

    def _waits(self, request: i64) -> bool:
        return self.has_waits and self.opener[request] != request

    def _open(self, now: i64) -> None:
        while self.next_opener < self.total and self._waits(self.next_opener):
            self.next_opener += 1
        if self.next_opener < self.total:
            self._schedule(
                self.next_opener, now if self.clients else self.time.at(self.next_opener)
            )
            self.next_opener += 1

    def _schedule(self, request: i64, due: i64) -> None:
        if due <= self.last_send:
            self.num_open += 1
            self.events.push(due, ARRIVAL, request)

    def _link(self, happenings: vec[i64]) -> None:
        """A request goes with the last of the openers that it depends on, so none waits in vain."""
        wait: i64 = 0
        for request in range(self.total):
            while wait < len(self.waiter) and self.waiter[wait] == request:
                happening = happenings[wait]
                self.next_wait[wait] = self.first_wait[happening]
                self.first_wait[happening] = wait
                self.waits_left[request] += 1
                self.opener[request] = max(self.opener[request], self.opener[happening >> 1])
                wait += 1
            if self.waits_left[request] == 0:
                self.opener[request] = request
            self.unfinished[self.opener[request]] += 1
