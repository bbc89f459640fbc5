"""The bytes that one rank sends in a collective, and the time that takes."""

import math

from kvreplay.arrays import Floats
from kvreplay.cost.gpu import Gpu
from kvreplay.cost.profile import Kernel


def all_reduce_seconds(gpu: Gpu, kernel: Kernel, ranks: int, tensor_bytes: Floats) -> Floats:
    """A ring within each node, and a ring across nodes of each rank's part."""
    near = min(ranks, gpu.gpus_per_node)
    nodes = math.ceil(ranks / near)
    link_s = 2 * (near - 1) / near / gpu.link_bytes_per_s
    network_s = 2 * (nodes - 1) / nodes / near / gpu.network_bytes_per_s
    return kernel.latency_s * math.log2(ranks) + tensor_bytes * (link_s + network_s) / kernel.memory


def exchange_seconds(gpu: Gpu, kernel: Kernel, ranks: int, addressed_bytes: Floats) -> Floats:
    """Every rank sends `addressed_bytes`, spread evenly over all ranks, itself among them."""
    near = min(ranks, gpu.gpus_per_node)
    link_s = (near - 1) / ranks / gpu.link_bytes_per_s
    network_s = (ranks - near) / ranks / gpu.network_bytes_per_s
    slower_s = max(link_s, network_s)
    return kernel.latency_s * math.log2(ranks) + addressed_bytes * slower_s / kernel.memory


def slowest_link_bytes_per_s(gpu: Gpu, gpus: int) -> float:
    """Of a ring through that many GPUs."""
    return gpu.link_bytes_per_s if gpus <= gpu.gpus_per_node else gpu.network_bytes_per_s
