"""All that a simulation writes down. The others report what happened, and touch no field here."""

# Compiled by mypyc.
from typing import Final

import numpy as np
from librt.vecs import append, vec
from mypy_extensions import i32, i64, u8

from kvreplay.arrays import Ints
from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import as_array, as_narrow_array, as_vector, filled, filled_narrow
from kvreplay.serving.clock import on_clock
from kvreplay.serving.columns import OutputColumn
from kvreplay.serving.events import ABORTED, FINISHED, PREEMPTED, WAITING
from kvreplay.serving.histogram import Histogram
from kvreplay.serving.replica.batch import Batch
from kvreplay.serving.replica.decode_run import DecodeRun
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.spec import ClusterSpec, Outcome, Watch, Workload


class Recorder:
    """`Outcome` says what each field means."""

    def __init__(self, workload: Workload, spec: ClusterSpec, watch: Watch, pool: Ints) -> None:
        """`pool` is each replica's."""
        requests: i64 = len(workload.arrival)
        replicas: i64 = len(pool)
        self.pool = pool
        ranks: Ints = np.array([each.ranks for each in spec.pools])[pool]
        self.replica_of = vec[i64](np.repeat(np.arange(len(ranks)), ranks))  # by a rank's index
        self.number = filled(replicas, NONE)
        self.block_size: i64 = workload.block_size
        classes = workload.classes
        slos = classes.slos if classes else (watch.slo,)
        self.class_of = as_vector(classes.of_request) if classes else vec[i64]()
        self.slo_ttft = vec[float]([float(slo.ttft_s) * 1e12 for slo in slos])
        self.slo_tpot = vec[float]([float(slo.tpot_s) * 1e12 for slo in slos])
        self.group_of = vec[i64]() if watch.group_of is None else as_vector(watch.group_of)
        self.misses_left = vec[i64](list(watch.most_misses) or [requests])
        self.has_given_up = min(watch.most_misses, default=0) < 0
        self.steps_from: i64 = on_clock(watch.steps_from_s)
        self.steps_until: i64 = on_clock(watch.steps_until_s)
        self.status = vec[u8](np.full(requests, WAITING, dtype=np.uint8))
        self.by_clock = workload.arrival if workload.is_clocked and requests > 0 else None
        self.arrival: Final = OutputColumn(requests, NONE)  # used only without `by_clock`
        self.first_token = filled(requests, NONE)
        self.finish = filled(requests, NONE)
        self.queue = filled(requests, 0)
        self.transfer: Final = OutputColumn(requests, 0)
        self.keeps_details = watch.keeps_details
        self.prefill: Final = OutputColumn(requests, 0)
        self.longest_gap: Final = OutputColumn(requests, 0)
        self.cached_tokens = filled_narrow(requests, 0)
        self.replica = filled_narrow(requests, -1)
        self.decode_replica: Final = OutputColumn(requests, NONE)
        self.met_slo = vec[u8](np.zeros(requests, dtype=np.uint8))
        self.measured = vec[u8](np.zeros(requests, dtype=np.uint8))
        self.compute_bound = filled(replicas, 0)
        self.memory_bound = filled(replicas, 0)
        self.tier_tokens = filled(len(spec.pools[0].tiers), 0)
        self.largest_batch: i64 = 0
        self.last_step_end: i64 = 0
        self.prefill_ticks: int = 0
        self.front_end_s = 0.0
        self.preempted_rows = vec[i64]()
        self.restarted_rows = vec[i64]()
        self.migrated_rows = vec[i64]()
        self.changes = vec[i64]()
        self.fetched_tokens: i64 = 0
        self.once_computed_tokens: i64 = 0
        self.once_cached_tokens: i64 = 0
        self.elsewhere_tokens: i64 = 0
        self.gaps: Final = Histogram()
        self.steps = vec[i64]()
        self.step_requests: list[list[int]] = []
        self.num_closed: i64 = 0
        # Of the measured sequences in the steps being reported: all, and those whose last token
        # came just as the steps began. Their gaps are equal, so they are counted together.
        self.num_generating: i64 = 0
        self.num_unstalled: i64 = 0

    def add(self, request_class: i64) -> None:
        """A row, for a request that joins an open cluster."""
        self.status = append(self.status, WAITING)
        self.first_token = append(self.first_token, NONE)
        self.finish = append(self.finish, NONE)
        self.queue = append(self.queue, 0)
        self.cached_tokens = append(self.cached_tokens, 0)
        self.replica = append(self.replica, -1)
        self.met_slo = append(self.met_slo, 0)
        self.measured = append(self.measured, 0)
        self.misses_left[0] += 1
        if len(self.slo_ttft) > 1:
            self.class_of = append(self.class_of, request_class)

    def unserved(self, sequence: Sequence, front_end: i64) -> None:
        """It has been rejected, shed or aborted."""
        first_token = self.first_token[sequence.request]
        self._forget_attempt(sequence.request)
        if sequence.status == ABORTED and first_token != NONE:
            self.first_token[sequence.request] = first_token + front_end
        self.cached_tokens[sequence.request] = 0
        self.status[sequence.request] = u8(sequence.status)
        self._close(sequence, met_slo=False)

    def restarted(self, sequence: Sequence) -> None:
        self._forget_attempt(sequence.request)
        self.restarted_rows = append(self.restarted_rows, sequence.request)

    def migrated(self, sequence: Sequence) -> None:
        self.migrated_rows = append(self.migrated_rows, sequence.request)

    def _forget_attempt(self, row: i64) -> None:
        self.first_token[row] = NONE
        self.queue[row] = 0
        self.transfer.put(row, 0)

    def changed(self, replica: i64, number: i64, state: i64, now: i64) -> None:
        self.number[replica] = number
        for value in (replica, now, state):
            self.changes = append(self.changes, value)

    def loaded(self, sequence: Sequence, tier: i64, start: i64, end: i64) -> None:
        """A tier, or another replica for NONE, sends these blocks as a sequence is admitted."""
        sequence.last_source = tier
        if sequence.status == WAITING:
            tokens = self._tokens(sequence, end) - start * self.block_size
            sequence.loads = [*(sequence.loads or []), (tier, tokens)]

    def admitted(self, sequence: Sequence, now: i64) -> None:
        """It still has the status with which it waited. A preemption's time stays in its phase."""
        row = sequence.request
        if sequence.status != PREEMPTED:
            self.queue[row] += now - sequence.queued_at
            self.transfer.add(row, sequence.ready_at - now)
        # A later attempt may hit the prompt that the first computed, which is no reuse.
        if sequence.status == WAITING and sequence.first_attempt is None:
            self.cached_tokens[row] = i32(self._tokens(sequence, sequence.num_cached_blocks))

    def handed_over(self, sequence: Sequence, now: i64) -> None:
        """Its KV sets out for room that was kept for it."""
        self.transfer.add(sequence.request, sequence.ready_at - now)

    def waited(self, sequence: Sequence, ticks: i64) -> None:
        self.queue[sequence.request] += ticks

    def first_token_sent(self, sequence: Sequence, now: i64) -> None:
        """Between two steps."""
        self.first_token[sequence.request] = now

    def preempted(self, sequence: Sequence) -> None:
        self.preempted_rows = append(self.preempted_rows, sequence.request)

    def generated(self, sequence: Sequence, run: DecodeRun) -> None:
        """It got a token from each step of the run. `stepped` follows the last of these calls."""
        if sequence.measured:
            self.num_generating += 1
        if run.steps > 1:
            last_gap = run.base + run.slope * (run.steps - 1)
            sequence.longest_gap = max(sequence.longest_gap, last_gap)
        if not sequence.has_first_token():
            self.first_token[sequence.request] = run.start + run.base
            return
        gap = run.start + run.base - sequence.last_token_at
        sequence.longest_gap = max(sequence.longest_gap, gap)
        if sequence.measured and gap == run.base:
            self.num_unstalled += 1
        elif sequence.measured:
            self.gaps.add(gap, 1)

    def logs(self, run: DecodeRun, now: i64) -> bool:
        return run.start < self.steps_until and now > self.steps_from

    def stepped(self, replica: i64, batch: Batch, run: DecodeRun, now: i64) -> None:
        """A step has ended, or a whole run of skipped ones."""
        if self.num_unstalled > 0:
            self.gaps.add(run.base, self.num_unstalled)
        self.gaps.add_series(run.base + run.slope, run.slope, run.steps - 1, self.num_generating)
        self.num_generating = self.num_unstalled = 0
        self.last_step_end = now
        self.largest_batch = max(self.largest_batch, batch.decodes)
        if run.memory_bound:
            self.memory_bound[replica] += now - run.start
        else:
            self.compute_bound[replica] += now - run.start
        if self.logs(run, now):
            bound: i64 = 1 if run.memory_bound else 0
            for value in (replica, run.start, now, run.steps, batch.decodes, batch.new, bound):
                self.steps = append(self.steps, value)

    def finished(self, sequence: Sequence, front_end: i64) -> None:
        row = sequence.request
        self.status[row] = FINISHED
        self.first_token[row] += front_end
        self.finish[row] = sequence.last_token_at + front_end
        self.replica[row] = i32(self.replica_of[sequence.prefill_rank])
        if self.keeps_details:
            self.prefill.put(row, sequence.prefill_ticks)
            self.longest_gap.put(row, sequence.longest_gap)
            self.decode_replica.put(row, self.replica_of[sequence.rank])
        if sequence.measured:
            self.prefill_ticks += int(sequence.prefill_ticks)
            self.front_end_s += float(front_end) / 1e12
            self._count_hits(sequence.first_attempt or sequence)
        ttft = float(self.first_token[row] - sequence.arrival)
        decode = float(self.finish[row] - self.first_token[row])
        gaps = float(max(0, sequence.num_output_tokens - 1))
        kind = self.class_of[row] if len(self.class_of) > 0 else i64(0)
        self._close(sequence, ttft <= self.slo_ttft[kind] and decode <= self.slo_tpot[kind] * gaps)

    def _count_hits(self, sequence: Sequence) -> None:
        """Where they came from and where they were lost, at its first admission."""
        self.once_computed_tokens += self._tokens(sequence, sequence.num_once_computed_blocks)
        self.once_cached_tokens += self._tokens(sequence, sequence.num_once_cached_blocks)
        self.elsewhere_tokens += self._tokens(sequence, sequence.num_longest_hit_blocks)
        self.elsewhere_tokens -= i64(self.cached_tokens[sequence.request])
        if sequence.loads is not None:
            for tier, tokens in sequence.loads:
                if tier == NONE:
                    self.fetched_tokens += tokens
                else:
                    self.tier_tokens[tier] += tokens

    def _close(self, sequence: Sequence, met_slo: bool) -> None:
        if self.by_clock is None:
            self.arrival.put(sequence.request, sequence.arrival)
        self.num_closed += 1
        self.measured[sequence.request] = 1 if sequence.measured else 0
        if met_slo:
            self.met_slo[sequence.request] = 1
        elif sequence.measured:
            group = self.group_of[sequence.request] if len(self.group_of) > 0 else i64(0)
            self.misses_left[group] -= 1
            self.has_given_up = self.has_given_up or self.misses_left[group] < 0

    def _tokens(self, sequence: Sequence, blocks: i64) -> i64:
        return min(blocks * self.block_size, sequence.num_prompt_tokens)

    def outcome(self) -> Outcome:
        rows, status = len(self.status), np.frombuffer(memoryview(self.status), dtype=np.uint8)
        arrival = self.arrival.array(rows) if self.by_clock is None else self.by_clock
        if self.num_closed < rows:
            arrival = np.where(status == WAITING, -1, arrival)
        return Outcome(
            gave_up=self.has_given_up,
            status=status,
            measured=np.frombuffer(memoryview(self.measured), dtype=np.bool_),
            arrival=arrival,
            first_token=as_array(self.first_token),
            finish=as_array(self.finish),
            queue=as_array(self.queue),
            transfer=self.transfer.array(rows),
            prefill=self.prefill.array(rows),
            cached_tokens=as_narrow_array(self.cached_tokens),
            replica=as_narrow_array(self.replica),
            decode_replica=self.decode_replica.array(rows),
            met_slo=np.frombuffer(memoryview(self.met_slo), dtype=np.bool_),
            longest_gap=self.longest_gap.array(rows),
            number=as_array(self.number),
            pool=self.pool,
            compute_bound=as_array(self.compute_bound),
            memory_bound=as_array(self.memory_bound),
            largest_batch=self.largest_batch,
            last_step_end=self.last_step_end,
            prefill_ticks=self.prefill_ticks,
            front_end_s=self.front_end_s,
            preempted=as_array(self.preempted_rows),
            restarted=as_array(self.restarted_rows),
            migrated=as_array(self.migrated_rows),
            fetched_tokens=self.fetched_tokens,
            tier_tokens=as_array(self.tier_tokens),
            once_computed_tokens=self.once_computed_tokens,
            once_cached_tokens=self.once_cached_tokens,
            elsewhere_tokens=self.elsewhere_tokens,
            gap_counts=as_array(self.gaps.counts),
            steps=as_array(self.steps).reshape(-1, 7),
            step_requests=self.step_requests,
            changes=as_array(self.changes).reshape(-1, 3),
        )
