"""A run of decode steps over one batch, skipped in closed form."""

# Compiled by mypyc.
import math

from mypy_extensions import i64

from kvreplay.cache.pool import Pool
from kvreplay.serving.batch import Batch
from kvreplay.serving.clock import DAY
from kvreplay.serving.job import Job


class Stretch:
    """Step i takes base + slope * i. An ordinary step is a stretch of one.

    The scheduler runs the first step. The others take their blocks only when somebody looks.
    """

    def __init__(self, block_size: i64) -> None:
        self.block_size = block_size
        self.start: i64 = 0
        self.base: i64 = 0
        self.slope: i64 = 0
        self.steps: i64 = 0
        self.settled: i64 = 0  # steps whose tokens and blocks have been accounted for

    def begin(self, now: i64, batch: Batch) -> None:
        self.start = now
        self.base = batch.base
        self.slope = batch.slope
        self.steps = self.settled = 1

    def extend(self, running: list[Job], steps: i64, spare_blocks: i64) -> None:
        """Go on for up to `steps` in all: to the first finish, or while the blocks surely last."""
        slack = self.block_size
        for job in running:
            steps = min(steps, job.tokens_left())
            slack = min(slack, job.room - job.computed)
        if spare_blocks * self.block_size < (steps + self.block_size) * len(running):
            steps = min(steps, 1 + slack + spare_blocks // len(running) * self.block_size)
        count = float(steps)
        longest = float(self.base) + float(self.slope) * count
        if longest * count > float(DAY):  # keeps `end_of` within 63 bits
            steps = max(1, i64(float(DAY) / longest))
        self.steps = steps

    def end_of(self, steps: i64) -> i64:
        return self.start + self.base * steps + self.slope * ((steps * (steps - 1)) >> 1)

    def started_before(self, time: i64) -> i64:
        if self.settled == self.steps or time <= self.end_of(self.settled):
            return self.settled
        # The root of the quadratic in `end_of`, then exact corrections.
        elapsed, slope = float(time - self.start), float(self.slope)
        linear = float(self.base) - slope / 2.0
        root = 2.0 * elapsed / (linear + math.sqrt(linear * linear + 2.0 * slope * elapsed))
        steps = max(self.settled, i64(min(root + 1.0, float(self.steps))))
        while self.end_of(steps - 1) >= time:
            steps -= 1
        while steps < self.steps and self.end_of(steps) < time:
            steps += 1
        return steps

    def settle(self, steps: i64, running: list[Job], pool: Pool) -> None:
        """Account for the first `steps` steps, evicting for all their growth at once."""
        more = steps - self.settled
        if more == 0:
            return
        self.settled = steps
        blocks: i64 = 0
        for job in running:
            job.computed += more
            if job.computed > job.room:
                grown = (job.computed - job.room + self.block_size - 1) // self.block_size
                job.room += grown * self.block_size
                blocks += grown
        pool.allocate(blocks)
