"""The options of replay and of serving."""

from typing import Annotated, Any

from msgspec import Meta

from kvreplay.config.options import Options, named
from kvreplay.config.slo import ServiceClass, Slo, parse_classes
from kvreplay.config.units import parse_bandwidth, parse_seconds
from kvreplay.cost.options import HardwareOptions, Ranks, StepSeqs, StepTokens
from kvreplay.errors import UsageError, unknown_name
from kvreplay.experiment.prices import Prices
from kvreplay.serving.fleet.options import LONGEST_S, AutoscaleOptions, Failure
from kvreplay.serving.routing.options import DEFAULT_ROUTER
from kvreplay.trace.options import TraceOptions

HIT_RULES = ("engine", "prefix")
PD_ROLES = ("prefill", "decode")
USUAL_WINDOW_S = 300.0
MOST_GPUS = 65536
CHANGE_THE_FLEET = ("fail", "autoscale")


class ReplayOptions(Options, frozen=True, kw_only=True):
    cache: Annotated[
        tuple[str, ...],
        named(
            "POLICY[:SIZE]",
            "One replica's prefix cache; no size: its free HBM. Repeatable; the first drives cost "
            "and serving. lru, fifo, lfu, s3fifo, radix, radix-fifo, radix-lfu, optimal, infinite "
            "or a plug-in. With --engine sglang, the default is radix.",
        ),
    ] = ("lru",)
    ttl: Annotated[str | float | None, named("TIME", "Drop prefixes idle for this long.")] = None
    partial_blocks: Annotated[
        bool, Meta(description="Also cache and match a prompt's partial last block.")
    ] = False
    hit_rule: Annotated[
        str,
        named(
            "engine|prefix",
            "A model with window or recurrent layers hits only at the engine's checkpoints, or "
            "on any cached prefix.",
        ),
    ] = "engine"
    reuse_replies: Annotated[
        bool,
        Meta(description="Without replies in the trace, assume that a next turn repeats the last."),
    ] = False
    warmup: Annotated[
        float, Meta(ge=0, lt=1, description="The share of requests left out of the figures.")
    ] = 0.0
    speedup: Annotated[
        float, Meta(ge=1e-6, le=1e12, description="Compress arrivals and think times this much.")
    ] = 1.0
    growth: Annotated[
        float, Meta(gt=0, description="This many times the conversations, by copying them.")
    ] = 1.0
    resample: Annotated[
        bool,
        Meta(description="Draw the conversations' starts anew by --seed, at the trace's rate."),
    ] = False
    sessions: Annotated[
        Annotated[int, Meta(ge=1, le=10**7)] | None,
        named("N", "A steady load of so many conversations at a time, drawn from the trace's."),
    ] = None
    duration: Annotated[
        str | float | None, named("TIME", "How long --sessions runs. [default: 30min]")
    ] = None

    def __post_init__(self) -> None:
        if self.duration is not None and self.sessions is None:
            raise UsageError("--duration is the length of a load of --sessions; give that too")
        if not 1 <= self.duration_s <= 30 * LONGEST_S:
            raise UsageError(f"--duration: expected from 1s to 30 days, got {self.duration!r}")
        if not self.cache:
            raise UsageError("--cache: expected at least one cache")
        if self.hit_rule.lower() not in HIT_RULES:
            raise unknown_name("--hit-rule", self.hit_rule, HIT_RULES)
        if self.reuse_replies and self.partial_blocks:
            raise UsageError("--partial-blocks counts prompts alone; leave out --reuse-replies")
        if self.ttl is not None and not 1e-9 <= self.ttl_s <= 1e9:
            raise UsageError(f"--ttl: expected a time from 1ns to 30 years, got {self.ttl!r}")

    @property
    def duration_s(self) -> float:
        return parse_seconds("30min" if self.duration is None else self.duration, "--duration")

    @property
    def ttl_s(self) -> float:
        """0 for none."""
        return 0.0 if self.ttl is None else parse_seconds(self.ttl, "--ttl")


