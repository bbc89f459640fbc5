"""The page of `kvreplay sweep`."""

from collections.abc import Collection, Iterator, Sequence
from statistics import fmean, median
from typing import Any

import altair as alt

from kvreplay.config.options import flag, settings_of
from kvreplay.experiment.options import POOL_GPUS, RUN_OPTIONS
from kvreplay.report.charts.theme import BLUE, PALETTE, SKY
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import plots, words
from kvreplay.report.html.parts import Command, Figure, Key, Section, Tile, WebPage
from kvreplay.report.tables import (
    REPLAY_MEASURES,
    SERVING_MEASURES,
    Row,
    SweepMeasure,
    Table,
    known_measures,
    sweep_table,
)
from kvreplay.search.sweep.summary import SweepRow, SweepSummary, as_text
from kvreplay.version import VERSION
from kvreplay.words.formatting import counted, latency, listed, share

_MOST_LINES, _MOST_LABELS, _MOST_ROWS = 8, 20, 200
_TRACE = "trace"


def sweep_page(saved: Saved) -> WebPage:
    sweep = saved.summary(SweepSummary)
    points = [row for row in sweep.best_rows() if row.error is None]
    axes = _axes(sweep)
    measures = known_measures(SERVING_MEASURES, points) or known_measures(REPLAY_MEASURES, points)
    if any(point.layout is None for point in points):
        measures += [
            each for each in known_measures(REPLAY_MEASURES[:1], points) if each not in measures
        ]
    failures = [row for row in sweep.rows if row.error is not None]
    settings = _fixed_settings(sweep)
    pools_have_gpus = any((sweep.settings | sweep.grid).get(name) for name in POOL_GPUS)
    named = ["model"] if pools_have_gpus else ["model", "gpu"]
    hardware = " on ".join(str(settings[name]) for name in named if name in settings)
    traffic = f"{words.trace_name(sweep.sources)}: {counted(sweep.points, 'point')}"
    has_slo = {"slo_ttft", "slo_tpot"} <= set(settings) and any(p.layout for p in points)
    return WebPage(
        kind="Sweep",
        answer=_headline(points, axes, measures) + sweep.sentence,
        subject=f"{hardware} · {traffic}" if hardware else traffic,
        tiles=list(_tiles(sweep, points, measures)),
        warnings=sweep.warnings,
        sections=[
            *([_charts(points, axes, measures)] if axes and measures else []),
            *([_listing(sweep, points, measures)] if points else []),
            *([_failures(failures, axes)] if failures else []),
        ],
        assumptions=[
            ("Traces", listed(sweep.sources)),
            *((flag(name), ", ".join(map(as_text, values))) for name, values in sweep.grid.items()),
            *([("SLO", words.slo(settings))] if has_slo else []),
        ],
        commands=[Command("To reproduce these figures", sweep.command)] if sweep.command else [],
        settings=words.every_setting(settings),
        version=sweep.version,
        caveat=words.SIMULATED,
    )


def _fixed_settings(sweep: SweepSummary) -> dict[str, Any]:
    """With the defaults too, unless another version, whose defaults may differ, ran the sweep."""
    defaults = settings_of(*(group() for group in RUN_OPTIONS)) if sweep.version == VERSION else {}
    given = {name: value for name, value in sweep.settings.items() if value is not None}
    return {name: value for name, value in (defaults | given).items() if name not in sweep.grid}


def _headline(
    points: list[SweepRow], axes: dict[str, list[str]], measures: list[SweepMeasure]
) -> str:
    values = [value for p in points for each in measures[:1] if (value := each.of(p)) is not None]
    if not values or share(min(values)) == share(max(values)):
        return ""
    what = (
        "requests meet the SLO"
        if measures[0] in SERVING_MEASURES
        else "prompt tokens hit the cache"
    )
    swings = _swings(points, axes, measures[0])
    cause = f", and {_name(next(iter(swings)))} matters most" if len(swings) > 1 else ""
    return f"From {share(min(values))} to {share(max(values))} of {what}{cause}. "


def _swings(
    points: list[SweepRow], axes: Collection[str], measure: SweepMeasure
) -> dict[str, float]:
    """How far each axis moves the measure, on average, with the others fixed. The most first."""
    swings = {}
    for axis in axes:
        others = [other for other in axes if other != axis]
        groups: dict[str, list[float]] = {}
        for point in points:
            if (value := measure.of(point)) is not None:
                groups.setdefault(_label(point, others), []).append(value)
        if ranges := [max(group) - min(group) for group in groups.values() if len(group) > 1]:
            swings[axis] = fmean(ranges)
    return dict(sorted(swings.items(), key=lambda pair: -pair[1]))


def _value(result: SweepRow, axis: str) -> str:
    return result.trace if axis == _TRACE else as_text(result.options[axis])


def _axes(sweep: SweepSummary) -> dict[str, list[str]]:
    """What varies, and its values in the grid's order."""
    names = [_TRACE, *sweep.grid]
    values = {name: list(dict.fromkeys(_value(row, name) for row in sweep.rows)) for name in names}
    return {name: each for name, each in values.items() if len(each) > 1}


