"""Axes and roofs that the roofline plots share."""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import Any, Literal

import altair as alt
import polars as pl

from kvreplay.report.charts.theme import GREY, INK, log_ticks
from kvreplay.report.roofline_captions import rate_unit
from kvreplay.roofline.sheet import Roof
from kvreplay.words.formatting import amount, format_bytes, format_flops, printable


def title(text: str, *subtitle: str) -> alt.Title:
    return alt.Title(printable(text), subtitle=[printable(line) for line in subtitle])


def panel_heading(text: str) -> alt.Title:
    return alt.Title(printable(text), fontSize=12, offset=8, frame="group", limit=420)


def own_legends() -> alt.Resolve:
    return alt.Resolve(scale=alt.ScaleResolveMap(color="independent", shape="independent"))


def count_axis(
    field: str, label: str, values: Iterable[int], margin: float = 1.2, most_ticks: int = 11
) -> alt.X:
    """A log axis with a tick at each value that was asked for, as far as they fit."""
    distinct = sorted(set(values))
    ticks = distinct[:: ceil(len(distinct) / most_ticks)]
    text = "format(datum.value, datum.value % 1000 ? ',' : '~s')"
    axis = alt.Axis(values=ticks, labelExpr=text, labelOverlap="greedy", labelFlush=False)
    scale = alt.Scale(type="log", nice=False, domain=[distinct[0] / margin, distinct[-1] * margin])
    return alt.X(field, type="quantitative", title=label, scale=scale, axis=axis)


def log_axis(label: str, values: Iterable[float]) -> dict[str, Any]:
    """Arguments for `alt.X` or `alt.Y`: a little room around the values, and round ticks."""
    positive = [value for value in values if value > 0]
    low, high = min(positive) / 1.4, max(positive) * 1.4
    return {
        "type": "quantitative",
        "title": label,
        "scale": alt.Scale(type="log", domain=[low, high], nice=False),
        "axis": alt.Axis(values=log_ticks(low, high, most=9), format=",~r", labelFlush=False),
    }


def level(value: float, label: str, side: Literal["left", "right"] = "left") -> alt.LayerChart:
    """A dashed line across a plot, named at one end."""
    base = alt.Chart(pl.DataFrame({"level": [value]})).encode(y="level:Q")
    edge, inward = (0, 5) if side == "left" else ("width", -5)
    name = base.mark_text(text=label, align=side, baseline="bottom", dx=inward, dy=-4, color=GREY)
    return alt.LayerChart(
        layer=[base.mark_rule(color=GREY, strokeDash=[5, 4]), name.encode(x=alt.value(edge))]
    )


def roof_layers(
    roof: Roof, intensities: Sequence[float], rates: Sequence[float]
) -> tuple[alt.LayerChart, alt.X, alt.Y]:
    """The two roofs and the ridge, and axes for the fields `intensity` and `rate`.

    Rates are in `rate_unit`, for each GPU.
    """
    unit, scale = rate_unit(roof)
    least, most = min(*intensities, roof.ridge / 8), max(*intensities, roof.ridge * 8)
    # The ridge stays far enough from each side for the name of that roof to fit.
    least = min(least, roof.ridge * (roof.ridge / most) ** 0.45)
    most = max(most, roof.ridge * (roof.ridge / least) ** 0.65)
    corners = [least / 1.4, roof.ridge, most * 1.4]
    heights = [min(roof.flops_per_s, x * roof.bytes_per_s) / scale for x in corners]
    x = alt.X("intensity", **log_axis("Arithmetic intensity, FLOP/byte", [least, most]))
    y_label = unit if roof.gpus == 1 else f"{unit} a GPU"
    y = alt.Y("rate", **log_axis(y_label, [*heights, heights[-1] * 1.4, *rates]))
    outline = alt.Chart(pl.DataFrame({"intensity": corners, "rate": heights}))
    ridge = alt.Chart(pl.DataFrame({"intensity": corners[1:2], "rate": heights[1:2]}))
    peak = format_flops(roof.flops_per_s, "FLOP/s")
    layers = [
        ridge.mark_rule(color=GREY, strokeDash=[5, 4]).encode(x=x),
        outline.mark_line(color=INK, strokeWidth=1.5).encode(x=x, y=y),
        ridge.mark_text(text=f"compute roof, {peak}", align="left", dx=6, dy=-14).encode(x=x, y=y),
        ridge.mark_text(
            text=f"memory roof, {format_bytes(roof.bytes_per_s)}/s", align="right", dx=-8, dy=-14
        ).encode(x=x, y=y),
        ridge.mark_text(
            text=f"ridge {amount(roof.ridge)}", align="left", dx=5, dy=-9, color=GREY
        ).encode(x=x, y=alt.value("height")),
    ]
    return alt.LayerChart(layer=layers), x, y
