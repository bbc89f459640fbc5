"""The options of replay and of serving."""

from typing import TYPE_CHECKING, Annotated, TypeAlias

from msgspec import Meta

from kvreplay.config.options import PD_ROLES, Options, Topic, per_pool
from kvreplay.config.units import BARE_PERIOD, parse_seconds
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import UsageError, unknown_name
from kvreplay.serving.routing.options import DEFAULT_ROUTER
from kvreplay.trace.options import TraceOptions

HIT_RULES = ("engine", "prefix")
MOST_GPUS = 65536
CHANGE_THE_FLEET = ("fail", "autoscale")

ApiPriceOption: TypeAlias = Annotated[
    str | None,
    Topic.TARGET(
        "Also give a provider's bill, from its prices for a million tokens: input, output, "
        "cache_read, cache_write and cache_write_1h.",
        "KEY=PRICE,...",
        keyword="str",
    ),
]


class ReplayOptions(Options, frozen=True, kw_only=True):
    cache: Annotated[
        tuple[str, ...],
        Topic.COMMON(
            "One replica's prefix cache; no size: its free HBM. Repeatable; the first drives cost "
            "and serving. lru, fifo, lfu, s3fifo, radix, radix-fifo, radix-lfu, optimal, infinite "
            "or a plug-in. With --engine sglang, the default is radix.",
            "POLICY[:SIZE]",
            keyword="Cache",
        ),
    ] = ("lru",)
    serve_as: Annotated[
        tuple[str, ...],
        Topic.MODEL(
            "The requests that name NAME are served by MODEL, with any options of its own, as in "
            "chat=qwen3-8b:gpu=l40s,slo-ttft=1s. Repeatable.",
            "NAME=MODEL",
            keyword="Mapping[str, str]",
        ),
    ] = ()
    ttl: Annotated[
        str | float | None, Topic.CACHES("Drop prefixes idle for this long.", "TIME")
    ] = None
    partial_blocks: Annotated[
        bool, Topic.CACHES("Also cache and match a prompt's partial last block.")
    ] = False
    hit_rule: Annotated[
        str,
        Topic.CACHES(
            "A model with window or recurrent layers hits only at the engine's checkpoints, or "
            "on any cached prefix.",
            "engine|prefix",
        ),
    ] = "engine"
    reuse_replies: Annotated[
        bool,
        Topic.CACHES("Without replies in the trace, assume that a next turn repeats the last."),
    ] = False
    warmup: Annotated[
        float, Topic.LOAD("The share of requests left out of the figures.", ge=0, lt=1)
    ] = 0.0
    speedup: Annotated[
        float, Topic.LOAD("Compress arrivals and think times this much.", ge=1e-6, le=1e12)
    ] = 1.0
    growth: Annotated[
        float, Topic.LOAD("This many times the conversations, by copying them.", gt=0)
    ] = 1.0
    resample: Annotated[
        bool, Topic.LOAD("Draw the conversations' starts anew by --seed, at the trace's rate.")
    ] = False
    sessions: Annotated[
        Annotated[int, Meta(ge=1, le=10**7)] | None,
        Topic.LOAD(
            "A steady load of so many users, each holding one conversation after another.", "N"
        ),
    ] = None
    duration: Annotated[
        str | float | None, Topic.LOAD("How long --sessions runs. [default: 30min]", "TIME")
    ] = None
    max_think: Annotated[
        str | float | None,
        Topic.LOAD(
            "Cut longer pauses between turns to this. [default: 5min under --sessions, or none]",
            "TIME|none",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.duration is not None and self.sessions is None:
            raise UsageError("--duration is the length of a load of --sessions; give that too")
        if not self.cache:
            raise UsageError("--cache: expected at least one cache")
        if self.hit_rule.lower() not in HIT_RULES:
            raise unknown_name("--hit-rule", self.hit_rule, HIT_RULES)
        if self.reuse_replies and self.partial_blocks:
            raise UsageError("--partial-blocks counts prompts alone; leave out --reuse-replies")


class ServingOptions(Options, frozen=True, kw_only=True):
    gpus: Annotated[int, Topic.COMMON("GPUs in all, of every kind.", ge=1, le=MOST_GPUS)] = 8
    layout: Annotated[
        tuple[str, ...],
        Topic.COMMON(
            "Repeatable: colocated, pd (every split), 3p5d (replicas), conditional, "
            "3p5d-conditional, none. [default: colocated, pd]",
            "LAYOUT",
        ),
    ] = ()
    router: Annotated[
        str,
        Topic.COMMON(
            "kv-aware, cache-aware, llm-d, lmetric, sticky, least-loaded, round-robin, random "
            "or a plug-in. The first three and plug-ins take values, as in llm-d:prefix=1,queue=2.",
            "NAME[:KEY=VALUE,...]",
            keyword="RouterChoice",
        ),
    ] = DEFAULT_ROUTER
    scheduler: Annotated[
        str | None,
        Topic.ENGINE(
            "vllm; sglang (prefill first), which without --engine implies --engine sglang; or a "
            "plug-in that steers the engine's. [default: the engine's]",
            "NAME",
            keyword="str | Scheduler | type[Scheduler]",
        ),
    ] = None
    scheduler_recv_interval: Annotated[
        Annotated[int, Meta(ge=1, le=2**20)],
        Topic.ENGINE(
            "SGLang's: its scheduler looks for new requests every so many decode steps.", "STEPS"
        ),
    ] = 1
    queue: Annotated[
        str,
        Topic.ENGINE(
            "Order of admission: fcfs, longest-prefix, shortest-job or a plug-in.",
            "NAME",
            keyword="str | QueueOrder | type[QueueOrder]",
        ),
    ] = "fcfs"
    tier: Annotated[
        tuple[str, ...],
        Topic.CACHES(
            "A cache tier below HBM, as in ssd:4TB:7GB/s; add :shared or :write-through. "
            "Repeatable, the nearest first.",
            "NAME:SIZE:BANDWIDTH",
        ),
    ] = ()
    link: Annotated[str, Topic.PD("PD: KV transfer, per prefill GPU.", "BANDWIDTH")] = "50GB/s"
    overlap_transfer: Annotated[
        bool, Topic.PD("PD: send KV layer by layer, during the prefill.")
    ] = False
    conditional_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=2**40)] | None,
        Topic.PD(
            "Conditional PD: the most new tokens that a decode replica prefills itself. "
            "[default: any memory-bound prefill]",
            "TOKENS",
        ),
    ] = None
    slo_ttft: Annotated[str | float, Topic.COMMON("Limit on time to first token.", "TIME")] = "2s"
    slo_tpot: Annotated[str | float, Topic.COMMON("Limit on time per output token.", "TIME")] = (
        "50ms"
    )
    attainment: Annotated[
        float, Topic.TARGET("The share of requests that must meet the SLO.", gt=0, le=1)
    ] = 0.95
    window: Annotated[
        str | float | None,
        Topic.TARGET(
            "Every window of this length must reach --attainment; none: the whole trace must. "
            "[default: 5min]",
            "TIME|none",
        ),
    ] = None
    price: Annotated[
        tuple[str, ...],
        Topic.TARGET(
            "An hour of one GPU or one --tier, as in h100=2.5 or ssd=0.01/TB. Repeatable.",
            "NAME=PRICE",
            keyword="Mapping[str, float]",
        ),
    ] = ()
    concurrency: Annotated[
        Annotated[int, Meta(ge=1, le=2**40)] | None,
        Topic.LOAD("A closed loop of this many clients, instead of the trace's clock.", "CLIENTS"),
    ] = None
    follow_turns: Annotated[
        bool | None,
        Topic.LOAD(
            "A turn waits for the replies before it, plus the think time. [default: if the trace "
            "has think times, and under --sessions]"
        ),
    ] = None
    class_by: Annotated[
        str | None,
        Topic.CLASSES("Give figures for each value of this column of the trace.", "COLUMN"),
    ] = None
    class_: Annotated[
        tuple[str, ...],
        Topic.CLASSES(
            "One such class's own SLO and priority (lower goes first; 0 by default), as in "
            "paid:ttft=1s,tpot=30ms,priority=-1. Repeatable.",
            "NAME:KEY=VALUE,...",
        ),
    ] = ()
    shared: Annotated[
        str | None,
        Topic.FLEET(
            "An object that all plug-ins see as self.shared, copied for each simulation.",
            "MODULE.CLASS",
            keyword="object",
        ),
    ] = None
    router_delay: Annotated[
        str | float, Topic.FLEET("The age of what a router knows of the replicas.", "TIME")
    ] = 0.0
    fail: Annotated[
        tuple[str, ...],
        Topic.FLEET(
            "That replica, from 0, loses its cache, and its requests restart. Repeatable.",
            "TIME:REPLICA[:DOWNTIME]",
        ),
    ] = ()
    autoscale: Annotated[
        str | None,
        Topic.FLEET(
            "Scale each pool to keep p90 latency at a share of the SLO: min=1, max (the "
            "layout's), target=0.6, every=15s, startup=60s, cooldown=120s.",
            "KEY=VALUE,...",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.class_ and self.class_by is None:
            raise UsageError("--class needs --class-by, to name the column that holds the classes")


if TYPE_CHECKING:
    PoolOptions: TypeAlias = Options
else:
    PoolOptions = per_pool("PoolOptions", HardwareOptions, __name__)

POOL_GPUS = tuple(f"{role}_gpu" for role in PD_ROLES)
RUN_OPTIONS = (ReplayOptions, HardwareOptions, ServingOptions, PoolOptions, TraceOptions)
RESHAPE_THE_LOAD = ("growth", "sessions", "duration", "resample", "speedup", "max_think")
OF_TURNS = ("follow_turns", "reuse_replies")
# These options say how a trace is read, or how it becomes a load.
NEED_A_TRACE = frozenset(TraceOptions.__struct_fields__).union(
    RESHAPE_THE_LOAD, OF_TURNS, ("serve_as", "partial_blocks", "warmup", "concurrency")
) - {"block_size", "seed"}


def parse_ttl(ttl: str | float) -> float:
    if not 1e-9 <= (seconds := parse_seconds(ttl, "--ttl", BARE_PERIOD)) <= 1e9:
        raise UsageError(f"--ttl: expected a time from 1ns to 30 years, got {ttl!r}")
    return seconds


def check_one_load(sessions: object, concurrency: object) -> None:
    if sessions and concurrency:
        raise UsageError("--sessions and --concurrency each set the load; give one")
