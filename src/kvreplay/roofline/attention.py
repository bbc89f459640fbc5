"""One layer of causal attention on a GPU's roofline: a batch sweep, and the GQA panels.

A kernel serves one KV head, with that head's queries stacked, so K and V are read once a group.
It does two GEMMs, and its scores stay on the chip. A read, a write or a copy moves one tensor.
Reads and writes are the kernels' own; a copy is counted only as a copy. All are totals over ranks.
"""

from typing import Any, NamedTuple

import polars as pl

from kvreplay.config.options import known_options
from kvreplay.config.units import BARE_KERNEL, parse_seconds
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.cost.dtypes import kv_bytes, parse_dtype
from kvreplay.cost.timing import ACTIVATION_BYTES, PARTIAL_BYTES
from kvreplay.errors import UsageError
from kvreplay.roofline.options import AttentionOptions, parse_count, parse_counts
from kvreplay.roofline.sheet import Roof, Sheet


class Heads(NamedTuple):
    query: int
    kv: int
    dim: int
    kv_value_bytes: float

    def query_bytes(self, tokens: int) -> float:
        """Of Q, and of the finished output."""
        return tokens * self.query * self.dim * ACTIVATION_BYTES

    def kv_bytes(self, tokens: int) -> float:
        return 2 * tokens * self.kv * self.dim * self.kv_value_bytes

    def partial_bytes(self, tokens: int) -> float:
        return tokens * self.query * (self.dim + 1) * PARTIAL_BYTES

    def flops(self, pairs: int) -> float:
        return 4.0 * pairs * self.query * self.dim


class Work(NamedTuple):
    flops: float
    gemms: int
    copies: int
    copy_bytes: float
    reads: int
    read_bytes: float
    writes: int
    write_bytes: float


def ring_prefill(heads: Heads, tokens: int, ranks: int) -> Work:
    """Tokens are dealt to the ranks in turn, which evens out the causal mask.

    Queries stay put. K and V go round the ring, and each visit updates a partial output.
    """
    kernels = heads.kv * ranks * ranks
    last_kernels = heads.kv * ranks
    earlier_kernels = kernels - last_kernels
    hops = ranks - 1
    carried_bytes = hops * heads.partial_bytes(tokens)
    return Work(
        flops=heads.flops(tokens * (tokens + 1) // 2),
        gemms=2 * kernels,
        copies=2 * ranks * hops,
        copy_bytes=hops * heads.kv_bytes(tokens),
        reads=3 * kernels + 2 * earlier_kernels,
        read_bytes=ranks * (heads.query_bytes(tokens) + heads.kv_bytes(tokens)) + carried_bytes,
        writes=2 * earlier_kernels + last_kernels,
        write_bytes=carried_bytes + heads.query_bytes(tokens),
    )


def split_kv_decode(heads: Heads, context: int, ranks: int, splits: int) -> Work:
    """KV stays put. One rank sends the query to the others, and each attends to its splits.

    A rank reduces its splits to one partial output, and the first rank reduces those. A level
    with a single input is left out.
    """
    pieces = ranks * splits
    first_level_inputs = pieces if splits > 1 else 0
    second_level_inputs = ranks if ranks > 1 else 0
    partials = first_level_inputs + second_level_inputs
    partials_bytes = partials * heads.partial_bytes(1)
    peers = ranks - 1
    return Work(
        flops=heads.flops(context),
        gemms=2 * heads.kv * pieces,
        copies=3 * peers,  # the query out; the partial output and its log-sum-exp back
        copy_bytes=peers * (heads.query_bytes(1) + heads.partial_bytes(1)),
        reads=heads.kv * (3 * pieces + 2 * partials),
        read_bytes=pieces * heads.query_bytes(1) + heads.kv_bytes(context) + partials_bytes,
        writes=heads.kv * (2 * partials + 1),
        write_bytes=partials_bytes + heads.query_bytes(1),
    )


def attention(**given: Any) -> Sheet:
    """The tables `sweep` and `gqa`. The options are those of `kvreplay roofline attention`."""
    given = known_options(given, AttentionOptions)
    options = AttentionOptions.take(given)
    gpu = load_gpu(options.gpu)
    kv_dtype = parse_dtype(options.kv_dtype, "--kv-dtype")
    batches = parse_counts(options.batch, "--batch")
    tokens = parse_count(options.tokens, "--tokens")
    launch_s = parse_seconds(options.launch, "--launch", BARE_KERNEL)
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
