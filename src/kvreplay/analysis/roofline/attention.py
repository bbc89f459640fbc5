"""One layer of causal attention on a GPU's roofline: a batch sweep, and the GQA panels."""

from typing import Any

import polars as pl

from kvreplay.analysis.roofline.gqa import Heads, ring_prefill, split_kv_decode
from kvreplay.analysis.roofline.options import AttentionOptions, parse_count, parse_counts
from kvreplay.analysis.roofline.sheet import Roof, Sheet
from kvreplay.cost.catalogue import load_gpu
from kvreplay.cost.dtypes import kv_bytes, parse_dtype
from kvreplay.errors import UsageError
from kvreplay.options import reject_unknown
from kvreplay.units import parse_seconds


def attention(**given: Any) -> Sheet:
    """The tables `sweep` and `gqa`. The options are those of `kvreplay roofline attention`."""
    reject_unknown(given, AttentionOptions)
    options = AttentionOptions.take(given)
    gpu = load_gpu(options.gpu)
    kv_dtype = parse_dtype(options.kv_dtype, "--kv-dtype")
    batches = parse_counts(options.batch, "--batch")
    tokens = parse_count(options.tokens, "--tokens")
    launch_s = parse_seconds(options.launch, "--launch")
    kv_heads = _kv_heads(options)
    context = parse_count(options.context, "--context")
    if context < options.ranks * options.splits:
        raise UsageError(
            f"--context: {context} tokens cannot be cut into --ranks {options.ranks} × "
            f"--splits {options.splits} pieces"
        )

    roof = Roof(gpu.name, "bf16", gpu.peak_flops_per_s(), gpu.memory_bytes_per_s)
    in_one_node = options.ranks <= gpu.gpus_per_node
    link_bytes_per_s = gpu.link_bytes_per_s if in_one_node else gpu.network_bytes_per_s
    multi_head = Heads(options.heads, options.heads, options.head_dim, kv_bytes(kv_dtype))
    panels = [
        _panel_row(
            phase,
            multi_head._replace(kv=kv),
            context,
            ranks,
            options.splits,
            roof,
            link_bytes_per_s,
        )
        for phase in ("prefill", "decode")
        for ranks in sorted({1, options.ranks})
        for kv in kv_heads
    ]
    settings = options.to_dict() | {
        "kv_dtype": kv_dtype,
        "batch": batches,
        "tokens": tokens,
        "launch": launch_s,
        "kv_heads": kv_heads,
        "context": context,
    }
    sweep = _sweep(multi_head, tokens, batches, roof, launch_s)
    return Sheet(settings, roof, {"sweep": sweep, "gqa": pl.DataFrame(panels)})


def _kv_heads(options: AttentionOptions) -> list[int]:
    divisors = [count for count in range(1, options.heads + 1) if options.heads % count == 0]
    counts = parse_counts(options.kv_heads, "--kv-heads") if options.kv_heads else divisors
    for count in counts:
        if count not in divisors:
            raise UsageError(
                f"--kv-heads: expected a divisor of --heads {options.heads}, got {count}"
            )
    return counts[::-1]


def _sweep(
    heads: Heads, tokens: int, batches: list[int], roof: Roof, launch_s: float
) -> pl.DataFrame:
    one = ring_prefill(heads, tokens, ranks=1)
    one_bytes = one.read_bytes + one.write_bytes
    one_roof_s = roof.seconds(one.flops, one_bytes)
    batch = pl.col("batch")
    seconds = launch_s + batch * one_roof_s
    return pl.DataFrame({"batch": batches}).with_columns(
        flops=batch * one.flops,
        bytes=batch * float(one_bytes),
        intensity=one.flops / one_bytes,
        bound=pl.lit(roof.bound(one.flops, one_bytes)),
        roof_seconds=batch * one_roof_s,
        seconds=seconds,
        tflops_per_s=batch * one.flops / seconds / 1e12,
        linearity=seconds / (batch * (launch_s + one_roof_s)),
    )


def _panel_row(
    phase: str,
    heads: Heads,
    context: int,
    ranks: int,
    splits: int,
    roof: Roof,
    link_bytes_per_s: float,
) -> dict[str, Any]:
    if phase == "prefill":
        work = ring_prefill(heads, context, ranks)
        busiest_link_bytes = work.copy_bytes / ranks
    else:
        work = split_kv_decode(heads, context, ranks, splits)
        busiest_link_bytes = work.copy_bytes  # every copy starts or ends at the first rank
    moved_bytes = work.read_bytes + work.write_bytes
    kernels_s = roof.seconds(work.flops, moved_bytes) / ranks
    link_s = busiest_link_bytes / link_bytes_per_s
    return {
        "phase": phase,
        "ranks": ranks,
        "kv_heads": heads.kv,
        **{name: float(n) if name.endswith("bytes") else n for name, n in work._asdict().items()},
        "intensity": work.flops / moved_bytes,
        "bound": "link" if link_s > kernels_s else roof.bound(work.flops, moved_bytes),
        "roof_seconds": max(kernels_s, link_s),
    }
