"""Which layout is better and why."""

import math

import numpy as np
from msgspec import structs

from kvreplay.config.slo import Slo
from kvreplay.evaluate.advice import Advice
from kvreplay.evaluate.idle import IdleReplicas
from kvreplay.evaluate.margin import is_too_close
from kvreplay.evaluate.stretch import TO_NARROW
from kvreplay.evaluate.summary import Serving, Verdict, gpu_names, merit
from kvreplay.experiment.command import ALWAYS_NAMED, command_line, worth_naming
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.options import CHANGE_THE_FLEET, MOST_GPUS, RUN_OPTIONS
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.target import Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.spec import Outcome
from kvreplay.words.formatting import amount, format_seconds, latency, price, share

_NARROW = 0.005  # of the requests
_FEWEST_TO_SIZE = 100  # requests
_MORE_GPUS = 16  # times those of an overloaded run, for its plan to look within


def ranked(traffic: Traffic, scenario: Scenario, figures: list[Serving]) -> list[Serving]:
    """Rank by meeting the target, then by load carried. Colocated leads if it is as good."""
    target = scenario.experiment.target

    def place(layout: Serving) -> tuple[object, ...]:
        meets = target.meets(layout.score)
        return not meets, -_worth(layout) if meets or layout.max_load else 0.0, *merit(layout)

    order = sorted(figures, key=place)
    colocated = [each for each in order[1:] if len(each.pools) == 1]
    if colocated and _either_will_do(traffic, scenario, order[0], colocated[0]):
        order.sort(key=lambda each: each is not colocated[0])
    ranks = {each.layout: rank for rank, each in enumerate(order)}
    return [structs.replace(each, rank=ranks[each.layout]) for each in figures]


def _worth(layout: Serving) -> float:
    """The tokens that money buys at its most load or, without prices, that load. 0 if unknown."""
    return 1 / cost if (cost := layout.price_per_million_tokens) else layout.max_load or 0.0


def _either_will_do(traffic: Traffic, scenario: Scenario, one: Serving, other: Serving) -> bool:
    meets = scenario.experiment.target.meets
    return meets(one.score) and meets(other.score) and _carry_alike(traffic, scenario, one, other)


def _carry_alike(traffic: Traffic, scenario: Scenario, one: Serving, other: Serving) -> bool:
    """Whether the two carry the same load, to within the cost model's error."""
    less, more = sorted(map(_worth, (one, other)))
    margin = scenario.margin(_layouts_of(scenario, one, other), traffic.reuses_prefixes)
    # Either phase may be the one that limits the load.
    error = 0 if scenario.experiment.cost_plugin else max(margin.ttft, margin.tpot)
    return 0 < more <= less * (1 + error)


def _layouts_of(scenario: Scenario, one: Serving, other: Serving) -> list[Layout]:
    return [each for each in scenario.experiment.layouts if each.name in (one.layout, other.layout)]


def verdict(
    traffic: Traffic,
    scenario: Scenario,
    figures: list[Serving],
    outcomes: dict[str, Outcome],
    sources: list[str],
    advice: Advice | None,
) -> Verdict:
    """Say which layout is better. `figures` must come from `ranked`."""
    idle, experiment = IdleReplicas(traffic), scenario.experiment
    layouts = experiment.layouts
    one_of_each_kind = {layout.kind: layout for layout in layouts}
    misses = np.logical_and.reduce(
        [idle.misses(scenario, each).any for each in one_of_each_kind.values()]
    )
    best, reuse = min(figures, key=merit), traffic.reuses_prefixes
    rival, too_close = _rival(best, figures), False
    target, blames_router = experiment.target, advice is not None and advice.is_to_blame
    sentence, idle_misses = _sentence(best, rival, target), float(misses[traffic.measured].mean())
    all_overloaded = best.overloaded and (rival is None or rival.overloaded)
    falls_short = bool(best.completed) and not (all_overloaded or target.meets(best.score))
    if advice and blames_router:
        sentence = _blame(advice, target)
    elif rival and _worth(rival) and target.meets(best.score) and target.meets(rival.score):
        too_close = _either_will_do(traffic, scenario, best, rival)
        sentence = _by_load(best, rival, too_close)
    elif rival and best.completed and not all_overloaded:
        if falls_short and rival.max_load and _worth(best) > _worth(rival):
            sentence = _by_load(best, rival, False)
            too_close = _carry_alike(traffic, scenario, best, rival)
        elif not experiment.cost_plugin:
            pair = _layouts_of(scenario, best, rival)
            runs = ((each, outcomes[each.layout]) for each in (best, rival))
            too_close = is_too_close(traffic, target, scenario.margin(pair, reuse), *runs)
        if too_close:
            sentence += " The lead is within the cost model's error."
        if falls_short:
            sentence = f"No layout meets the target. {sentence}"
    if not blames_router:
        sentence += _size(best, target, idle_misses)
    needs_more_gpus = best.overloaded and not blames_router
    return Verdict(
        layout=best.layout if best.completed else None,
        sentence=sentence,
        idle_slo_misses=idle_misses,
        accuracy=scenario.accuracy_statement(layouts, reuse),
        too_close=too_close,
        plan_command=_plan_command(experiment, sources, best) if needs_more_gpus else None,
    )


