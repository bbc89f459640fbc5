"""Which layout is better and why."""

import numpy as np

from kvreplay.config.slo import Slo
from kvreplay.evaluate.idle import IdleReplicas
from kvreplay.evaluate.margin import is_too_close
from kvreplay.evaluate.summary import Serving, Verdict, gpu_names, merit
from kvreplay.experiment.command import ALWAYS_NAMED, command_line, worth_naming
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.options import CHANGE_THE_FLEET, MOST_GPUS, RUN_OPTIONS
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.target import Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.spec import Outcome
from kvreplay.words.formatting import format_seconds, latency, share

_NARROW = 0.005  # of the requests
_MORE_GPUS = 16  # times those of an overloaded run, for its plan to look within


def verdict(
    traffic: Traffic,
    scenario: Scenario,
    figures: list[Serving],
    outcomes: dict[str, Outcome],
    sources: list[str],
) -> Verdict:
    idle, experiment = IdleReplicas(traffic), scenario.experiment
    layouts = experiment.layouts
    one_of_each_kind = {(layout.decode > 0, layout.conditional): layout for layout in layouts}
    misses = np.logical_and.reduce(
        [idle.misses(scenario, each).any for each in one_of_each_kind.values()]
    )
    best, reuse = min(figures, key=merit), traffic.reuses_prefixes
    rival, too_close = _rival(best, figures), False
    sentence = _sentence(best, rival, experiment.target)
    if rival and best.completed and not best.overloaded and not experiment.cost_plugin:
        pair = [layout for layout in layouts if layout.name in (best.layout, rival.layout)]
        margin = scenario.margin(pair, reuse)
        runs = ((each, outcomes[each.layout]) for each in (best, rival))
        if too_close := is_too_close(traffic, experiment.target, margin, *runs):
            sentence += " The lead is within the cost model's error, so it is too close to call."
    return Verdict(
        layout=best.layout if best.completed else None,
        sentence=sentence,
        idle_slo_misses=float(misses[traffic.measured].mean()),
        accuracy=scenario.accuracy_statement(layouts, reuse),
        too_close=too_close,
        plan_command=_plan_command(experiment, sources) if best.overloaded else None,
    )


def _plan_command(experiment: Experiment, sources: list[str]) -> str:
    given = dict(experiment.options)
    deployments, tiers = (
        (p.deployment for p in experiment.pools),
        (t.name for t in experiment.tiers),
    )
    given["price"] = experiment.prices.pairs_for(deployments, tiers)
    given |= {"gpus": min(_MORE_GPUS * given["gpus"], MOST_GPUS), "cache": given["cache"][:1]}
    kept = {name: v for name, v in given.items() if name not in ("layout", *CHANGE_THE_FLEET)}
    return command_line("plan", sources, worth_naming(kept, *RUN_OPTIONS, always=ALWAYS_NAMED))


def _rival(best: Serving, layouts: list[Serving]) -> Serving | None:
    """The question is colocated or split, so it is the best of the other kind."""
    others = [layout for layout in layouts if layout is not best]
    other_kind = [layout for layout in others if len(layout.pools) != len(best.pools)]
    return min(other_kind or others, key=merit, default=None)


def _sentence(best: Serving, rival: Serving | None, target: Target) -> str:
    if best.completed == 0:
        return "No layout completes a request."
    meets = f"{share(best.slo_attainment)} of requests meet the SLO"
    if best.overloaded:
        which = f"every layout is overloaded, and with {best.layout}, the best,"
        return (
            "These GPUs cannot carry the trace: "
            f"{which if rival else f'{best.layout} is overloaded, and'} {meets}. "
            "`kvreplay plan` finds how many can."
        )
    if rival is None:
        return f"With {best.layout}, {meets}."
    if merit(rival) == merit(best):
        return f"{best.layout} and {rival.layout} tie: {meets}.{_other_gpus(best, rival)}"
    requests = best.requests
    margin = round((best.slo_attainment - rival.slo_attainment) * requests)
    opening = f"{best.layout} is better:"
    if rival.completed == 0:
        why = (
            f"{rival.layout} {'sheds' if rival.shed else 'rejects'} every request, and here {meets}"
        )
    elif rival.overloaded:
        why = f"{rival.layout} is overloaded, and here {meets}"
    elif target.groups:
        why = _at_worst(best, rival, target)
    elif margin > _NARROW * requests:
        why = f"{meets}, against {share(rival.slo_attainment)} with {rival.layout}"
        why += _gap(best, rival, target.slo)
    elif margin > 0:
        opening = f"{best.layout} is better, if only just:"
        why = f"{meets}, {margin:,} more of {requests:,} than with {rival.layout}"
    else:
        why = f"{meets}, {_as_fast(best, rival)}"
    other_gpus = _other_gpus(best, rival)
    if best.gpus != rival.gpus and not other_gpus:
        why += f", on {best.gpus} GPUs against {rival.gpus}"
    return f"{opening} {why}.{other_gpus}"


def _at_worst(best: Serving, rival: Serving, target: Target) -> str:
    meets = f"in its worst {target.groups}, {share(best.judged_attainment)} meet the SLO"
    if best.judged_attainment == rival.judged_attainment:
        return f"{meets}, {_as_fast(best, rival)}"
    return f"{meets}, against {share(rival.judged_attainment)} with {rival.layout}"


def _as_fast(best: Serving, rival: Serving) -> str:
    ours, theirs = (latency(layout.e2e_ms.p90) for layout in (best, rival))
    return f"as with {rival.layout}, and p90 end to end is {ours} against {theirs}"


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
