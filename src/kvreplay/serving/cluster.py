"""The event loop, and a request's way between replicas."""

# Compiled by mypyc.

from collections.abc import Callable
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.errors import PluginError
from kvreplay.progress import Progress
from kvreplay.serving.arrivals import Arrivals
from kvreplay.serving.clock import LAST_TICK, TICKS_PER_S, on_clock
from kvreplay.serving.events import (
    ABORTED,
    ARRIVAL,
    DECODE_POOL,
    DRIVER,
    FAILURE,
    FINISHED,
    FLEET_CHANGE,
    KV_READY,
    MOVE,
    NEWS,
    PREFILL_POOL,
    PREFILLED,
    RECOVERY,
    REJECTED,
    RESERVED,
    SHED,
    STEP_END,
    STEP_START,
    STOPPED,
    TICK,
    WAITING,
    EventQueue,
)
from kvreplay.serving.fleet.fleet import Fleet, Machine
from kvreplay.serving.meter import LoadMeter
from kvreplay.serving.pool import ReplicaPool
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.footprint import SizeLimit
from kvreplay.serving.replica.listener import (
    ON_ABORTED,
    ON_REJECTED,
    ON_RESTARTED,
    ON_SHED,
    Listener,
)
from kvreplay.serving.replica.replica import Rank, Replica
from kvreplay.serving.replica.sequence import RemoteKV, Requests, Sequence
from kvreplay.serving.routing.dispatcher import AWAITED, Dispatcher
from kvreplay.serving.routing.news import News, Reporter
from kvreplay.serving.routing.routers import HELD, TURNED_AWAY
from kvreplay.serving.spec import ClusterSpec, Workload

REPORT_EVERY: Final = 1 << 20  # events times ranks; this is also when Ctrl-C is seen
# With only ticks and changes of role left, requests with no replica wait for the less of these.
LONGEST_QUIET: Final = 3600 * TICKS_PER_S
MOST_QUIET_TICKS: Final = 200_000
MOST_FALSE_STARTS: Final = 100  # of one request, on replicas that are then told to decode


