"""Fits each GPU's kernel efficiencies to timings of single calls.

    python calibration/fit_kernels.py ../shared/measurements WHEEL

WHEEL is aiconfigurator-core's, for `fit_layers`.
Rewrites the kernels in the package's calibration file, and prints the errors on held-out timings.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from fit_layers import fit_layers
from msgspec.structs import asdict, replace
from store import save

from kvreplay.cost.attention import FP8_ATTENTION_FAMILIES, latent_tile_reads
from kvreplay.cost.calibration import shipped
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.cost.collectives import Links, kernel_name
from kvreplay.cost.dtypes import kv_bytes, weight_bytes
from kvreplay.cost.profile import Kernel
from kvreplay.cost.timing import (
    ACTIVATION_BYTES,
    attention_peak,
    decode_kernel,
    experts_kernel,
    gemm_kernel,
    prefill_kernel,
)
from kvreplay.fit.calibration import kernels as laws

# H800 is H100 with slower links. AMD's timings do not say which of two like GPUs they are from.
GPUS = {"H800": "h100", "MI300X_or_MI325X": "mi300x", "MI355X_or_MI350X": "mi355x"}
DTYPES = {
    "fp8_block": "fp8",
    "int4_wo": "int4",
    "w4a16_mxfp4": "mxfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
}
MATRIX_PRIOR = Kernel(compute=0.6, bandwidth=0.8, latency_s=10e-6, activation_passes=1.0)
PLAIN_PRIOR = replace(MATRIX_PRIOR, activation_passes=0.0)
FOLDS = 5


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def dtype_of(row):
    return DTYPES.get(row["dtype"], row["dtype"])


def gemm_law(gpu, rows):
    dtype, (m, n, k) = dtype_of(rows[0]), (column(rows, name) for name in "mnk")
    return laws.gemm_law(gpu, dtype, m, n, k, n * k * weight_bytes(dtype))


def experts_law(gpu, rows):
    tokens, count, active, ep = (column(rows, n) for n in ("tokens", "experts", "topk", "moe_ep"))
    balanced = np.array([row["distribution"] == "balanced" for row in rows])
    by_chance = count * (1 - (1 - active / count) ** tokens)
    touched = np.where(balanced, np.minimum(count, tokens * active), by_chance)
    return laws.experts_law(
        gpu,
        dtype_of(rows[0]),
        rows=np.maximum(1, tokens * active / ep),
        touched=np.maximum(1, touched / ep),
        hidden=column(rows, "hidden"),
        width=column(rows, "inter") / column(rows, "moe_tp"),
    )


def prefill_law(gpu, rows):
    names = ("batch", "seq_len", "q_heads", "kv_heads", "head_dim")
    batch, length, heads, kv_heads, head_dim = (column(rows, name) for name in names)
    flops = batch * length * (length + 1) / 2 * 4 * heads * head_dim
    values = batch * length * 2 * (heads + kv_heads) * head_dim
    peak = attention_peak(prefill_attention_kernel(gpu, rows[0]))
    return laws.prefill_law(gpu, flops, values * ACTIVATION_BYTES, peak)


def decode_law(gpu, rows):
    reads, heads = column(rows, "batch") * column(rows, "kv_len"), column(rows, "q_heads")
    if "kv_heads" in rows[0]:
        head_dim = column(rows, "head_dim")
        flops, values = 4 * heads * head_dim, 2 * column(rows, "kv_heads") * head_dim
    else:
        flops, values = 2 * heads * (2 * 512 + 64), 512 + 64  # DeepSeek's latent and rotary sizes
    kv_dtype = rows[0]["kv_dtype"]
    peak = attention_peak(decode_kernel("kv_heads" not in rows[0], kv_dtype))
    moved = reads * values * kv_bytes(kv_dtype)
    plain = laws.decode_law(gpu, reads * flops, moved, peak)
    if "kv_heads" in rows[0]:
        return plain
    tiled = laws.decode_law(gpu, 0 * reads, moved * latent_tile_reads(gpu.family, heads), peak)
    return lambda kernel: np.maximum(plain(kernel), tiled(kernel))


def collective_law(gpu, rows):
    reduces, ranks = rows[0]["op"] == "all_reduce", int(rows[0]["num_gpus"])
    seconds = Links.all_reduce_s if reduces else Links.exchange_s
    sizes = column(rows, "bytes")
    return lambda kernel: seconds(Links.of(gpu, kernel), ranks, sizes)


def collective_kernel(gpu, row):
    return kernel_name(row["op"] == "all_reduce", int(row["num_gpus"]))


def unskewed_experts_kernel(gpu, row):
    """Under EP, a skewed row times whichever rank was busiest; the engine fit has that effect."""
    if row["distribution"] == "balanced" or row["moe_ep"] == "1":
        return experts_kernel(gpu, dtype_of(row))
    return None


def latent_kernel(gpu, row):
    """The FP8 rows before Blackwell time a fallback ten times slower than what engines run."""
    is_fallback = row["kv_dtype"] != "bf16" and gpu.family != "blackwell"
    return None if is_fallback else decode_kernel(True, row["kv_dtype"])


def prefill_attention_kernel(gpu, row):
    return prefill_kernel(row["kv_dtype"] if gpu.family in FP8_ATTENTION_FAMILIES else "bf16")


# File: the kernel that a row times, its law, its prior, and what tells implementations apart.
FILES = {
    "gemm": (lambda gpu, row: gemm_kernel(gpu, dtype_of(row)), gemm_law, MATRIX_PRIOR, "dtype"),
    "moe": (unskewed_experts_kernel, experts_law, MATRIX_PRIOR, "dtype"),
    "attn_prefill": (prefill_attention_kernel, prefill_law, MATRIX_PRIOR, "dtype"),
    "attn_decode": (
        lambda gpu, row: decode_kernel(False, row["kv_dtype"]),
        decode_law,
        PLAIN_PRIOR,
        "dtype",
    ),
    "mla_decode": (latent_kernel, decode_law, PLAIN_PRIOR, "dtype"),
    "collectives": (collective_kernel, collective_law, PLAIN_PRIOR, "kernel"),
}


def fit(gpu, rows, law, prior):
    return laws.fit_kernel(law(gpu, rows), column(rows, "latency_us") * 1e-6, prior)


def held_out_errors(gpu, rows, law, prior):
    errors = []
    for fold in range(FOLDS):
        kernel = fit(gpu, [row for i, row in enumerate(rows) if i % FOLDS != fold], law, prior)
        scored = rows[fold::FOLDS]
        errors += list(law(gpu, scored)(kernel) * 1e6 / column(scored, "latency_us") - 1)
    return errors


def fit_file(path, kernel_of, law, prior, variant):
    """Yields (GPU, kernel's name, kernel, errors). An engine picks its fastest implementation."""
    timed, gpus = defaultdict(lambda: defaultdict(list)), {}
    for row in csv.DictReader(path.read_text().splitlines()):
        if row["gpu"] not in gpus:
            gpus[row["gpu"]] = load_gpu(GPUS.get(row["gpu"], row["gpu"]))
        gpu = gpus[row["gpu"]]
        if row["latency_us"] and (name := kernel_of(gpu, row)):
            timed[gpu, name][row[variant], "marlin" in row.get("kernel", "")].append(row)
    for (gpu, name), variants in timed.items():
        fits = [(fit(gpu, rows, law, prior), rows) for rows in variants.values()]
        shapes = [law(gpu, rows) for rows in variants.values()]
        times = [sum(np.log(shape(kernel)).sum() for shape in shapes) for kernel, _ in fits]
        kernel, rows = fits[int(np.argmin(times))]
        yield gpu, name, kernel, held_out_errors(gpu, rows, law, prior)


def rounded(kernel):
    return Kernel(**{field: float(f"{value:.3g}") for field, value in asdict(kernel).items()})


def show(name, errors):
    median, p90 = np.quantile(np.abs(errors), [0.5, 0.9])
    print(f"| {name} | {len(errors):,} | {median:.0%} | {p90:.0%} |")


def main(measurements, wheel):
    kernels, gpus = defaultdict(dict), {}
    print("| timings | calls | median error | p90 |\n|---|--:|--:|--:|")
    for file, recipe in FILES.items():
        errors = []
        for gpu, name, kernel, found in fit_file(measurements / f"kernels/{file}.csv", *recipe):
            kernels[gpu.name][name], gpus[gpu.name] = rounded(kernel), gpu
            errors += found
        show(file, errors)
    for name, fitted, errors in fit_layers(wheel, measurements, kernels):
        for gpu, found in fitted.items():
            kernels[gpu] |= {each: rounded(kernel) for each, kernel in found.items()}
        show(name, errors)
    save(
        replace(
            shipped(),
            kernels=dict(sorted(kernels.items())),
            families={name: gpus[name].family for name in sorted(gpus)},
            bf16_flops_per_s={name: gpus[name].bf16_flops_per_s for name in sorted(gpus)},
        )
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
