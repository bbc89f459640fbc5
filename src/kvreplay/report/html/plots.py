"""The few kinds of chart that the pages share.

Every chart has one width, which the page scales to its column. Text from a user enters a chart as
data only, never as a field's name or part of an expression.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import altair as alt
import numpy as np

from kvreplay.arrays import Floats
from kvreplay.report.charts.theme import GREY, INK, PALETTE, Chart, log_ticks
from kvreplay.report.html.parts import Figure, Key
from kvreplay.words.formatting import printable, share

PALE = "#c3c9d1"
_WIDTH, _HEIGHT = 400, 236

# How an axis writes its ticks.
NUMBER = "format(datum.value, ',~r')"
SHARE = "format(datum.value, '~%')"
BYTES = r"replace(format(datum.value, '~s'), /([kMGTP]?)$/, ' $1') + 'B'"
MILLISECONDS = (
    "datum.value < 1000 ? format(datum.value, '~r') + ' ms' "
    ": format(datum.value / 1000, ',~r') + ' s'"
)

Axis = dict[str, Any]  # arguments for `alt.X` or `alt.Y`


class Series(NamedTuple):
    label: str
    color: str
    x: Sequence[Any]
    y: Sequence[float | None]


def log_axis(title: str | None, values: Iterable[float], labels: str = NUMBER) -> Axis:
    """A little room around the values, and round ticks."""
    positive = [value for value in values if value > 0] or [1.0]
    low, high = min(positive) / 1.3, max(positive) * 1.3
    scale = alt.Scale(type="log", domain=[low, high], nice=False)
    return _axis(title, scale, labelExpr=labels, values=log_ticks(low, high))


def linear_axis(
    title: str | None, top: float, labels: str = NUMBER, nice: bool = True, whole: bool = False
) -> Axis:
    """An axis from 0. A `whole` one has ticks at whole numbers only."""
    scale = alt.Scale(domain=[0, top or 1], nice=5 if nice else False)
    return _axis(title, scale, labelExpr=labels, tickCount=5, tickMinStep=int(whole))


def share_axis(title: str | None, bottom: float = 0.0) -> Axis:
    return _axis(title, alt.Scale(domain=[bottom, 1.0], nice=5), labelExpr=SHARE, tickCount=5)


def category_axis(title: str | None, names: Sequence[str], **look: Any) -> Axis:
    scale = alt.Scale(domain=[text(name) for name in names])
    return _axis(title and text(title), scale, grid=False, **look) | {"type": "nominal"}


def _axis(title: str | None, scale: alt.Scale, **look: Any) -> Axis:
    axis = alt.Axis(
        domain=False, ticks=False, labelPadding=6, labelColor=GREY, titleColor=GREY, **look
    )
    return {"type": "quantitative", "title": title, "scale": scale, "axis": axis}


def text(words: str) -> str:
    """The words, with any character that XML cannot hold replaced."""
    return printable(words).translate({0xFFFE: "\ufffd", 0xFFFF: "\ufffd"})


def over(rows: Sequence[Mapping[str, Any]]) -> alt.Chart:
    clean = [{k: text(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows]
    return alt.Chart({"values": clean})


def panel(*layers: alt.Chart, height: int = _HEIGHT) -> Chart:
    size = alt.AutoSizeParams(type="fit", contains="padding")
    padding = {"left": 1, "right": 4, "top": 4, "bottom": 2}
    return alt.LayerChart(
        layer=list(layers), width=_WIDTH, height=height, autosize=size, padding=padding
    )


def own_color() -> alt.Color:
    return alt.Color(field="color", type="nominal", scale=None)


def lines(series: Sequence[Series], x: Axis, y: Axis, **look: Any) -> alt.Chart:
    """The first series lies on top."""
    rows = [
        {"series": place, "color": each.color, "x": across, "y": up}
        for place, each in reversed(list(enumerate(series)))
        for across, up in zip(each.x, each.y, strict=True)
    ]
    marks = over(rows).mark_line(aria=False, strokeJoin="round", **look)
    drawn: alt.Chart = marks.encode(
        x=alt.X(field="x", **x), y=alt.Y(field="y", **y), color=own_color(), detail="series:N"
    )
    return drawn


def dots(rows: Sequence[Mapping[str, Any]], x: Axis, y: Axis, **look: Any) -> alt.Chart:
    """Each row has `x`, `y`, `color`, and a `tip` to show on hover."""
    look = {"size": 70, "stroke": "white", "strokeWidth": 1, **look}
    marks = over(rows).mark_point(**look)
    fill = alt.Fill(field="color", type="nominal", scale=None)
    drawn: alt.Chart = marks.encode(
        x=alt.X(field="x", **x), y=alt.Y(field="y", **y), fill=fill, description="tip:N"
    )
    return drawn


def counted_dots(rows: Sequence[Mapping[str, Any]], x: Axis, y: Axis) -> alt.Chart:
    """As `dots`, each with an area that grows with its `count`. The small lie on top."""
    rows = sorted(rows, key=lambda row: -row["count"])
    area = alt.Size(field="count", type="quantitative", legend=None).scale(
        domain=[0, rows[0]["count"] if rows else 1], range=[14, 260]
    )
    drawn: alt.Chart = dots(rows, x, y, fillOpacity=0.5, strokeWidth=0).encode(size=area)
    return drawn


def labels(rows: Sequence[Mapping[str, Any]], x: Axis, y: Axis, **look: Any) -> alt.Chart:
    """Each row has `x`, `y` and a `label`."""
    marks = over(rows).mark_text(aria=False, **look)
    drawn: alt.Chart = marks.encode(
        x=alt.X(field="x", **x), y=alt.Y(field="y", **y), text="label:N"
    )
    return drawn


def level(value: float, y: Axis) -> alt.Chart:
    """A dashed line across the chart."""
    return _dashed(value, y=alt.Y(field="at", **y))


def limit(value: float, x: Axis) -> alt.Chart:
    """A dashed line down the chart."""
    return _dashed(value, x=alt.X(field="at", **x))


def _dashed(value: float, **place: Any) -> alt.Chart:
    rule = over([{"at": value}]).mark_rule(color=INK, strokeDash=[4, 3], aria=False)
    drawn: alt.Chart = rule.encode(**place)
    return drawn


def line_keys(series: Iterable[Series]) -> list[Key]:
    return list(dict.fromkeys(Key(each.label, each.color, "line") for each in series))


def share_bars(
    title: str,
    bars: Mapping[str, Mapping[str, float]],
    colors: Mapping[str, str],
    caption: str = "",
    top: float = 1.0,
    shown: Callable[[float], str] | None = None,
) -> Figure:
    """A stacked bar for each of `bars`. Parts that are 0 in all of them stay out of the legend.

    With `shown`, which puts one in words, they are amounts and not shares.
    """
    rows, figures = [], []
    for name, shares in bars.items():
        left = 0.0
        for part, color in colors.items():
            if (width := shares.get(part, 0.0)) > 0:
                tip = f"{name}, {part}: {(shown or share)(width)}"
                rows.append({"y": name, "x": left, "to": left + width, "color": color, "tip": tip})
                if width >= 0.09 * top:
                    ink = "white" if _is_dark(color) else INK
                    label = shown(width) if shown else share(width, digits=1 if top < 0.3 else 0)
                    figures.append({"x": left + width / 2, "y": name, "label": label, "color": ink})
                left += width
    x = linear_axis(None, top) if shown else linear_axis(None, top, SHARE)
    y = category_axis(None, list(bars), labelLimit=150)
    marks = over(rows).mark_bar(height=alt.RelativeBandSize(0.76))
    chart = panel(
        marks.encode(
            x=alt.X(field="x", **x),
            x2="to:Q",
            y=alt.Y(field="y", **y),
            color=own_color(),
            description="tip:N",
        ),
        labels(figures, x, y, fontSize=10).encode(color=own_color()),
        height=30 + len(bars) * min(38, max(22, 180 // len(bars))),
    )
    used = [part for part in colors if any(shares.get(part, 0) > 0 for shares in bars.values())]
    return Figure(title, chart, [Key(part, colors[part]) for part in used], caption)


def amount_bars(
    title: str, bars: Mapping[str, Mapping[str, float]], shown: Callable[[float], str]
) -> Figure:
    names = dict.fromkeys(part for each in bars.values() for part in each)
    colors = dict(zip(names, cycle(PALETTE), strict=False))
    return share_bars(
        title, bars, colors, "", max(sum(each.values()) for each in bars.values()), shown
    )


def _is_dark(color: str) -> bool:
    red, green, blue = bytes.fromhex(color[1:])
    return 0.299 * red + 0.587 * green + 0.114 * blue < 140


def steps(name: str, color: str, edges: Floats, values: Floats) -> Series:
    """Each value holds for the whole of its bin. An unknown one leaves a gap."""
    heights = [None if np.isnan(value) else value for value in np.repeat(values, 2).tolist()]
    return Series(name, color, np.repeat(edges, 2)[1:-1].tolist(), heights)


def peak(series: Sequence[Series]) -> float:
    return max((value or 0.0 for each in series for value in each.y), default=0.0)


def time_figure(
    title: str, series: list[Series], least_top: float, tick_labels: str = NUMBER
) -> Figure:
    end_s, units = series[0].x[-1], (("Hours", 3600), ("Minutes", 60))
    unit, length = next((each for each in units if end_s >= 4 * each[1]), ("Seconds", 1))
    x = linear_axis(f"{unit} from the first arrival", end_s / length, nice=False)
    y = linear_axis(None, max(peak(series), least_top), tick_labels)
    scaled = [each._replace(x=[time / length for time in each.x]) for each in series]
    chart = panel(lines(scaled, x, y, strokeWidth=1.5), height=150)
    return Figure(title, chart, line_keys(series))
