"""Measures a machine's two roofs, then places the operations of serving under them."""

import re
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvreplay.config.options import known_options
from kvreplay.config.units import BARE_INTERVAL, parse_seconds
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.errors import DeploymentError, UsageError, unknown_name
from kvreplay.probe import host, operations
from kvreplay.probe.backend import VALUE_BYTES, Backend
from kvreplay.probe.operations import CPU_SIZES, GPU_SIZES, Operation, Sizes
from kvreplay.probe.options import ProbeOptions
from kvreplay.probe.result import Probe, Timing
from kvreplay.probe.timer import LEAST_REPEATS, OperationTimer
from kvreplay.progress import Progress, ignore_progress
from kvreplay.version import VERSION

_ROOF_ALLOWANCE_S = 2.0
_LONG_CALL_S = 0.05  # a GEMM this long has reached its speed, and the next takes 8 times longer
_NOISY_SPREAD = 0.2
_SUSPECT_SHARE = 1.15
_FIRST_SHARE = 0.1  # of the roof: what a kind of operation is taken to reach until it is timed
_BUSY_SHARE = 0.5
_GEMMS = ("square_gemm", "weights", "gated_gemm")


class Roofs(NamedTuple):
    flops_per_s: float
    bytes_per_s: float

    def seconds(self, flops: int, moved_bytes: int) -> float:
        return max(flops / self.flops_per_s, moved_bytes / self.bytes_per_s)


def probe(progress: Progress = ignore_progress, **given: Any) -> Probe:
    """Measure this machine. The options are those of `kvreplay probe`."""
    given = known_options(given, ProbeOptions)
    options = ProbeOptions.take(given)
    backend = open_backend(options)
    if backend.device != "cpu":
        return measure(backend, GPU_SIZES, options, progress)
    # Steady competition slows all repeats alike, so their spread does not show it.
    load = host.load_share()
    result = measure(backend, CPU_SIZES, options, progress)
    if load <= _BUSY_SHARE:
        return result
    doubt = (
        f"the load average was {load:.0%} of the processors before the probe, so the roofs may be "
        "far too low. Probe again after a minute with nothing else running"
    )
    return replace(result, warnings=(doubt, *result.warnings))


def measure(
    backend: Backend, sizes: Sizes, options: ProbeOptions, progress: Progress = ignore_progress
) -> Probe:
    started = monotonic()
    deadline = started + parse_seconds(options.time_limit, "--time-limit", BARE_INTERVAL)
    like = None if options.like is None else load_gpu(options.like)
    try:
        timer = OperationTimer(backend, sizes.stream, options.repeats)
    except (MemoryError, RuntimeError) as error:
        raise DeploymentError(f"cannot allocate on {backend.device}: {error}") from None

    progress("roofs", 0.0)
    memory = [timer.time(op, _ROOF_ALLOWANCE_S) for op in operations.memory_roof_operations(sizes)]
    compute = list(_time_squares(timer, sizes))
    best_memory, bytes_per_s = _best(memory, "memory", [timing.bytes for timing in memory])
    _, squares_flops_per_s = _best(compute, "compute", [timing.flops for timing in compute])
    roofs = Roofs(squares_flops_per_s, bytes_per_s)

    timings = memory + compute
    serving = operations.serving_operations(sizes)
    for index, operation in enumerate(serving):
        progress(operation.kind, 0.2 + 0.8 * index / len(serving))
        left_s = deadline - monotonic()
        likely_s = _likely_s(operation, VALUE_BYTES[backend.dtype], timings, roofs)
        # The warm-up is one more call, and the float64 reference about two.
        if (LEAST_REPEATS + 3) * likely_s > left_s:
            timings.append(timer.untimed(operation, "skipped", "it would pass --time-limit"))
            continue
        timings.append(timer.time(operation, left_s / (len(serving) - index) / 2))

    # Any GEMM that came out right shows what the machine can do, whatever the squares reached.
    gemms = [timing for timing in timings if timing.kind in _GEMMS]
    best_compute, flops_per_s = _best(gemms, "compute", [timing.flops for timing in gemms])
    roofs = Roofs(flops_per_s, bytes_per_s)
    timings = _with_linearity([_placed(timing, roofs) for timing in timings])
    warnings = list(_doubts(timings, {"memory": best_memory, "compute": best_compute}))
    if flops_per_s > _SUSPECT_SHARE * squares_flops_per_s:
        warnings.append(
            f"square GEMMs reached only {squares_flops_per_s / flops_per_s:.0%} of the fastest "
            "GEMM, which sets the compute roof: this machine's speed may vary"
        )
    if like is None and backend.device != "cpu":
        warnings.append(
            "links and FP8 and FP4 speeds are not measured, so the GPU file assumes PCIe 4 and "
            f"{backend.dtype} speed. --like GPU takes them from a datasheet"
        )
    if backend.dtype == "fp32" and backend.device != "cpu":
        warnings.append("the GPU file gives this fp32 peak for BF16, which a GPU runs far faster")
    return Probe(
        kvreplay_version=VERSION,
        device=backend.device,
        device_name=backend.device_name,
        backend=backend.library,
        dtype=backend.dtype,
        flops_per_s=flops_per_s,
        memory_bytes_per_s=bytes_per_s,
        ridge=flops_per_s / bytes_per_s,
        elapsed_s=monotonic() - started,
        gpu=_as_gpu(backend, roofs, like),
        operations=tuple(timings),
        warnings=tuple(warnings),
    )


