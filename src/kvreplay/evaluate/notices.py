"""What a reader must know before trusting a run's figures."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from msgspec import structs

from kvreplay.cost.deployment import Deployment
from kvreplay.evaluate.summary import Serving, gpu_names, merit
from kvreplay.experiment.command import worth_naming
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.options import RUN_OPTIONS, PoolOptions
from kvreplay.experiment.pools import ep_notices
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.traffic import Traffic
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.events import DECODE_POOL
from kvreplay.serving.replica.footprint import never_fits
from kvreplay.serving.spec import Outcome
from kvreplay.trace.tree.sharing import names_conversations
from kvreplay.words.formatting import first_few, flag
from kvreplay.words.notices import Notice, notice

_LEAST_BUSY = 0.10
_PD_OPTIONS = (*PoolOptions.__struct_fields__, "link", "overlap_transfer")
_CLUSTER_OPTIONS = (
    *("tier", "router", "queue", "concurrency", "follow_turns", "class_by", "class_"),
    *("router_delay", "fail", "autoscale", "window", "price"),
)


def option_notices(experiment: Experiment) -> Iterator[Notice]:
    """Warn of options that none of the experiment's layouts uses."""
    layouts, is_sglang = experiment.layouts, experiment.engine.scheduler == "sglang"
    needs = {
        "a simulated layout": (_CLUSTER_OPTIONS, bool(layouts)),
        "a simulated layout or --sessions": (["max_think"], layouts or experiment.load.sessions),
        "a PD layout": (_PD_OPTIONS, any(layout.decode for layout in layouts)),
        "--scheduler sglang": (["scheduler_recv_interval"], bool(layouts) and is_sglang),
        "a conditional layout": (["conditional_tokens"], any(la.conditional for la in layouts)),
    }
    given = worth_naming(experiment.options, *RUN_OPTIONS)
    if isinstance(experiment.router, Plugin) or experiment.is_driven:  # it may move KV
        given.pop("link", None)
    for need, (names, is_there) in needs.items():
        if (unused := [flag(name) for name in names if name in given]) and not is_there:
            yield notice("options_unused", need=need, flags=", ".join(unused))


def replica_notices(scenario: Scenario, *layouts: Layout) -> list[Notice]:
    """The notices of every kind of replica that a figure comes from."""
    replicas = scenario.replicas(*layouts) or {"colocated": scenario.first}
    return _by_pool({role: replica.notices() for role, replica in replicas.items()})


def _by_pool(by_role: Mapping[str, Iterable[Notice]]) -> list[Notice]:
    """Merge equal notices. One names its PD pool unless it holds for colocated or all pools."""
    roles: dict[Notice, list[str]] = {}
    for role, notices in by_role.items():
        for each in notices:
            roles.setdefault(each, []).append(role)
    return [
        structs.replace(each, pool=role)
        for each, holders in roles.items()
        for role in ([""] if "colocated" in holders or len(holders) == len(by_role) else holders)
    ]


def serving_notices(
    traffic: Traffic, scenario: Scenario, runs: Mapping[Layout, Outcome], figures: list[Serving]
) -> Iterator[Notice]:
    trace, experiment = traffic.trace, scenario.experiment
    if split := next((layout for layout in runs if layout.decode), None):
        yield from ep_notices(experiment)
        yield from _transfer_notices(*(pool.deployment for pool in experiment.pools_of(split)))
        if traffic.prompts.with_reply is not None:
            yield notice("pd_recomputes_replies")
    if len(figures) > 1 and len(names := gpu_names(figures)) > 1:
        pools = experiment.pools_of(*runs)
        where = ", ".join(f"{pool.name} replicas on {pool.deployment.gpu.name}" for pool in pools)
        yield notice("gpus_differ", where=where, names=" and ".join(names))
    yield from unserved_notices(traffic, scenario, runs)
    yield from _fleet_notices(scenario, runs)
    behind = [layout.name for layout, run in runs.items() if run.falls_behind]
    if overloaded := [e.layout for e in figures if e.overloaded and e.layout not in behind]:
        yield notice("overloaded", layouts=first_few(overloaded, 8))
    if behind:
        yield notice("behind_the_log", layouts=first_few(behind, 8))
    best = min(figures, key=merit)
    shares = best.latency_shares
    if shares and shares.transfer > shares.prefill + shares.decode:
        yield notice("transfer_dominates", layout=best.layout)
    elif best.completed and not (best.overloaded or best.max_load) and best.peak_busy < _LEAST_BUSY:
        load = experiment.load
        option = "growth" if traffic.clients_wait else "speedup"
        option = "sessions" if load.sessions else "concurrency" if load.clients else option
        yield notice("nearly_idle", busy=best.peak_busy, option=option)
    for tier in experiment.tiers:
        lost_to_capacity = best.lost_tokens is not None and best.lost_tokens.capacity > 0
        if lost_to_capacity and not best.hit_tokens_by_tier[tier.name]:
            yield notice("tier_has_no_hits", tier=tier.name)
    if experiment.router == "sticky" and not names_conversations(trace):
        count = int(traffic.inferred_conversations.max()) + 1
        if count < len(trace):
            yield notice("sticky_infers", count=count)
        else:
            yield notice("sticky_unused")
    for option in ("follow_turns", "max_think"):
        if experiment.options[option] and traffic.agents is None:
            yield notice("follow_turns_unused", option=option)
    count, clients = int(trace.conversation.max()) + 1, traffic.load.clients or 0
    if traffic.clients_wait and count < clients:
        yield notice("clients_idle", count=count, clients=clients)
    yield from range_notices(traffic, scenario, runs)


