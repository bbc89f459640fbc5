"""SGLang's scheduler, which prefills first and keeps room for the tokens still to come."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.serving.events import DECODING, PREFILLED
from kvreplay.serving.replica.batch import ENDLESS
from kvreplay.serving.replica.decode_run import DecodeRun
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.queues import Queue
from kvreplay.serving.replica.scheduler import Scheduler
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.spec import ReplicaSpec

# SGLang 1.0.1's defaults. Its new-token ratio falls from 0.7 to 0.098 over 600 decode steps, and
# is counted here in parts of WHOLE, so that skipped steps add up exactly.
WHOLE: Final = 600_000
FIRST_RATIO: Final = 420_000
LEAST_RATIO: Final = 58_800
RATIO_DECAY: Final = 602
MOST_RESERVED_TOKENS: Final = 4096  # for one request
STEPS_AFTER_RETRACTION: Final = 20
DECODE_SERVER_TOKENS: Final = 512  # for each request, on admitting one that was handed over


class SglangScheduler(Scheduler):
    """A step prefills whenever it can, and otherwise decodes."""

    def __init__(self, spec: ReplicaSpec, kv_cache: KVCacheManager, waiting: Queue) -> None:
        super().__init__(spec, kv_cache, waiting)
        self.new_token_ratio: i64 = FIRST_RATIO
        self.recv_interval: i64 = spec.recv_interval
        self.steps_since_recv: i64 = 0

    def fill_batch(self, now: i64) -> None:
        if self.waiting.size == 0 and self.is_empty():
            self.new_token_ratio = FIRST_RATIO
        self.schedule_running(decodes=False)
        if not self.running:
            self.steps_since_recv = 0
        if self.steps_since_recv == 0:
            self.schedule_waiting(now)
        if self.batch.tokens() == 0:
            self.schedule_decodes()

    def schedule_decodes(self) -> None:
        """All of them: the budget of tokens is for prefills only."""
        for sequence in self.running.copy():
            tokens = sequence.num_computed_tokens + 1
            while sequence.status == DECODING and not self.kv_cache.allocate_slots(
                sequence, tokens
            ):
                self.retract()
        for sequence in self.running:
            if sequence.status == DECODING:
                self.add_to_batch(sequence, 1)

    def retract(self) -> None:
        """Of the lowest priority: the fewest output tokens, the longest prompt, the last."""
        running = self.running
        victim = min(reversed(running), key=_retraction_order)
        running.remove(victim)
        self.preempt(victim)
        generated: i64 = 0
        allowed: i64 = 1
        for sequence in running:
            generated += sequence.num_generated_tokens() + STEPS_AFTER_RETRACTION
            allowed += self.max_new_tokens(sequence)
        self.new_token_ratio = min(WHOLE, WHOLE * generated // allowed)

    def requeue(self, sequence: Sequence) -> None:
        """Its reply is not cached. It waits as a new request does, except on a decode server."""
        self.kv_cache.free(sequence, keeps_reply=False)
        if sequence.was_handed_over():
            self.waiting.put_back(sequence)
        else:
            self.waiting.add(sequence, self.kv_cache.hit_tokens(sequence))

    def may_admit(self, sequence: Sequence) -> bool:
        """A request that is alone always runs: SGLang cuts its `max_new_tokens` to the pool."""
        if self.is_empty() or not self.decodes:
            return True
        return self.kv_cache.spare_tokens(sequence) >= self.reserved_tokens(sequence)

    def reserved_tokens(self, new: Sequence) -> i64:
        """The room that must be left over once `new` is admitted."""
        if new.status == PREFILLED:
            return DECODE_SERVER_TOKENS * (len(self.running) + len(self.receiving) + 1)
        reserved = WHOLE * self.tokens_to_come(new)
        for sequence in self.running + self.receiving:
            in_full = sequence.has_exact_length or sequence.is_scheduled_to_prefill()
            reserved += (WHOLE if in_full else self.new_token_ratio) * self.tokens_to_come(sequence)
        return reserved // WHOLE

    def tokens_to_come(self, sequence: Sequence) -> i64:
        left = self.max_new_tokens(sequence) - sequence.num_generated_tokens()
        return min(left, MOST_RESERVED_TOKENS)

    def max_new_tokens(self, sequence: Sequence) -> i64:
        """A trace does not say, so it is what the context leaves, as when a client sets none."""
        if sequence.has_exact_length:
            return sequence.num_output_tokens
        return self.kv_cache.footprint.max_context_tokens - sequence.num_prompt_tokens

    def repeats(self) -> i64:
        """The reservation falls with each step, which may let the head of the queue in."""
        steps = super().repeats()
        if steps == 1 or self.waiting.size == 0 or self.is_full() or self.is_empty():
            return steps
        if self.recv_interval > 1:
            return self.recv_interval - self.steps_since_recv
        head = self.waiting.head()
        spare = self.kv_cache.spare_tokens(head)
        if spare < 0:
            return ENDLESS
        fastest_fall = WHOLE + RATIO_DECAY * MOST_RESERVED_TOKENS  # of one request, in one step
        shortfall = max(0, self.reserved_tokens(head) - spare - 1)
        return 1 + WHOLE * shortfall // (fastest_fall * (len(self.running) + len(self.receiving)))

    def clear(self) -> None:
        super().clear()
        self.new_token_ratio = FIRST_RATIO

    def update_from_output(self, run: DecodeRun, now: i64) -> tuple[list[Sequence], i64]:
        if self.batch.decodes > 0 and not self.has_preempted:
            self.new_token_ratio = max(LEAST_RATIO, self.new_token_ratio - RATIO_DECAY * run.steps)
        is_decoding = self.batch.decodes > 0
        steps = self.steps_since_recv + run.steps
        self.steps_since_recv = steps % self.recv_interval if is_decoding else i64(0)
        return super().update_from_output(run, now)


def _retraction_order(sequence: Sequence) -> tuple[int, int, int]:
    return -sequence.priority, sequence.num_generated_tokens(), -sequence.num_prompt_tokens
