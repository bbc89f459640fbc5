"""One engine instance on the clock: it times what its scheduler plans, and skips ahead."""

# Compiled by mypyc.

from mypy_extensions import i64

from kvreplay.cache.pool import BlockPool
from kvreplay.serving.clock import Link
from kvreplay.serving.replica.decode_run import DecodeRun
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.scheduler import Scheduler
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.replica.timer import StepTimer


class Replica:
    def __init__(self, pool: i64, place: i64, scheduler: Scheduler, link: Link) -> None:
        self.scheduler = scheduler
        self.kv_cache: KVCacheManager = scheduler.kv_cache
        self.block_pool: BlockPool = scheduler.kv_cache.block_pool
        self.timer: StepTimer = scheduler.kv_cache.timer
        self.index = self.block_pool.index  # among all the cluster's replicas
        self.pool = pool  # the number of its ReplicaPool
        self.place = place  # its number there
        self.link = link  # on which it sends KV to decode replicas
        self.run = DecodeRun(self.kv_cache.block_size)
        self.is_busy = False
        self.busy_until: i64 = 0
        self.is_starting = False  # a STEP_START is in the event queue

    def start_step(self, now: i64) -> list[Sequence]:
        """Start a step if there is work, with the like steps after it. Returns those admitted."""
        scheduler, run = self.scheduler, self.run
        self.block_pool.advance(now)
        admitted = scheduler.schedule(now)
        if scheduler.batch.tokens() > 0:
            base, slope, steps, memory_bound = self.timer.time_of(scheduler.batch)
            run.begin(now, base, slope, memory_bound)
            steps = min(steps, scheduler.repeats()) if steps > 1 else steps
            if steps > 1:
                run.extend(
                    scheduler.running,
                    steps,
                    self.kv_cache.blocks_for_skipped_steps(scheduler.running),
                )
            self.is_busy, self.busy_until = True, run.end_of(run.steps)
        return admitted

    def finish_step(self, now: i64) -> tuple[list[Sequence], i64]:
        """Returns what `Scheduler.update_from_output` does."""
        scheduler, run = self.scheduler, self.run
        self._settle(run.steps)
        self.block_pool.advance(now)
        self.is_busy = False
        leaving, prefilled_tokens = scheduler.update_from_output(run, now)
        scheduler.recorder.stepped(self.index, scheduler.batch, run, now)
        return leaving, prefilled_tokens

    def catch_up(self, now: i64, cutoff: i64) -> None:
        """Make the block pool exact for `now`, with the steps that started before `cutoff`."""
        run = self.run
        if run.settled < run.steps:
            self._settle(run.started_before(cutoff))
        self.block_pool.advance(now)

    def interrupt(self, now: i64) -> bool:
        """Cut a decode run back to the step in flight. True if `busy_until` moved."""
        self.catch_up(now, now)
        run = self.run
        if run.steps == run.settled:
            return False
        run.steps = run.settled
        self.busy_until = run.end_of(run.steps)
        return True

    def _settle(self, steps: i64) -> None:
        if steps > self.run.settled:
            self.run.settle(steps, self.scheduler.running, self.block_pool)
            self.kv_cache.settle_state(self.scheduler.running)