class ServingOptions(Options, frozen=True, kw_only=True):
    gpus: Annotated[int, Meta(ge=1, le=MOST_GPUS, description="GPUs in all, of every kind.")] = 8
    layout: Annotated[
        tuple[str, ...],
        named(
            "LAYOUT",
            "Repeatable: colocated, pd (every split), 3p5d (replicas), conditional, "
            "3p5d-conditional, none. [default: colocated, pd]",
        ),
    ] = ()
    router: Annotated[
        str,
        named(
            "NAME[:KEY=VALUE,...]",
            "kv-aware, cache-aware, llm-d, lmetric, sticky, least-loaded, round-robin, random "
            "or a plug-in. The first three take weights, as in llm-d:prefix=1,queue=2.",
        ),
    ] = DEFAULT_ROUTER
    scheduler: Annotated[
        str | None,
        named(
            "NAME",
            "vllm, or sglang (prefill first), which without --engine implies --engine sglang. "
            "[default: the engine's]",
        ),
    ] = None
    scheduler_recv_interval: Annotated[
        Annotated[int, Meta(ge=1, le=2**20)],
        named(
            "STEPS", "SGLang's: its scheduler looks for new requests every so many decode steps."
        ),
    ] = 1
    queue: Annotated[
        str, named("NAME", "Order of admission: fcfs, longest-prefix, shortest-job or a plug-in.")
    ] = "fcfs"
    tier: Annotated[
        tuple[str, ...],
        named(
            "NAME:SIZE:BANDWIDTH",
            "A cache tier below HBM, as in ssd:4TB:7GB/s; add :shared or :write-through. "
            "Repeatable, the nearest first.",
        ),
    ] = ()
    link: Annotated[str, named("BANDWIDTH", "PD: KV transfer, per prefill GPU.")] = "50GB/s"
    overlap_transfer: Annotated[
        bool, Meta(description="PD: send KV layer by layer, during the prefill.")
    ] = False
    conditional_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=2**40)] | None,
        named(
            "TOKENS",
            "Conditional PD: the most new tokens that a decode replica prefills itself. "
            "[default: any memory-bound prefill]",
        ),
    ] = None
    slo_ttft: Annotated[str | float, named("TIME", "Limit on time to first token.")] = "2s"
    slo_tpot: Annotated[str | float, named("TIME", "Limit on time per output token.")] = "50ms"
    attainment: Annotated[
        float, Meta(gt=0, le=1, description="The share of requests that must meet the SLO.")
    ] = 0.95
    window: Annotated[
        str | float | None,
        named("TIME", "Every window of this length must reach --attainment. Reports use 5min."),
    ] = None
    price: Annotated[
        tuple[str, ...],
        named(
            "NAME=PRICE",
            "An hour of one GPU or one --tier, as in h100=2.5 or ssd=0.01/TB. Repeatable.",
        ),
    ] = ()
    concurrency: Annotated[
        Annotated[int, Meta(ge=1, le=2**40)] | None,
        named("CLIENTS", "A closed loop of this many clients, instead of the trace's clock."),
    ] = None
    follow_turns: Annotated[
        bool, Meta(description="A turn waits for the last reply, plus the think time.")
    ] = False
    class_by: Annotated[
        str | None, named("COLUMN", "Give figures for each value of this column of the trace.")
    ] = None
    class_: Annotated[
        tuple[str, ...],
        named(
            "NAME:KEY=VALUE,...",
            "One such class's own SLO and priority (lower goes first; 0 by default), as in "
            "paid:ttft=1s,tpot=30ms,priority=-1. Repeatable.",
        ),
    ] = ()
    router_delay: Annotated[
        str | float, named("TIME", "The age of what a router knows of the replicas.")
    ] = 0.0
    fail: Annotated[
        tuple[str, ...],
        named(
            "TIME:REPLICA[:DOWNTIME]",
            "That replica, from 0, loses its cache, and its requests restart. Repeatable.",
        ),
    ] = ()
    autoscale: Annotated[
        str | None,
        named(
            "KEY=VALUE,...",
            "Scale each pool to keep p90 latency at a share of the SLO: min=1, max (the "
            "layout's), target=0.6, every=15s, startup=60s, cooldown=120s.",
        ),
    ] = None

    def __post_init__(self) -> None:
        parse_bandwidth(self.link, "--link")
        if min(self.slo) <= 0:
            raise UsageError("--slo-ttft and --slo-tpot must be above 0")
        if self.class_ and self.class_by is None:
            raise UsageError("--class needs --class-by, to name the column that holds the classes")
        if self.router_delay_s > LONGEST_S:
            raise UsageError(f"--router-delay: expected at most a day, got {self.router_delay!r}")
        if not 0.1 <= self.window_s <= 30 * LONGEST_S:
            raise UsageError(f"--window: expected from 100ms to 30 days, got {self.window!r}")
        _ = self.service_classes, self.failures, self.scaling, self.prices  # to check them

    @property
    def window_s(self) -> float:
        return USUAL_WINDOW_S if self.window is None else parse_seconds(self.window, "--window")

    @property
    def load_window_s(self) -> float:
        """Shorter ones would show single steps, and a long trace would have millions."""
        return max(self.window_s, 10.0)

    @property
    def prices(self) -> Prices:
        return Prices(self.price)

    @property
    def slo(self) -> Slo:
        return Slo.parse(self.slo_ttft, self.slo_tpot)

    @property
    def service_classes(self) -> dict[str, ServiceClass]:
        return parse_classes(self.class_, self.slo)

    @property
    def router_delay_s(self) -> float:
        return parse_seconds(self.router_delay, "--router-delay")

    @property
    def failures(self) -> tuple[Failure, ...]:
        return tuple(map(Failure.parse, self.fail))

    @property
    def scaling(self) -> AutoscaleOptions | None:
        return None if self.autoscale is None else AutoscaleOptions.parse(self.autoscale)


