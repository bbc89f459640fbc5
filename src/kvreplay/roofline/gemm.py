"""(M × K)(K × N) on a GPU's roofline, plain or gated, with a user's timings laid over it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

import polars as pl

from kvreplay.config.options import known_options
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.cost.dtypes import Dtype, parse_dtype, weight_bytes
from kvreplay.cost.timing import ACTIVATION_BYTES
from kvreplay.errors import DataError, UsageError
from kvreplay.roofline.measured import GemmTiming, read_measurements
from kvreplay.roofline.options import GemmOptions, items, parse_count, parse_counts
from kvreplay.roofline.sheet import Roof, Sheet
from kvreplay.words.notices import Notice, notice

DEFAULT_SHAPES = ("512x2048", "4096x16384")
DEFAULT_M = (256, 512, 1024, 2048, 4096)

_SCHEMA = {
    "shape": pl.String,
    "m": pl.Int64,
    "n": pl.Int64,
    "k": pl.Int64,
    "kernel": pl.String,
    "status": pl.String,  # roof, or for a user's kernel: ok, failed or missing
    "flops": pl.Float64,
    "bytes": pl.Float64,
    "intensity": pl.Float64,
    "bound": pl.String,
    "seconds": pl.Float64,
    "tflops_per_s": pl.Float64,
    "roof_share": pl.Float64,
}


class GemmSize(NamedTuple):
    shape: str
    m: int
    n: int
    k: int


class KernelWork(NamedTuple):
    flops: float
    bytes: float


def gemm(**given: Any) -> Sheet:
    """The table `gemm`. The options are those of `kvreplay roofline gemm`."""
    given = known_options(given, GemmOptions)
    options = GemmOptions.take(given)
    gpu = load_gpu(options.gpu)
    dtype = parse_dtype(options.dtype)
    compute_dtype = gpu.compute_dtype(dtype)
    roof = Roof(gpu.name, compute_dtype, gpu.peak_flops_per_s(dtype), gpu.memory_bytes_per_s)
    warnings = []
    if compute_dtype != dtype and dtype != "fp16":
        warnings.append(notice("gemm_unpacked", gpu=gpu.name, dtype=dtype))

    measurements = []
    if options.measured is not None:
        everything, doubts = read_measurements(options.measured)
        warnings += doubts
        measurements = _for_hardware(everything, options.measured, gpu.name, dtype)
        if others := len(everything) - len(measurements):
            left_out = notice("timings_of_other_hardware", count=others)
            warnings.append(left_out.about(options.measured))
    points = _points(options, measurements)
    runs: dict[tuple[str, int, int, int], list[float | None]] = defaultdict(list)
    for row in measurements:
        runs[row.kernel, row.m, row.n, row.k].append(row.seconds)
    kernel_names = list(dict.fromkeys(row.kernel for row in measurements))

    rows = []
    for point in points:
        plans = _plans(point, dtype, compute_dtype, options.gated)
        roofs = [_roof_row(point, name, kernels, roof) for name, kernels in plans.items()]
        rows += roofs
        for name in kernel_names:
            label = f"{name} (measured)" if name in plans else name
            rows.append(_measured_row(roofs[0], label, runs.get((name, *point[1:]), [])))
    table = pl.DataFrame(rows, schema=_SCHEMA)
    warnings += [
        warning.about(str(options.measured)) for warning in _timing_warnings(table, points, runs)
    ]
    settings = options.to_dict() | {
        "dtype": dtype,
        "shape": list(items(options.shape or (() if measurements else DEFAULT_SHAPES))),
        "m": parse_counts(options.m or DEFAULT_M, "--m") if options.m or not measurements else [],
    }
    return Sheet(settings, roof, {"gemm": table}, tuple(warnings))


def _plans(
    point: GemmSize, dtype: Dtype, compute_dtype: Dtype, gated: bool
) -> dict[str, list[KernelWork]]:
    """The kernels of each way to run it, the quickest way first."""
    _, m, n, k = point
    flops = 2.0 * m * n * k
    input_bytes = m * k * weight_bytes(compute_dtype)  # both operands are in the multiplied type
    matrix_bytes = n * k * weight_bytes(dtype)
    output_bytes = m * n * ACTIVATION_BYTES
    plain = KernelWork(flops, input_bytes + matrix_bytes + output_bytes)
    if not gated:
        return {"roof": [plain]}
    fused = KernelWork(2 * flops, input_bytes + 2 * matrix_bytes + output_bytes)
    silu_and_multiply = KernelWork(0, 3 * output_bytes)
    return {"roof, fused": [fused], "roof, unfused": [plain, plain, silu_and_multiply]}


def _roof_row(point: GemmSize, name: str, kernels: list[KernelWork], roof: Roof) -> dict[str, Any]:
    flops = sum(kernel.flops for kernel in kernels)
    moved_bytes = sum(kernel.bytes for kernel in kernels)
    seconds = sum(roof.seconds(*kernel) for kernel in kernels)
    return point._asdict() | {
        "kernel": name,
        "status": "roof",
        "flops": flops,
        "bytes": moved_bytes,
        "intensity": flops / moved_bytes,
        "bound": roof.bound(flops, moved_bytes),
        "seconds": seconds,
        "tflops_per_s": flops / seconds / 1e12,
    }


def _measured_row(best: dict[str, Any], kernel: str, runs: list[float | None]) -> dict[str, Any]:
    row = {name: best[name] for name in (*GemmSize._fields, "flops")} | {"kernel": kernel}
    times_s = [seconds for seconds in runs if seconds is not None]
    if not runs or len(times_s) < len(runs):
        return row | {"status": "failed" if runs else "missing"}
    seconds = median(times_s)
    return row | {
        "status": "ok",
        "seconds": seconds,
        "tflops_per_s": best["flops"] / seconds / 1e12,
        "roof_share": best["seconds"] / seconds,
    }


def _for_hardware(rows: list[GemmTiming], path: str, gpu: str, dtype: Dtype) -> list[GemmTiming]:
    """The rows of this GPU and type. `NVIDIA H100 SXM` names an h100, and `fp8_block` is fp8."""
    spellings = {"nvfp4": "nvfp4|fp4", "bf16": "bf16|bfloat16", "fp16": "fp16|float16"}
    is_gpu = _mention("[-_ ]?".join(re.findall(r"[^\W\d_]+|\d+", gpu)))
    is_dtype = _mention(spellings.get(dtype, dtype))
    kept = [
        row
        for row in rows
        if (not row.gpu or is_gpu.search(row.gpu)) and (not row.dtype or is_dtype.search(row.dtype))
    ]
    if not kept:
        found = ", ".join(sorted({f"{row.gpu} {row.dtype}".strip() for row in rows}))
        raise DataError(f"{path}: no row is for --gpu {gpu} --dtype {dtype}. Found: {found}")
    return kept


def _mention(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9])({pattern})(?![a-z0-9])", re.IGNORECASE)


def _points(options: GemmOptions, measurements: list[GemmTiming]) -> list[GemmSize]:
    given_m = parse_counts(options.m, "--m") if options.m else None
    if measurements and not options.shape:
        points = [
            GemmSize(row.name or f"{row.n}×{row.k}", m, row.n, row.k)
            for row in measurements
            for m in given_m or [row.m]
        ]
    else:
        points = []
        for name, (*fixed_m, n, k) in map(_parse_shape, items(options.shape or DEFAULT_SHAPES)):
            measured_m = [row.m for row in measurements if (row.n, row.k) == (n, k)]
            points += [
                GemmSize(name, m, n, k) for m in fixed_m or given_m or measured_m or DEFAULT_M
            ]

    sizes: dict[str, tuple[int, int]] = {}
    for shape, _, n, k in points:
        if sizes.setdefault(shape, (n, k)) != (n, k):
            first_n, first_k = sizes[shape]
            problem = f"the name {shape!r} is given to both {first_n}×{first_k} and {n}×{k}"
            if options.shape:
                raise UsageError(f"--shape: {problem}")
            raise DataError(f"{options.measured}: {problem}")
    order = {shape: index for index, shape in enumerate(sizes)}
    return sorted(set(points), key=lambda point: (order[point.shape], point.m))


def _parse_shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    parts = re.split("[xX×]", sizes)
    if len(parts) not in (2, 3):
        raise UsageError(f"--shape: expected NxK, MxNxK or NAME=MxNxK, got {text!r}")
    dimensions = [parse_count(part, "--shape") for part in parts]
    return name.strip() or "×".join(map(str, dimensions)), dimensions


def _timing_warnings(
    table: pl.DataFrame,
    points: list[GemmSize],
    runs: dict[tuple[str, int, int, int], list[float | None]],
) -> Iterator[Notice]:
    shown = {point[1:] for point in points}
    if outside := sum(len(times) for key, times in runs.items() if key[1:] not in shown):
        yield notice("timings_of_other_sizes", count=outside)
    if repeated := sum(len(times) > 1 for key, times in runs.items() if key[1:] in shown):
        yield notice("timings_repeated", count=repeated)
    if above := table.filter(pl.col("roof_share") > 1).height:
        yield notice("timings_beat_roof", count=above)
