"""What runs in each step: continuous batching, chunked prefill and preemption."""

# Compiled by mypyc.

from mypy_extensions import i64

from kvreplay.serving.events import (
    DECODING,
    FINISHED,
    LOADING,
    PREEMPTED,
    PREFILLED,
    PREFILLING,
    PULLING,
    WAITING,
)
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.batch import ENDLESS
from kvreplay.serving.replica.decode_run import DecodeRun
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.queues import Queue
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.spec import ReplicaSpec


class Scheduler:
    """vLLM's: the running sequences first, then the waiting ones, within one budget of tokens."""

    def __init__(self, spec: ReplicaSpec, kv_cache: KVCacheManager, waiting: Queue) -> None:
        self.kv_cache = kv_cache
        self.recorder: Recorder = kv_cache.recorder
        self.max_batch_tokens: i64 = spec.max_batch_tokens
        self.max_seqs: i64 = spec.max_seqs
        self.decodes: bool = kv_cache.footprint.decodes
        self.waiting = waiting
        self.running: list[Sequence] = []
        self.receiving: list[Sequence] = []  # LOADING or PULLING
        self.num_left_waiting: i64 = 0  # when the last step was scheduled
        self.batch = kv_cache.timer.new_batch()
        self.has_preempted = False  # in this step
        # These lists are used again, as allocating them would slow every step.
        self.admitted: list[Sequence] = []
        self._leaving: list[Sequence] = []

    def schedule(self, now: i64) -> None:
        """Fill `batch` with the next step's work, and `admitted` with those admitted for it."""
        self.batch.clear()
        self.has_preempted = False
        if self.admitted:
            self.admitted.clear()
        self.fill_batch(now)
        self.num_left_waiting = self.waiting.size

    def fill_batch(self, now: i64) -> None:
        self.schedule_running(decodes=True)
        self.schedule_waiting(now)

    def schedule_running(self, decodes: bool) -> None:
        running = self.running
        place: i64 = 0
        while place < len(running) and self.batch.tokens() < self.max_batch_tokens:
            sequence = running[place]
            if decodes or sequence.status != DECODING:
                while place < len(running) and not self.add_to_batch(sequence):
                    self.preempt(running.pop())
            place += 1

    def schedule_waiting(self, now: i64) -> None:
        while (
            self.waiting.size > 0
            and not self.has_preempted
            and self.batch.tokens() < self.max_batch_tokens
            and not self.is_full()
        ):
            sequence = self.waiting.head()
            budget = self.max_batch_tokens - self.batch.tokens()
            if not self.may_admit(sequence) or not self.kv_cache.admit(sequence, now, budget):
                return
            self.waiting.pop()
            self.recorder.admitted(sequence, now)
            if sequence.status == WAITING:
                sequence.prefill_started_at = sequence.ready_at
            sequence.status = PULLING if sequence.status == PREFILLED else LOADING
            sequence.num_admissions += 1
            self.receiving.append(sequence)
            self.admitted.append(sequence)
            if sequence.ready_at == now:
                self.receive(sequence)
                self.add_to_batch(sequence)

    def is_empty(self) -> bool:
        return not self.running and not self.receiving

    def is_full(self) -> bool:
        return len(self.running) + len(self.receiving) >= self.max_seqs

    def may_admit(self, sequence: Sequence) -> bool:
        """vLLM asks only that its tokens so far fit, which the KV cache manager checks."""
        return True

    def receive(self, sequence: Sequence) -> None:
        """Its KV is here, so it can run. After a pull, only the last prompt token is left."""
        self.receiving.remove(sequence)
        self.kv_cache.receive(sequence)
        if sequence.status == PULLING:
            sequence.num_computed_tokens = sequence.num_prompt_tokens - 1
            sequence.status = DECODING
        else:
            sequence.status = PREFILLING
        self.running.append(sequence)

    def add_to_batch(self, sequence: Sequence) -> bool:
        """Add its next token or chunk. False if there is no room for their KV."""
        batch, computed = self.batch, sequence.num_computed_tokens
        new: i64 = 1
        if sequence.status != DECODING:
            new = self.kv_cache.chunk_tokens(sequence, self.max_batch_tokens - batch.tokens())
            if new <= 0:
                return True
        if not self.kv_cache.allocate_slots(sequence, computed + new):
            return False
        sequence.num_computed_tokens += new
        sequence.is_scheduled = True
        batch.request = sequence.request
        if sequence.status == DECODING:
            batch.add_decode(sequence.num_computed_tokens)
        else:
            batch.add_chunk(computed, new, sequence.num_tokens)
            self.kv_cache.cache_blocks(sequence)
        return True

    def preempt(self, sequence: Sequence) -> None:
        self.requeue(sequence)
        sequence.status = PREEMPTED
        self.has_preempted = True
        self.recorder.preempted(sequence)

    def requeue(self, sequence: Sequence) -> None:
        self.kv_cache.free(sequence, keeps_reply=True)
        self.waiting.put_back(sequence)

    def repeats(self) -> i64:
        """How many steps in a row are surely this one, unless a sequence ends or the blocks do."""
        if self.batch.decodes < len(self.running) or self.has_preempted:
            return 1
        return 1 if self.waiting.follows_cache() else ENDLESS

    def update_from_output(self, run: DecodeRun, now: i64) -> tuple[list[Sequence], i64]:
        """The steps are over. Returns who leaves, and the queued prefill tokens that were done."""
        running, leaving = self.running, self._leaving
        if leaving:
            leaving.clear()
        prefilled_tokens: i64 = 0
        kept: i64 = 0
        for sequence in running:
            if sequence.is_scheduled:
                sequence.is_scheduled = False
                if sequence.status == PREFILLING:
                    prefilled_tokens += self.finish_chunk(sequence, now)
                if sequence.status == DECODING:
                    self.append_tokens(sequence, run, now)
                if sequence.status == FINISHED or sequence.status == PREFILLED:
                    leaving.append(sequence)
                    continue
            running[kept] = sequence
            kept += 1
        while len(running) > kept:
            running.pop()
        return leaving, prefilled_tokens

    def finish_chunk(self, sequence: Sequence, now: i64) -> i64:
        """Returns by how much its queued tokens fell. A recompute is not counted among those."""
        queued = sequence.num_queued_tokens
        if not sequence.has_prefilled:
            sequence.num_queued_tokens = sequence.num_prompt_tokens - sequence.num_computed_tokens
        if sequence.num_computed_tokens == sequence.num_tokens:
            if not sequence.has_prefilled:
                sequence.has_prefilled = True
                sequence.prefill_ticks = now - sequence.prefill_started_at
            stays = self.decodes or sequence.num_output_tokens == 0
            sequence.status = DECODING if stays else PREFILLED
            if self.kv_cache.has_tiers:
                self.kv_cache.tiers.write_through(sequence)
        return queued - sequence.num_queued_tokens

    def append_tokens(self, sequence: Sequence, run: DecodeRun, now: i64) -> None:
        self.recorder.generated(sequence, run)
        sequence.last_token_at = now
        sequence.num_tokens += run.steps
        if sequence.tokens_left() <= 0:
            self.kv_cache.free(sequence, keeps_reply=True)
            sequence.status = FINISHED
