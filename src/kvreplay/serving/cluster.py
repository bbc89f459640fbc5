"""The event loop, and a request's way between replicas."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.progress import Progress
from kvreplay.serving.arrivals import Arrivals
from kvreplay.serving.clock import NEVER, Agenda
from kvreplay.serving.fleet import Fleet
from kvreplay.serving.job import Job, Requests
from kvreplay.serving.ledger import Ledger
from kvreplay.serving.replica import Replica
from kvreplay.serving.routers.base import FleetRouter
from kvreplay.serving.spec import Workload

REPORT_EVERY: Final = 1 << 20  # events times replicas; this is also when Ctrl-C is seen


class Cluster:
    """At one instant steps end, then transfers end, then arrivals are routed, then steps start.

    Within each kind the lowest replica or request goes first.
    """

    def __init__(
        self, workload: Workload, router: FleetRouter, decode: Fleet | None, local_prefill: i64
    ) -> None:
        self.requests = Requests(workload)
        self.arrivals = Arrivals(workload)
        self.router = router
        self.prefill = router.fleet
        self.decode = decode
        self.local_prefill = local_prefill
        self.replicas = router.fleet.replicas + ([] if decode is None else decode.replicas)
        self.ledger: Ledger = self.replicas[0].ledger
        self.size: i64 = len(self.replicas)
        self.agenda = Agenda()  # a replica's index ends its step; size + a request's, its transfer
        self.receiving: dict[int, Job] = {}
        self.woken = Agenda()

    def run(self, progress: Progress, stage: str) -> None:
        agenda, arrivals, ledger = self.agenda, self.arrivals, self.ledger
        work: i64 = REPORT_EVERY
        while ledger.misses <= ledger.most_misses:
            now = min(agenda.next_time(), arrivals.next_time())
            if now == NEVER:
                return
            while agenda.next_time() == now or arrivals.next_time() == now:
                work += self.size
                if work > REPORT_EVERY:
                    progress(stage, float(ledger.closed) / float(arrivals.total))
                    work = 0
                if agenda.next_time() == now:
                    self.happen(agenda.pop(), now)
                else:
                    self.arrive(Job(self.requests, arrivals.pop(), now), now)
            while self.woken.size > 0:
                self.start_step(self.replicas[self.woken.pop()], now)

    def happen(self, event: i64, now: i64) -> None:
        if event >= self.size:
            self.receive(self.receiving.pop(event - self.size), now)
        elif self.replicas[event].busy_until == now:  # else the stretch was cut short
            self.finish_step(self.replicas[event], now)

    def arrive(self, job: Job, now: i64) -> None:
        decode = self.decode
        needs_decoder = decode is not None and job.output > 0
        if not self.replicas[0].can_serve(job) or (
            needs_decoder and not self.replicas[-1].can_serve(job)
        ):
            self.ledger.rejected(job)
            self.arrivals.finished(job.index, now)
            return
        replica = self.local_replica(job, now) if needs_decoder else None
        if replica is None:
            replica = self.replicas[self.router.route(job, now)]
        job.prefill_replica = replica.index
        job.owed = job.prompt - self.enqueue(job, replica, now)
        fleet = self.fleet_of(replica)
        fleet.prefill_tokens[replica.index - fleet.first] += job.owed

    def local_replica(self, job: Job, now: i64) -> Replica | None:
        """Conditional PD: the decode replica with most of the prefix, if little is left to do."""
        decode = self.decode
        if decode is None or self.local_prefill == 0:
            return None
        replica = decode.replicas[decode.best_cached(job, now)]
        cached = min(replica.memory.reach(job) * decode.block_size, job.prompt - 1)
        if self.local_prefill > 0:
            return replica if job.prompt - cached <= self.local_prefill else None
        return replica if replica.timer.is_memory_bound(job.index, cached, job.prompt) else None

    def enqueue(self, job: Job, replica: Replica, now: i64) -> i64:
        """Returns the tokens that the replica has cached for the job."""
        self.wake(replica, now)
        job.replica = replica.index
        job.since = now
        self.fleet_of(replica).count(replica.index, job, 1)
        cached = min(replica.memory.reach(job) * replica.memory.block_size, job.prompt)
        replica.waiting.add(job, cached)
        return cached

    def start_step(self, replica: Replica, now: i64) -> None:
        replica.woken = False
        replica.start_step(now)
        if replica.busy_until != NONE:
            self.agenda.push(replica.busy_until, replica.index)
        while replica.admitted:
            job = replica.admitted.pop()
            if job.ready_at > now:
                self.receiving[job.index] = job
                self.agenda.push(job.ready_at, self.size + job.index)
            if job.admitted == NONE or job.link is not None:  # not back from preemption
                job.queue += now - job.since
                job.transfer += job.ready_at - now
            if job.admitted == NONE:
                job.admitted = now
                self.explain_miss(job, now)

    def explain_miss(self, job: Job, now: i64) -> None:
        if not job.measured:
            return
        size, best = self.prefill.block_size, job.arriving_blocks
        if best < job.once_cached:
            best = self.prefill.best_elsewhere(job, now, best)
        if best < job.once_cached and self.decode is not None and self.local_prefill != 0:
            best = self.decode.best_elsewhere(job, now, best)
        self.ledger.once_cached_tokens += min(job.once_cached * size, job.prompt)
        self.ledger.elsewhere_tokens += min(best * size, job.prompt) - job.cached_tokens

    def finish_step(self, replica: Replica, now: i64) -> None:
        replica.finish_step(now)
        self.wake(replica, now)
        fleet = self.fleet_of(replica)
        fleet.prefill_tokens[replica.index - fleet.first] -= replica.prefilled_tokens
        replica.prefilled_tokens = 0
        if not replica.done:
            return
        for job in replica.done:
            if self.decode is not None and job.first_token == NONE:
                self.hand_over(job, replica, self.decode, now)
                continue
            fleet.count(replica.index, job, -1)
            front_end = replica.timer.front_end(job.prompt, job.replica != job.prefill_replica)
            self.ledger.completed(job, front_end)
            self.arrivals.finished(job.index, now + front_end)
        replica.done.clear()

    def hand_over(self, job: Job, source: Replica, decode: Fleet, now: i64) -> None:
        """The job queues at a decode replica; its KV stays pinned at the source."""
        job.link = source.link
        job.source_tip = job.tip
        job.source_private = source.memory.private_blocks(job)
        self.enqueue(job, decode.replicas[decode.least_loaded()], now)

    def receive(self, job: Job, now: i64) -> None:
        replica = self.replicas[job.replica]
        self.wake(replica, now)
        replica.receive(job)
        if job.link is not None:
            source = self.replicas[job.prefill_replica]
            self.wake(source, now)
            source.memory.pool.release(job.source_tip, job.source_private, job.index)
            self.prefill.count(source.index, job, -1)
            job.link = job.source_tip = None

    def wake(self, replica: Replica, now: i64) -> None:
        """Something is about to change at the replica, so its scheduler must look again."""
        if replica.interrupt(now):
            self.agenda.push(replica.busy_until, replica.index)
        elif replica.busy_until == NONE and not replica.woken:
            replica.woken = True
            self.woken.push(now, replica.index)

    def fleet_of(self, replica: Replica) -> Fleet:
        decode = self.decode
        return self.prefill if decode is None or replica.index < decode.first else decode
