"""One engine instance on the clock: it times what its ranks plan, and skips ahead."""

# Compiled by mypyc.

from operator import attrgetter
from typing import Final

from mypy_extensions import i64

from kvreplay.plugins.interfaces import ActiveRequest
from kvreplay.serving.clock import Link
from kvreplay.serving.replica.batch import Batch
from kvreplay.serving.replica.decode_run import DecodeRun
from kvreplay.serving.replica.scheduler import EngineScheduler
from kvreplay.serving.replica.sequence import PrefixSource, Sequence


class Replica:
    """It has a scheduler for each rank of data-parallel attention. The ranks step together."""

    def __init__(self, index: i64, schedulers: list[EngineScheduler]) -> None:
        self.index = index  # among all the cluster's replicas
        self.schedulers: Final = schedulers
        self.first_rank: i64 = schedulers[0].kv_cache.block_pool.index
        self.timer: Final = schedulers[0].kv_cache.timer
        self.recorder: Final = schedulers[0].recorder
        self.schedules_ahead = schedulers[0].schedules_ahead
        self.batch: Batch = schedulers[0].batch  # on the GPU
        if len(schedulers) > 1:
            self.batch = self.timer.new_batch()
            self.batch.parts = [scheduler.batch for scheduler in schedulers]
        self.run: Final = DecodeRun(schedulers[0].kv_cache.block_size)
        self.is_busy = False
        self.busy_until: i64 = 0
        self.is_pipeline = False  # it can start a step while it is busy
        self.is_starting = False  # it will start a step in this instant
        self._decode_ticks: i64 = 0  # of the last step of decodes alone that has ended

    def start_step(self, now: i64) -> None:
        """Start a step if there is work, with the like steps after it."""
        is_planned = self.schedules_ahead and self._has_plan()
        tokens: i64 = 0
        for scheduler in self.schedulers:
            scheduler.kv_cache.block_pool.advance(now)
            if scheduler.admitted:
                scheduler.admitted.clear()
            if not is_planned:
                scheduler.schedule(now)
            tokens += scheduler.batch.tokens()
        if tokens == 0:
            return
        if self.schedules_ahead:
            self._launch(now)
        if len(self.schedulers) > 1:
            self.batch.add_up_parts()
        run = self.run
        base, slope, steps, memory_bound = self.timer.time_of(self.batch)
        run.begin(now, base, slope, memory_bound)
        for scheduler in self.schedulers:
            if steps > 1:
                steps = min(steps, scheduler.repeats())
            if steps > 1 and scheduler.running:
                spare_blocks = scheduler.kv_cache.blocks_for_skipped_steps(scheduler.running)
                steps = run.most_steps(scheduler.running, steps, spare_blocks)
        if steps > 1:
            run.extend(steps)
        self.is_busy, self.busy_until = True, run.end_of(run.steps)

    def finish_step(self, now: i64) -> None:
        """Each scheduler has yet to take the steps' output."""
        self._settle(self.run.steps)
        if self.recorder.logs(self.run, now):
            self._name_requests()
        for scheduler in self.schedulers:
            scheduler.kv_cache.block_pool.advance(now)
        if self.batch.new == 0:
            self._decode_ticks = self.run.last_settled_ticks()
        self.is_busy = False

    def decode_step_ticks(self) -> i64:
        """Of its latest step of decodes alone, once it has caught up; 0 if nothing is running."""
        for scheduler in self.schedulers:
            if scheduler.running:
                is_decoding = self.is_busy and self.batch.new == 0
                return self.run.last_settled_ticks() if is_decoding else self._decode_ticks
        return 0

    def settle_before(self, cutoff: i64) -> None:
        """Account for the skipped steps that started before `cutoff`."""
        run = self.run
        if run.settled < run.steps:
            self._settle(run.started_before(cutoff))

    def interrupt(self) -> bool:
        """Cut a decode run back to the steps that are settled. True if `busy_until` moved."""
        run = self.run
        if run.steps == run.settled:
            return False
        run.steps = run.settled
        self.busy_until = run.end_of(run.steps)
        return True

    def abort_step(self, now: i64) -> None:
        """It fails in the middle of a step. Of a decode run, the steps that have ended count."""
        self.settle_before(now)
        run, recorder = self.run, self.recorder
        run.steps = run.settled = run.settled - (1 if run.end_of(run.settled) > now else 0)
        if self.recorder.logs(self.run, now):
            self._name_requests()
        for scheduler in self.schedulers:
            for sequence in scheduler.running:
                if run.steps > 0 and scheduler.is_on_gpu(sequence):
                    recorder.generated(sequence, run)
        recorder.stepped(self.index, self.batch, run, now)
        self.is_busy = False

    def clear(self) -> None:
        self._decode_ticks = 0

    def _name_requests(self) -> None:
        requests: list[int] = []
        for scheduler in self.schedulers:
            everyone = scheduler.in_flight if self.schedules_ahead else scheduler.running
            requests += [each.request for each in everyone if scheduler.is_on_gpu(each)]
        self.recorder.step_requests.append(requests)

    def _has_plan(self) -> bool:
        tokens: i64 = 0
        for scheduler in self.schedulers:
            tokens += scheduler.batch.tokens()
        return tokens > 0

    def _launch(self, now: i64) -> None:
        """The planned step starts, and the next is planned."""
        for scheduler in self.schedulers:
            scheduler.launch()
        for scheduler in self.schedulers:
            scheduler.schedule(now)
        if len(self.schedulers) > 1:
            self.batch.parts = [scheduler.launched for scheduler in self.schedulers]
        else:
            self.batch = self.schedulers[0].launched

    def _settle(self, steps: i64) -> None:
        run = self.run
        if steps > run.settled:
            for scheduler in self.schedulers:
                scheduler.skip(steps - run.settled)
            run.settled = steps


