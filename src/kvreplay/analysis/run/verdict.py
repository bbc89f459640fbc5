"""Which layout is better and why."""

import numpy as np

from kvreplay.analysis.run.idle import IdleReplicas
from kvreplay.analysis.summary import Serving, Verdict, gpu_names, merit
from kvreplay.formatting import format_seconds, share
from kvreplay.scenario.layouts import Layout
from kvreplay.scenario.scenario import Scenario
from kvreplay.scenario.traffic import Traffic
from kvreplay.serving.slo import Slo

_NARROW = 0.005  # of the requests


def verdict(
    traffic: Traffic, scenario: Scenario, layouts: list[Layout], figures: list[Serving]
) -> Verdict:
    idle = IdleReplicas(traffic, scenario)
    one_of_each_kind = {(layout.decode > 0, layout.conditional): layout for layout in layouts}
    misses = np.logical_and.reduce([idle.misses(each).any for each in one_of_each_kind.values()])
    best = min(figures, key=merit)
    return Verdict(
        layout=best.layout if best.completed else None,
        sentence=_sentence(best, figures, scenario.settings.serving.slo),
        idle_slo_misses=float(misses[traffic.measured].mean()),
        accuracy=scenario.accuracy_statement(layouts),
    )


def _sentence(best: Serving, layouts: list[Serving], slo: Slo) -> str:
    if best.completed == 0:
        return "No layout completes a request."
    meets = f"{share(best.slo_attainment)} of requests meet the SLO"
    others = [layout for layout in layouts if layout is not best]
    if not others:
        return f"With {best.layout}, {meets}" + (
            ", and it is overloaded." if best.overloaded else "."
        )
    # The question is colocated or split, so the rival is the best of the other kind.
    other_kind = [layout for layout in others if len(layout.pools) != len(best.pools)]
    rival = min(other_kind or others, key=merit)
    if merit(rival) == merit(best):
        return f"{best.layout} and {rival.layout} tie: {meets}.{_other_gpus(best, rival)}"
    requests = best.completed + best.rejected
    margin = round((best.slo_attainment - rival.slo_attainment) * requests)
    if rival.completed == 0:
        why = f"{rival.layout} rejects every request, and here {meets}"
    elif rival.overloaded and not best.overloaded:
        why = f"{rival.layout} is overloaded, and here {meets}"
    elif margin > _NARROW * requests:
        why = f"{meets}, against {share(rival.slo_attainment)} with {rival.layout}"
        why += _gap(best, rival, slo)
    elif margin > 0:
        why = f"only just: {meets}, {margin:,} more of {requests:,} than with {rival.layout}"
    else:
        ours, theirs = (format_seconds(merit(layout)[-1] / 1000) for layout in (best, rival))
        why = f"{meets}, as with {rival.layout}, and p90 end to end is {ours} against {theirs}"
    other_gpus = _other_gpus(best, rival)
    if best.gpus != rival.gpus and not other_gpus:
        why += f", on {best.gpus} GPUs against {rival.gpus}"
    caveat = ", though every layout is overloaded" if best.overloaded else ""
    joint = ", if" if why.startswith("only") else ":"
    return f"{best.layout} is better{joint} {why}{caveat}.{other_gpus}"


def _other_gpus(best: Serving, rival: Serving) -> str:
    ours, theirs = best.describe_gpus(), rival.describe_gpus()
    if len(gpu_names([best, rival])) == 1 or ours == theirs:
        return ""
    return f" The GPUs differ: {best.layout} has {ours}, and {rival.layout} has {theirs}."


def _gap(best: Serving, rival: Serving, slo: Slo) -> str:
    """Of the tails in which the rival is over its limit, the one where it is furthest behind."""
    limits_ms = {"TTFT": 1000 * slo.ttft_s, "TPOT": 1000 * slo.tpot_s}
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
