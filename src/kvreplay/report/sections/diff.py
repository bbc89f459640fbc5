"""The report of `kvreplay diff`."""

from collections.abc import Callable, Sequence
from typing import Any

from kvreplay.report.sections.report import Report, Room, Section, Tile
from kvreplay.report.sections.stated import trace_name
from kvreplay.report.tables import Table, table
from kvreplay.search.diff.summary import Change, DiffSummary
from kvreplay.words.formatting import (
    UNKNOWN,
    amount,
    capitalized,
    count,
    duration,
    flag,
    latency,
    listed,
    money,
    price,
    share,
    signed_share,
)

_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "requests": ("requests", count),
    "duration_s": ("over", duration),
    "requests_per_s": ("requests a second", amount),
    "mean_input_tokens": ("tokens a prompt", amount),
    "mean_output_tokens": ("tokens a reply", amount),
    "ceiling_hit_rate": ("reuse ceiling", share),
    "deployment": ("deployment", str),
    "gpus": ("GPUs", count),
    "gpus_range": (
        "GPUs, with the model's error",
        lambda ends: " to ".join(count(n) or "more" for n in ends),
    ),
    "nodes": ("nodes", count),
    "judged_attainment": ("meet the SLO, at worst", share),
    "overloaded": ("overloaded", lambda is_so: "yes" if is_so else "no"),
    "max_load": ("most load", lambda times: f"{amount(times)}×"),
    "hit_rate": ("hit rate", share),
    "cache_hit_rate": ("hit rate of one cache", share),
    "price_per_hour": ("price an hour", price),
    "price_per_month": ("price a month", money),
    "following_per_month": ("a month, following the load", money),
    "api_per_month": ("a month of the API", money),
    **{
        f"{t}_{p}_ms": (f"{t.upper()} {p}", latency)
        for t in ("ttft", "tpot")
        for p in ("p50", "p99")
    },
}
_TILES = ("gpus", "price_per_month", "judged_attainment", "requests_per_s")
_OF_EACH_MODEL = ("deployment", "requests_per_s", "judged_attainment")  # where there is little room


def diff_report(diff: DiffSummary, room: Room) -> Report:
    whole = {each.name: each for each in (*diff.traffic, *diff.answer) if each.model is None}
    tiles = [
        Tile(capitalized(title), new, f"was {old}")
        for title, old, new, _ in (_cells(whole[name]) for name in _TILES if name in whole)
    ]
    settings = [
        [each.model or "all", flag(each.name), listed(each.old), listed(each.new)]
        for each in diff.changed_settings
    ]
    sections = [
        Section("How did the answer change?", [], [_figures(diff.answer, room)]),
        Section("How did the traffic change?", [], [_figures(diff.traffic, room)]),
    ]
    if settings:
        listing = table(["model", "setting", "old", "new"], settings, labels=4)
        sections.append(
            Section("Which settings changed?", [], [_by_model(listing, diff.changed_settings)])
        )
    old, new = diff.sources
    return Report(
        kind=f"Change between two {diff.of}s",
        answer=diff.sentence,
        subject=f"from {trace_name([old])} to {trace_name([new])}",
        tiles=tiles,
        assumptions=[("Old", old), ("New", new)],
        sections=sections,
        settings={},
    )


def _figures(changes: Sequence[Change], room: Room) -> Table:
    shown = [e for e in changes if e.model is None or room.details or e.name in _OF_EACH_MODEL]
    shown.sort(key=lambda each: each.model or "")
    rows = [[each.model or "all", *_cells(each)] for each in shown]
    return _by_model(table(["model", "", "old", "new", "change"], rows, labels=2), shown)


def _by_model(listing: Table, changes: Sequence[Change]) -> Table:
    if any(each.model for each in changes):
        return listing
    return listing.without("model")._replace(labels=listing.labels - 1)


def _cells(change: Change) -> list[str]:
    (title, shown), old, new = _FIGURES[change.name], change.old, change.new
    before, after = (UNKNOWN if each is None else shown(each) for each in (old, new))
    by = ""
    if before != after and {type(old), type(new)} <= {int, float}:
        if shown is share:
            by = f"{100 * (new - old):+.1f} points"
        elif old:
            by = signed_share(new / old - 1)
    return [title, before, after, by]
