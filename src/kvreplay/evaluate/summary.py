"""The figures of a run: `--json`, summary.json and `Result.to_dict()`.

Rates are fractions, and what is unknown is null. All but `trace` leave out the warm-up.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from kvreplay.experiment.target import Score, missed_at, rank
from kvreplay.words.formatting import amount, replica_words, share
from kvreplay.words.notices import SavedNotice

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

    def memory_bound_shares(self) -> dict[str, float]:
        """The memory-bound share of `prefills` and, if there are any, of `decodes`."""
        counts = {"prefills": self.prefill, "decodes": self.decode}.items()
        totals = {name: (each.memory_bound, each.compute_bound) for name, each in counts}
        return {name: pair[0] / sum(pair) for name, pair in totals.items() if any(pair)}


class Spread(Figures, frozen=True, kw_only=True):
    mean: float | None
    p50: float | None
    p90: float | None
    p99: float | None


UNKNOWN_SPREAD = Spread(mean=None, p50=None, p90=None, p99=None)


class TaskFigures(Figures, frozen=True, kw_only=True):
    """The last three are shares of the tasks' time."""

    count: Annotated[int, Meta(description="Those that began after the warm-up, and ended.")]
    are_conversations: Annotated[
        bool, Meta(description="The trace cannot tell a tool's wait from a person's.")
    ]
    model: float
    queue: float
    think: Annotated[float, Meta(description="Tools and, in whole conversations, people.")]


class Store(Figures, frozen=True, kw_only=True):
    """Room for idle prefixes: one replica's, unless it is shared. A null capacity is endless."""

    name: str
    capacity_blocks: int | None
    capacity_bytes: int | None
    shared: bool
    write_through: bool


class PoolLoad(Figures, frozen=True, kw_only=True):
    """How hard a pool works. The first three are shares of its replicas' time."""

    busy: float
    compute_roof: Annotated[float, Meta(description="Its FLOPs, at the datasheet's peak.")]
    bandwidth_roof: Annotated[float, Meta(description="Its bytes, at the datasheet's bandwidth.")]
    kv_used: Annotated[float, Meta(description="The share that requests hold, during steps.")]
    decode_batch: Annotated[float, Meta(description="A replica's decoding sequences, in steps.")]


class PoolFigures(Figures, frozen=True, kw_only=True):
    """GPU time covers the whole run, warm-up included."""

    role: Annotated[str, Meta(description="colocated, prefill or decode.")]
    model: str | None = None
    replicas: int
    gpu: str
    tp: int
    ep: int | None = None
    pp: int = 1
    attention_dp: bool | None = None
    max_batch_tokens: int | None = None
    max_seqs: int | None = None
    gpus: int
    nodes: Annotated[float | None, Meta(description="Its GPUs, over those of a node.")] = None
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
    load: Annotated[PoolLoad | None, Meta(description="Over the run.")] = None
    peak_load: Annotated[PoolLoad | None, Meta(description="In its busiest window.")] = None

    def describe(self) -> str:
        """One replica in words."""
        return replica_words(self.gpu, self.tp, self.ep, self.attention_dp, self.pp)

    def describe_load(self) -> str:
        """The pool's peak load in words."""
        if (load := self.peak_load) is None:
            return f"the {self.role} GPUs are idle"
        compute, bandwidth, kv = (
            share(each, digits=0) for each in (load.compute_roof, load.bandwidth_roof, load.kv_used)
        )
        batch = f", in batches of {amount(load.decode_batch)}" if self.role != "prefill" else ""
        return (
            f"the {self.role} GPUs use {compute} of their compute, {bandwidth} of their bandwidth "
            f"and {kv} of their KV{batch}"
        )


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
    aborted: Annotated[int, Meta(description="By their clients. They miss the SLO.")] = 0
    hit_rate: float | None
    hit_tokens: int
    slo_attainment: float
    goodput_rps: Annotated[float, Meta(description="Requests within the SLO, over duration_s.")]
    preemptions: int
    restarts: Annotated[int, Meta(description="Of requests whose replica failed.")] = 0
    ttft_ms: Spread
    tpot_ms: Spread
    e2e_ms: Spread
    gpu_hours: Annotated[
        float | None, Meta(description="The cluster's over duration_s, starting or draining too.")
    ] = None
    output_tokens_per_s_per_gpu: Annotated[float | None, Meta(description="Over gpu_hours.")] = None
    input_tokens_per_s_per_gpu: Annotated[float | None, Meta(description="Hits included.")] = None
    tokens_per_s_per_user: Annotated[float | None, Meta(description="At the median TPOT.")] = None
    worst_window_attainment: Annotated[
        float | None, Meta(description="Of the requests that arrive in one --window, or 5 min.")
    ] = None
    worst_window_start_s: float | None = None
    worst_window_requests: int | None = None

    @property
    def requests(self) -> int:
        return self.completed + self.rejected + self.shed + self.aborted


