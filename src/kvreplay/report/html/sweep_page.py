"""The page of `kvreplay sweep`."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import altair as alt

from kvreplay.analysis.sweeps.summary import Row as Result
from kvreplay.analysis.sweeps.summary import SweepSummary
from kvreplay.options import flag
from kvreplay.report.charts import BLUE, PALETTE, SKY
from kvreplay.report.html import plots, words
from kvreplay.report.html.parts import Command, Figure, Key, Page, Row, Section, Table, Tile
from kvreplay.report.saved import Saved

_MOST_LINES, _MOST_VALUES, _MOST_ROWS = 8, 40, 200
_TRACE = "trace"


class _Measure(NamedTuple):
    column: str
    title: str
    is_share: bool

    def of(self, result: Result) -> float | None:
        value: float | None = getattr(result, self.column)
        return value

    def shown(self, value: float | None) -> str:
        return words.share(value) if self.is_share else words.latency(value)

    def axis(self, values: list[float]) -> plots.Axis:
        if self.is_share:
            return plots.linear_axis(None, min(1.0, max(values) * 1.05), plots.SHARE)
        return plots.log_axis(None, values, plots.MILLISECONDS)


_SERVING = (
    _Measure("slo_attainment", "Meet the SLO", True),
    _Measure("hit_rate", "Cluster hit rate", True),
    _Measure("ttft_p99_ms", "TTFT p99", False),
    _Measure("tpot_p99_ms", "TPOT p99", False),
)
_REPLAY = (
    _Measure("cache_hit_rate", "Hit rate of one cache", True),
    _Measure("ceiling_hit_rate", "Ceiling", True),
)


def sweep_page(saved: Saved) -> Page:
    sweep = saved.summary(SweepSummary)
    by_point: dict[int, Result] = {}
    for row in sweep.rows:
        if row.error is None and (row.best or row.point not in by_point):
            by_point[row.point] = row
    points = list(by_point.values())
    axes = _axes(sweep)
    measures = _known(_SERVING, points) or _known(_REPLAY, points)
    if any(point.layout is None for point in points):
        measures += [each for each in _known(_REPLAY[:1], points) if each not in measures]
    failures = [row for row in sweep.rows if row.error is not None]
    return Page(
        kind="Sweep",
        answer=sweep.sentence,
        subject=f"{words.counted(sweep.points, 'point')} on {words.trace_name(sweep.sources)}",
        tiles=list(_tiles(sweep, points, measures)),
        warnings=sweep.warnings,
        sections=[
            *([_charts(points, axes, measures)] if axes and measures else []),
            *([_listing(points, axes, measures)] if points else []),
            *([_failures(failures, axes)] if failures else []),
        ],
        assumptions=[
            ("Traces", words.listed(sweep.sources)),
            *((flag(name), words.listed(values)) for name, values in sweep.grid.items()),
            ("Method", "Each point is one kvreplay run: a simulation, not a test on GPUs."),
        ],
        commands=[Command("To reproduce these figures", sweep.command)],
        settings=words.every_setting(sweep.settings),
        version=sweep.version,
    )


def _value(result: Result, axis: str) -> str:
    return result.trace if axis == _TRACE else words.listed(result.options[axis])


def _axes(sweep: SweepSummary) -> dict[str, list[str]]:
    """What varies, and its values in the grid's order."""
    names = [_TRACE, *sweep.grid]
    values = {name: list(dict.fromkeys(_value(row, name) for row in sweep.rows)) for name in names}
    return {name: each for name, each in values.items() if len(each) > 1}


def _known(measures: Sequence[_Measure], points: list[Result]) -> list[_Measure]:
    return [each for each in measures if any(each.of(point) is not None for point in points)]


def _label(result: Result, axes: Sequence[str]) -> str:
    return ", ".join(f"{axis.replace('_', '-')} {_value(result, axis)}" for axis in axes)


def _tiles(sweep: SweepSummary, points: list[Result], measures: list[_Measure]) -> Iterator[Tile]:
    yield Tile(
        "Points", f"{sweep.points:,}", f"{sweep.failed:,} failed" if sweep.failed else "none failed"
    )
    for measure in measures[:3]:
        values = [value for point in points if (value := measure.of(point)) is not None]
        best, worst = sorted((min(values), max(values)), reverse=measure.is_share)
        yield Tile(
            f"{measure.title}, at best", measure.shown(best), f"{measure.shown(worst)} at worst"
        )


