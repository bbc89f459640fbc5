"""The figures of a run: `--json`, summary.json and `Result.to_dict()`.

Rates are fractions, and what is unknown is null. All but `trace` leave out the warm-up.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct

from kvreplay.formatting import replica_words

SCHEMA_VERSION = 1


class Figures(Struct, frozen=True, kw_only=True):
    pass


class TraceFigures(Figures, frozen=True, kw_only=True):
    format: str
    requests: int
    skipped: int
    block_size: int | None
    duration_s: Annotated[float, Meta(description="By the trace's clock, before --speedup.")]
    input_tokens: int
    output_tokens: int
    measured_requests: Annotated[int, Meta(description="Those after the warm-up.")]
    notes: list[str]


class Hits(Figures, frozen=True, kw_only=True):
    hit_blocks: int
    hit_tokens: int
    hit_rate: float | None
    memory_bound_prefills: int


class CacheHits(Hits, frozen=True, kw_only=True):
    spec: str
    capacity_blocks: int | None
    capacity_bytes: int | None
    prefix_hit_rate: Annotated[
        float | None, Meta(description="Under --hit-rule prefix, where that is another rule.")
    ] = None


class Bounds(Figures, frozen=True, kw_only=True):
    compute_bound: int
    memory_bound: int


class BlockBlur(Figures, frozen=True, kw_only=True):
    """How far the trace's block size hides memory-bound prefills."""

    memory_bound_at_most: Annotated[
        int, Meta(description="If each prompt also shared all but one token of its next block.")
    ]
    median_prompt_tokens: int
    threshold_tokens: Annotated[
        int, Meta(description="The median prompt is memory-bound below so many new tokens.")
    ]


class PoolRoof(Figures, frozen=True, kw_only=True):
    role: str
    gpu: str
    ridge: float
    peak_flops_per_s: float


class Roofline(Figures, frozen=True, kw_only=True):
    """Each request run alone behind the first cache. Decode needs two output tokens."""

    ridge: float
    peak_flops_per_s: Annotated[float, Meta(description="A replica's, by the datasheet.")]
    prefill: Bounds
    decode: Bounds
    block_blur: BlockBlur | None
    pools: Annotated[
        list[PoolRoof],
        Meta(description="Where each phase ran on its own pool's replica; `ridge` is prefill's."),
    ] = []
    attention_ridge: Annotated[
        float | None, Meta(description="In prefill. `ridge` is that of most of the weights.")
    ] = None


class Spread(Figures, frozen=True, kw_only=True):
    mean: float | None
    p50: float | None
    p90: float | None
    p99: float | None


class Store(Figures, frozen=True, kw_only=True):
    """Room for idle prefixes: one replica's, unless it is shared. A null capacity is endless."""

    name: str
    capacity_blocks: int | None
    capacity_bytes: int | None
    shared: bool
    write_through: bool


class PoolFigures(Figures, frozen=True, kw_only=True):
    """GPU time covers the whole run, warm-up included."""

    role: Annotated[str, Meta(description="colocated, prefill or decode.")]
    replicas: int
    gpu: Annotated[str | None, Meta(description="Null in the results of older releases.")] = None
    tp: int
    ep: int | None = None
    attention_dp: bool | None = None
    max_batch_tokens: int | None = None
    max_seqs: int | None = None
    gpus: int
    stores: list[Store]
    busy: float
    compute_bound_gpu_s: float
    memory_bound_gpu_s: float
    prefills: int
    memory_bound_prefills: int
    replicas_over_time: Annotated[
        list[tuple[float, int, int]],
        Meta(description="Each change: its time in seconds, replicas serving, and replicas on."),
    ] = []

    def describe(self, cluster_gpu: str = "") -> str:
        """One replica. `cluster_gpu` serves for a stored result whose pools name none."""
        return replica_words(self.gpu or cluster_gpu, self.tp, self.ep, self.attention_dp)


class LostTokens(Figures, frozen=True, kw_only=True):
    """The ceiling's hit tokens less the layout's, by cause. They add up exactly."""

    routing: Annotated[int, Meta(description="Another replica held them.")]
    capacity: Annotated[int, Meta(description="Evicted everywhere, or too slow to load.")]
    timing: Annotated[int, Meta(description="Not yet computed.")]
    rejected: Annotated[int, Meta(description="In requests that were rejected or shed.")]
    hit_rule: Annotated[int, Meta(description="A hybrid model never had a checkpoint there.")] = 0