class ClassFigures(Served, frozen=True, kw_only=True):
    slo_ttft_ms: float
    slo_tpot_ms: float
    priority: int


class Headroom(Figures, frozen=True, kw_only=True):
    """Multiples of the planned rate of arrivals. Each window must hold, so it can be below 1."""

    holds_at: float
    breaks_at: Annotated[float | None, Meta(description="Null if no load tried breaks it.")]


class Serving(Served, frozen=True, kw_only=True):
    layout: str
    gpus: Annotated[int, Meta(description="At the start.")]
    router: str
    overloaded: bool
    judged_attainment: Annotated[
        float, Meta(description="That of the worst class, in the worst --window.")
    ]
    duration_s: Annotated[float, Meta(description="From the first arrival to the last token.")]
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
    written_bytes_by_tier: Annotated[dict[str, int], Meta(description="Warm-up included.")] = {}
    price_per_hour: Annotated[float | None, Meta(description="Null without --price.")] = None
    price_per_million_tokens: Annotated[
        float | None, Meta(description="In and out, at the most load that the SLO allows.")
    ] = None
    price_per_million_output_tokens: float | None = None
    priced_at_speedup: Annotated[
        float | None, Meta(description="That load, as a multiple of this run's.")
    ] = None

    cost: Annotated[float | None, Meta(description="Of this run, over duration_s.")] = None
    price_per_million_tokens_as_run: Annotated[
        float | None, Meta(description="That cost, over the tokens in and out.")
    ] = None
    max_load: Annotated[
        float | None,
        Meta(description="The most load that meets the target, as a multiple of this run's."),
    ] = None
    max_load_is_least: Annotated[bool, Meta(description="No more than that was tried.")] = False
    max_load_range: Annotated[
        list[float] | None,
        Meta(description="Of the verdict's layout: allowing for the cost model's measured error."),
    ] = None
    task_s: Annotated[
        Spread, Meta(description="From a task's first request to its last reply's end.")
    ] = UNKNOWN_SPREAD
    tasks: Annotated[TaskFigures | None, Meta(description="Null where each request is a task.")] = (
        None
    )
    nodes: Annotated[int | None, Meta(description="That its replicas are on.")] = None
    idle_gpus: Annotated[int, Meta(description="On those nodes.")] = 0
    rank: Annotated[int, Meta(description="Among the layouts of a run; the verdict's is 0.")] = 0

    @property
    def score(self) -> Score:
        e2e_p90 = math.inf if self.e2e_ms.p90 is None else self.e2e_ms.p90
        return Score(self.overloaded, missed_at(self.judged_attainment), e2e_p90)

    @property
    def ceiling_tokens(self) -> int:
        """The ceiling's hit tokens in the requests that this layout was sent."""
        return self.hit_tokens + sum(structs.astuple(self.lost_tokens) if self.lost_tokens else ())

    @property
    def fleet_changes(self) -> bool:
        return any(pool.replicas_over_time for pool in self.pools)

    @property
    def busy(self) -> float:
        """The share of all its GPUs' time that goes into steps."""
        return sum(pool.busy * pool.gpus for pool in self.pools) / self.gpus

    @property
    def peak_busy(self) -> float:
        """`busy`, in each pool's busiest window."""
        return sum((pool.peak_load or pool).busy * pool.gpus for pool in self.pools) / self.gpus

    def phase_shares(self) -> dict[str, float]:
        """`latency_shares`, by their names in words."""
        shares = structs.asdict(self.latency_shares) if self.latency_shares else {}
        return {name.replace("_", " "): part for name, part in shares.items()}

    def describe_gpus(self) -> str:
        """As in "2 × h100 and 6 × h20"."""
        counts: Counter[str] = Counter()
        for pool in self.pools:
            counts[pool.gpu] += pool.gpus
        return _gpu_counts(counts)