class Rank(PrefixSource):
    """What a router picks: a queue and a KV pool. Without data-parallel attention, a replica's."""

    def __init__(
        self, pool: i64, place: i64, replica: Replica, scheduler: EngineScheduler, link: Link
    ) -> None:
        super().__init__(scheduler.kv_cache.block_pool.index, link)
        self.replica: Final = replica
        self.scheduler: Final = scheduler
        self.kv_cache: Final = scheduler.kv_cache
        self.block_pool: Final = scheduler.kv_cache.block_pool
        self.pool = pool  # the number of its ReplicaPool
        self.place = place  # its number there

    def catch_up(self, now: i64, cutoff: i64) -> None:
        """Make the block pool exact for `now`, with the steps that started before `cutoff`."""
        self.replica.settle_before(cutoff)
        self.block_pool.advance(now)

    def catch_up_for(self, sequence: Sequence, now: i64) -> None:
        """While its rank starts a step. Those of one instant start in the order of their ranks."""
        self.catch_up(now, now + 1 if self.index < sequence.rank else now)

    def supply(self, sequence: Sequence, now: i64) -> tuple[i64, i64]:
        self.catch_up_for(sequence, now)
        return self.kv_cache.read_for_peer(sequence)

    def front_end(self, sequence: Sequence) -> i64:
        """The time outside the GPU, which delays each of its tokens."""
        own = self.replica.timer.front_end(sequence.num_prompt_tokens, sequence.was_handed_over)
        return own + sequence.unseen_ticks

    def admitted(self, now: i64) -> list[ActiveRequest]:
        """Once it has caught up. Those in a decode run have a token of each step that has ended."""
        scheduler, run = self.scheduler, self.replica.run
        ended = run.settled - (1 if run.end_of(run.settled) > now else 0)
        ended = ended if self.replica.is_busy else i64(0)
        return [
            each.as_active(ended if scheduler.is_on_gpu(each) else i64(0), run.end_of(ended))
            for each in scheduler.running + scheduler.receiving
        ]

    def waiting(self) -> list[ActiveRequest]:
        queue = sorted(self.scheduler.waiting.sequences(), key=attrgetter("arrival", "request"))
        return [each.as_active() for each in queue]
