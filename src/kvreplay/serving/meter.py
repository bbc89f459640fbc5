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

    def stepped(self, pool: i64, replica: Replica, now: i64) -> None:
        """Before the requests that have finished let go of their KV."""
        run, batch = replica.run, replica.batch
        seconds = float(now - run.start) / 1e12
        bandwidth = self.moved[pool].over(batch, run.steps) / seconds
        compute = bandwidth + replica.timer.excess.over(batch, run.steps) / seconds
        used = -float(batch.decodes * (run.steps - 1)) / float(2 * run.block_size)  # the mean
        capacity = 0.0
        for scheduler in replica.schedulers:
            blocks = scheduler.kv_cache.block_pool
            used += float(blocks.capacity - blocks.free - blocks.idle)
            capacity += float(blocks.capacity)
        time, end = max(0, run.start - self.start), now - self.start
        while time < end:
            window = time // self.window
            part = min(end - time, self.window - time % self.window)
            at, part_s = (window * self.pools + pool) * QUANTITIES, float(part) / 1e12
            while len(self.sums) < (window + 1) * self.pools * QUANTITIES:
                self.sums = append(self.sums, 0.0)
            self.sums[at + BUSY] += part_s
            self.sums[at + COMPUTE_ROOF] += part_s * compute
            self.sums[at + BANDWIDTH_ROOF] += part_s * bandwidth
            self.sums[at + KV_USED] += part_s * used / capacity
            self.sums[at + DECODES] += part_s * float(batch.decodes)
            time += part

    def table(self) -> Floats:
        """By window, pool and quantity."""
        sums: Floats = np.array(memoryview(self.sums), dtype=np.float64)
        return sums.reshape(-1, self.pools, QUANTITIES)
