"""Fits a kernel's efficiencies to timings of single calls."""

from collections.abc import Callable

import numpy as np

from kvreplay.analysis.accuracy.solve import minimise
from kvreplay.arrays import Floats
from kvreplay.cost.dtypes import Dtype
from kvreplay.cost.gpu import Gpu
from kvreplay.cost.profile import TILE_ROWS, Engine, Kernel, KernelName, Profile
from kvreplay.cost.timing import Timing, experts_kernel, gemm_kernel

Law = Callable[[Kernel], Floats]

# The prior decides only what the timings leave open, such as the compute of a memory-bound kernel.
_STIFFNESS = 0.02


def fit_kernel(law: Law, seconds: Floats, prior: Kernel) -> Kernel:
    def kernel(moved: Floats) -> Kernel:
        compute, bandwidth, latency, passes = np.exp(moved).tolist()
        return Kernel(
            compute=min(1.0, prior.compute * compute),
            bandwidth=min(1.0, prior.bandwidth * bandwidth),
            latency_s=prior.latency_s * latency,
            activation_passes=prior.activation_passes * passes,
        )

    def errors(moved: Floats) -> Floats:
        return np.log(law(kernel(moved)) / seconds)

    # The slopes are taken downwards, since a share cannot rise above 1.
    weights, stiffness = np.ones_like(seconds), np.full(4, _STIFFNESS)
    return kernel(minimise(errors, weights, stiffness, rounds=50, step=-0.02))


def gemm_law(
    gpu: Gpu,
    dtype: Dtype,
    m: Floats,
    n: Floats,
    k: Floats,
    weights: Floats,
    tile_rows: int = TILE_ROWS,
) -> Law:
    """(m × k)(k × n), with `weights` bytes in the second."""
    name = gemm_kernel(gpu, dtype)
    return lambda kernel: _timing(gpu, name, kernel, tile_rows).gemm_s(dtype, 1, m, k, n, weights)


def experts_law(
    gpu: Gpu, dtype: Dtype, rows: Floats, touched: Floats, hidden: Floats, width: Floats
) -> Law:
    name = experts_kernel(gpu, dtype)
    return lambda kernel: _timing(gpu, name, kernel).experts_s(
        dtype, 1, rows, touched, hidden, width
    )


def prefill_law(gpu: Gpu, flops: Floats, moved_bytes: Floats) -> Law:
    """`moved_bytes` are those of the queries, keys, values and outputs."""
    compute_s = flops / gpu.bf16_flops_per_s
    activation_s = moved_bytes / gpu.memory_bytes_per_s
    return lambda kernel: kernel.seconds(1, compute_s, 0 * compute_s, activation_s)


def decode_law(gpu: Gpu, flops: Floats, kv_bytes: Floats) -> Law:
    compute_s, memory_s = flops / gpu.bf16_flops_per_s, kv_bytes / gpu.memory_bytes_per_s
    return lambda kernel: kernel.seconds(1, compute_s, memory_s, 0 * memory_s)


def _timing(gpu: Gpu, name: KernelName, kernel: Kernel, tile_rows: int = TILE_ROWS) -> Timing:
    return Timing(
        gpu, Profile(gpu=gpu.name, kernels={name: kernel}, tile_rows=tile_rows, engine=Engine())
    )
