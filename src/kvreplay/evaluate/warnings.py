"""What a reader must know before trusting a run's figures."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from kvreplay.config.options import flag, settings_of
from kvreplay.config.units import bare_seconds_warnings
from kvreplay.evaluate.summary import CacheHits, Serving, gpu_names, merit
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.options import PoolOptions, ServingOptions
from kvreplay.experiment.pools import ep_warnings, of_pool
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.settings import Settings
from kvreplay.experiment.traffic import Traffic
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.events import DECODE_POOL
from kvreplay.serving.replica.footprint import never_fits
from kvreplay.serving.spec import Outcome
from kvreplay.trace.model import NONE
from kvreplay.trace.tree.sharing import names_conversations
from kvreplay.words.formatting import counted, first_few, format_seconds, share

_LEAST_BUSY = 0.10
_PD_OPTIONS = (*PoolOptions.__struct_fields__, "link", "overlap_transfer")
_CLUSTER_OPTIONS = (
    "tier",
    "router",
    "queue",
    "concurrency",
    "follow_turns",
    "class_by",
    "class_",
    "router_delay",
    "fail",
    "autoscale",
    "window",
    "price",
)
_LIKE_BITS = re.compile(r"[^:]*[KMGT]b/s")


def option_warnings(settings: Settings, layouts: list[Layout]) -> Iterator[str]:
    """Options that these layouts have no use for, or that may not mean what was meant."""
    needs = {
        "a simulated layout": (_CLUSTER_OPTIONS, bool(layouts)),
        "a PD layout": (_PD_OPTIONS, any(layout.decode for layout in layouts)),
        "--scheduler sglang": (
            ["scheduler_recv_interval"],
            bool(layouts) and settings.engine.scheduler == "sglang",
        ),
        "a conditional layout": (["conditional_tokens"], any(la.conditional for la in layouts)),
    }
    given = settings_of(settings.serving, settings.pools)
    defaults = settings_of(ServingOptions(), PoolOptions())
    if isinstance(settings.router, Plugin):  # it may fetch prefixes over the link
        given["link"] = defaults["link"]
    for need, (names, is_there) in needs.items():
        unused = [flag(name) for name in names if given[name] != defaults[name]]
        if unused and not is_there:
            yield f"without {need} there is no effect from {', '.join(unused)}"
    yield from unit_warnings(settings.serving)


def unit_warnings(serving: ServingOptions) -> Iterator[str]:
    yield from bare_seconds_warnings(serving.slo_ttft, "--slo-ttft", 100, "ms")
    yield from bare_seconds_warnings(serving.slo_tpot, "--slo-tpot", 1, "ms")
    for text in _LIKE_BITS.findall(":".join([serving.link, *serving.tier])):
        yield f"{text} is read as bytes a second; for bits, write {text[:-2]}it/s"


def hit_rule_warnings(replica: ReplicaModel, caches: list[CacheHits]) -> Iterator[str]:
    """What a hybrid model's checkpoints cost."""
    first = caches[0]
    if first.prefix_hit_rate is None:
        return
    yield (
        f"{replica.hit_rule_statement()}: {first.spec} hits {share(first.hit_rate)}, and with "
        f"--hit-rule prefix {share(first.prefix_hit_rate)}"
    )


def replica_warnings(scenario: Scenario, layouts: list[Layout]) -> list[str]:
    """Of every kind of replica that a figure comes from."""
    replicas = scenario.replicas(layouts)
    if scenario.colocated in scenario.replayed_on(layouts):
        replicas = {"colocated": scenario.colocated} | replicas
    return _by_pool(replicas, lambda replica: replica.warnings)


def _by_pool(
    replicas: dict[str, ReplicaModel], warnings_of: Callable[[ReplicaModel], list[str]]
) -> list[str]:
    """Each warning once. It names a PD pool unless it also holds for colocated replicas or all."""
    roles: dict[str, list[str]] = {}
    for role, replica in replicas.items():
        for warning in warnings_of(replica):
            roles.setdefault(warning, []).append(role)
    found = []
    for warning, holders in roles.items():
        if "colocated" in holders or len(holders) == len(replicas):
            found.append(warning)
        else:
            found += [of_pool(role, warning) for role in holders]
    return found


