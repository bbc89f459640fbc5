"""A run of decode steps over one batch, skipped in closed form."""

# Compiled by mypyc.
import math

from mypy_extensions import i64

from kvreplay.serving.clock import DAY
from kvreplay.serving.replica.sequence import Sequence


class DecodeRun:
    """Step i takes base + slope * i ticks. Any other step is a run of one.

    The scheduler plans the first step. KV blocks for the skipped ones are allocated together, the
    next time that the block pool is read.
    """

    def __init__(self, block_size: i64) -> None:
        self.block_size = block_size
        self.start: i64 = 0
        self.base: i64 = 0
        self.slope: i64 = 0
        self.memory_bound = False
        self.steps: i64 = 0
        self.settled: i64 = 0  # steps whose tokens and blocks have been accounted for

    def begin(self, now: i64, base: i64, slope: i64, memory_bound: bool) -> None:
        self.start = now
        self.base = base
        self.slope = slope
        self.memory_bound = memory_bound
        self.steps = self.settled = 1

    def most_steps(self, running: list[Sequence], steps: i64, spare_blocks: i64) -> i64:
        """Up to `steps`: to one rank's first finish, or while its blocks surely last."""
        slack = self.block_size
        for sequence in running:
            steps = min(steps, sequence.tokens_left())
            slack = min(slack, sequence.num_slots - sequence.num_computed_tokens)
        if spare_blocks * self.block_size < (steps + self.block_size) * len(running):
            steps = min(steps, 1 + slack + spare_blocks // len(running) * self.block_size)
        return steps

    def extend(self, steps: i64) -> None:
        """Go on for so many steps in all."""
        count = float(steps)
        longest = float(self.base) + float(self.slope) * count
        if longest * count > float(DAY):  # keeps `end_of` within 63 bits
            steps = max(1, i64(float(DAY) / longest))
        self.steps = steps

    def end_of(self, steps: i64) -> i64:
        return self.start + self.base * steps + self.slope * ((steps * (steps - 1)) >> 1)

    def last_settled_ticks(self) -> i64:
        return self.base + self.slope * (self.settled - 1)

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
