"""Fits kernels' efficiencies to timings of single calls, such as those of `kvreplay probe`."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.dtypes import Dtype
from kvreplay.cost.profile import TILE_ROWS, Kernel, KernelName, Overheads, Profile
from kvreplay.cost.timing import KernelTimes, experts_kernel, gemm_kernel
from kvreplay.errors import DataError
from kvreplay.fit.calibration.solve import minimise
from kvreplay.probe.result import Probe, Timing

Law = Callable[[Kernel], Floats]

# The prior decides only what the timings leave open, such as the compute of a memory-bound kernel.
_STIFFNESS = 0.02


_KINDS: dict[KernelName, tuple[str, ...]] = {
    "gemm_bf16": ("weights", "square_gemm", "gated_gemm"),
    "decode_attention_bf16": ("kv_read",),
    "prefill_attention": ("attention", "prefill"),
}
_ENOUGH_TIMINGS = 4
_TILE_ROWS = (1, 4, 16, 64, 128)


def fit_kernel(law: Law, seconds: Floats, prior: Kernel) -> Kernel:
    return fit_kernels(lambda tried: law(tried[""]), seconds, {"": prior})[""]


def fit_kernels(
    law: Callable[[dict[str, Kernel]], Floats], seconds: Floats, priors: dict[str, Kernel]
) -> dict[str, Kernel]:
    """Fit kernels that were timed together."""

    def kernels(moved: Floats) -> dict[str, Kernel]:
        factors = np.exp(moved).reshape(-1, 4).tolist()
        return {
            name: Kernel(
                compute=min(1.0, prior.compute * compute),
                bandwidth=min(1.0, prior.bandwidth * bandwidth),
                latency_s=prior.latency_s * latency,
                activation_passes=prior.activation_passes * passes,
            )
            for (name, prior), (compute, bandwidth, latency, passes) in zip(
                priors.items(), factors, strict=True
            )
        }

    def errors(moved: Floats) -> Floats:
        return np.log(law(kernels(moved)) / seconds)

    # The slopes are taken downwards, since a share cannot rise above 1.
    weights, stiffness = np.ones_like(seconds), np.full(4 * len(priors), _STIFFNESS)
    return kernels(minimise(errors, weights, stiffness, rounds=50, step=-0.02))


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


def prefill_law(gpu: Gpu, flops: Floats, moved_bytes: Floats, peak: Dtype = "bf16") -> Law:
    """`moved_bytes` are those of the queries, keys, values and outputs."""
    compute_s = flops / gpu.peak_flops_per_s(peak)
    activation_s = moved_bytes / gpu.memory_bytes_per_s
    return lambda kernel: kernel.seconds(1, compute_s, 0 * compute_s, activation_s)


def decode_law(gpu: Gpu, flops: Floats, kv_bytes: Floats, peak: Dtype = "bf16") -> Law:
    compute_s, memory_s = flops / gpu.peak_flops_per_s(peak), kv_bytes / gpu.memory_bytes_per_s
    return lambda kernel: kernel.seconds(1, compute_s, memory_s, 0 * memory_s)


def _timing(gpu: Gpu, name: KernelName, kernel: Kernel, tile_rows: int = TILE_ROWS) -> KernelTimes:
    return KernelTimes(
        gpu, Profile(gpu=gpu.name, kernels={name: kernel}, tile_rows=tile_rows, engine=Overheads())
    )


def fit_probes(
    gpu: Gpu, probes: Sequence[Probe], start: Profile
) -> tuple[Profile, dict[KernelName, int]]:
    """The profile, and the number of timings behind each kernel that was fitted."""
    timed = [t for probe in probes for t in probe.operations if t.status == "ok" and t.seconds]
    kernels, tile_rows, counts = dict(start.kernels), start.tile_rows, {}
    for name, kinds in _KINDS.items():
        timings = [timing for timing in timed if timing.kind in kinds]
        if len(timings) < _ENOUGH_TIMINGS:
            continue
        counts[name], prior = len(timings), start.kernels[name]
        if name == "gemm_bf16":
            kernels[name], tile_rows = _fit_gemm(gpu, timings, prior)
            kernels["experts_bf16"] = _alike(kernels["experts_bf16"], prior, kernels[name])
        else:
            law = prefill_law if name == "prefill_attention" else decode_law
            flops, moved, seconds = (_column(timings, f) for f in ("flops", "bytes", "seconds"))
            kernels[name] = fit_kernel(law(gpu, flops, moved), seconds, prior)
    if probes and not counts:
        raise DataError("the probe has too few good timings to fit any kernel; run it again")
    return replace(start, kernels=kernels, tile_rows=tile_rows), counts


def _fit_gemm(gpu: Gpu, timings: Sequence[Timing], prior: Kernel) -> tuple[Kernel, int]:
    """The kernel, and the tile with which it fits best."""
    if any(min(t.shape.get("m", 0), t.shape.get("k", 0), t.flops) < 1 for t in timings):
        raise DataError("a GEMM in the probe's output lacks its m, k or FLOPs")
    m, k = (np.array([float(timing.shape[side]) for timing in timings]) for side in "mk")
    n = _column(timings, "flops") / (2 * m * k)  # a gated GEMM has two matrices
    weights = n * k * np.array([4 if timing.dtype == "fp32" else 2 for timing in timings])
    seconds = _column(timings, "seconds")

    def fitted(law: Law) -> tuple[float, Kernel]:
        kernel = fit_kernel(law, seconds, prior)
        return float(np.abs(np.log(law(kernel) / seconds)).sum()), kernel

    fits = {rows: fitted(gemm_law(gpu, "bf16", m, n, k, weights, rows)) for rows in _TILE_ROWS}
    best = min(fits, key=lambda rows: fits[rows][0])
    return fits[best][1], best


def _alike(experts: Kernel, usual: Kernel, gemm: Kernel) -> Kernel:
    """Experts are GEMMs too, and a probe does not time them."""
    return replace(
        experts,
        compute=min(gemm.compute, experts.compute * gemm.compute / usual.compute),
        bandwidth=min(1.0, experts.bandwidth * gemm.bandwidth / usual.bandwidth),
    )


def _column(timings: Sequence[Timing], field: str) -> Floats:
    return np.array([float(getattr(timing, field)) for timing in timings])