def _fleet_notices(scenario: Scenario, runs: Mapping[Layout, Outcome]) -> Iterator[Notice]:
    experiment, router = scenario.experiment, str(scenario.experiment.router)
    for layout, run in runs.items() if isinstance(experiment.router, Plugin) else ():
        if local := int((run.pool[run.replica[run.completed]] == DECODE_POOL).sum()):
            yield notice("local_prefills", layout=layout.name, count=local, router=router)
    if redirected := max(run.redirected for run in runs.values()):
        yield notice("sent_to_inactive", router=router, count=redirected)
    last_ticks = (int(max(run.finish.max(), run.arrival.max())) for run in runs.values())
    end_s = min(last_ticks) / TICKS_PER_S
    for spec, failure in zip(experiment.options["fail"], experiment.failures, strict=True):
        if failure.time_s > end_s:
            yield notice("failure_after_end", failure=spec, end_s=end_s)


def _transfer_notices(prefill: Deployment, decode: Deployment) -> Iterator[Notice]:
    """What the link's model leaves out between unlike pools."""
    if prefill.kv_bytes_per_token != decode.kv_bytes_per_token:
        yield notice("kv_layouts_differ", prefill=prefill.gpu.name, decode=decode.gpu.name)


def unserved_notices(
    traffic: Traffic, scenario: Scenario, runs: Mapping[Layout, Outcome]
) -> Iterator[Notice]:
    """Warn of the layouts that reject and shed the most requests, and of aborted requests."""
    layout = max(runs, key=lambda each: runs[each].rejected.sum())
    if count := int(runs[layout].rejected.sum()):
        why = " and ".join(_why_rejected(traffic, scenario, layout, runs[layout]))
        yield notice("rejected", count=count, requests=int(runs[layout].sent.sum()), why=why)
    layout = max(runs, key=lambda each: runs[each].shed.sum())
    if count := int(runs[layout].shed.sum()):
        why = "their pool had no replica left"
        if isinstance(scenario.experiment.router, Plugin):
            why = f"the router rejected them, or {why}"
        if traffic.load.clients:
            why += ". A shed request's client sends its next at once, so one refusal can shed many"
        yield notice("shed", layout=layout.name, count=count, why=why)
    if count := max(int(run.aborted.sum()) for run in runs.values()):
        yield notice("aborted", count=count)


def _why_rejected(
    traffic: Traffic, scenario: Scenario, layout: Layout, run: Outcome
) -> Iterator[str]:
    trace, pools, spec = traffic.trace, scenario.experiment.pools_of(layout), scenario.spec(layout)
    context = pools[0].deployment.model.max_context_tokens
    count, prompt, output = int(run.rejected.sum()), trace.input_tokens, trace.output_tokens
    is_too_long, first = prompt + output > context, pools[0].deployment
    if too_long := int(is_too_long[run.rejected].sum()):
        limit = "--max-model-len" if first.options.max_model_len else "the model's context"
        yield f"{too_long:,} exceed {limit} of {context:,} tokens"
    if not spec.pools[0].chunks_prefills:
        step, remedy = first.rank_batch_tokens, flag("max_batch_tokens", first.pool)
        if unchunked := int(((prompt > step) & ~is_too_long)[run.rejected].sum()):
            too_long += unchunked
            yield (
                f"{unchunked:,} have prompts above a step's {step:,} tokens, which "
                f"{first.options.engine} does not chunk (raise {remedy})"
            )
    if too_large := count - too_long:
        # The decode pool is named if it alone would reject as many requests as the layout does.
        alone = spec._replace(pools=spec.pools[-1:] * len(pools))
        unfit = never_fits(alone, traffic.block_size, prompt, output)[run.rejected]
        deployment = (pool := pools[-1 if unfit.sum() >= count else 0]).deployment
        owner = "one rank's" if deployment.sharding.attention_dp else "a replica's"
        remedy = flag("kv_pool" if deployment.kv_pool else "tp", deployment.pool and pool.name)
        yield f"{too_large:,} can never fit {owner} KV pool (raise {remedy})"


def range_notices(
    traffic: Traffic, scenario: Scenario, runs: Mapping[Layout, Outcome]
) -> list[Notice]:
    """Each kind of replica is judged by its own range, and by the largest batch that it ran."""
    if scenario.experiment.cost_plugin:
        return []
    lengths = traffic.trace.input_tokens + traffic.trace.output_tokens
    longest = max(int(np.max(lengths, where=run.completed, initial=0)) for run in runs.values())
    batches: dict[ReplicaModel, int] = {}
    for layout, run in runs.items():
        for role, replica in scenario.replicas(layout).items():
            decodes = 0 if role == "prefill" else run.largest_batch
            batches[replica] = max(batches.get(replica, 0), decodes)
    replicas = scenario.replicas(*runs).items()
    found = _by_pool({role: r.cost.accuracy.notices(longest, batches[r]) for role, r in replicas})
    if traffic.trace.picture_tokens is None or not traffic.trace.picture_tokens.any():
        return found
    if traffic.load.encoder:
        return [*found, notice("pictures_not_validated")]
    return [*found, notice("no_vision_encoder", model=scenario.first.deployment.model.name)]