def serving_warnings(
    traffic: Traffic,
    scenario: Scenario,
    simulated: list[Layout],
    layouts: list[Serving],
    runs: list[Outcome],
) -> Iterator[str]:
    trace, serving = traffic.trace, scenario.settings.serving
    if any(layout.decode for layout in simulated):
        yield from ep_warnings(scenario.deployments, scenario.settings.by_role)
        yield from _transfer_warnings(scenario)
        if traffic.prompts.with_reply is not None:
            yield (
                "under PD a reply's KV is made on a decode replica, so a next turn's prefill "
                "computes it again. That counts as lost to routing or, where decode replicas keep "
                "no cache, to timing; --layout conditional can hit it"
            )
    if len(layouts) > 1 and len(names := gpu_names(layouts)) > 1:
        where = ", ".join(
            f"{role} replicas on {replica.deployment.gpu.name}"
            for role, replica in scenario.replicas(simulated).items()
        )
        yield (
            f"the GPUs differ: {where}. --gpus counts {' and '.join(names)} alike, and layouts "
            "are ranked by how they serve, not by what they cost"
        )
    yield from rejection_warnings(traffic, scenario, simulated, runs)
    yield from _fleet_warnings(scenario, simulated, runs)
    if overloaded := [layout.layout for layout in layouts if layout.overloaded]:
        yield (
            f"overloaded: {first_few(overloaded, 8)}. The queue keeps growing, at the peak or to "
            "the end, so those percentiles depend on how long that lasts"
        )
    best = min(layouts, key=merit)
    busy = best.peak_busy
    shares = best.latency_shares
    if shares and shares.transfer > shares.prefill + shares.decode:
        yield f"{best.layout} waits for KV for longer than it computes: check --link and --tier"
    elif best.completed and not best.overloaded and busy < _LEAST_BUSY:
        remedy = "--concurrency" if serving.concurrency else "--speedup"
        remedy = "--sessions" if scenario.settings.replay.sessions else remedy
        yield (
            f"the GPUs are {share(busy)} busy at their peak, so this shows little of how the "
            f"layouts bear load; raise {remedy}"
        )
    for tier in scenario.settings.tiers:
        lost_to_capacity = best.lost_tokens is not None and best.lost_tokens.capacity > 0
        if lost_to_capacity and not best.hit_tokens_by_tier[tier.name]:
            yield f"--tier {tier.name} gets no hits: it is too small, or slower than recomputing"
    if scenario.settings.router == "sticky" and not names_conversations(trace):
        conversations = int(traffic.inferred_conversations.max()) + 1
        if conversations < len(trace):
            yield (
                f"the trace names no conversations, so sticky infers {conversations:,} from the "
                "prefixes that requests share"
            )
        else:
            yield "sticky is the same as least-loaded here: no request continues another"
    if serving.follow_turns and (trace.previous_turn == NONE).all():
        yield "--follow-turns changes nothing: no request of this trace follows another"
    yield from traffic.ttl_warnings(scenario.settings.replay.ttl_s)
    yield from range_warnings(traffic, scenario, simulated, runs)


def shed_warnings(settings: Settings, layouts: list[Layout], runs: list[Outcome]) -> Iterator[str]:
    """For the layout that sheds the most."""
    counts = [int(run.shed.sum()) for run in runs]
    if not (shed := max(counts)):
        return
    cause = "their pool had no replica left"
    if isinstance(settings.router, Plugin):
        cause = f"the router rejected them, or {cause}"
    if settings.serving.concurrency:
        cause += ". A shed request's client sends its next at once, so one refusal can shed many"
    name = layouts[counts.index(shed)].name
    yield f"{name} sheds {counted(shed, 'request')}, which miss the SLO: {cause}"


