"""Hit rate against capacity, for a run and for a curve."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from kvreplay.report.charts.theme import BLUE, INK
from kvreplay.report.html import plots
from kvreplay.report.html.chart_data import sample_curve
from kvreplay.report.html.parts import Figure, Key
from kvreplay.words.formatting import share, size

CURVE_COLUMNS = ("capacity_bytes", "hit_rate")


class Mark(NamedTuple):
    """A capacity that the page speaks of."""

    name: str
    color: str
    capacity_bytes: int
    hit_rate: float


def capacity_figure(
    corners: pl.DataFrame, marks: Sequence[Mark], ceiling: float, caption: str
) -> Figure:
    marks = [mark for mark in marks if mark.capacity_bytes > 0]
    capacities = corners["capacity_bytes"]
    # The axis starts where the curve is about to leave the floor, and ends on its plateau.
    rising = corners.filter(pl.col("hit_rate") >= ceiling / 20)["capacity_bytes"]
    sizes = [max(rising[0] / 2, 1), max(capacities[-1] * 1.5, 10)]
    sizes += [mark.capacity_bytes for mark in marks]
    curve = sample_curve(corners, min(sizes) / 1.3, max(sizes) * 1.3)
    x = plots.log_axis("Cache size", sizes, plots.BYTES)
    y = plots.linear_axis("Hit rate", min(1.0, ceiling * 1.05), plots.SHARE)
    lru = plots.Series(
        "LRU at every size", BLUE, *(curve[name].to_list() for name in CURVE_COLUMNS)
    )
    points = [
        {
            "x": mark.capacity_bytes,
            "y": mark.hit_rate,
            "color": mark.color,
            "tip": f"{mark.name}, {size(mark.capacity_bytes)}: {share(mark.hit_rate)}",
        }
        for mark in marks
    ]
    chart = plots.panel(plots.level(ceiling, y), plots.lines([lru], x, y), plots.dots(points, x, y))
    keys = [*plots.line_keys([lru]), Key(f"ceiling, {share(ceiling)}", INK, "dash")]
    keys += dict.fromkeys(Key(mark.name, mark.color, "dot") for mark in marks)
    return Figure("Hit rate against capacity", chart, keys, caption)
