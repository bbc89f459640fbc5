"""A plan's answer in words."""

from collections.abc import Iterator

import numpy as np

from kvreplay.evaluate.idle import IdleMisses, IdleReplicas
from kvreplay.search.plan.search import Search
from kvreplay.search.plan.space import Design
from kvreplay.search.plan.summary import Candidate, Choice, Period, SeedSpread
from kvreplay.words.formatting import counted, duration, given_share, price, share


def answer(search: Search, winner: Candidate) -> str:
    hourly = "" if winner.price_per_hour is None else f", at {price(winner.price_per_hour)} an hour"
    figure = attained(search, winner.slo_attainment)
    figure += " in its worst class" if search.runner.serving.class_by else ""
    if winner.worst_attainment is not None:
        figure += f", and {attained(search, winner.worst_attainment)} at worst"
    return (
        f"The {'cheapest' if hourly else 'smallest'} deployment that {_goal(search)} is "
        f"{winner.name}{hourly}: it attains {figure}."
    )


def risks(
    search: Search, winner: Choice, spread: SeedSpread | None, periods: list[Period]
) -> Iterator[str]:
    """What the plan was not asked to survive, and does not."""
    serving, worst = search.runner.serving, winner.serving.worst_window_attainment
    if serving.window is None and worst is not None and worst < search.attainment:
        yield (
            f"its worst {duration(serving.window_s)} attain {attained(search, worst)}, of "
            f"{counted(winner.serving.worst_window_requests or 0, 'request')}; --window 5min "
            "plans for every window"
        )
    if spread and not all(spread.meets_slo):
        seeds = len(spread.meets_slo)
        yield (
            f"it misses the target on {spread.meets_slo.count(False)} of {seeds} seeds, with as "
            f"little as {attained(search, min(spread.slo_attainment))}; --seeds {seeds} plans for "
            "them all"
        )
    if periods and max(period.gpus for period in periods) < winner.gpus:
        yield (
            f"no period needs all {winner.gpus} GPUs when it is sized alone and on the first seed, "
            "so take the periods' sizes as a little low"
        )


def why_none(search: Search, closest: Choice) -> str:
    opening = f"No deployment of up to {search.space.most_gpus} GPUs {_goal(search)}"
    # Caches and tiers make no difference to an idle replica that has every hit.
    alike = {(id(d.scenario.deployments), d.kind): d for d in search.space.designs}
    idle = IdleReplicas(search.traffic)
    tallies = (
        (_worst_class(search, idle.misses(d.scenario, d.sizes.smallest)), d) for d in alike.values()
    )
    (shares, owner), fastest = min(tallies, key=lambda pair: sum(pair[0][0]))
    if sum(shares) <= search.allowed_missed + 1e-12:
        return (
            f"{opening}. {_nearest(search, closest)} "
            f"{closest.limit.sentence} Try a larger --gpus, or another --gpu, --tp or --tier."
        )
    causes = (
        f"of {owner}requests exceed the model's context or the KV pool",
        f"of {owner}prompts exceed the TTFT limit",
        f"of {owner}requests exceed the TPOT limit",
    )
    parts = [f"{share(part)} {cause}" for part, cause in zip(shares, causes, strict=True) if part]
    advice = f"Loosen {owner or 'the '}SLO or --attainment, or try another --gpu, --tp or --dtype"
    if shares[0] > search.allowed_missed:
        advice = f"Those requests fit at no size: {_more_room(fastest)}"
    return (
        f"{opening}, and more replicas would not be enough: on an idle replica of the best kind "
        f"tried ({fastest.group.gpu} at {fastest.parallelism()}), with every possible cache hit, "
        f"{' and '.join(parts)}. {advice}."
    )


def _more_room(design: Design) -> str:
    has_pool = design.scenario.settings.hardware.kv_pool is not None
    room = "raise --kv-pool" if has_pool else "try another --gpu, --tp or --kv-dtype"
    return f"{room}, or take a --model with a longer context"


def _worst_class(search: Search, misses: IdleMisses) -> tuple[list[float], str]:
    """The share of it that misses by each cause, and its name as an owner."""
    measured, classes = search.traffic.measured, search.runner.plain.workload.classes
    if classes is None:
        return [float(each[measured].mean()) for each in misses], ""
    class_of = classes.of_request[measured]
    sizes = np.maximum(np.bincount(class_of), 1)
    shares = np.array([np.bincount(class_of, each[measured]) / sizes for each in misses])
    worst = int(np.argmax(shares.sum(axis=0)))
    return shares[:, worst].tolist(), f"class {classes.names[worst]}'s "


def _nearest(search: Search, closest: Choice) -> str:
    """Runs far from the SLO were stopped, so which of those is the closest is not known."""
    figure = attained(search, closest.judged_attainment)
    if closest.overloaded or closest.judged_attainment < search.floor:
        return (
            f"None attains even {given_share(search.floor)} without a growing queue; "
            f"{closest.name}, for one, attains {figure}."
        )
    return f"The closest is {closest.name}, at {figure}."


def attained(search: Search, attainment: float) -> str:
    return share(attainment, search.attainment)


def _goal(search: Search) -> str:
    runner, serving = search.runner, search.runner.serving
    goal = f"serves {given_share(search.attainment)} of requests within {serving.slo}"
    if serving.class_by:
        goal = f"serves {given_share(search.attainment)} of each class's requests within its SLO"
    conditions = {
        f"in every {duration(serving.window_s)}": serving.window is not None,
        f"on {len(runner.draws)} seeds": len(runner.draws) > 1,
        f"at {runner.headroom:g} times the rate": runner.headroom > 1,
        f"with {counted(runner.spare, 'replica')} lost at the peak": runner.spare > 0,
    }
    if asked := [words for words, is_asked in conditions.items() if is_asked]:
        goal += f" ({', '.join(asked)})"
    return goal
