"""The terminal report of `kvreplay plan`."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from kvreplay.analysis.planning.summary import Candidate, Choice, PlanSummary
from kvreplay.analysis.planning.words import fates, price, share
from kvreplay.analysis.summary import Spread
from kvreplay.report.console import percent, table
from kvreplay.report.run import trace_lines
from kvreplay.units import format_seconds

if TYPE_CHECKING:
    from rich.console import RenderableType


def plan_report(summary: PlanSummary) -> Iterator["RenderableType"]:
    settings = summary.settings
    yield from trace_lines(summary.trace, settings)
    yield (
        f"Model: {settings['model']} on up to {settings['gpus']} × {' or '.join(settings['gpu'])}, "
        f"TP {', '.join(map(str, settings['tp']))}, {settings['cost']} cost"
    )
    yield f"Search: {fates(summary.search)}"
    if summary.frontier:
        yield "\nThe most attainment at each cost:"
        yield _frontier_table(summary)
    yield "\nThe cheapest of each kind that meets the SLO, or else the best found:"
    yield _side_by_side(summary)
    yield summary.accuracy
    yield "\n" + summary.sentence
    if summary.winner is not None:
        yield summary.winner.limit.sentence
        yield summary.robustness


def _frontier_table(summary: PlanSummary) -> "RenderableType":
    is_priced = bool(summary.settings["price"])
    rows = [
        [
            point.name + " (winner)" * bool(summary.winner and point.name == summary.winner.name),
            *[price(point.price_per_hour)] * is_priced,
            _attainment(point, summary),
        ]
        for point in summary.frontier
    ]
    return table(["deployment", *["an hour"] * is_priced, "meet SLO"], rows)


def _side_by_side(summary: PlanSummary) -> "RenderableType":
    choices = [choice for choice in (summary.colocated, summary.pd) if choice]
    lines: dict[str, Callable[[Choice], str]] = {
        "deployment": lambda c: c.name,
        "meet SLO": lambda c: (
            _attainment(c, summary) + " (too few)" * (not c.meets_slo and not c.overloaded)
        ),
        "TTFT p50 / p99": lambda c: _latency(c.serving.ttft_ms),
        "TPOT p50 / p99": lambda c: _latency(c.serving.tpot_ms),
        "hit rate": lambda c: percent(c.serving.hit_rate),
        "GPUs busy": lambda c: " / ".join(percent(pool.busy) for pool in c.serving.pools),
        "headroom": _headroom,
        "limited by": lambda c: (c.limit.cause or "nothing").replace("_", " "),
    }
    if choices[0].price_per_hour is not None:
        lines |= {
            "an hour": lambda c: price(c.price_per_hour),
            "a million tokens": lambda c: price(c.price_per_million_tokens),
            "a million output tokens": lambda c: price(c.price_per_million_output_tokens),
        }
    header = ["", *(choice.family.replace("pd", "PD") for choice in choices)]
    return table(header, [[label, *map(cell, choices)] for label, cell in lines.items()])


def _attainment(candidate: Candidate, summary: PlanSummary) -> str:
    attained = share(candidate.slo_attainment, summary.settings["attainment"])
    return attained + " (overloaded)" * candidate.overloaded


def _latency(spread: Spread) -> str:
    if spread.p50 is None or spread.p99 is None:
        return "n/a"
    return f"{format_seconds(spread.p50 / 1000)} / {format_seconds(spread.p99 / 1000)}"


def _headroom(choice: Choice) -> str:
    room = choice.headroom
    if room is None:
        return "n/a"
    breaks = "" if room.breaks_at is None else f", breaks at {room.breaks_at:g}×"
    return f"holds at {room.holds_at:g}×{breaks}"
