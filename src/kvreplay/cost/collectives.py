"""The bytes that one rank sends in a collective, and the time that takes."""

import math
from typing import NamedTuple

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.profile import Kernel, KernelName

_TIMED_RANKS = 8


def kernel_name(reduces: bool, ranks: int) -> KernelName:
    if ranks <= 2:
        return "all_reduce_2" if reduces else "all_to_all_2"
    if ranks <= 4:
        return "all_reduce_4" if reduces else "all_to_all_4"
    return "all_reduce_8" if reduces else "all_to_all_8"


class Links(NamedTuple):
    """What a collective achieves from one GPU."""

    near_bytes_per_s: float  # to the others of its node
    far_bytes_per_s: float
    gpus_per_node: int
    latency_s: float

    @classmethod
    def of(cls, gpu: Gpu, kernel: Kernel) -> "Links":
        near, far = (r * kernel.bandwidth for r in (gpu.link_bytes_per_s, gpu.network_bytes_per_s))
        return cls(near, far, gpu.gpus_per_node, kernel.latency_s)

    def all_reduce_s(self, ranks: int, tensor_bytes: Floats) -> Floats:
        """A ring within each node, and a ring across nodes of each rank's part."""
        near = min(ranks, self.gpus_per_node)
        nodes = math.ceil(ranks / near)
        near_s = 2 * (near - 1) / near / self.near_bytes_per_s
        far_s = 2 * (nodes - 1) / nodes / near / self.far_bytes_per_s
        return self._start_s(ranks) + tensor_bytes * (near_s + far_s)

    def exchange_s(self, ranks: int, addressed_bytes: Floats) -> Floats:
        """Every rank sends `addressed_bytes`, spread evenly over all ranks, itself among them."""
        near = min(ranks, self.gpus_per_node)
        return self.send_s(ranks, addressed_bytes, (near - 1) / ranks, (ranks - near) / ranks)

    def send_s(self, ranks: int, size_bytes: Floats, near: float, far: float) -> Floats:
        """Every rank sends so many copies within its node, and at the same time so many beyond."""
        byte_s = max(near / self.near_bytes_per_s, far / self.far_bytes_per_s)
        return self._start_s(ranks) + size_bytes * byte_s

    def ring_s(self, sent_bytes: float, gpus: int) -> float:
        """At the slowest link of a ring through that many GPUs."""
        in_one_node = gpus <= self.gpus_per_node
        return sent_bytes / (self.near_bytes_per_s if in_one_node else self.far_bytes_per_s)

    def _start_s(self, ranks: int) -> float:
        """Past the timed ranks it grows as a tree's depth; across nodes it has 3 stages."""
        depth = max(1.0, math.log(ranks, _TIMED_RANKS))
        return self.latency_s * (3 if ranks > self.gpus_per_node else depth)