class Verdict(Figures, frozen=True, kw_only=True):
    layout: Annotated[
        str | None, Meta(description="Null if none completed a request, and for a fleet.")
    ]
    sentence: str
    idle_slo_misses: Annotated[
        float, Meta(description="Rejected, or too slow when idle with every hit, in each layout.")
    ]
    accuracy: Annotated[str, Meta(description="The cost model's error on like traffic.")]
    too_close: Annotated[
        bool, Meta(description="That error could put the best of the other kind ahead.")
    ] = False
    plan_command: Annotated[
        str | None, Meta(description="If every layout is overloaded: it finds what is enough.")
    ] = None


class FleetFigures(Figures, frozen=True, kw_only=True):
    """Every model's deployment, packed onto nodes."""

    gpus: int
    gpus_by_kind: dict[str, int]
    nodes: int
    idle_gpus: Annotated[int, Meta(description="On those nodes.")]
    price_per_hour: Annotated[float | None, Meta(description="With --whole-nodes, the idle too.")]

    def describe(self) -> str:
        return _gpu_counts(self.gpus_by_kind)


class ApiCost(Figures, frozen=True, kw_only=True):
    """The bill at --api-price, where a provider keeps a prompt for `ttl_s` after its use."""

    ttl_s: float
    read_tokens: int
    written_tokens: Annotated[int, Meta(description="The rest of the prompts.")]
    output_tokens: int
    cost: float
    cost_without_caching: float
    price_per_hour: Annotated[float | None, Meta(description="Null if the trace takes no time.")]
    price_per_month: float | None
    break_even_load: Annotated[
        float | None,
        Meta(description="The multiple of this load at which it costs as the plan does."),
    ] = None


class SavedSummary(Figures, frozen=True, kw_only=True):
    """What every summary begins with."""

    schema_version: Annotated[int, Meta(ge=1, le=SCHEMA_VERSION)] = SCHEMA_VERSION
    version: str
    sources: list[str]
    settings: dict[str, Any]
    warnings: list[str]
    notices: Annotated[list[SavedNotice], Meta(description="The warnings, each with its code.")]


class TraceSummary(SavedSummary, frozen=True, kw_only=True):
    trace: TraceFigures


class Summary(TraceSummary, frozen=True, kw_only=True):
    ceiling: Hits
    caches: list[CacheHits]
    roofline: Roofline
    serving: list[Serving]
    verdict: Verdict | None
    models: Annotated[
        "dict[str, Summary]",
        Meta(description="Where there are several. `serving` then has the best layout of each."),
    ] = {}
    fleet: Annotated[FleetFigures | None, Meta(description="Of those layouts.")] = None


def loss_causes(layouts: Iterable[Serving]) -> list[str]:
    """The fields of `LostTokens` that a report lists. Most models lose nothing to the hit rule."""
    has_rule = any(each.lost_tokens and each.lost_tokens.hit_rule for each in layouts)
    return [cause for cause in LostTokens.__struct_fields__ if has_rule or cause != "hit_rule"]


def _gpu_counts(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{count:,} × {gpu}" for gpu, count in counts.items())


def gpu_names(layouts: Iterable[Serving]) -> list[str]:
    """Each kind of GPU that they use."""
    return list(dict.fromkeys(pool.gpu for each in layouts for pool in each.pools))


def merit(layout: Serving) -> tuple[Any, ...]:
    """The key by which the layouts of one run are sorted, the best first."""
    return layout.rank, *rank(layout.score), layout.score.e2e_p90