def _likely_s(operation: Operation, value_bytes: int, done: list[Timing], roofs: Roofs) -> float:
    """An operation's expected time, at the share of the roof that the last of its kind reached."""
    roof_s = roofs.seconds(operation.flops, operation.values * value_bytes)
    shares = [_placed(timing, roofs).roof_share for timing in done if timing.kind == operation.kind]
    return roof_s / next(filter(None, reversed(shares)), _FIRST_SHARE)


def _time_squares(timer: OperationTimer, sizes: Sizes) -> Iterator[Timing]:
    for operation in operations.compute_roof_operations(sizes):
        yield (timing := timer.time(operation, _ROOF_ALLOWANCE_S))
        if timing.seconds is not None and timing.seconds > _LONG_CALL_S:
            return


def _best(timings: list[Timing], roof: str, work: list[int]) -> tuple[Timing, float]:
    """The right result with the most work a second, and that rate."""
    rates = [(t, amount / t.seconds) for t, amount in zip(timings, work, strict=True) if t.seconds]
    if not rates:
        raise DeploymentError(f"cannot measure the {roof} roof: {timings[0].reason}")
    return max(rates, key=lambda pair: pair[1])


def _placed(timing: Timing, roofs: Roofs) -> Timing:
    compute_bound = timing.flops / roofs.flops_per_s > timing.bytes / roofs.bytes_per_s
    roof_s = roofs.seconds(timing.flops, timing.bytes)
    return replace(
        timing,
        bound="compute" if compute_bound else "memory",
        roof_share=roof_s / timing.seconds if timing.seconds else None,
    )


def _with_linearity(timings: list[Timing]) -> list[Timing]:
    alone_s = {t.kind: t.seconds for t in timings if t.shape.get("batch") == 1}
    return [
        replace(t, linearity=t.seconds / (t.shape["batch"] * base_s))
        if t.kind in ("attention", "kv_read") and t.seconds and (base_s := alone_s[t.kind])
        else t
        for t in timings
    ]


def _doubts(timings: list[Timing], roof_setters: dict[str, Timing]) -> Iterator[str]:
    for timing in timings:
        if timing.status == "failed":
            shape = ", ".join(f"{name} {size}" for name, size in timing.shape.items())
            yield f"{timing.kind} ({shape}) failed: {timing.reason}"
    if skipped := sum(timing.status == "skipped" for timing in timings):
        yield f"{skipped} of {len(timings)} operations were skipped. Raise --time-limit to run them"
    for roof, timing in roof_setters.items():
        if (timing.spread or 0) > _NOISY_SPREAD:
            yield (
                f"the repeats of the {roof} roof spread over {timing.spread:.0%} of their median. "
                "Probe again with nothing else running"
            )
        share = max((t.roof_share or 0 for t in timings if t.bound == roof), default=0)
        if share > _SUSPECT_SHARE:
            yield (
                f"an operation reached {share:.0%} of the {roof} roof, so that roof is too low. "
                "Either other work was running, or the roof's kernels are slow in this type"
            )


def _as_gpu(backend: Backend, roofs: Roofs, like: Gpu | None) -> Gpu:
    words = re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)", "", backend.device_name.lower()))
    source = f"kvreplay probe: {backend.device_name}, {backend.library}, {backend.dtype}."
    if backend.dtype != "bf16":
        source += f" The {backend.dtype} peak stands for BF16."
    measured: dict[str, Any] = {
        "name": "-".join(["probed", *words]),
        "bf16_flops_per_s": roofs.flops_per_s,
        "memory_bytes": backend.memory_bytes,
        "memory_bytes_per_s": roofs.bytes_per_s,
        "measured": True,
    }
    if like is None:
        return Gpu(**measured, source=f"{source} The links are assumed.")
    reached = roofs.flops_per_s / like.bf16_flops_per_s
    return replace(
        like,
        **measured,
        fp8_flops_per_s=like.fp8_flops_per_s and like.fp8_flops_per_s * reached,
        fp4_flops_per_s=like.fp4_flops_per_s and like.fp4_flops_per_s * reached,
        source=f"{source} The links, and FP8 and FP4 speed over BF16, are those of {like.name}.",
    )


def open_backend(options: ProbeOptions) -> Backend:
    device = options.device.lower()
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", device):
        raise UsageError(f"--device: expected cpu, cuda or cuda:N, got {options.device!r}")
    library = (options.backend or ("numpy" if device == "cpu" else "torch")).lower()
    dtype = (options.dtype or ("fp32" if device == "cpu" else "bf16")).lower()
    if library not in ("numpy", "torch"):
        raise unknown_name("--backend", library, ("numpy", "torch"))
    if dtype not in VALUE_BYTES:
        raise unknown_name("--dtype", dtype, VALUE_BYTES)
    if library == "numpy":
        if (device, dtype) != ("cpu", "fp32"):
            raise UsageError(
                f"NumPy runs fp32 on cpu, not {dtype} on {device}. Use --backend torch"
            )
        from kvreplay.probe.numpy_backend import NumpyBackend

        return NumpyBackend()
    try:
        from kvreplay.probe.torch_backend import TorchBackend
    except (ImportError, OSError) as error:
        raise UsageError(
            f"--device {device} with --backend torch needs PyTorch, which did not load ({error}). "
            "Install it with: pip install 'kvreplay[torch]'"
        ) from None
    return TorchBackend(device, dtype)