class PoolOptions(Options, frozen=True, kw_only=True):
    """What the prefill and the decode pool have of their own. None takes the cluster's value."""

    prefill_gpu: Annotated[str | None, named("NAME", "PD: --gpu of prefill replicas.")] = None
    prefill_tp: Annotated[Ranks | None, Meta(description="PD: --tp of prefill replicas.")] = None
    prefill_ep: Annotated[Ranks | None, Meta(description="PD: --ep of prefill replicas.")] = None
    prefill_attention_dp: Annotated[
        bool | None, Meta(description="PD: --attention-dp of prefill replicas, on or off.")
    ] = None
    prefill_kv_pool: Annotated[str | None, named("SIZE", "PD: --kv-pool of prefill replicas.")] = (
        None
    )
    prefill_max_batch_tokens: Annotated[
        StepTokens | None, Meta(description="PD: --max-batch-tokens of prefill replicas.")
    ] = None
    prefill_max_seqs: Annotated[
        StepSeqs | None, Meta(description="PD: --max-seqs of prefill replicas.")
    ] = None
    prefill_max_num_batched_tokens: Annotated[
        StepTokens | None, Meta(description="PD: --max-num-batched-tokens of prefill replicas.")
    ] = None
    prefill_max_num_seqs: Annotated[
        StepSeqs | None, Meta(description="PD: --max-num-seqs of prefill replicas.")
    ] = None
    decode_gpu: Annotated[str | None, named("NAME", "PD: --gpu of decode replicas.")] = None
    decode_tp: Annotated[Ranks | None, Meta(description="PD: --tp of decode replicas.")] = None
    decode_ep: Annotated[Ranks | None, Meta(description="PD: --ep of decode replicas.")] = None
    decode_attention_dp: Annotated[
        bool | None, Meta(description="PD: --attention-dp of decode replicas, on or off.")
    ] = None
    decode_kv_pool: Annotated[str | None, named("SIZE", "PD: --kv-pool of decode replicas.")] = None
    decode_max_batch_tokens: Annotated[
        StepTokens | None, Meta(description="PD: --max-batch-tokens of decode replicas.")
    ] = None
    decode_max_seqs: Annotated[
        StepSeqs | None, Meta(description="PD: --max-seqs of decode replicas.")
    ] = None
    decode_max_num_batched_tokens: Annotated[
        StepTokens | None, Meta(description="PD: --max-num-batched-tokens of decode replicas.")
    ] = None
    decode_max_num_seqs: Annotated[
        StepSeqs | None, Meta(description="PD: --max-num-seqs of decode replicas.")
    ] = None

    def given(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in PoolOptions.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def sets_more_than_tp(self) -> bool:
        return bool(self.given().keys() - POOL_TPS)


POOL_TPS = tuple(f"{role}_tp" for role in PD_ROLES)
POOL_GPUS = tuple(f"{role}_gpu" for role in PD_ROLES)
RUN_OPTIONS = (ReplayOptions, HardwareOptions, ServingOptions, PoolOptions, TraceOptions)