def _label(result: SweepRow, axes: Sequence[str]) -> str:
    return ", ".join(f"{_name(axis)} {_value(result, axis)}" for axis in axes)


def _tiles(
    sweep: SweepSummary, points: list[SweepRow], measures: list[SweepMeasure]
) -> Iterator[Tile]:
    best = next((point for point in points if point.point == sweep.best_point), None)
    for measure in measures[:3]:
        values = [value for point in points if (value := measure.of(point)) is not None]
        spread = f"{measure.shown(min(values))} to {measure.shown(max(values))}"
        if best is None:
            yield Tile(_title(measure), spread, "over the points")
        else:
            note = f"at the best point; {spread} over all"
            yield Tile(_title(measure), measure.shown(measure.of(best)), note)
    yield Tile("Points", f"{sweep.points:,}", f"{sweep.failed:,} failed", sweep.failed > 0)


def _charts(
    points: list[SweepRow], axes: dict[str, list[str]], measures: list[SweepMeasure]
) -> Section:
    across = max(reversed(axes), key=lambda axis: len(axes[axis]))
    others = [axis for axis in axes if axis != across]
    lines: dict[str, list[SweepRow]] = {}
    for point in points:
        lines.setdefault(_label(point, others), []).append(point)
    swings = _swings(points, axes, measures[0])
    moves = ", ".join(f"{_name(axis)} {100 * swing:.1f}" for axis, swing in swings.items())
    moved = "attainment" if measures[0] in SERVING_MEASURES else "hit rate"
    finding = []
    if swings:
        finding.append(
            f"Changing one setting alone moves the {moved} by this many percentage points, on "
            f"average: {moves}."
        )
    if any(point.layout for point in points):
        finding.append("Each point is shown at its best layout.")
    if len(lines) <= _MOST_LINES:
        figures = [_line_figure(measure, across, axes[across], lines) for measure in measures]
    else:
        figures = [_range_figure(measures[0], axis, each, points) for axis, each in axes.items()]
        finding.append("Each chart fixes one setting and shows the range over all the others.")
    return Section("Which settings matter?", " ".join(finding), figures)


def _name(axis: str) -> str:
    return axis.replace("_", "-")


def _category_axis(axis: str, values: list[str]) -> plots.Axis:
    is_crowded = len(values) * max(map(len, values)) > 48
    return plots.category_axis(
        _name(axis),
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
        found = {_value(result, axis): measure.of(result) for result in results}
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
    layers = (plots.lines(series, x, y), plots.dots(points, x, y, size=50))
    chart = plots.panel(*(layer.encode(xOffset="series:O") for layer in layers))
    return Figure(_title(measure), chart, plots.line_keys(series) if len(series) > 1 else [])


def _range_figure(
    measure: SweepMeasure, axis: str, values: list[str], points: list[SweepRow]
) -> Figure:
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
    x, y = (
        _category_axis(axis, values),
        _value_axis(measure, [max(each) for each in found.values()]),
    )
    bars = plots.over(rows).mark_rule(color=SKY, strokeWidth=5, strokeCap="round", aria=False)
    ranges = bars.encode(x=alt.X(field="x", **x), y=alt.Y(field="low", **y), y2="high:Q")
    keys = [Key("median", BLUE, "dot"), Key("least to most", SKY, "line")]
    chart = plots.panel(ranges, plots.dots(rows, x, y))
    return Figure(f"{_title(measure)}, by {_name(axis)}", chart, keys)


def _listing(sweep: SweepSummary, points: list[SweepRow], measures: list[SweepMeasure]) -> Section:
    finding = "table.csv and table.parquet hold every layout of every point, with more figures."
    if sweep.seeds > 1:
        finding = f"Each is the mean of {sweep.seeds} seeds, with its 95% interval. {finding}"
    if len(points) > _MOST_ROWS:
        finding = f"These are the best {_MOST_ROWS} of {len(points):,}. {finding}"
        points = sorted(points, key=lambda p: -(measures[0].of(p) or 0) if measures else 0)
    table = sweep_table(sweep, points[:_MOST_ROWS])
    return Section("How does each point do?", finding, tables=[table])


def _failures(failures: list[SweepRow], axes: dict[str, list[str]]) -> Section:
    rows = [
        Row([_label(each, list(axes)) or each.trace, each.error or ""])
        for each in failures[:_MOST_ROWS]
    ]
    finding = f"{counted(len(failures), 'point')} gave no figures."
    if len(rows) < len(failures):
        finding += f" These are the first {len(rows)}; table.csv has them all."
    return Section("What failed?", finding, tables=[Table(["Point", "Why"], rows, labels=2)])


def _title(measure: SweepMeasure) -> str:
    return words.capitalized(measure.title).replace("\n", " ")


def _value_axis(measure: SweepMeasure, values: list[float]) -> plots.Axis:
    if measure.is_share:
        return plots.linear_axis(None, min(1.0, max(values) * 1.05), plots.SHARE)
    if measure.shown is latency:
        return plots.log_axis(None, values, plots.MILLISECONDS)
    return plots.linear_axis(None, max(values) * 1.05)
