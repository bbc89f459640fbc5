"""A plan's answer in words."""

from kvreplay.analysis.planning.describe import tp_words
from kvreplay.analysis.planning.limits import idle_misses
from kvreplay.analysis.planning.search import Search
from kvreplay.analysis.planning.summary import Choice
from kvreplay.analysis.planning.words import price, share
from kvreplay.units import format_seconds


def answer(search: Search, winner: Choice) -> str:
    hourly = "" if winner.price_per_hour is None else f", at {price(winner.price_per_hour)} an hour"
    return (
        f"The {'cheapest' if hourly else 'smallest'} deployment that {_goal(search)} is "
        f"{winner.name}{hourly}: it attains {attained(search, winner.slo_attainment)}."
    )


def why_none(search: Search, closest: Choice) -> str:
    opening = f"No deployment of up to {search.space.most_gpus} GPUs {_goal(search)}"
    traffic, designs = search.traffic, search.space.designs
    # Caches and tiers make no difference to an idle replica that has every hit.
    alike = {(d.cluster.settings.hardware, tp_words(d.cluster)): d for d in designs}
    counted = [([*map(traffic.total, idle_misses(traffic, d))], d) for d in alike.values()]
    counts, fastest = min(counted, key=lambda pair: sum(pair[0]))
    if sum(counts) <= search.allowed_misses:
        return (
            f"{opening}. {_nearest(search, closest)} "
            f"{closest.limit.sentence} Try a larger --gpus, or another --gpu, --tp or --tier."
        )
    causes = (
        "of requests pass the model's context or the KV pool",
        "of prompts exceed the TTFT limit",
        "of requests exceed the TPOT limit",
    )
    parts = [f"{share(n / search.requests)} {c}" for n, c in zip(counts, causes, strict=True) if n]
    replica = f"{fastest.cluster.colocated.deployment.gpu.name} at {tp_words(fastest.cluster)}"
    return (
        f"{opening}, and more replicas would not be enough: on an idle replica of the best kind "
        f"tried ({replica}), with every possible cache hit, {' and '.join(parts)}. Loosen the SLO "
        "or --attainment, or try another --gpu, --tp or --dtype."
    )


def _nearest(search: Search, closest: Choice) -> str:
    """Runs far from the SLO were stopped, so which of those is the closest is not known."""
    figure = attained(search, closest.slo_attainment)
    if closest.overloaded or closest.slo_attainment < search.floor:
        return (
            f"None attains even {search.floor * 100:.10g}% without a growing queue; "
            f"{closest.name}, for one, attains {figure}."
        )
    return f"The closest is {closest.name}, at {figure}."


def attained(search: Search, attainment: float) -> str:
    return share(attainment, search.space.question.own.attainment)


def _goal(search: Search) -> str:
    serving, attainment = search.bench.serving, search.space.question.own.attainment
    return (
        f"serves {attainment * 100:.10g}% of requests within TTFT "
        f"{format_seconds(serving.slo_ttft_s)} and TPOT {format_seconds(serving.slo_tpot_s)}"
    )
