"""One engine: vLLM's scheduler, with continuous batching, chunked prefill and preemption."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.serving.job import Job
from kvreplay.serving.ledger import Ledger
from kvreplay.serving.link import Link
from kvreplay.serving.memory import Memory
from kvreplay.serving.queues import Queue
from kvreplay.serving.spec import ReplicaSpec
from kvreplay.serving.stretch import Stretch
from kvreplay.serving.timer import Timer


class Replica:
    def __init__(self, spec: ReplicaSpec, memory: Memory, waiting: Queue, decodes: bool) -> None:
        self.index = memory.pool.index
        self.memory = memory
        self.timer: Timer = memory.timer
        self.ledger: Ledger = memory.ledger
        self.link = Link(spec.transfer_token_s)
        self.max_batch_tokens: i64 = spec.max_batch_tokens
        self.max_seqs: i64 = spec.max_seqs
        self.max_context_tokens: i64 = spec.max_context_tokens
        self.decodes = decodes  # False in a prefill pool
        self.waiting = waiting
        self.running: list[Job] = []
        self.receiving: i64 = 0  # admitted, and waiting for KV
        self.batch = memory.timer.new_batch()
        self.stretch = Stretch(memory.block_size)
        self.busy_until: i64 = NONE
        self.preempted = False
        self.woken = False
        # For the cluster to act on and clear.
        self.admitted: list[Job] = []  # each is running at once, or from its `ready_at`
        self.done: list[Job] = []  # finished or, in a prefill pool, prefilled
        self.prefilled_tokens: i64 = 0

    def can_serve(self, job: Job) -> bool:
        tokens = job.prompt + max(0, job.output - 1) if self.decodes else job.prompt
        fits_context = job.prompt + job.output <= self.max_context_tokens
        return fits_context and self.memory.can_ever_hold(job, tokens)

    def start_step(self, now: i64) -> None:
        """Schedule a step if there is work, and skip ahead if the steps after it are alike."""
        batch, stretch = self.batch, self.stretch
        self.memory.pool.advance(now)
        self.preempted = False
        batch.clear()
        self.schedule(now)
        if batch.tokens() == 0:
            return
        self.timer.price(batch)
        stretch.begin(now, batch)
        uneventful = batch.decodes == len(self.running) and not self.preempted
        if uneventful and batch.steps > 1 and not self.waiting.follows_cache():
            stretch.extend(self.running, batch.steps, self.memory.spare_for_growth())
        self.busy_until = stretch.end_of(stretch.steps)

    def schedule(self, now: i64) -> None:
        self.schedule_running(prefills=True, decodes=True)
        self.schedule_waiting(now)

    def schedule_running(self, prefills: bool, decodes: bool) -> None:
        running = self.running
        place: i64 = 0
        while place < len(running) and self.batch.tokens() < self.max_batch_tokens:
            job = running[place]
            if decodes if job.decoding else prefills:
                while place < len(running) and not self.try_to_run(job):
                    self.preempt(running.pop())
            place += 1

    def schedule_waiting(self, now: i64) -> None:
        while (
            self.waiting.size > 0
            and not self.preempted
            and self.batch.tokens() < self.max_batch_tokens
            and len(self.running) + self.receiving < self.max_seqs
        ):
            job = self.waiting.head()
            job.ready_at = self.memory.admit(job, now)
            if job.ready_at == NONE:
                return
            self.waiting.pop()
            self.admitted.append(job)
            if job.ready_at > now:
                self.receiving += 1
                continue
            self.memory.receive(job)
            self.running.append(job)
            self.try_to_run(job)

    def try_to_run(self, job: Job) -> bool:
        """Add the job's next token or chunk to the batch, if there is room for it."""
        batch, cached = self.batch, job.computed
        new = min(job.known - cached, self.max_batch_tokens - batch.tokens())
        if not self.memory.grow(job, cached + new):
            return False
        job.computed += new
        job.in_step = True
        batch.request = job.index
        if job.decoding:
            batch.add_decode(job.computed)
        else:
            batch.add_chunk(cached, new, job.known)
            self.memory.commit(job)
        return True

    def preempt(self, job: Job) -> None:
        self.memory.release(job)
        job.decoding = False
        self.waiting.put_back(job)
        self.preempted = True
        self.ledger.preemptions += 1 if job.measured else 0

    def receive(self, job: Job) -> None:
        """The job's KV has come. From a prefill replica, that leaves only the last token."""
        self.receiving -= 1
        self.memory.receive(job)
        if job.link is not None:
            job.computed = job.prompt - 1
            job.decoding = True
        self.running.append(job)

    def finish_step(self, now: i64) -> None:
        stretch, running = self.stretch, self.running
        stretch.settle(stretch.steps, running, self.memory.pool)
        self.memory.pool.advance(now)
        self.busy_until = NONE
        self.ledger.worked(self.index, stretch.start, now, stretch.steps, self.batch)
        first_end = stretch.start + stretch.base
        kept: i64 = 0
        measured: i64 = 0
        unbroken: i64 = 0  # of those, how many had their last token as the stretch began
        for job in running:
            if job.in_step and not job.decoding:
                self.finish_chunk(job, now)
            if job.in_step and job.decoding:
                if not self.decodes and job.output > 0:
                    job.in_step = job.decoding = False
                    self.done.append(job)
                    continue
                if job.first_token == NONE:
                    job.first_token = first_end
                elif job.measured and job.last_token == stretch.start:
                    unbroken += 1
                elif job.measured:
                    self.ledger.gaps.add(first_end - job.last_token, 1)
                measured += 1 if job.measured else 0
                job.last_token = now
                job.known += stretch.steps
                if job.tokens_left() <= 0:
                    self.memory.release(job)
                    self.done.append(job)
                    continue
            job.in_step = False
            running[kept] = job
            kept += 1
        while len(running) > kept:
            running.pop()
        if unbroken > 0:
            self.ledger.gaps.add(stretch.base, unbroken)
        second = stretch.base + stretch.slope
        self.ledger.gaps.add_series(second, stretch.slope, stretch.steps - 1, measured)

    def finish_chunk(self, job: Job, now: i64) -> None:
        if job.prefill == NONE:
            owed = job.prompt - job.computed
            self.prefilled_tokens += job.owed - owed
            job.owed = owed
        if job.computed < job.known:
            return
        job.decoding = True
        if job.prefill == NONE:
            job.prefill = now - job.admitted - job.transfer
        if self.memory.has_tiers:
            self.memory.storage.write_through(job)

    def catch_up(self, now: i64, before: i64) -> None:
        """Make the pool exact for `now`, with the steps that started before `before`."""
        stretch, pool = self.stretch, self.memory.pool
        if stretch.settled < stretch.steps:
            stretch.settle(stretch.started_before(before), self.running, pool)
        pool.advance(now)

    def interrupt(self, now: i64) -> bool:
        """Let the scheduler run after the step in flight. True if `busy_until` moved."""
        self.catch_up(now, now)
        stretch = self.stretch
        if stretch.steps == stretch.settled:
            return False
        stretch.steps = stretch.settled
        self.busy_until = stretch.end_of(stretch.steps)
        return True


class PrefillFirstReplica(Replica):
    """SGLang's scheduler: a step prefills whenever it can, and otherwise decodes."""

    def schedule(self, now: i64) -> None:
        self.schedule_running(prefills=True, decodes=False)
        self.schedule_waiting(now)
        if self.batch.tokens() == 0:
            self.schedule_running(prefills=False, decodes=True)
