"""Which layout is better and why."""

import math

import numpy as np

from kvreplay.analysis.cluster import Cluster
from kvreplay.analysis.options import ServingOptions
from kvreplay.analysis.summary import Serving, Verdict
from kvreplay.analysis.traffic import Traffic
from kvreplay.serving.spec import Outcome
from kvreplay.units import format_seconds

_NARROW = 0.005  # of the requests


def merit(layout: Serving) -> tuple[bool, bool, float, float]:
    """The least is best."""
    p90 = math.inf if layout.e2e_ms.p90 is None else layout.e2e_ms.p90
    return layout.completed == 0, layout.overloaded, -layout.slo_attainment, p90


def verdict(
    traffic: Traffic, cluster: Cluster, layouts: list[Serving], runs: list[Outcome]
) -> Verdict:
    trace, serving = traffic.trace, cluster.settings.serving
    cached = traffic.tokens(traffic.ceiling)
    alone = cluster.colocated.alone(trace.input_tokens, cached, trace.output_tokens)
    misses = (alone.ttft_s > serving.slo_ttft_s) | (alone.tpot_s > serving.slo_tpot_s)
    misses |= np.logical_and.reduce([run.finish < 0 for run in runs])
    best = min(layouts, key=merit)
    return Verdict(
        layout=best.layout if best.completed else None,
        sentence=_sentence(best, layouts, serving),
        idle_slo_misses=float(misses[traffic.measured].mean()),
        accuracy=cluster.colocated.accuracy_statement(),
    )


def _sentence(best: Serving, layouts: list[Serving], slo: ServingOptions) -> str:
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
    requests = best.completed + best.rejected
    margin = round((best.slo_attainment - rival.slo_attainment) * requests)
    if rival.completed == 0:
        why = f"{rival.layout} rejects every request, and here {meets}"
    elif rival.overloaded and not best.overloaded:
        why = f"{rival.layout} is overloaded, and here {meets}"
    elif margin > _NARROW * requests:
        why = f"{meets}, against {rival.slo_attainment:.1%} with {rival.layout}"
        why += _gap(best, rival, slo)
    elif margin > 0:
        why = f"only just: {meets}, {margin:,} more of {requests:,} than with {rival.layout}"
    else:
        ours, theirs = (format_seconds(merit(layout)[-1] / 1000) for layout in (best, rival))
        why = f"{meets}, as with {rival.layout}, and p90 end to end is {ours} against {theirs}"
    if best.gpus != rival.gpus:
        why += f", on {best.gpus} GPUs against {rival.gpus}"
    caveat = ", though every layout is overloaded" if best.overloaded else ""
    return f"{best.layout} is better{', if' if why.startswith('only') else ':'} {why}{caveat}."


def _gap(best: Serving, rival: Serving, slo: ServingOptions) -> str:
    """Of the tails in which the rival is over its limit, the one where it is furthest behind."""
    limits_ms = {"TTFT": 1000 * slo.slo_ttft_s, "TPOT": 1000 * slo.slo_tpot_s}
    tails = {"TTFT": (best.ttft_ms, rival.ttft_ms), "TPOT": (best.tpot_ms, rival.tpot_ms)}
    gaps = []
    for name, spreads in tails.items():
        for percentile in ("p90", "p99"):
            ours, theirs = (getattr(spread, percentile) for spread in spreads)
            if ours and theirs and theirs > max(ours, limits_ms[name]):
                gaps.append((theirs / ours, f"{name} {percentile}", ours, theirs))
    if not gaps:
        return ""
    _, name, ours, theirs = max(gaps)
    return (
        f", whose {name} is {format_seconds(theirs / 1000)} against {format_seconds(ours / 1000)}"
    )
