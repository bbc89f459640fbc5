"""How hard each pool works, in each window of time."""

# Compiled by mypyc.
from typing import Final

import numpy as np
from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.arrays import Floats
from kvreplay.cost.table import StepTerms
from kvreplay.serving.replica.replica import Replica
from kvreplay.serving.replica.timer import StepSums

# Each is summed over a pool's replicas, in seconds.
BUSY: Final = 0
COMPUTE_ROOF: Final = 1  # the steps' FLOPs, at the datasheet's peak
BANDWIDTH_ROOF: Final = 2  # their bytes, at its bandwidth
KV_USED: Final = 3  # times the share of the KV pool that requests hold
DECODES: Final = 4  # times the sequences that decode
QUANTITIES: Final = 5


class LoadMeter:
    """A run of skipped steps is spread evenly over its time."""

    def __init__(self, moved: list[StepTerms], start: i64, window: i64) -> None:
        """`moved` is from each pool's table."""
        self.moved = [StepSums(terms, overlap=False) for terms in moved]
        self.pools: i64 = len(moved)
        self.start = start
        self.window = window
        self.sums = vec[float]()
        self.current: i64 = 0  # the window of the last step

    def stepped(self, pool: i64, replica: Replica, now: i64) -> None:
        """Before the requests that have finished let go of their KV."""
        run, batch = replica.run, replica.batch
        moved, seconds = self.moved[pool], float(now - run.start) / 1e12
        if batch.new > 0:
            moved_s, excess_s = moved.with_prefill(batch), batch.excess_s
        else:
            moved_s = moved.decode.over(batch, run.steps)
            excess_s = replica.timer.excess.decode.over(batch, run.steps)
        bandwidth, compute = moved_s / seconds, (moved_s + excess_s) / seconds
        used = -float(batch.decodes * (run.steps - 1)) / float(2 * run.block_size)  # the mean
        capacity = 0.0
        for scheduler in replica.schedulers:
            blocks = scheduler.kv_cache.block_pool
            used += float(blocks.used())
            capacity += float(blocks.capacity)
        time, end = max(0, run.start - self.start), now - self.start
        while time < end:
            if not self.current * self.window <= time < (self.current + 1) * self.window:
                self.current = time // self.window
            while len(self.sums) < (self.current + 1) * self.pools * QUANTITIES:
                self.sums = append(self.sums, 0.0)
            part = min(end, (self.current + 1) * self.window) - time
            sums, at = self.sums, (self.current * self.pools + pool) * QUANTITIES
            part_s = float(part) * 1e-12
            sums[at + BUSY] += part_s
            sums[at + COMPUTE_ROOF] += part_s * compute
            sums[at + BANDWIDTH_ROOF] += part_s * bandwidth
            sums[at + KV_USED] += part_s * used / capacity
            sums[at + DECODES] += part_s * float(batch.decodes)
            time += part

    def table(self) -> Floats:
        """By window, pool and quantity."""
        sums: Floats = np.array(memoryview(self.sums), dtype=np.float64)
        return sums.reshape(-1, self.pools, QUANTITIES)
