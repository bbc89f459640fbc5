"""The terminal report of `kvreplay plan`."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kvreplay.analysis.planning.limits import share
from kvreplay.analysis.planning.plan import Plan
from kvreplay.analysis.planning.summary import Choice, PlanSummary
from kvreplay.analysis.summary import Spread
from kvreplay.files import write_whole
from kvreplay.report.console import percent, table
from kvreplay.report.run import trace_lines
from kvreplay.units import format_seconds

if TYPE_CHECKING:
    from rich.console import RenderableType


def save_plan(plan: Plan, folder: Path) -> None:
    from kvreplay.report import saved
    from kvreplay.report.html.page import write_report

    with saved.whole_folder(folder) as new:
        write_whole(new / saved.SUMMARY, json.dumps(plan.to_dict(), indent=2) + "\n")
        write_report(new)


def plan_report(summary: PlanSummary) -> Iterator["RenderableType"]:
    settings, search = summary.settings, summary.search
    yield from trace_lines(summary.trace, settings)
    yield (
        f"Model: {settings['model']} on up to {settings['gpus']} × {' or '.join(settings['gpu'])}, "
        f"TP {', '.join(map(str, settings['tp']))}, {settings['cost']} cost"
    )
    yield (
        f"Search: of {search.deployments:,} deployments, {search.simulated:,} were simulated to "
        f"the end, {search.stopped_early:,} stopped early, {search.pruned:,} ruled out by a bound "
        f"and {search.dearer:,} too dear to matter"
    )
    if summary.frontier:
        yield "\nThe most attainment at each cost:"
        yield _frontier_table(summary)
    yield "\nThe cheapest of each kind that meets the SLO, or else the closest:"
    yield _side_by_side([choice for choice in (summary.colocated, summary.pd) if choice])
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
            *[_price(point.price_per_hour)] * is_priced,
            share(point.slo_attainment),
        ]
        for point in summary.frontier
    ]
    return table(["deployment", *["an hour"] * is_priced, "meet SLO"], rows)


def _side_by_side(choices: list[Choice]) -> "RenderableType":
    lines: dict[str, Callable[[Choice], str]] = {
        "deployment": lambda c: c.name,
        "meet SLO": _attainment,
        "TTFT p50 / p99": lambda c: _latency(c.serving.ttft_ms),
        "TPOT p50 / p99": lambda c: _latency(c.serving.tpot_ms),
        "hit rate": lambda c: percent(c.serving.hit_rate),
        "GPUs busy": lambda c: " / ".join(percent(pool.busy) for pool in c.serving.pools),
        "headroom": _headroom,
        "limited by": lambda c: (c.limit.cause or "nothing").replace("_", " "),
    }
    if choices[0].price_per_hour is not None:
        lines |= {
            "an hour": lambda c: _price(c.price_per_hour),
            "a million tokens": lambda c: _price(c.price_per_million_tokens),
            "a million output tokens": lambda c: _price(c.price_per_million_output_tokens),
        }
    header = ["", *(choice.family.replace("pd", "PD") for choice in choices)]
    return table(header, [[label, *map(cell, choices)] for label, cell in lines.items()])


def _attainment(choice: Choice) -> str:
    fault = " (overloaded)" if choice.serving.overloaded else " (too few)" * (not choice.meets_slo)
    return share(choice.slo_attainment) + fault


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


def _price(amount: float | None) -> str:
    if amount is None:
        return "n/a"
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.3g}"
