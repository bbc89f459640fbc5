"""What runs in each step: continuous batching, chunked prefill and preemption."""

# Compiled by mypyc.

from collections.abc import Callable
from typing import Final

from mypy_extensions import i64

from kvreplay.serving.events import (
    DECODING,
    FINISHED,
    LOADING,
    PREEMPTED,
    PREFILLED,
    PREFILLING,
    PULLING,
    RESERVED,
    RESERVING,
    WAITING,
)
from kvreplay.serving.replica.batch import ENDLESS
from kvreplay.serving.replica.decode_run import DecodeRun
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.listener import (
    ON_ADMITTED,
    ON_FINISHED,
    ON_FIRST_TOKEN,
    ON_PREEMPTED,
    ON_TOKEN,
    Listener,
)
from kvreplay.serving.replica.queues import ByPriority, Queue
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.spec import ReplicaSpec


class EngineScheduler:
    """vLLM's: the running sequences first, then the waiting ones, within one budget of tokens.

    One that schedules ahead plans `batch` while the GPU runs `launched`, whose tokens it has not
    seen. So a reply that ends with EOS takes one step too many.
    """

    def __init__(self, spec: ReplicaSpec, kv_cache: KVCacheManager, waiting: Queue) -> None:
        self.kv_cache: Final = kv_cache
        self.recorder: Final = kv_cache.recorder
        self.max_batch_tokens: i64 = spec.max_batch_tokens
        self.token_budget: i64 = spec.max_batch_tokens  # of the step in hand
        self.max_seqs: i64 = spec.max_seqs
        self.chunks_prefills: bool = spec.chunks_prefills
        self.decodes: bool = kv_cache.footprint.decodes
        self.waiting: Final = waiting
        self.has_priorities = isinstance(waiting, ByPriority)
        self.listeners: list[Listener] = []
        self.token_listener: Listener | None = None
        # A plug-in's. The first may `take_back` sequences, which it returns, and set the budget.
        self.steer: Callable[[], list[Sequence]] | None = None
        self.after_finish: Callable[[Sequence], None] | None = None
        self.running: list[Sequence] = []
        self.receiving: list[Sequence] = []  # LOADING or PULLING
        self.num_left_waiting: i64 = 0  # when the last step was scheduled
        self.batch = kv_cache.timer.new_batch()
        self.has_preempted = False  # in this step
        self.schedules_ahead: bool = spec.schedules_ahead
        self.launched = kv_cache.timer.new_batch()
        self.in_flight: Final[list[Sequence]] = []  # in `launched`
        self.is_gpu_busy = False  # with `launched`
        # These lists are used again, as making new ones would slow every step.
        self.admitted: Final[list[Sequence]] = []
        self._leaving: list[Sequence] = []

    def schedule(self, now: i64) -> None:
        """Fill `batch` with the next step's work, and add to `admitted` those admitted for it."""
        self.batch.clear()
        self.has_preempted = False
        self.kv_cache.new_step()
        if self.steer is None or not (self.running or self.waiting.size > 0):
            self.fill_batch(now)
        else:
            self.fill_steered(self.steer(), now)
        self.num_left_waiting = self.waiting.size

    def fill_steered(self, taken_back: list[Sequence], now: i64) -> None:
        """If the plug-in's answers would leave the GPU idle, the step is the engine's own."""
        self.kv_cache.step_tokens = self.token_budget
        self.fill_batch(now)
        for sequence in taken_back:
            self.waiting.add(sequence, self.kv_cache.hit_tokens(sequence))
        has_changed = bool(taken_back) or self.token_budget < self.max_batch_tokens
        self.token_budget = self.kv_cache.step_tokens = self.max_batch_tokens
        if has_changed and self.batch.tokens() == 0 and not self.is_gpu_busy:
            self.fill_batch(now)

    def launch(self) -> None:
        """The step that was scheduled ahead goes to the GPU."""
        self.batch, self.launched = self.launched, self.batch
        self.is_gpu_busy = True
        for sequence in self.running:
            if sequence.is_scheduled:
                sequence.is_scheduled = False
                sequence.num_in_flight_tokens = sequence.num_scheduled_tokens
                sequence.in_flight_chunk_end = 0
                self.in_flight.append(sequence)
                if sequence.status == PREFILLING:
                    self.launch_chunk(sequence)

    def launch_chunk(self, sequence: Sequence) -> None:
        sequence.in_flight_chunk_end = sequence.num_computed_tokens
        if sequence.num_computed_tokens == sequence.num_tokens and self.samples(sequence):
            sequence.status = DECODING

    def samples(self, sequence: Sequence) -> bool:
        """Whether it gets its tokens here, and is not handed over after its prefill."""
        return self.decodes or sequence.num_output_tokens == 0

    def is_ending(self, sequence: Sequence) -> bool:
        """Whether the token in flight is known to be its last."""
        if sequence.num_in_flight_tokens == 0 or sequence.status != DECODING:
            return False
        return sequence.tokens_left() <= 1 and self.knows_length(sequence)

    def knows_length(self, sequence: Sequence) -> bool:
        return sequence.has_exact_length or sequence.num_output_tokens == 0

    def fill_batch(self, now: i64) -> None:
        self.schedule_running()
        self.schedule_waiting(now)

    def schedule_running(self) -> None:
        running = self.running
        place: i64 = 0
        while place < len(running) and self.budget() > 0:
            sequence = running[place]
            budget = self.budget_for(sequence)
            if budget > 0:
                while not self.add_to_batch(sequence, budget):
                    victim_place = self.next_victim()
                    victim = running.pop(victim_place)
                    self.preempt(victim)
                    if victim_place <= place:
                        place -= 1
                    if victim is sequence:
                        break
            place += 1

    def budget(self) -> i64:
        return self.token_budget - self.batch.tokens()

    def budget_for(self, sequence: Sequence) -> i64:
        """Of a running sequence, in this step."""
        return i64(0) if self.is_ending(sequence) else self.budget()

    def next_victim(self) -> i64:
        """The last to be admitted; with priorities, the last to arrive of the lowest."""
        running = self.running
        worst: i64 = len(running) - 1
        if self.has_priorities:
            for place in range(len(running) - 2, -1, -1):
                one, other = running[place], running[worst]
                if one.priority > other.priority or (
                    one.priority == other.priority and one.queued_at > other.queued_at
                ):
                    worst = place
        return worst

    def schedule_waiting(self, now: i64) -> None:
        while (
            self.waiting.size > 0
            and not self.has_preempted
            and self.budget() > 0
            and self.takes_more()
        ):
            sequence = self.waiting.head()
            budget = self.budget()
            if not self.admit(sequence, now, budget):
                return
            self.waiting.pop()
            self.recorder.admitted(sequence, now)
            if sequence.status == WAITING:
                sequence.prefill_started_at = sequence.ready_at
            if sequence.status == RESERVING:
                sequence.status = RESERVED
            else:
                sequence.status = PULLING if sequence.status == PREFILLED else LOADING
            sequence.num_admissions += 1
            self.admitted.append(sequence)
            if sequence.ready_at == now:
                self.start_running(sequence)
                self.add_to_batch(sequence, budget)
            else:
                self.receiving.append(sequence)
            self.tell(ON_ADMITTED, sequence, now)

    def tell(self, kind: str, sequence: Sequence, now: i64) -> None:
        for listener in self.listeners:
            listener.hear(kind, sequence, now)

    def is_empty(self) -> bool:
        return not self.running and not self.receiving

    def is_full(self) -> bool:
        return len(self.running) + len(self.receiving) >= self.max_seqs

    def takes_more(self) -> bool:
        return not self.is_full()

    def admit(self, sequence: Sequence, now: i64, budget: i64) -> bool:
        """vLLM asks only that its tokens so far fit, which the KV cache manager checks."""
        if not self.chunks_prefills and sequence.status == WAITING and sequence.num_tokens > budget:
            return False
        return self.kv_cache.admit(sequence, now, budget)

    def receive(self, sequence: Sequence) -> None:
        self.receiving.remove(sequence)
        self.start_running(sequence)

    def receive_first_token(self, sequence: Sequence, now: i64) -> None:
        """With the KV that it has just received, from a prefill replica that sampled it."""
        sequence.num_computed_tokens = sequence.num_prompt_tokens
        self.recorder.first_token_sent(sequence, now)
        self.append_tokens(sequence, 1, now)
        self.remove_leavers()

    def start_running(self, sequence: Sequence) -> None:
        """Its KV is here. After a pull, only its last token is left."""
        self.kv_cache.receive(sequence)
        if sequence.status == PULLING:
            sequence.num_computed_tokens = sequence.num_tokens - 1
            sequence.status = DECODING
        else:
            sequence.status = PREFILLING
        self.running.append(sequence)

    def add_to_batch(self, sequence: Sequence, budget: i64) -> bool:
        """Add its next token or chunk. False if there is no room for their KV."""
        new: i64 = 1
        if sequence.status != DECODING:
            new = self.kv_cache.chunk_tokens(sequence, budget)
            if new <= 0:
                return True
        if not self.kv_cache.allocate_slots(sequence, sequence.num_computed_tokens + new):
            return False
        sequence.num_computed_tokens += new
        sequence.num_hashed_tokens = min(sequence.num_computed_tokens, sequence.num_tokens)
        sequence.num_scheduled_tokens = new
        sequence.is_scheduled = True
        self.count_in_batch(sequence)
        if sequence.status != DECODING:
            self.chunk_scheduled(sequence)
        return True

    def chunk_scheduled(self, sequence: Sequence) -> None:
        self.kv_cache.cache_blocks(sequence)

    def count_in_batch(self, sequence: Sequence) -> None:
        batch, computed = self.batch, sequence.num_computed_tokens
        batch.request = sequence.request
        if sequence.status == DECODING:
            batch.add_decode(computed)
        else:
            new = sequence.num_scheduled_tokens
            batch.add_chunk(computed - new, new, sequence.num_tokens)
            self.kv_cache.timer.add_pictures(batch, computed - new, computed)

    def preempt(self, sequence: Sequence) -> None:
        """It has been taken out of `running`."""
        if sequence.is_scheduled:  # it has a lower priority than one that came after it
            sequence.unschedule()
            self.batch.clear()
            for other in self.running:
                if other.is_scheduled:
                    self.count_in_batch(other)
        self.take_back(sequence)
        self.requeue(sequence)
        self.has_preempted = True

    def take_back(self, sequence: Sequence) -> None:
        """It is in no step that has yet to start, and in no list here."""
        self.release(sequence)
        sequence.status = PREEMPTED
        sequence.num_preemptions += 1
        self.recorder.preempted(sequence)
        self.tell(ON_PREEMPTED, sequence, self.kv_cache.block_pool.now)

    def requeue(self, sequence: Sequence) -> None:
        self.waiting.put_back(sequence)

    def release(self, sequence: Sequence) -> None:
        """It will still get a token that is in flight."""
        done = sequence.num_computed_tokens - sequence.num_in_flight_tokens
        self.kv_cache.cache_reply(sequence, max(done, sequence.num_hashed_tokens))
        self.kv_cache.free(sequence, keeps_reply=False)
        if sequence.status != DECODING:
            sequence.num_in_flight_tokens = 0

    def repeats(self) -> i64:
        """How many steps in a row are surely this one, unless a sequence ends or the blocks do."""
        if self.batch.decodes < len(self.running) or self.has_preempted:
            return 1
        if self.steer is not None or self.token_listener is not None:
            return 1
        steps: i64 = ENDLESS
        if self.schedules_ahead:
            if not len(self.in_flight) == self.launched.decodes == self.batch.decodes:
                return 1
            steps = self.batch.linear_steps
            for sequence in self.running:
                if self.knows_length(sequence):
                    steps = min(steps, sequence.tokens_left() - 1)
        if self.listeners:  # who must hear of a first token when it comes
            for sequence in self.running:
                if not sequence.has_first_token():
                    return 1
        head = None
        if self.waiting.size > 0 and self.takes_more():
            if self.waiting.head_may_change():
                return 1
            head = self.waiting.head()
        return min(steps, self.kv_cache.quiet_steps(self.running, head))

    def skip(self, steps: i64) -> None:
        """Account for having planned `batch` so many more times."""
        self.kv_cache.grow(self.running, steps)
        if self.schedules_ahead:
            self.batch.skip(steps)

    def update_from_output(self, run: DecodeRun, now: i64) -> tuple[list[Sequence], i64]:
        """The steps are over. Returns who leaves, and the queued prefill tokens that were done."""
        leaving, is_ahead = self._leaving, self.schedules_ahead
        if leaving:
            leaving.clear()
        prefilled_tokens: i64 = 0
        for sequence in self.in_flight if is_ahead else self.running:
            chunk_end: i64 = 0
            if is_ahead and sequence.num_in_flight_tokens > 0:
                sequence.num_in_flight_tokens, chunk_end = 0, sequence.in_flight_chunk_end
            elif not is_ahead and sequence.is_scheduled:
                sequence.is_scheduled = False
                if sequence.status == PREFILLING:
                    chunk_end = sequence.num_computed_tokens
            else:
                continue
            if chunk_end > 0:
                prefilled_tokens += self.finish_chunk(sequence, chunk_end, now)
                if chunk_end < sequence.num_tokens:
                    continue
            if sequence.status != PREFILLED:
                self.recorder.generated(sequence, run)
                self.append_tokens(sequence, run.steps, now)
            if sequence.status == FINISHED or sequence.status == PREFILLED:
                leaving.append(sequence)
        if is_ahead:
            self.in_flight.clear()
            self.is_gpu_busy = False
        if leaving:
            self.remove_leavers()
        return leaving, prefilled_tokens

    def remove_leavers(self) -> None:
        running = self.running
        kept: i64 = 0
        for sequence in running:
            if sequence.status != FINISHED and sequence.status != PREFILLED:
                running[kept] = sequence
                kept += 1
        while len(running) > kept:
            running.pop()

    def finish_chunk(self, sequence: Sequence, end: i64, now: i64) -> i64:
        """Returns by how much its queued tokens fell. A recompute is not counted among those."""
        queued = sequence.num_queued_tokens
        if not sequence.has_prefilled:
            sequence.num_queued_tokens = sequence.num_prompt_tokens - end
        if end == sequence.num_tokens:
            if not sequence.has_prefilled:
                sequence.has_prefilled = True
                sequence.prefill_ticks = now - sequence.prefill_started_at
            if sequence.status == PREFILLING:
                sequence.status = DECODING if self.samples(sequence) else PREFILLED
            if self.kv_cache.has_tiers:
                self.kv_cache.tiers.write_through(sequence)
        return queued - sequence.num_queued_tokens

    def append_tokens(self, sequence: Sequence, tokens: i64, now: i64) -> None:
        is_first = not sequence.has_first_token()
        sequence.last_token_at = now
        sequence.num_tokens += tokens
        if sequence.tokens_left() <= 0:
            self.finish(sequence)
        if self.listeners or self.after_finish is not None:
            self.tell_of_token(sequence, is_first, now)

    def tell_of_token(self, sequence: Sequence, is_first: bool, now: i64) -> None:
        if self.after_finish is not None and sequence.status == FINISHED:
            self.after_finish(sequence)
        if is_first:
            self.tell(ON_FIRST_TOKEN, sequence, now)
        if self.token_listener is not None and sequence.num_output_tokens > 0:
            self.token_listener.hear(ON_TOKEN, sequence, now)
        if sequence.status == FINISHED:
            self.tell(ON_FINISHED, sequence, now)

    def finish(self, sequence: Sequence) -> None:
        """A step that has been planned for it still runs."""
        was_preempted, sequence.status = sequence.status == PREEMPTED, FINISHED
        if was_preempted:
            self.waiting.remove(sequence)
        else:
            sequence.unschedule()
            self.kv_cache.free(sequence, keeps_reply=True)

    def sequences(self) -> list[Sequence]:
        return self.running + self.receiving + self.waiting.sequences()

    def withdraw(self, sequence: Sequence) -> None:
        """It leaves, and frees what it holds. A step that it is in goes on."""
        if sequence in self.running or sequence in self.receiving:
            self.kv_cache.free(sequence, keeps_reply=False)
        self.let_go(sequence)

    def let_go(self, sequence: Sequence) -> None:
        if sequence in self.waiting.sequences():
            self.waiting.remove(sequence)
        for holders in (self.running, self.receiving, self.in_flight):
            if sequence in holders:
                holders.remove(sequence)
        sequence.is_scheduled, sequence.num_in_flight_tokens = False, 0

    def is_on_gpu(self, sequence: Sequence) -> bool:
        """In the step that has started, if one has."""
        return sequence.num_in_flight_tokens > 0 if self.schedules_ahead else sequence.is_scheduled

    def clear(self) -> None:
        """The engine has stopped. Its KV cache manager is cleared apart."""
        self.running, self.receiving = [], []
        self.batch.clear()
        self.in_flight.clear()
        self.is_gpu_busy = False
        self.waiting.clear()
        self.num_left_waiting = 0