def _fleet_warnings(
    scenario: Scenario, simulated: list[Layout], runs: list[Outcome]
) -> Iterator[str]:
    settings = scenario.settings
    yield from shed_warnings(settings, simulated, runs)
    for layout, run in zip(simulated, runs, strict=True):
        local = int((run.pool[run.replica[run.completed]] == DECODE_POOL).sum())
        if local and isinstance(settings.router, Plugin):
            yield (
                f"{layout.name} prefills {counted(local, 'request')} on decode replicas, by its "
                f"own rule: {settings.router} is not asked to route those"
            )
    if redirected := max(run.redirected for run in runs):
        yield (
            f"{settings.router} sent {counted(redirected, 'request')} to a replica that was not "
            "active, and the least loaded took them; see `replicas.active`"
        )
    end_s = min(int(max(run.finish.max(), run.arrival.max())) for run in runs) / TICKS_PER_S
    for spec, failure in zip(settings.serving.fail, settings.serving.failures, strict=True):
        if failure.time_s > end_s:
            yield f"--fail {spec} changes nothing: the run ends at {format_seconds(end_s)}"
    tiers = dict.fromkeys(name for layout in simulated for name in scenario.tier_names(layout))
    if tiers and isinstance(policy := settings.caches[0].policy, Plugin):
        yield (
            f"{policy} governs HBM only: in the cluster, the {' and '.join(tiers)} tier evicts "
            "what was written longest ago"
        )


def _transfer_warnings(scenario: Scenario) -> Iterator[str]:
    """What the link's model leaves out between unlike pools."""
    prefill, decode = scenario.deployments.prefill, scenario.deployments.decode
    senders, receivers = (each.gpus // each.sharding.attention_ranks for each in (prefill, decode))
    if senders > receivers:
        yield (
            f"a request's KV leaves over the links of {senders} prefill GPUs, and "
            f"{counted(receivers, 'decode GPU')} must take it as fast. With the same --link at "
            f"that end, a transfer takes {senders / receivers:.3g} times as long as simulated"
        )
    if prefill.kv_bytes_per_token != decode.kv_bytes_per_token:
        yield (
            f"the engine lays out this KV differently on {prefill.gpu.name} and "
            f"{decode.gpu.name}, so it may be unable to send it; converting it is taken as free"
        )


def rejection_warnings(
    traffic: Traffic, scenario: Scenario, layouts: list[Layout], runs: list[Outcome]
) -> Iterator[str]:
    """For the layout that rejects the most."""
    trace = traffic.trace
    counts = [int(run.rejected.sum()) for run in runs]
    if not (rejected := max(counts)):
        return
    context = scenario.colocated.deployment.model.max_context_tokens
    too_long = int((trace.input_tokens + trace.output_tokens > context).sum())
    causes = [f"{too_long:,} exceed the model's context of {context:,} tokens"] if too_long else []
    if too_large := rejected - too_long:
        role = _tightest_pool(traffic, scenario, layouts[counts.index(rejected)], rejected)
        deployment = getattr(scenario.deployments, role)
        owner = "one rank's" if deployment.sharding.attention_dp else "a replica's"
        remedy = "kv_pool" if deployment.options.kv_pool else "tp"
        if deployment is not scenario.deployments.colocated:
            remedy = f"{role}_{remedy}"
        causes.append(f"{too_large:,} can never fit {owner} KV pool (raise {flag(remedy)})")
    why = " and ".join(causes)
    yield f"{rejected:,} of {len(trace):,} requests are rejected and miss the SLO: {why}"


def _tightest_pool(traffic: Traffic, scenario: Scenario, layout: Layout, rejected: int) -> str:
    """The decode pool if it alone would reject as many requests as the layout does."""
    spec, trace = scenario.spec(layout), traffic.trace
    if spec.decode is None:
        return "colocated"
    alone = spec._replace(prefill=spec.decode)
    unfit = never_fits(alone, traffic.block_size, trace.input_tokens, trace.output_tokens)
    return "decode" if unfit.sum() >= rejected else "prefill"


def range_warnings(
    traffic: Traffic, scenario: Scenario, layouts: list[Layout], runs: list[Outcome]
) -> list[str]:
    """Each kind of replica is judged by its own range, and by the largest batch that it ran."""
    lengths = traffic.trace.input_tokens + traffic.trace.output_tokens
    longest = max(int(np.max(lengths, where=run.completed, initial=0)) for run in runs)
    batches: dict[ReplicaModel, int] = {}
    for layout, run in zip(layouts, runs, strict=True):
        for role, replica, _ in scenario.pools(layout):
            decodes = 0 if role == "prefill" else run.largest_batch
            batches[replica] = max(batches.get(replica, 0), decodes)
    return _by_pool(
        scenario.replicas(layouts),
        lambda replica: replica.range_warnings(longest, batches[replica]),
    )