class LatencyShares(Figures, frozen=True, kw_only=True):
    """Of all end-to-end time."""

    queue: float
    prefill: float
    transfer: float
    decode: float
    front_end: float


class Served(Figures, frozen=True, kw_only=True):
    """What became of some requests: a layout's, or one class's."""

    completed: int
    rejected: Annotated[int, Meta(description="They exceed the context or the KV pool.")]
    shed: Annotated[int, Meta(description="By the router, or as no replica was left.")] = 0
    hit_rate: float | None
    hit_tokens: int
    slo_attainment: float
    goodput_rps: Annotated[float, Meta(description="Requests within the SLO, over duration_s.")]
    preemptions: int
    restarts: Annotated[int, Meta(description="Of requests whose replica failed.")] = 0
    ttft_ms: Spread
    tpot_ms: Spread
    e2e_ms: Spread

    @property
    def requests(self) -> int:
        return self.completed + self.rejected + self.shed


class ClassFigures(Served, frozen=True, kw_only=True):
    slo_ttft_ms: float
    slo_tpot_ms: float
    priority: int


class Serving(Served, frozen=True, kw_only=True):
    layout: str
    gpus: Annotated[int, Meta(description="At the start.")]
    router: str
    overloaded: bool
    duration_s: Annotated[float, Meta(description="From the first arrival to the last token.")]
    gpu_hours: Annotated[
        float | None, Meta(description="Over duration_s: starting, serving or draining.")
    ] = None
    memory_bound_prefills: int
    token_gap_ms: Annotated[Spread, Meta(description="Between tokens, to within 0.4%.")]
    hit_tokens_by_tier: Annotated[
        dict[str, int],
        Meta(description="`peers` is what a router had fetched from other replicas."),
    ]
    lost_tokens: LostTokens | None
    latency_shares: LatencyShares | None
    pools: list[PoolFigures]
    classes: Annotated[dict[str, ClassFigures], Meta(description="By --class-by's values.")] = {}

    @property
    def fleet_changes(self) -> bool:
        return any(pool.replicas_over_time for pool in self.pools)

    @property
    def busy(self) -> float:
        """The share of all its GPUs' time that goes into steps."""
        return sum(pool.busy * pool.gpus for pool in self.pools) / self.gpus

    def describe_gpus(self) -> str:
        """As in "2 × h100 and 6 × h20"."""
        counts: Counter[str | None] = Counter()
        for pool in self.pools:
            counts[pool.gpu] += pool.gpus
        return " and ".join(f"{count:,} × {gpu}" for gpu, count in counts.items())


class Verdict(Figures, frozen=True, kw_only=True):
    layout: Annotated[str | None, Meta(description="Null if no layout completed a request.")]
    sentence: str
    idle_slo_misses: Annotated[
        float, Meta(description="Rejected, or too slow when idle with every hit, in each layout.")
    ]
    accuracy: Annotated[str, Meta(description="The cost model's error on like traffic.")]
    too_close: Annotated[
        bool, Meta(description="That error could put the best of the other kind ahead.")
    ] = False


class TraceSummary(Figures, frozen=True, kw_only=True):
    schema_version: Annotated[int, Meta(ge=1, le=SCHEMA_VERSION)] = SCHEMA_VERSION
    version: str
    sources: list[str]
    settings: dict[str, Any]
    warnings: list[str]
    trace: TraceFigures


class Summary(TraceSummary, frozen=True, kw_only=True):
    ceiling: Hits
    caches: list[CacheHits]
    roofline: Roofline
    serving: list[Serving]
    verdict: Verdict | None


def loss_causes(layouts: Iterable[Serving]) -> list[str]:
    """The fields of `LostTokens` that a report lists. Most models lose nothing to the hit rule."""
    has_rule = any(each.lost_tokens and each.lost_tokens.hit_rule for each in layouts)
    return [cause for cause in LostTokens.__struct_fields__ if has_rule or cause != "hit_rule"]


def gpu_names(layouts: Iterable[Serving]) -> list[str]:
    """Each kind of GPU that they use. Empty for a stored result whose pools name none."""
    return list(dict.fromkeys(pool.gpu for each in layouts for pool in each.pools if pool.gpu))


def merit(layout: Serving) -> tuple[bool, bool, float, float]:
    """The key by which layouts are ranked. The least is best."""
    p90 = math.inf if layout.e2e_ms.p90 is None else layout.e2e_ms.p90
    return layout.completed == 0, layout.overloaded, -layout.slo_attainment, p90
