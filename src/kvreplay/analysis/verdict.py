"""Which layout is better and why, and what a reader must know before trusting the figures."""

import math

import numpy as np

from kvreplay.analysis.cluster import Cluster
from kvreplay.analysis.summary import Serving, Verdict
from kvreplay.analysis.traffic import Traffic
from kvreplay.serving.spec import Outcome
from kvreplay.trace.model import NONE
from kvreplay.units import format_seconds

_LEAST_BUSY = 0.10


def merit(layout: Serving) -> tuple[bool, bool, float, float]:
    """The least is best."""
    p90 = math.inf if layout.e2e_ms.p90 is None else layout.e2e_ms.p90
    return layout.completed == 0, layout.overloaded, -layout.slo_attainment, p90


def verdict(traffic: Traffic, cluster: Cluster, layouts: list[Serving]) -> Verdict:
    trace, serving = traffic.trace, cluster.settings.serving
    cached = traffic.tokens(traffic.ceiling)
    alone = cluster.colocated.alone(trace.input_tokens, cached, trace.output_tokens)
    misses = (alone.ttft_s > serving.slo_ttft_s) | (alone.tpot_s > serving.slo_tpot_s)
    best = min(layouts, key=merit)
    return Verdict(
        layout=best.layout if best.completed else None,
        sentence=_sentence(best, layouts),
        idle_slo_misses=float(misses[traffic.measured].mean()),
        accuracy=cluster.colocated.accuracy_statement(),
    )


def _sentence(best: Serving, layouts: list[Serving]) -> str:
    if best.completed == 0:
        return "No layout completes a request."
    meets = f"{best.slo_attainment:.1%} of requests meet the SLO"
    others = [layout for layout in layouts if layout is not best]
    if not others:
        return f"With {best.layout}, {meets}" + (
            ", and it is overloaded." if best.overloaded else "."
        )
    # The question is colocated or split, so the rival is the best of the other kind.
    other_kind = [layout for layout in others if len(layout.pools) != len(best.pools)]
    rival = min(other_kind or others, key=merit)
    if merit(rival) == merit(best):
        return f"{best.layout} and {rival.layout} tie: {meets}."
    if rival.completed == 0:
        why = f"{rival.layout} rejects every request, and here {meets}"
    elif rival.overloaded and not best.overloaded:
        why = f"it keeps up, whereas {rival.layout} is overloaded, and {meets}"
    elif rival.slo_attainment < best.slo_attainment:
        digits = 1 if best.slo_attainment - rival.slo_attainment >= 0.001 else 3
        why = (
            f"{best.slo_attainment:.{digits}%} of requests meet the SLO, against "
            f"{rival.slo_attainment:.{digits}%} with {rival.layout}"
        )
    else:
        ours, theirs = (format_seconds(merit(layout)[-1] / 1000) for layout in (best, rival))
        why = f"{meets}, as with {rival.layout}, and p90 end to end is {ours} against {theirs}"
    caveat = ", though every layout is overloaded" if best.overloaded else ""
    return f"{best.layout} is better: {why}{caveat}."


def serving_warnings(
    traffic: Traffic, cluster: Cluster, layouts: list[Serving], runs: list[Outcome]
) -> list[str]:
    trace, serving = traffic.trace, cluster.settings.serving
    found = []
    if rejected := max(int((run.finish < 0).sum()) for run in runs):
        model = cluster.colocated.deployment.model
        too_long = int((trace.input_tokens + trace.output_tokens > model.max_context_tokens).sum())
        causes = [
            f"{too_long:,} pass the model's context of {model.max_context_tokens:,} tokens",
            f"{rejected - too_long:,} can never fit a replica's KV pool (raise --tp)",
        ]
        why = " and ".join(cause for cause in causes if not cause.startswith("0 "))
        found.append(
            f"{rejected:,} of {len(trace):,} requests are rejected and miss the SLO: {why}"
        )
    if overloaded := [layout.layout for layout in layouts if layout.overloaded]:
        names = ", ".join(overloaded[:8]) + ", ..." * (len(overloaded) > 8)
        found.append(
            f"overloaded: {names}. The queue keeps growing, so those percentiles depend on the "
            "trace's length"
        )
    best = min(layouts, key=merit)
    busy = sum(pool.busy * pool.gpus for pool in best.pools) / best.gpus
    if best.completed and busy < _LEAST_BUSY:
        remedy = "--concurrency" if serving.concurrency else "--speedup"
        found.append(
            f"the GPUs are {busy:.1%} busy, so this shows little of how the layouts bear load; "
            f"raise {remedy}"
        )
    if serving.follow_turns and (trace.previous_turn == NONE).all():
        found.append("--follow-turns changes nothing: no request of this trace follows another")
    served = runs[0].finish >= 0
    longest = int(np.max(trace.input_tokens + trace.output_tokens, where=served, initial=0))
    return found + cluster.colocated.range_warnings(longest, max(r.largest_batch for r in runs))
