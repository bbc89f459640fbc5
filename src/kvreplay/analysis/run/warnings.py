"""What a reader must know before trusting a run's figures."""

import re
from collections.abc import Iterator

import numpy as np

from kvreplay.analysis.summary import CacheHits, Serving, merit
from kvreplay.formatting import first_few, share
from kvreplay.options import flag
from kvreplay.scenario.layouts import Layout
from kvreplay.scenario.options import ServingOptions
from kvreplay.scenario.pools import ep_warnings
from kvreplay.scenario.replica import ReplicaModel
from kvreplay.scenario.scenario import Scenario
from kvreplay.scenario.traffic import Traffic
from kvreplay.serving.spec import Outcome
from kvreplay.trace.model import NONE
from kvreplay.trace.tree.sharing import names_conversations

_LEAST_BUSY = 0.10
_PD_OPTIONS = ("prefill_tp", "decode_tp", "link", "overlap_transfer")
_CLUSTER_OPTIONS = ("tier", "router", "queue", "concurrency", "follow_turns")
_LIKE_BITS = re.compile(r"[^:]*[KMGT]b/s")


def option_warnings(serving: ServingOptions, layouts: list[Layout]) -> Iterator[str]:
    """Options that these layouts have no use for, or that may not mean what was meant."""
    needs = {
        "a simulated layout": (_CLUSTER_OPTIONS, bool(layouts)),
        "a PD layout": (_PD_OPTIONS, any(layout.decode for layout in layouts)),
        "a conditional layout": (["conditional_tokens"], any(la.conditional for la in layouts)),
    }
    given, defaults = serving.to_dict(), ServingOptions().to_dict()
    for need, (names, is_there) in needs.items():
        unused = [flag(name) for name in names if given[name] != defaults[name]]
        if unused and not is_there:
            yield f"without {need} there is no effect from {', '.join(unused)}"
    yield from bandwidth_warnings(serving)


def bandwidth_warnings(serving: ServingOptions) -> Iterator[str]:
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


def serving_warnings(
    traffic: Traffic, scenario: Scenario, layouts: list[Serving], runs: list[Outcome]
) -> Iterator[str]:
    trace, serving = traffic.trace, scenario.settings.serving
    if any(len(layout.pools) > 1 for layout in layouts):
        yield from ep_warnings(scenario.deployments)
        colocated, *pools = scenario.deployments
        yield from dict.fromkeys(
            w for each in pools if each is not colocated for w in each.pool_warnings
        )
    lengths = trace.input_tokens + trace.output_tokens
    if rejected := max(int((~run.completed).sum()) for run in runs):
        context = scenario.colocated.deployment.model.max_context_tokens
        too_long = int((lengths > context).sum())
        remedy = "--kv-pool" if scenario.settings.hardware.kv_pool else "--tp"
        owner = "one rank's" if scenario.settings.hardware.attention_dp else "a replica's"
        causes = [
            (too_long, f"exceed the model's context of {context:,} tokens"),
            (rejected - too_long, f"can never fit {owner} KV pool (raise {remedy})"),
        ]
        why = " and ".join(f"{count:,} {cause}" for count, cause in causes if count)
        yield f"{rejected:,} of {len(trace):,} requests are rejected and miss the SLO: {why}"
    if overloaded := [layout.layout for layout in layouts if layout.overloaded]:
        names = first_few(overloaded, 8)
        yield (
            f"overloaded: {names}. The queue keeps growing, so those percentiles depend on the "
            "trace's length"
        )
    best = min(layouts, key=merit)
    busy = best.busy
    shares = best.latency_shares
    if shares and shares.transfer > shares.prefill + shares.decode:
        yield f"{best.layout} waits for KV for longer than it computes: check --link and --tier"
    elif best.completed and not best.overloaded and busy < _LEAST_BUSY:
        remedy = "--concurrency" if serving.concurrency else "--speedup"
        yield (
            f"the GPUs are {share(busy)} busy, so this shows little of how the layouts bear load; "
            f"raise {remedy}"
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
    longest = int(np.max(lengths, where=runs[0].completed, initial=0))
    yield from scenario.colocated.range_warnings(longest, max(run.largest_batch for run in runs))
