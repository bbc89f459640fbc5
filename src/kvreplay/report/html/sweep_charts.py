"""The charts of `kvreplay sweep`."""

from statistics import median

import altair as alt

from kvreplay.report.charts.theme import BLUE, PALETTE, SKY
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import plots
from kvreplay.report.html.parts import Charts, Figure, Key
from kvreplay.report.sections.sweep import (
    QUESTIONS,
    SETTINGS,
    axes_of,
    label_on,
    measures_of,
    value_on,
)
from kvreplay.report.sections.sweep_plans import ANSWERS, chosen_rows
from kvreplay.report.sections.sweep_tables import SweepMeasure, axis_name
from kvreplay.search.sweep.summary import SweepRow, SweepSummary
from kvreplay.words.formatting import amount, latency, money

_MOST_LINES, _MOST_LABELS = 8, 20


def sweep_charts(sweep: SweepSummary, _: Saved) -> dict[str, Charts]:
    if sweep.runs == "plan":
        return _plan_charts(sweep)
    points, axes = [row for row in sweep.best_rows() if row.error is None], axes_of(sweep)
    if not (axes and (measures := measures_of(points))):
        return {}
    across = max(reversed(axes), key=lambda axis: (axis not in QUESTIONS, len(axes[axis])))
    others = [axis for axis in axes if axis != across]
    lines: dict[str, list[SweepRow]] = {}
    for point in points:
        lines.setdefault(label_on(point, others), []).append(point)
    if len(lines) <= _MOST_LINES:
        return {SETTINGS: Charts([_line_figure(m, across, axes[across], lines) for m in measures])}
    figures = [_range_figure(measures[0], axis, each, points) for axis, each in axes.items()]
    finding = "Each chart fixes one setting and shows the range over all the others."
    return {SETTINGS: Charts(figures, finding)}


def _plan_charts(sweep: SweepSummary) -> dict[str, Charts]:
    chosen = {each.question: row for each, row in chosen_rows(sweep) if row}
    if not chosen or len(chosen) > _MOST_LABELS:
        return {}

    def bars(column: str) -> dict[str, dict[str, float]]:
        found = {}
        for question, whole in chosen.items():
            parts = [row for row in sweep.rows if row.point == whole.point and row.model] or [whole]
            found[question] = {row.model or "all": row.figure(column) or 0 for row in parts}
        return found

    figures = [plots.amount_bars("GPUs", bars("gpus_used"), amount)]
    if all(row.price_per_month for row in chosen.values()):
        figures.append(plots.amount_bars("Price a month", bars("price_per_month"), money))
    return {ANSWERS: Charts(figures)}


def _category_axis(axis: str, values: list[str]) -> plots.Axis:
    is_crowded = len(values) * max(map(len, values)) > 48
    return plots.category_axis(
        axis_name(axis),
        values,
        labelAngle=-35 if is_crowded else 0,
        labelLimit=110 if is_crowded else 200,
        labelOverlap=len(values) > _MOST_LABELS,
    )


def _line_figure(
    measure: SweepMeasure, axis: str, values: list[str], lines: dict[str, list[SweepRow]]
) -> Figure:
    series, points = [], []
    for (label, results), color in zip(lines.items(), PALETTE, strict=False):
        found = {value_on(result, axis): measure.of(result) for result in results}
        series.append(plots.Series(label, color, values, [found.get(value) for value in values]))
        for value, height in found.items():
            if height is not None:
                tip = ", ".join(filter(None, (label, value))) + f": {measure.shown(height)}"
                place = {"x": value, "y": height, "series": len(series) - 1}
                points.append(place | {"color": color, "tip": tip})
    x = _category_axis(axis, values)
    y = _value_axis(measure, [height for each in series for height in each.y if height is not None])
    # Series stand a little apart, or one would hide another that has the same figures.
    x["scale"].paddingInner, x["scale"].paddingOuter = 0.75, 0.25
    layers = [plots.dots(points, x, y, size=50)]
    if axis not in QUESTIONS:  # nothing lies between two traces
        layers.insert(0, plots.lines(series, x, y))
    chart = plots.panel(*(layer.encode(xOffset="series:O") for layer in layers))
    return Figure(measure.name, chart, plots.line_keys(series) if len(series) > 1 else [])


def _range_figure(
    measure: SweepMeasure, axis: str, values: list[str], points: list[SweepRow]
) -> Figure:
    found: dict[str, list[float]] = {}
    for point in points:
        if (height := measure.of(point)) is not None:
            found.setdefault(value_on(point, axis), []).append(height)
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
    x = _category_axis(axis, values)
    y = _value_axis(measure, [max(each) for each in found.values()])
    bars = plots.over(rows).mark_rule(color=SKY, strokeWidth=5, strokeCap="round", aria=False)
    ranges = bars.encode(x=alt.X(field="x", **x), y=alt.Y(field="low", **y), y2="high:Q")
    keys = [Key("median", BLUE, "dot"), Key("least to most", SKY, "line")]
    chart = plots.panel(ranges, plots.dots(rows, x, y))
    return Figure(f"{measure.name}, by {axis_name(axis)}", chart, keys)


def _value_axis(measure: SweepMeasure, values: list[float]) -> plots.Axis:
    if measure.is_share:
        return plots.linear_axis(None, min(1.0, max(values) * 1.05), plots.SHARE)
    if measure.shown is latency:
        return plots.log_axis(None, values, plots.MILLISECONDS)
    return plots.linear_axis(None, max(values) * 1.05)
