"""The event loop, and a request's way between replicas."""

# Compiled by mypyc.

from typing import Final

from mypy_extensions import i64

from kvreplay.progress import Progress
from kvreplay.serving.arrivals import Arrivals
from kvreplay.serving.events import (
    ARRIVAL,
    KV_READY,
    PREFILLED,
    REJECTED,
    STEP_END,
    STEP_START,
    WAITING,
    EventQueue,
)
from kvreplay.serving.pool import ReplicaPool
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.footprint import SizeLimit
from kvreplay.serving.replica.replica import Rank, Replica
from kvreplay.serving.replica.sequence import RemoteKV, Requests, Sequence
from kvreplay.serving.routing.routers import PoolRouter
from kvreplay.serving.routing.view import RouterView
from kvreplay.serving.spec import ClusterSpec, Workload

PREFILL_POOL: Final = 0  # which also decodes, in a colocated cluster
DECODE_POOL: Final = 1
REPORT_EVERY: Final = 1 << 20  # events times ranks; this is also when Ctrl-C is seen


class Cluster:
    """Each pool has a router, whose view the cluster keeps up to date."""

    def __init__(
        self,
        workload: Workload,
        spec: ClusterSpec,
        pools: list[ReplicaPool],
        routers: list[PoolRouter],
        recorder: Recorder,
    ) -> None:
        self.requests = Requests(workload)
        self.events = EventQueue()
        self.arrivals = Arrivals(workload, self.events)
        self.size_limit = SizeLimit(spec, workload.block_size)
        self.local_prefill: i64 = 0 if spec.decode is None else spec.local_prefill
        # A decode pool's hits count as lost to routing if it can prefill, or has replies to hit.
        self.decode_pool_hits = len(pools) > 1 and (
            spec.local_prefill != 0 or self.requests.has_replies
        )
        self.pools = pools
        self.routers = routers
        self.recorder = recorder
        self.ranks = [rank for pool in pools for rank in pool.ranks]
        self.replicas = list(dict.fromkeys([rank.replica for rank in self.ranks]))
        self.receiving: dict[int, Sequence] = {}  # by request

    def run(self, progress: Progress, stage: str) -> None:
        work: i64 = REPORT_EVERY
        while self.events.size > 0 and not self.recorder.has_given_up():
            work += len(self.ranks)
            if work > REPORT_EVERY:
                progress(stage, float(self.recorder.num_closed) / float(self.arrivals.total))
                work = 0
            self.next_event()

    def next_event(self) -> None:
        now, kind, subject = self.events.pop()
        if kind == STEP_END:
            self.finish_step(self.replicas[subject], now)
        elif kind == STEP_START:
            self.start_step(self.replicas[subject], now)
        elif kind == ARRIVAL:
            self.arrive(Sequence(self.requests, subject, now), now)
        else:
            self.receive(self.receiving.pop(subject), now)

    def arrive(self, sequence: Sequence, now: i64) -> None:
        self.arrivals.arrived(sequence.request)
        if not self.size_limit.allows(sequence.num_prompt_tokens, sequence.num_output_tokens):
            sequence.status = REJECTED
            self.recorder.rejected(sequence)
            self.arrivals.finished(sequence.request, now)
            return
        rank = self.local_rank(sequence, now) if self.local_prefill != 0 else None
        if rank is None:
            rank = self.route(PREFILL_POOL, sequence, now)
        self.dispatch(sequence, rank, now)

    def route(self, pool: i64, sequence: Sequence, now: i64) -> Rank:
        return self.pools[pool].ranks[self.routers[pool].route(sequence, now)]

    def local_rank(self, sequence: Sequence, now: i64) -> Rank | None:
        """Conditional PD: the decode rank with most of the prefix, if little is left to do."""
        if sequence.num_output_tokens == 0:
            return None
        place, _ = self.routers[DECODE_POOL].view.best_hit(sequence, now)
        rank, prompt = self.pools[DECODE_POOL].ranks[place], sequence.num_prompt_tokens
        cached = min(rank.kv_cache.hit_tokens(sequence), prompt - 1)
        if self.local_prefill > 0:
            return rank if prompt - cached <= self.local_prefill else None
        return (
            rank if rank.replica.timer.is_memory_bound(sequence.request, cached, prompt) else None
        )

    def dispatch(self, sequence: Sequence, rank: Rank, now: i64) -> None:
        """Put a sequence in a rank's queue."""
        self.wake(rank, now)
        cached = rank.kv_cache.hit_tokens(sequence)
        if sequence.status == WAITING:
            sequence.prefill_rank = rank.index
            sequence.num_queued_tokens = sequence.num_prompt_tokens - cached
        sequence.rank = rank.index
        sequence.queued_at = now
        replica = rank.replica
        sequence.unseen_ticks += replica.timer.unseen(
            replica.decode_step_ticks(), sequence.was_handed_over()
        )
        self.view_of(rank).assigned(rank.place, sequence)
        rank.scheduler.waiting.add(sequence, cached)

    def start_step(self, replica: Replica, now: i64) -> None:
        replica.is_starting = False
        replica.start_step(now)
        if replica.is_busy:
            self.events.push(replica.busy_until, STEP_END, replica.index)
        for scheduler in replica.schedulers:
            for sequence in scheduler.admitted:
                if sequence.ready_at > now:
                    self.receiving[sequence.request] = sequence
                    self.events.push(sequence.ready_at, KV_READY, sequence.request)
                if sequence.num_admissions == 1 and sequence.measured:
                    self.recorder.explained_miss(sequence, self.longest_hit(sequence, now))

    def longest_hit(self, sequence: Sequence, now: i64) -> i64:
        """On any rank, for a sequence that has just been admitted."""
        longest, most = sequence.num_cached_blocks, sequence.num_once_cached_blocks
        if longest < most:
            longest = self.pools[PREFILL_POOL].longest_hit_elsewhere(sequence, now, longest)
        if longest < most and self.decode_pool_hits:
            longest = self.pools[DECODE_POOL].longest_hit_elsewhere(sequence, now, longest)
        return longest

    def finish_step(self, replica: Replica, now: i64) -> None:
        if not replica.is_busy or replica.busy_until != now:
            return  # this was the end of a decode run that has since been cut short
        replica.finish_step(now)
        self.wake(self.ranks[replica.first_rank], now)
        for number in range(len(replica.schedulers)):
            self.take_output(self.ranks[replica.first_rank + number], now)
        self.recorder.stepped(replica.index, replica.batch, replica.run, now)

    def take_output(self, rank: Rank, now: i64) -> None:
        leaving, prefilled_tokens = rank.scheduler.update_from_output(rank.replica.run, now)
        view, timer = self.view_of(rank), rank.replica.timer
        view.prefilled(rank.place, prefilled_tokens)
        for sequence in leaving:
            if sequence.status == PREFILLED:
                self.hand_over(sequence, rank, now)
                continue
            view.released(rank.place, sequence)
            front_end = timer.front_end(sequence.num_prompt_tokens, sequence.was_handed_over())
            front_end += sequence.unseen_ticks
            self.recorder.finished(sequence, front_end)
            self.arrivals.finished(sequence.request, now + front_end)

    def hand_over(self, sequence: Sequence, source: Rank, now: i64) -> None:
        """It queues at a decode replica, and its KV stays pinned at the source."""
        source.kv_cache.hand_over(sequence)
        sequence.remote = RemoteKV(source.link, sequence)
        self.dispatch(sequence, self.route(DECODE_POOL, sequence, now), now)

    def receive(self, sequence: Sequence, now: i64) -> None:
        rank, remote = self.ranks[sequence.rank], sequence.remote
        self.wake(rank, now)
        rank.scheduler.receive(sequence)
        if remote is not None:
            source = self.ranks[sequence.prefill_rank]
            self.wake(source, now)
            source.kv_cache.release(sequence, remote.tip, remote.num_slots, remote.num_state_blocks)
            self.view_of(source).released(source.place, sequence)
            sequence.remote = None

    def wake(self, rank: Rank, now: i64) -> None:
        """Something is about to change at the rank, so its replica must schedule again."""
        rank.catch_up(now, now)
        replica = rank.replica
        if replica.interrupt():
            self.events.push(replica.busy_until, STEP_END, replica.index)
        elif not replica.is_busy and not replica.is_starting:
            replica.is_starting = True
            self.events.push(now, STEP_START, replica.index)

    def view_of(self, rank: Rank) -> RouterView:
        return self.routers[rank.pool].view
