"""The terminal report of `kvreplay sweep`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvreplay.analysis.sweeps.summary import Row, SweepSummary
from kvreplay.analysis.sweeps.sweep import Sweep
from kvreplay.analysis.sweeps.table import as_text
from kvreplay.report.console import percent, table
from kvreplay.units import format_seconds

if TYPE_CHECKING:
    from rich.console import RenderableType

_MOST_POINTS = 60


def sweep_report(sweep: Sweep) -> Iterator["RenderableType"]:
    summary = sweep.summary
    points: dict[int, Row] = {}
    for row in summary.rows:
        if row.best or row.point not in points:
            points[row.point] = row
    reused = f" ({sweep.reused:,} saved earlier)" if sweep.reused else ""
    serves = any(row.layout for row in summary.rows)
    yield f"Points: {summary.points:,}{reused}" + ", each at its best layout" * serves
    yield _point_table(summary, list(points.values())[:_MOST_POINTS], serves)
    if len(points) > _MOST_POINTS:
        yield f"These are the first {_MOST_POINTS}; --out and --json give them all."
    yield "\n" + summary.sentence


def _point_table(summary: SweepSummary, rows: list[Row], serves: bool) -> "RenderableType":
    several = len(summary.sources) > 1 or not summary.grid
    labels = [*["trace"] * several, *summary.grid]
    figures = ["hit rate,\none cache", "ceiling"]
    if serves:
        figures += ["best\nlayout", "hit rate,\ncluster", "TTFT\np99", "TPOT\np99", "meet\nSLO"]
    lines = [
        [
            *[row.trace] * several,
            *map(as_text, row.options.values()),
            *_figures(row)[: len(figures)],
        ]
        for row in rows
    ]
    return table([*labels, *figures], lines, labels=len(labels))


def _figures(row: Row) -> list[str]:
    if row.error is not None:
        return ["failed"]
    replay = [percent(row.cache_hit_rate), percent(row.ceiling_hit_rate)]
    if row.layout is None:
        return replay
    return [
        *replay,
        row.layout + " (overloaded)" * bool(row.overloaded),
        percent(row.hit_rate),
        *(
            "n/a" if ms is None else format_seconds(ms / 1000)
            for ms in (row.ttft_p99_ms, row.tpot_p99_ms)
        ),
        percent(row.slo_attainment),
    ]