def _charts(points: list[Result], axes: dict[str, list[str]], measures: list[_Measure]) -> Section:
    across = max(reversed(axes), key=lambda axis: len(axes[axis]))
    others = [axis for axis in axes if axis != across]
    lines: dict[str, list[Result]] = {}
    for point in points:
        lines.setdefault(_label(point, others), []).append(point)
    best = " Each point stands at its best layout." * any(point.layout for point in points)
    if len(lines) <= _MOST_LINES:
        figures = [_line_figure(measure, across, axes[across], lines) for measure in measures]
        return Section(f"What does {_name(across)} change?", best.strip(), figures)
    figures = [_range_figure(measures[0], axis, values, points) for axis, values in axes.items()]
    finding = "Each chart fixes one setting and shows the range over all the others."
    return Section("Which settings matter?", finding + best, figures)


def _name(axis: str) -> str:
    return "the trace" if axis == _TRACE else flag(axis)


def _category_axis(axis: str, values: list[str]) -> plots.Axis:
    is_crowded = len(values) * max(map(len, values)) > 48
    return plots.category_axis(
        _name(axis),
        values,
        labelAngle=-35 if is_crowded else 0,
        labelLimit=110 if is_crowded else 200,
        labelOverlap=len(values) > _MOST_VALUES // 2,
    )


def _line_figure(
    measure: _Measure, axis: str, values: list[str], lines: dict[str, list[Result]]
) -> Figure:
    series, points = [], []
    for (label, results), color in zip(lines.items(), PALETTE, strict=False):
        found = {_value(result, axis): measure.of(result) for result in results}
        series.append(plots.Series(label, color, values, [found.get(value) for value in values]))
        for value, height in found.items():
            if height is not None:
                tip = ", ".join(filter(None, (label, value))) + f": {measure.shown(height)}"
                points.append({"x": value, "y": height, "color": color, "tip": tip})
    x = _category_axis(axis, values)
    y = measure.axis([height for each in series for height in each.y if height is not None])
    chart = plots.panel(plots.lines(series, x, y), plots.dots(points, x, y, size=50))
    return Figure(measure.title, chart, plots.line_keys(series) if len(series) > 1 else [])


def _range_figure(measure: _Measure, axis: str, values: list[str], points: list[Result]) -> Figure:
    found: dict[str, list[float]] = {}
    for point in points:
        if (height := measure.of(point)) is not None:
            found.setdefault(_value(point, axis), []).append(height)
    rows = [
        {
            "x": value,
            "y": median(heights),
            "low": min(heights),
            "high": max(heights),
            "color": BLUE,
            "tip": f"{value}: {measure.shown(min(heights))} to {measure.shown(max(heights))}",
        }
        for value, heights in found.items()
    ]
    x, y = _category_axis(axis, values), measure.axis([max(each) for each in found.values()])
    bars = plots.over(rows).mark_rule(color=SKY, strokeWidth=5, strokeCap="round", aria=False)
    ranges = bars.encode(x=alt.X(field="x", **x), y=alt.Y(field="low", **y), y2="high:Q")
    keys = [Key("median", BLUE, "dot"), Key("least to most", SKY, "line")]
    chart = plots.panel(ranges, plots.dots(rows, x, y))
    return Figure(f"{measure.title}, by {_name(axis)}", chart, keys)


def _listing(points: list[Result], axes: dict[str, list[str]], measures: list[_Measure]) -> Section:
    has_layouts = any(point.layout for point in points)
    names = list(axes) or [_TRACE]
    finding = "table.csv and table.parquet hold every layout of every point, with more figures."
    if len(points) > _MOST_ROWS:
        finding = f"These are the best {_MOST_ROWS} of {len(points):,}. {finding}"
        points = sorted(points, key=lambda p: -(measures[0].of(p) or 0) if measures else 0)
    rows = []
    for point in points[:_MOST_ROWS]:
        cells = [*(_value(point, axis) for axis in names), *[point.layout or "none"] * has_layouts]
        first = [words.meter(measure.of(point)) for measure in measures[:1]]
        rest = [measure.shown(measure.of(point)) for measure in measures[1:]]
        row = Row([*cells, *first, *rest])
        rows.append(row._replace(tag="overloaded", tone="bad") if point.overloaded else row)
    labels = [*(name.replace("_", "-") for name in names), *["Best layout"] * has_layouts]
    table = Table([*labels, *(measure.title for measure in measures)], rows, labels=len(labels))
    return Section("How does each point do?", finding, tables=[table])


def _failures(failures: list[Result], axes: dict[str, list[str]]) -> Section:
    rows = [
        Row([_label(each, list(axes)) or each.trace, each.error or ""])
        for each in failures[:_MOST_ROWS]
    ]
    finding = f"{words.counted(len(failures), 'point')} gave no figures."
    if len(rows) < len(failures):
        finding += f" These are the first {len(rows)}; table.csv has them all."
    return Section("What failed?", finding, tables=[Table(["Point", "Why"], rows, labels=2)])