def _by_load(best: Serving, rival: Serving, is_close: bool) -> str:
    ours, theirs = (
        f"{'at least ' * e.max_load_is_least}{amount(e.max_load)}" for e in (best, rival)
    )
    why = f"it carries {ours} times this load within the SLO, against {theirs} for {rival.layout}"
    if best.price_per_million_tokens:
        ours, theirs = (price(each.price_per_million_tokens) for each in (best, rival))
        load = "at full load" if best.max_load else "as run,"
        why = f"{load} a million tokens cost {ours}, against {theirs} with {rival.layout}"
    why, other_gpus = why + _fewer_or_more_gpus(best, rival), _other_gpus(best, rival)
    if not is_close:
        return f"{best.layout} is better: {why}.{other_gpus}"
    simpler = ", the simpler" if len(best.pools) < len(rival.pools) else ""
    return (
        f"Either will do, so take {best.layout}{simpler}: {why}. That is within the cost model's "
        f"error.{other_gpus}"
    )


def _blame(advice: Advice, target: Target) -> str:
    own, other = advice.own, advice.rival
    if own.overloaded:
        fault, where = "The router overloads these GPUs", ""
        ours, theirs = own.slo_attainment, other.slo_attainment
    else:
        fault = "The router misses the target, and not the GPUs"
        where = f" in the worst {target.groups}" if target.groups else ""
        ours, theirs = own.judged_attainment, other.judged_attainment
    return (
        f"{fault}: with {own.router}, {share(ours)} of requests{where} meet the SLO under "
        f"{own.layout}, but with --router {other.router} {share(theirs)} do{advice.scope}."
    )


def _size(best: Serving, target: Target, idle_misses: float) -> str:
    """A sentence on the cluster's size. It takes capacity to grow with GPUs; `plan` checks."""
    if best.completed and idle_misses > target.allowed_missed:
        return (
            f" More replicas cannot meet the target: {share(idle_misses)} of requests miss the SLO "
            "even on an idle one. `kvreplay plan` tries larger replicas."
        )
    if not (load := best.max_load) or best.requests < _FEWEST_TO_SIZE:
        return ""
    return _size_at(load, best.max_load_is_least) + _load_range(best)


def _load_range(best: Serving) -> str:
    if best.max_load_range is None:
        return ""
    low, high = (amount(float(f"{end:.2g}")) for end in best.max_load_range)
    ends = f"from {low} to {high}" if best.max_load_range[0] else f"at most {high}"
    return (
        f" Allowing for the cost model's measured error, it carries {ends} times this load. "
        f"{TO_NARROW}"
    )


def _size_at(load: float, is_least: bool) -> str:
    times = amount(float(f"{max(load, 1 / load):.2g}"))
    if times == "1":
        return f" The cluster is {'just large enough' if load >= 1 else 'a little too small'}."
    if load >= 1:
        about = "at least" if is_least else "about"
        return f" The cluster is {about} {times} times as large as the traffic needs."
    return f" The traffic needs about {times} times the GPUs."