class SimulatedCluster:
    """Its builder gives it machines, a dispatcher and event subscribers."""

    def __init__(
        self,
        workload: Workload,
        spec: ClusterSpec,
        requests: Requests,
        pools: list[ReplicaPool],
        recorder: Recorder,
    ) -> None:
        self.spec = spec
        self.requests = requests
        self.events = EventQueue()
        self.arrivals: Final = Arrivals(workload, self.events)
        self.size_limit: Final = SizeLimit(spec, workload.block_size)
        self.prefills_locally = spec.local_prefill != 0
        # SGLang's PD: the decode replica keeps room first, and the prefill samples the first token.
        self.reserves_first = len(pools) > 1 and spec.scheduler == "sglang"
        self.pools = pools
        self.recorder: Final = recorder
        self.ranks = sorted([rank for pool in pools for rank in pool.ranks], key=_index)
        self.replicas: Final = list(dict.fromkeys([rank.replica for rank in self.ranks]))
        self.fleet: Final = Fleet(pools, self.events, recorder)
        self.dispatcher = Dispatcher([], 0)
        self.meter: LoadMeter | None = None
        self.reporter: Final = Reporter(self.ranks, self.fleet.machine_of_rank)
        self.news = News(self.events, self.reporter, on_clock(spec.router_delay_s))
        self.listeners: list[Listener] = [self.news]  # of what happens outside any scheduler
        self.calls: dict[int, Callable[[], object]] = {}  # by their events' subjects
        self.num_calls: i64 = 0
        # By request.
        self.receiving: dict[int, Sequence] = {}
        self.held: dict[int, Sequence] = {}  # by the router
        self.stranded: dict[int, Sequence] = {}  # for want of an active replica
        self.false_starts: dict[int, int] = {}
        self.expects_replicas = True
        self.quiet_ticks: i64 = 0
        self.quiet_since: i64 = 0
        for number, failure in enumerate(spec.failures):
            self.events.push(on_clock(failure.time_s), FAILURE, number)

    def run(self, progress: Progress, stage: str) -> None:
        work: i64 = REPORT_EVERY
        while self.events.size > 0 and not self.recorder.has_given_up:
            work += len(self.ranks)
            if work > REPORT_EVERY:
                progress(stage, float(self.recorder.num_closed) / float(len(self.recorder.status)))
                work = 0
            self.next_event()

    def run_until(self, time: i64) -> None:
        while self.events.has_any_by(time):
            self.next_event()

    def call_at(self, time: i64, kind: i64, call: Callable[[], object]) -> int:
        """`kind` is MOVE or DRIVER. The number that is returned is in `calls` until then."""
        self.num_calls += 1
        self.events.push(time, kind, self.num_calls)
        self.calls[self.num_calls] = call
        return self.num_calls

    def run_through(self, call: int) -> None:
        while call in self.calls:
            self.next_event()

    def next_event(self) -> None:
        now, kind, subject = self.events.pop()
        if kind == STEP_END:
            self.finish_step(self.replicas[subject], now)
        elif kind == STEP_START:
            self.start_step(self.replicas[subject], now)
        elif kind == ARRIVAL:
            self.arrive(Sequence(self.requests, subject, now), now)
        elif kind == KV_READY:
            self.receive(subject, now)
        elif kind == NEWS:
            self.news.deliver(now)
        elif kind in (MOVE, DRIVER):
            self.calls.pop(subject)()
        elif self.arrivals.is_under_way():
            self.change_fleet(kind, subject, now)
        if self.events.size == 0 and not self.arrivals.expects_more:
            self.stop_waiting(now)

    def submit(self, request: i64) -> None:
        """It has just been given its rows."""
        self.arrivals.num_open += 1
        self.arrive(Sequence(self.requests, request, self.events.now), self.events.now)

    def arrive(self, sequence: Sequence, now: i64) -> None:
        if not self.arrivals.arrived(sequence, now):
            return
        if self.size_limit.allows(sequence.num_prompt_tokens, sequence.num_output_tokens):
            self.route(sequence, now)
        else:
            self.turn_away(sequence, REJECTED, now)

    def route(self, sequence: Sequence, now: i64) -> None:
        self.send(sequence, self.dispatcher.choose(sequence, now), now)

    def send(self, sequence: Sequence, choice: i64, now: i64) -> None:
        """Act on a choice of the dispatcher's, or of a plug-in's for a request that it held."""
        if choice >= 0:
            rank = self.ranks[choice]
            if self.reserves_first and not rank.scheduler.samples(sequence):
                self.reserve_room(sequence, rank, now)
            else:
                self.dispatch(sequence, rank, now)
        elif choice == HELD:
            self.held[sequence.request] = sequence
        elif choice == AWAITED:
            self.stranded[sequence.request] = sequence
        elif choice == TURNED_AWAY or not self.may_get_replica(sequence):
            self.turn_away(sequence, SHED, now)
        elif sequence.status == PREFILLED and self.fleet.role_of(sequence.rank) == DECODE_POOL:
            self.unblock_source(sequence, now)
        else:
            self.stranded[sequence.request] = sequence

    def reserve_room(self, sequence: Sequence, prefill_rank: Rank, now: i64) -> None:
        """The request is the load of both its ranks at once, but queues for room first."""
        room = sequence.new_room(self.requests)
        choice = self.dispatcher.choose(room, now)
        if choice >= 0:
            sequence.partner, room.partner = room, sequence
            room.prefill_rank = prefill_rank.index
            self.assign(sequence, prefill_rank, now)
            self.dispatch(room, self.ranks[choice], now)
        elif choice != TURNED_AWAY and self.may_get_replica(room):
            sequence.source = None
            self.stranded[sequence.request] = sequence
        else:
            self.turn_away(sequence, SHED, now)

    def unblock_source(self, sequence: Sequence, now: i64) -> None:
        """Restart the request: its pinned KV stops its prefill replica from switching to decode."""
        self.false_starts[sequence.request] = count = self.false_starts.get(sequence.request, 0) + 1
        if count > MOST_FALSE_STARTS:
            raise PluginError(
                f"{self.spec.router} changes roles so that request {sequence.request} has been "
                f"prefilled {count} times, and never finds a decode replica"
            )
        self.release_remote(sequence, now)
        self.restart(sequence, self.ranks[sequence.prefill_rank], now)

    def restart(self, sequence: Sequence, lost_at: Rank, now: i64) -> None:
        self.recorder.restarted(sequence)
        sequence.rank = lost_at.index
        self.tell(ON_RESTARTED, sequence, now)
        self.route(sequence.again(self.requests), now)

    def tell(self, kind: str, sequence: Sequence, now: i64) -> None:
        for listener in self.listeners:
            listener.hear(kind, sequence, now)

    def may_get_replica(self, sequence: Sequence) -> bool:
        if self.news.subscribers and self.expects_replicas:  # a listener may start one
            return True
        return self.fleet.will_have(DECODE_POOL if sequence.is_pulling() else PREFILL_POOL)

    def send_held(self, request: i64, choice: i64, source: i64) -> None:
        sequence = self.held.pop(request)
        sequence.source = None if source == NONE else self.ranks[source]
        self.send(sequence, choice, self.events.now)

    def turn_away(self, sequence: Sequence, status: i64, now: i64) -> None:
        self.release_remote(sequence, now)
        sequence.status = status
        front_end = (
            i64(0) if sequence.rank == NONE else self.ranks[sequence.rank].front_end(sequence)
        )
        self.recorder.unserved(sequence, front_end)
        kind = ON_ABORTED if status == ABORTED else ON_SHED if status == SHED else ON_REJECTED
        self.tell(kind, sequence, now)
        self.arrivals.finished(sequence.request, now)

    def dispatch(self, sequence: Sequence, rank: Rank, now: i64) -> None:
        """Put a sequence in a rank's queue."""
        rank.scheduler.waiting.add(sequence, self.assign(sequence, rank, now))

    def assign(self, sequence: Sequence, rank: Rank, now: i64) -> i64:
        """Count it in the rank's load. Returns the tokens that it would hit there."""
        self.wake(rank, now)
        cached = rank.kv_cache.hit_tokens(sequence)
        if sequence.status == WAITING:
            sequence.prefill_rank = rank.index
            sequence.num_queued_tokens = sequence.num_prompt_tokens - cached
        sequence.rank = rank.index
        if not sequence.has_first_token():
            replica, is_pulling = rank.replica, sequence.is_pulling()
            sequence.was_handed_over = sequence.was_handed_over or is_pulling
            sequence.unseen_ticks += replica.timer.unseen(replica.decode_step_ticks(), is_pulling)
        self.pools[rank.pool].load.assigned(rank.place, sequence)
        return cached

    def start_step(self, replica: Replica, now: i64) -> None:
        replica.is_starting, was_busy = False, replica.is_busy
        replica.start_step(now)
        if replica.is_busy and not was_busy:
            self.events.push(replica.busy_until, STEP_END, replica.index)
        for scheduler in replica.schedulers:
            for sequence in scheduler.admitted:
                if sequence.ready_at > now:
                    self.expect(sequence)
                if sequence.num_admissions == 1 and sequence.measured:
                    sequence.num_longest_hit_blocks = self.longest_hit(sequence, now)

    def longest_hit(self, sequence: Sequence, now: i64) -> i64:
        """On any rank, for a sequence that has just been admitted."""
        longest, most = sequence.num_cached_blocks, sequence.num_once_cached_blocks
        if longest < most:
            longest = self.pools[PREFILL_POOL].longest_hit_elsewhere(sequence, now, longest)
        # A decode pool's hits count as lost to routing if it can prefill, or has replies to hit.
        may_hit = self.prefills_locally or self.requests.has_replies
        if longest < most and may_hit and len(self.pools) > 1:
            longest = self.pools[DECODE_POOL].longest_hit_elsewhere(sequence, now, longest)
        return longest

    def finish_step(self, replica: Replica, now: i64) -> None:
        if not replica.is_busy or replica.busy_until != now:
            return  # this was the end of a decode run that has since been cut short
        replica.finish_step(now)
        if self.meter is not None:
            self.meter.stepped(self.ranks[replica.first_rank].pool, replica, now)
        replica.is_starting = True  # so that nothing wakes it meanwhile
        for number in range(len(replica.schedulers)):
            self.take_output(self.ranks[replica.first_rank + number], now)
        self.recorder.stepped(replica.index, replica.batch, replica.run, now)
        if self.events.has_any_by(now):
            self.events.push(now, STEP_START, replica.index)
        else:  # that would be the next event anyway
            self.start_step(replica, now)

    def take_output(self, rank: Rank, now: i64) -> None:
        leaving, prefilled_tokens = rank.scheduler.update_from_output(rank.replica.run, now)
        self.pools[rank.pool].load.prefilled(rank.place, prefilled_tokens)
        for sequence in leaving:
            if sequence.status == PREFILLED:
                self.hand_over(sequence, rank, now)
            else:
                self.complete(sequence, rank, now)

    def complete(self, sequence: Sequence, rank: Rank, now: i64) -> None:
        self.unload(sequence, rank)
        front_end = rank.front_end(sequence)
        self.recorder.finished(sequence, front_end)
        self.arrivals.finished(sequence.request, now + front_end)

    def hand_over(self, sequence: Sequence, source: Rank, now: i64) -> None:
        """Its KV stays pinned at the source. Unless it has room, it queues at a decode replica."""
        source.kv_cache.hand_over(sequence)
        sequence.remote = RemoteKV(source, sequence)
        sequence.queued_at = now
        room = sequence.partner
        if room is None:
            self.route(sequence, now)
            return
        room.take_over(sequence)
        self.ranks[room.rank].kv_cache.pull(room, now)
        self.recorder.handed_over(room, now)
        self.expect(room)

    def expect(self, sequence: Sequence) -> None:
        self.receiving[sequence.request] = sequence
        self.events.push(sequence.ready_at, KV_READY, sequence.request)

    def receive(self, request: i64, now: i64) -> None:
        sequence = self.receiving.get(request)
        if sequence is None or sequence.ready_at != now:
            return  # it has been restarted since
        del self.receiving[request]
        if sequence.status == RESERVED and sequence.partner is not None:
            self.begin_prefill(sequence.partner, now)
            return
        rank = self.ranks[sequence.rank]
        self.wake(rank, now)
        self.release_remote(sequence, now)
        if self.reserves_first and sequence.is_pulling() and not sequence.has_first_token():
            self.send_first_token(sequence, rank, now)
        else:
            rank.scheduler.receive(sequence)

    def begin_prefill(self, sequence: Sequence, now: i64) -> None:
        rank = self.ranks[sequence.rank]
        self.wake(rank, now)
        sequence.queued_at = now
        rank.scheduler.waiting.add(sequence, rank.kv_cache.hit_tokens(sequence))

    def send_first_token(self, sequence: Sequence, rank: Rank, now: i64) -> None:
        """The decode replica does so when it next looks, which is between two steps."""
        if rank.replica.is_busy:
            sequence.ready_at = rank.replica.busy_until
            self.recorder.waited(sequence, sequence.ready_at - now)
            self.expect(sequence)
            return
        rank.scheduler.receive(sequence)
        rank.scheduler.receive_first_token(sequence, now)
        if sequence.status == FINISHED:
            self.complete(sequence, rank, now)

    def release_remote(self, sequence: Sequence, now: i64) -> None:
        """Free what the rank that it left still keeps for it."""
        remote, sequence.remote = sequence.remote, None
        if remote is not None:
            source = self.ranks[remote.source.index]
            self.wake(source, now)
            source.kv_cache.release_remote(sequence, remote)
            self.unload(sequence, source)

    def unload(self, sequence: Sequence, rank: Rank) -> None:
        self.pools[rank.pool].load.released(rank.place, sequence)
        self.fleet.released(rank)

    def wake(self, rank: Rank, now: i64) -> None:
        """Something is about to change at the rank, so its replica must schedule again."""
        rank.catch_up(now, now)
        replica = rank.replica
        if replica.interrupt():
            self.events.push(replica.busy_until, STEP_END, replica.index)
        elif (replica.is_pipeline or not replica.is_busy) and not replica.is_starting:
            replica.is_starting = True
            self.events.push(now, STEP_START, replica.index)

    def change_fleet(self, kind: i64, subject: i64, now: i64) -> None:
        if kind == TICK:
            self.tick(subject, now)
            return
        if kind == FLEET_CHANGE:
            self.fleet.num_due -= 1
            self.fleet.settle(self.fleet.machines[subject], now)
            self.expects_replicas = True
            for sequence in self.take_stranded():
                self.route(sequence, now)
            return
        failure = self.spec.failures[subject]
        machine = self.fleet.machines[failure.replica]
        if kind == RECOVERY:
            machine.failures -= 1
            machine.startup = 0  # the downtime includes it
            self.fleet.look_again(machine, now)
            return
        machine.failures += 1
        if failure.downtime_s is None:
            machine.is_lost = True
            self.fleet.look_again(machine, now)  # some may have waited for it
        else:
            self.events.push(
                now + min(on_clock(failure.downtime_s), LAST_TICK - now), RECOVERY, subject
            )
        if machine.state != STOPPED:
            self.fail(machine, now)

    def fail(self, machine: Machine, now: i64) -> None:
        """Every request that has KV there, or waits there, starts again from its prompt."""
        lost = [each for each in self.everyone() if self.depends_on(each, machine)]
        lost.sort(key=_request)
        self.fleet.stop(machine, [each.remote for each in lost if each.remote is not None], now)
        for sequence in lost:
            self.remove(sequence, machine.ranks, now)
        for sequence in lost:
            self.restart(sequence.partner or sequence, machine.ranks[0], now)

    def everyone(self) -> list[Sequence]:
        """A sequence for each request under way. Of two, the room answers for both."""
        placed = [each for rank in self.ranks for each in rank.scheduler.sequences()]
        placed = [each for each in placed if each.partner is None or each.is_pulling()]
        return placed + list(self.stranded.values()) + list(self.held.values())

    def find(self, request: i64) -> Sequence | None:
        for sequence in self.everyone():
            if sequence.request == request:
                return sequence
        return None

    def depends_on(self, sequence: Sequence, machine: Machine) -> bool:
        if sequence.remote is not None and sequence.remote.source in machine.ranks:
            return True
        if sequence.partner is not None and self.ranks[sequence.prefill_rank] in machine.ranks:
            return True
        return sequence.rank != NONE and self.ranks[sequence.rank] in machine.ranks

    def remove(self, sequence: Sequence, failed: list[Rank], now: i64) -> None:
        """From wherever it is. Ranks that have failed hold nothing of it any more."""
        request, remote = sequence.request, sequence.remote
        self.receiving.pop(request, None)
        if self.stranded.pop(request, None) is None and self.held.pop(request, None) is None:
            self.withdraw(sequence, failed, now)
        if sequence.partner is not None:
            self.withdraw(sequence.partner, failed, now)
        if remote is not None and remote.source in failed:
            sequence.remote = None
            self.unload(sequence, self.ranks[remote.source.index])
        self.release_remote(sequence, now)

    def withdraw(self, sequence: Sequence, failed: list[Rank], now: i64) -> None:
        rank = self.ranks[sequence.rank]
        self.unload(sequence, rank)
        if rank not in failed:
            self.wake(rank, now)
            rank.scheduler.withdraw(sequence)

    def tick(self, listener: i64, now: i64) -> None:
        self.news.tick(listener, now)
        if (
            self.events.size > self.news.num_ticking + self.fleet.num_due
            or self.arrivals.expects_more
        ):
            self.quiet_ticks, self.quiet_since = 0, now
            return
        self.quiet_ticks += 1 if self.fleet.num_due == 0 else 0
        longest = LONGEST_QUIET + self.fleet.longest_startup
        if self.quiet_ticks > MOST_QUIET_TICKS or now - self.quiet_since > longest:
            self.stop_waiting(now)

    def stop_waiting(self, now: i64) -> None:
        """Nothing is left that could give a replica to the requests that have none."""
        if self.held:
            raise PluginError(
                f"{self.spec.router} still holds request {next(iter(self.held))} and "
                f"{len(self.held) - 1:,} more at {now / TICKS_PER_S:,.6g} s, and nothing else is "
                "left to happen. Its on_event must dispatch what it holds; `tick_s` gives it ticks"
            )
        for sequence in self.take_stranded():
            self.expects_replicas = False
            self.turn_away(sequence, SHED, now)

    def take_stranded(self) -> list[Sequence]:
        stranded = list(self.stranded.values())
        self.stranded.clear()
        return stranded


def _index(rank: Rank) -> int:
    return rank.index


def _request(sequence: Sequence) -> int:
    return sequence.request
