"""The bytes that one rank sends in a collective, and the time that takes."""

import math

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


def all_reduce_seconds(gpu: Gpu, kernel: Kernel, ranks: int, tensor_bytes: Floats) -> Floats:
    """A ring within each node, and a ring across nodes of each rank's part."""
    near = min(ranks, gpu.gpus_per_node)
    nodes = math.ceil(ranks / near)
    link_s = 2 * (near - 1) / near / gpu.link_bytes_per_s
    network_s = 2 * (nodes - 1) / nodes / near / gpu.network_bytes_per_s
    return _latency_s(gpu, kernel, ranks) + tensor_bytes * ((link_s + network_s) / kernel.bandwidth)


def exchange_seconds(gpu: Gpu, kernel: Kernel, ranks: int, addressed_bytes: Floats) -> Floats:
    """Every rank sends `addressed_bytes`, spread evenly over all ranks, itself among them."""
    near = min(ranks, gpu.gpus_per_node)
    link_s = (near - 1) / ranks / gpu.link_bytes_per_s
    network_s = (ranks - near) / ranks / gpu.network_bytes_per_s
    slower_s = max(link_s, network_s)
    return _latency_s(gpu, kernel, ranks) + addressed_bytes * (slower_s / kernel.bandwidth)


def slowest_link_bytes_per_s(gpu: Gpu, gpus: int) -> float:
    """Of a ring through that many GPUs."""
    return gpu.link_bytes_per_s if gpus <= gpu.gpus_per_node else gpu.network_bytes_per_s


def _latency_s(gpu: Gpu, kernel: Kernel, ranks: int) -> float:
    """Past the ranks that were timed it grows as a tree's depth; across nodes it has 3 stages."""
    depth = max(1.0, math.log(ranks, _TIMED_RANKS))
    return kernel.latency_s * (3 if ranks > gpu.gpus_per_node else depth)
