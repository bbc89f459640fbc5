"""A plan's answer in words."""

from collections.abc import Iterator

import numpy as np

from kvreplay.evaluate.idle import IdleMisses, IdleReplicas
from kvreplay.search.plan.search import Search
from kvreplay.search.plan.space import Design, Point
from kvreplay.search.plan.summary import Candidate, Choice, SeedSpread
from kvreplay.words.formatting import counted, duration, given_share, price, share
from kvreplay.words.notices import Notice, notice


def answer(search: Search, winner: Candidate) -> str:
    hourly = "" if winner.price_per_hour is None else f", at {price(winner.price_per_hour)} an hour"
    figure = attained(search, winner.slo_attainment)
    figure += " in its worst class" if search.target.class_by else ""
    if winner.worst_attainment is not None:
        figure += f", and {attained(search, winner.worst_attainment)} at worst"
    return (
        f"The {'cheapest' if hourly else 'smallest'} deployment that {_goal(search)} is "
        f"{winner.name}{hourly}: it attains {figure}."
    )


def risks(search: Search, spread: SeedSpread | None) -> Iterator[Notice]:
    """What the plan was not asked to survive, and does not."""
    if spread and (count := spread.meets_slo.count(False)):
        least = attained(search, min(spread.slo_attainment))
        yield notice("misses_on_other_seeds", count=count, seeds=len(spread.meets_slo), least=least)


def why_none(search: Search, closest: Choice) -> str:
    opening = f"No deployment of up to {search.space.most_gpus} GPUs {_goal(search)}"
    runner, sizes = search.runner, [design.sizes for design in search.space.designs]
    # For each design, the largest layout with as many replicas in one pool as in the other.
    layouts = [each.largest_like(each.smallest) for each in sizes]
    points = (Point(design, layout, 0) for design, layout in enumerate(layouts))
    if runner.spare and all(map(runner.loses_a_pool, points)):
        cause = f"with --spare {runner.spare}, a pool loses all its replicas"
        return f"{opening}: {cause}. Try a larger --gpus."
    # Caches and tiers make no difference to an idle replica that has every hit.
    alike = {(d.shape, d.kind): d for d in search.space.designs}
    idle = IdleReplicas(search.traffic)
    tallies = (
        (_worst_class(search, idle.misses(d.scenario, d.sizes.smallest)), d) for d in alike.values()
    )
    (shares, owner), fastest = min(tallies, key=lambda pair: sum(pair[0][0]))
    if sum(shares) <= search.target.allowed_missed + 1e-12:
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
    if shares[0] > search.target.allowed_missed:
        advice = f"Those requests fit at no size: {_more_room(fastest)}"
    return (
        f"{opening}, and more replicas would not be enough: on an idle replica of the best kind "
        f"tried ({fastest.group.gpu} at {fastest.parallelism()}), with every possible cache hit, "
        f"{' and '.join(parts)}. {advice}."
    )


def _more_room(design: Design) -> str:
    has_pool = design.scenario.first.deployment.kv_pool is not None
    room = "raise --kv-pool" if has_pool else "try another --gpu, --tp or --kv-dtype"
    return f"{room}, or take a --model with a longer context"


def _worst_class(search: Search, misses: IdleMisses) -> tuple[list[float], str]:
    """The worst class's share of misses by each cause, and its name as a possessive."""
    measured, classes = search.traffic.measured, search.runner.plain.workload.classes
    if classes is None:
        return [float(each[measured].mean()) for each in misses], ""
    class_of = classes.of_request[measured]
    sizes = np.maximum(np.bincount(class_of), 1)
    shares = np.array([np.bincount(class_of, each[measured]) / sizes for each in misses])
    worst = int(np.argmax(shares.sum(axis=0)))
    return shares[:, worst].tolist(), f"class {classes.names[worst]}'s "


def _nearest(search: Search, closest: Choice) -> str:
    """Name the closest deployment. Runs far from the SLO were stopped, and cannot be ranked."""
    figure = attained(search, closest.judged_attainment)
    if closest.overloaded or closest.judged_attainment < search.floor:
        return (
            f"None attains even {given_share(search.floor)} without a growing queue; "
            f"{closest.name}, for one, attains {figure}."
        )
    return f"The closest is {closest.name}, at {figure}."


def attained(search: Search, attainment: float) -> str:
    return share(attainment, search.target.attainment)


def _goal(search: Search) -> str:
    runner, target = search.runner, search.target
    wanted = given_share(target.attainment)
    goal = f"serves {wanted} of requests within {target.slo}"
    if target.class_by:
        goal = f"serves {wanted} of each class's requests within its SLO"
    spares = counted(runner.spare, "node" if runner.nodes else "replica")
    conditions = {
        f"in every {duration(target.shown_window_s)}": target.window_s is not None,
        f"on {len(runner.draws)} seeds": len(runner.draws) > 1,
        f"at {runner.headroom:g} times the load": runner.headroom > 1,
        f"with {spares} lost at the peak": runner.spare > 0,
    }
    if asked := [words for words, is_asked in conditions.items() if is_asked]:
        goal += f" ({', '.join(asked)})"
    return goal
