"""SGLang 1.0.1's scheduler, which prefills first and keeps room for the tokens still to come."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.serving.events import DECODING, FINISHED, RESERVING
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.queues import Queue
from kvreplay.serving.replica.reservation import STEPS_AFTER_RETRACTION, WHOLE, Reservation
from kvreplay.serving.replica.scheduler import EngineScheduler
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.spec import ReplicaSpec

DECODE_SERVER_TOKENS: Final = 512  # for each request, on keeping room for a new one
REFRESH_INTERVAL: Final = 32  # looks at the queue, between two that mark its prefixes as used
MOST_REFRESHED: Final = 128


class SglangScheduler(EngineScheduler):
    """A step prefills whenever it can, and otherwise decodes."""

    def __init__(self, spec: ReplicaSpec, kv_cache: KVCacheManager, waiting: Queue) -> None:
        super().__init__(spec, kv_cache, waiting)
        self.reservation: Final = Reservation(kv_cache, spec.ranks)
        self.recv_interval: i64 = spec.recv_interval
        self.steps_since_recv: i64 = 0
        # After a refusal, no request is tried until one leaves. A window's KV is freed at every
        # step, so a model that has one always tries, as does a PD decode server.
        self.batch_is_full = False
        has_window = spec.hybrid is not None and spec.hybrid.window > 0
        self.always_tries = has_window or kv_cache.footprint.pulls
        self.looks: i64 = 0
        kv_cache.keeps_copies = False

    def fill_batch(self, now: i64) -> None:
        if self.waiting.size == 0 and self.is_empty() and not self.is_gpu_busy:
            self.reservation.reset()
        if not self.running:
            self.steps_since_recv = 0
        is_looking = self.steps_since_recv == 0 and self.waiting.size > 0
        if is_looking and (self.takes_more() or self.has_chunk()):
            self.look_at_queue()
        pool = self.kv_cache.block_pool
        pool.defers_evictions = True  # until every prefill of the step has pinned its prefix
        self.schedule_running()
        if is_looking and not self.is_stalled():
            self.schedule_waiting(now)
        pool.make_free(0)
        if self.batch.tokens() == 0:
            self.schedule_decodes()
            if self.has_preempted and self.batch.tokens() == 0:
                self.schedule_running()  # a prefill that waited for those decodes goes on
        elif self.has_chunk():
            self.running.sort(key=_has_chunk)  # it joins the others with its last chunk
            self.batch_is_full = False
        elif not (self.receiving or self.decoding()):
            self.batch_is_full = False
        is_decoding = self.batch.decodes > 0
        self.steps_since_recv = (self.steps_since_recv + 1) % self.recv_interval * i64(is_decoding)

    def has_chunk(self) -> bool:
        """Whether some prefill has tokens that are yet to be scheduled."""
        tokens: i64 = 0
        for sequence in self.running:
            tokens += sequence.tokens_to_prefill()
        return tokens > 0

    def is_stalled(self) -> bool:
        """Whether some prefill that has begun has no part in this step."""
        tokens: i64 = 0
        for sequence in self.running:
            tokens += i64(0) if sequence.is_scheduled else sequence.tokens_to_prefill()
        return tokens > 0

    def decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.status == DECODING]

    def look_at_queue(self) -> None:
        if self.always_tries:
            return
        if self.looks % REFRESH_INTERVAL == 0:
            for sequence in reversed(self.waiting.first_come(MOST_REFRESHED)):
                self.kv_cache.refresh(sequence)
        self.looks += 1

    def budget_for(self, sequence: Sequence) -> i64:
        """A prefill that has begun takes none of the room that is kept for the decodes."""
        if sequence.status == DECODING:
            return 0
        decoding = self.decoding()
        if not decoding:
            return self.budget()
        own = sequence.num_slots - sequence.num_computed_tokens
        return min(self.budget(), own + self.unreserved_parts(decoding) // WHOLE)

    def unreserved_parts(self, admitted: list[Sequence]) -> i64:
        pool = self.kv_cache.block_pool
        tokens = min(pool.free + pool.idle, 1 << 24) * self.kv_cache.block_size
        return WHOLE * min(tokens, 1 << 36) - self.reservation.parts_for(admitted)

    def takes_more(self) -> bool:
        return not self.batch_is_full and not self.is_full()

    def admit(self, sequence: Sequence, now: i64, budget: i64) -> bool:
        has_room = self.shortfall(sequence) <= 0
        if has_room and self.has_chunk():  # a step has at most one prefill that goes on
            has_room = sequence.num_tokens - self.kv_cache.hit_tokens(sequence) <= budget
        if has_room and self.kv_cache.admit(sequence, now, budget):
            return True
        if not self.always_tries:
            chain, depth = self.kv_cache.cached_prefix(sequence)
            self.kv_cache.block_pool.refresh(chain, depth)
            self.batch_is_full = self.decodes and not self.is_empty()
        return False

    def shortfall(self, sequence: Sequence) -> i64:
        """A request that is alone always runs: SGLang cuts its `max_new_tokens` to the pool."""
        if self.is_empty() or not self.decodes:
            return 0
        spare, admitted = self.kv_cache.spare_tokens(sequence), self.running + self.receiving
        if sequence.status == RESERVING:
            return DECODE_SERVER_TOKENS * (len(admitted) + 1) - spare
        return self.reservation.shortfall(sequence, admitted, spare)

    def chunk_scheduled(self, sequence: Sequence) -> None:
        """It is cached only once it has run. One that leaves no room counts as a refusal."""
        if self.decodes and not self.always_tries:
            is_new = bool(self.admitted) and self.admitted[-1] is sequence
            if is_new and self.unreserved_parts(self.running + self.receiving) <= 0:
                self.batch_is_full = True

    def launch_chunk(self, sequence: Sequence) -> None:
        super().launch_chunk(sequence)
        if sequence.num_computed_tokens < sequence.num_tokens:
            self.cache_chunk(sequence, sequence.num_computed_tokens)

    def finish_chunk(self, sequence: Sequence, end: i64, now: i64) -> i64:
        if end == sequence.num_tokens or not self.schedules_ahead:
            self.cache_chunk(sequence, end)
        return super().finish_chunk(sequence, end, now)

    def cache_chunk(self, sequence: Sequence, end: i64) -> None:
        self.kv_cache.cache_blocks(sequence)
        self.kv_cache.cache_reply(sequence, end)

    def knows_length(self, sequence: Sequence) -> bool:
        limit = self.reservation.max_new_tokens(sequence)
        return super().knows_length(sequence) or limit == sequence.num_output_tokens

    def schedule_decodes(self) -> None:
        """All of them: the budget of tokens is for prefills only."""
        decoding = self.decoding()
        batch = [sequence for sequence in decoding if not self.is_ending(sequence)]
        while not self.make_room(batch):
            if len(batch) < len(decoding) or (len(batch) == 1 and batch[0].num_in_flight_tokens):
                return  # the step in flight may free enough
            self.retract(batch)
            decoding = batch
        for sequence in batch:
            self.add_to_batch(sequence, 1)
        if batch and not self.has_preempted:
            self.reservation.decoded(1)

    def make_room(self, batch: list[Sequence]) -> bool:
        """For a token of each. If there is too little, all that can be evicted is."""
        pool = self.kv_cache.block_pool
        blocks: i64 = 0
        for sequence in batch:
            blocks += 1 if sequence.num_computed_tokens >= sequence.num_slots else 0
        if blocks > pool.free + pool.idle:
            pool.make_free(blocks)
            return False
        for sequence in batch:
            if not self.kv_cache.allocate_slots(sequence, sequence.num_computed_tokens + 1):
                return False
        return True

    def retract(self, batch: list[Sequence]) -> None:
        """Whatever its priority, the one with the fewest output tokens, then the longest prompt."""
        batch.sort(key=_retraction_order)
        victim = batch.pop()
        self.running = batch + [each for each in self.running if each.status != DECODING]
        self.preempt(victim)
        self.reservation.retracted(batch)
        blocks = self.kv_cache.footprint.blocks(STEPS_AFTER_RETRACTION * len(batch))
        self.kv_cache.block_pool.make_free(blocks)

    def release(self, sequence: Sequence) -> None:
        """It loses its reply's KV and a token in flight."""
        self.kv_cache.free(sequence, keeps_reply=False)
        sequence.num_in_flight_tokens = 0
        self.batch_is_full = False

    def requeue(self, sequence: Sequence) -> None:
        if sequence.was_handed_over:
            self.waiting.put_back(sequence)
        else:
            self.waiting.add(sequence, self.kv_cache.hit_tokens(sequence))

    def finish(self, sequence: Sequence) -> None:
        """It is cached with the token of a step that has been planned for it."""
        sequence.status = FINISHED
        if sequence.is_scheduled:
            self.kv_cache.name_last_token(sequence)
        self.kv_cache.free(sequence, keeps_reply=True)
        self.batch_is_full = False

    def repeats(self) -> i64:
        """The reservation falls with each step, which may let the head of the queue in."""
        steps = super().repeats()
        if steps == 1 or self.waiting.size == 0 or not self.takes_more() or self.is_empty():
            return steps
        if self.recv_interval > 1:
            return min(steps, 1 + -self.steps_since_recv % self.recv_interval)
        head = self.waiting.head()
        if self.kv_cache.spare_tokens(head) < 0:
            return steps
        shortfall, requests = self.shortfall(head), len(self.running) + len(self.receiving)
        return min(steps, 1 + self.reservation.steps_to_fall(max(0, shortfall - 2), requests))

    def skip(self, steps: i64) -> None:
        super().skip(steps)
        if self.batch.decodes > 0:
            self.reservation.decoded(steps)
            self.steps_since_recv = (self.steps_since_recv + steps) % self.recv_interval

    def let_go(self, sequence: Sequence) -> None:
        super().let_go(sequence)
        self.batch_is_full = False

    def clear(self) -> None:
        super().clear()
        self.reservation.reset()
        self.batch_is_full = False
        self.looks = 0


def _has_chunk(sequence: Sequence) -> bool:
    return sequence.tokens_to_prefill() > 0


def _retraction_order(sequence: Sequence) -> tuple[int, int]:
    return -sequence.num_generated_tokens(), sequence.num_prompt_tokens
