"""vLLM's pipeline parallelism: several steps are in flight, each a stage behind the one before."""

# Compiled by mypyc.

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.vectors import filled
from kvreplay.serving.events import DECODING, FINISHED, PREEMPTED, PREFILLED, PREFILLING
from kvreplay.serving.replica.batch import Batch
from kvreplay.serving.replica.decode_run import DecodeRun
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.queues import Queue
from kvreplay.serving.replica.replica import Replica
from kvreplay.serving.replica.scheduler import EngineScheduler
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.spec import ReplicaSpec


class Seat:
    """A sequence's part of a step."""

    def __init__(self, sequence: Sequence, chunk_end: i64) -> None:
        self.sequence = sequence
        self.tokens = sequence.num_scheduled_tokens
        self.chunk_end = chunk_end  # 0 for a decode
        self.samples = sequence.status == DECODING


class Flight:
    """A step whose output has not been read. One without seats only keeps the decodes' turns."""

    def __init__(self, batch: Batch, seats: list[Seat]) -> None:
        self.batch = batch
        self.seats = seats
        self.end: i64 = 0
        self.memory_bound = False


class PipelineScheduler(EngineScheduler):
    def __init__(self, spec: ReplicaSpec, kv_cache: KVCacheManager, waiting: Queue) -> None:
        super().__init__(spec, kv_cache, waiting)
        self.stages: i64 = len(spec.table.stage_shares)
        self.least_chunk_tokens: i64 = spec.table.least_chunk_tokens
        self.most_flights: i64 = self.stages + (1 if spec.schedules_ahead else 0)
        self.flights: Final[list[Flight]] = []  # the oldest first
        self.step: i64 = 0
        self.is_idle = False  # nothing can be scheduled until something changes
        self.has_finished = False  # the workers have yet to be told
        self.met_stale = False

    def may_schedule(self) -> bool:
        has_requests = not self.is_empty() or self.waiting.size > 0 or self.has_finished
        return has_requests and not self.is_idle and len(self.flights) < self.most_flights

    def take_off(self, now: i64) -> Flight:
        self.step += 1
        self.has_finished = False
        self.token_budget = self.capped_budget()
        self.schedule(now)
        seats = [self.seat(each) for each in self.running if each.is_scheduled]
        self.is_idle = not seats and not self.has_turns_to_come()
        self.flights.append(Flight(self.batch, seats))
        self.batch = self.kv_cache.timer.new_batch()
        return self.flights[-1]

    def capped_budget(self) -> i64:
        """Prefills are cut so that they fill every stage."""
        stages = self.stages
        prefill: i64 = 0
        decodes: i64 = 0
        for sequence in self.running:
            prefill += sequence.tokens_to_prefill()
            is_past_prompt = sequence.num_computed_tokens >= sequence.num_prompt_tokens
            decodes += 1 if is_past_prompt and not self.is_ending(sequence) else 0
        if prefill == 0 and self.waiting.size == 0 and not self.receiving:
            return self.max_batch_tokens
        queue = self.waiting.first_come(self.max_batch_tokens * stages) or self.waiting.sequences()
        for sequence in queue + self.receiving:
            if prefill >= self.max_batch_tokens * stages:
                break
            prefill += sequence.num_tokens - self.expected_hit(sequence)
        chunk = max(self.least_chunk_tokens, (prefill + stages - 1) // stages)
        return min(self.max_batch_tokens, chunk + decodes)

    def expected_hit(self, sequence: Sequence) -> i64:
        """vLLM remembers a hit until it grows or the sequence does, even if it is evicted."""
        hit = self.kv_cache.lookup(sequence) * self.kv_cache.block_size
        if sequence.probed_at_tokens != sequence.num_tokens or hit > sequence.probed_hit:
            sequence.probed_at_tokens, sequence.probed_hit = sequence.num_tokens, hit
        return sequence.probed_hit

    def seat(self, sequence: Sequence) -> Seat:
        chunk_end: i64 = 0
        if sequence.status == PREFILLING:
            self.launch_chunk(sequence)
            chunk_end = sequence.num_computed_tokens
        sequence.is_scheduled = False
        sequence.num_in_flight_tokens += sequence.num_scheduled_tokens
        sequence.num_flights += 1
        if sequence.status == DECODING:
            sequence.num_samples_in_flight += 1
            sequence.next_turn = self.step + self.stages if self.schedules_ahead else i64(0)
        return Seat(sequence, chunk_end)

    def has_turns_to_come(self) -> bool:
        return any(self.step < e.next_turn and not self.is_ending(e) for e in self.running)

    def is_ending(self, sequence: Sequence) -> bool:
        coming = sequence.num_samples_in_flight
        is_last = coming > 0 and sequence.tokens_left() <= coming
        return is_last and self.schedules_ahead and self.knows_length(sequence)

    def budget_for(self, sequence: Sequence) -> i64:
        awaits_token = not self.schedules_ahead and sequence.num_samples_in_flight > 0
        if awaits_token or self.step < sequence.next_turn:
            return 0
        return super().budget_for(sequence)

    def schedule_waiting(self, now: i64) -> None:
        """One that was preempted in flight is passed over until its steps have ended."""
        passed_over: list[Sequence] = []
        while True:
            self.met_stale = False
            super().schedule_waiting(now)
            if not self.met_stale:
                break
            passed_over.append(self.waiting.head())
            self.waiting.pop()
        while passed_over:
            self.waiting.put_back(passed_over.pop())

    def admit(self, sequence: Sequence, now: i64, budget: i64) -> bool:
        self.met_stale = sequence.num_flights > 0
        return not self.met_stale and super().admit(sequence, now, budget)

    def update_from_output(self, run: DecodeRun, now: i64) -> tuple[list[Sequence], i64]:
        leaving: list[Sequence] = []
        prefilled_tokens: i64 = 0
        for seat in self.flights.pop(0).seats:
            sequence = seat.sequence
            sequence.num_flights -= 1
            sequence.num_samples_in_flight -= 1 if seat.samples else 0
            if sequence.status == FINISHED or sequence.num_in_flight_tokens == 0:
                continue  # it has ended, or was preempted in its prefill
            sequence.num_in_flight_tokens -= seat.tokens
            if seat.chunk_end > 0:
                prefilled_tokens += self.finish_chunk(sequence, seat.chunk_end, now)
            if seat.samples:
                self.recorder.generated(sequence, run)
                self.append_tokens(sequence, 1, now)
            if sequence.status == FINISHED or sequence.status == PREFILLED:
                leaving.append(sequence)
        self.in_flight.clear()
        if leaving:
            self.has_finished = True
            self.remove_leavers()
        return leaving, prefilled_tokens

    def finish(self, sequence: Sequence) -> None:
        if sequence.status != PREEMPTED:
            sequence.num_computed_tokens -= sequence.num_in_flight_tokens
        super().finish(sequence)

    def let_go(self, sequence: Sequence) -> None:
        for flight in self.flights:
            flight.seats = [seat for seat in flight.seats if seat.sequence is not sequence]
        sequence.num_flights = sequence.num_samples_in_flight = sequence.next_turn = 0
        super().let_go(sequence)

    def is_on_gpu(self, sequence: Sequence) -> bool:
        return sequence.num_flights > 0

    def clear(self) -> None:
        super().clear()
        self.flights.clear()


class PipelineReplica(Replica):
    """Its `run` is the oldest step, from when the one before it ended. No step is skipped."""

    def __init__(self, index: i64, scheduler: PipelineScheduler) -> None:
        super().__init__(index, [scheduler])
        self.pipeline: Final = scheduler
        self.is_pipeline = self.schedules_ahead = True
        self.shares = vec[float](self.timer.table.stage_shares)
        self.free_at = filled(len(self.shares), 0)  # by stage

    def start_step(self, now: i64) -> None:
        scheduler, flights = self.pipeline, self.pipeline.flights
        scheduler.kv_cache.block_pool.advance(now)
        scheduler.admitted.clear()
        scheduler.is_idle = False
        while True:
            if scheduler.may_schedule():
                self.send_through(scheduler.take_off(now), now)
            elif flights and flights[0].batch.tokens() == 0:
                flights.pop(0)
            else:
                break
        if flights and not self.is_busy:
            oldest = flights[0]
            self.batch, self.is_busy, self.busy_until = oldest.batch, True, oldest.end
            self.run.begin(now, oldest.end - now, 0, oldest.memory_bound)
            scheduler.in_flight.extend([seat.sequence for seat in oldest.seats])

    def send_through(self, flight: Flight, now: i64) -> None:
        """A decode enters the first stage once its last token has left the last."""
        if not flight.seats:
            return
        duration, _, _, memory_bound = self.timer.time_of(flight.batch)
        time = now
        for seat in flight.seats:
            time = max(time, seat.sequence.sampled_at)
        for stage in range(len(self.shares)):
            own = max(1, i64(float(duration) * self.shares[stage]))
            time = self.free_at[stage] = max(time, self.free_at[stage]) + own
        flight.end, flight.memory_bound = time, memory_bound
        for seat in flight.seats:
            if seat.samples:
                seat.sequence.sampled_at = time

    def clear(self) -> None:
        super().clear()
        self.free_at = filled(len(self.shares), 0)