def _plan_command(experiment: Experiment, sources: list[str], best: Serving) -> str:
    given = dict(experiment.options)
    more = math.ceil(2 / best.max_load) if best.max_load else _MORE_GPUS
    given["price"] = experiment.prices_in_use
    given |= {"gpus": min(more * given["gpus"], MOST_GPUS), "cache": given["cache"][:1]}
    kept = {name: v for name, v in given.items() if name not in ("layout", *CHANGE_THE_FLEET)}
    return command_line("plan", sources, worth_naming(kept, *RUN_OPTIONS, always=ALWAYS_NAMED))


def _rival(best: Serving, layouts: list[Serving]) -> Serving | None:
    """The best layout of the other kind, as the question is colocated or split."""
    others = [layout for layout in layouts if layout is not best]
    other_kind = [layout for layout in others if len(layout.pools) != len(best.pools)]
    return min(other_kind or others, key=merit, default=None)


def _sentence(best: Serving, rival: Serving | None, target: Target) -> str:
    if best.completed == 0:
        return "No layout completes a request."
    meets = f"{share(best.slo_attainment)} of requests meet the SLO"
    if best.overloaded:
        which = f"{best.layout} is overloaded, and"
        if rival and rival.overloaded:
            which = f"every layout is overloaded, and with {best.layout}, the best,"
        return f"These GPUs cannot carry the trace: {which} {meets}."
    if rival is None:
        worst = f", and {share(best.judged_attainment)} in its worst {target.groups}"
        is_worse = best.judged_attainment < min(best.slo_attainment, target.attainment)
        return f"With {best.layout}, {meets}{worst if is_worse else ''}."
    if rival.score == best.score:
        return f"{best.layout} and {rival.layout} tie: {meets}.{_other_gpus(best, rival)}"
    requests = best.requests
    margin = round((best.slo_attainment - rival.slo_attainment) * requests)
    opening = f"{best.layout} is better:"
    if rival.completed == 0:
        refuses = "sheds" if rival.shed else "rejects"
        why = f"{rival.layout} {refuses} every request, and here {meets}"
    elif rival.overloaded:
        why = f"{rival.layout} is overloaded, and here {meets}"
    elif any(each.judged_attainment != each.slo_attainment for each in (best, rival)):
        why = _at_worst(best, rival, target)
    elif margin > _NARROW * requests:
        why = f"{meets}, against {share(rival.slo_attainment)} with {rival.layout}"
        why += _gap(best, rival, target.slo)
    elif margin > 0:
        opening = f"{best.layout} is better, if only just:"
        why = f"{meets}, {margin:,} more of {requests:,} than with {rival.layout}"
    else:
        why = f"{meets}, {_as_fast(best, rival)}"
    return f"{opening} {why}{_fewer_or_more_gpus(best, rival)}.{_other_gpus(best, rival)}"


def _at_worst(best: Serving, rival: Serving, target: Target) -> str:
    meets = f"in its worst {target.groups}, {share(best.judged_attainment)} meet the SLO"
    if best.judged_attainment == rival.judged_attainment:
        return f"{meets}, {_as_fast(best, rival)}"
    theirs = f"{share(rival.judged_attainment)} with {rival.layout}"
    return f"{meets}, against {theirs}{_gap(best, rival, target.slo)}"


def _as_fast(best: Serving, rival: Serving) -> str:
    ours, theirs = (latency(layout.e2e_ms.p90) for layout in (best, rival))
    return f"as with {rival.layout}, and p90 end to end is {ours} against {theirs}"


def _fewer_or_more_gpus(best: Serving, rival: Serving) -> str:
    if best.gpus == rival.gpus or _other_gpus(best, rival):
        return ""
    return f", on {best.gpus} GPUs against {rival.gpus}"


def _other_gpus(best: Serving, rival: Serving) -> str:
    ours, theirs = best.describe_gpus(), rival.describe_gpus()
    if len(gpu_names([best, rival])) == 1 or ours == theirs:
        return ""
    return f" The GPUs differ: {best.layout} has {ours}, and {rival.layout} has {theirs}."


def _gap(best: Serving, rival: Serving, slo: Slo) -> str:
    """Words for the latency tail in which the rival is over its limit and furthest behind."""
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
