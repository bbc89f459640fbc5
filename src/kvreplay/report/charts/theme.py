"""One look for every chart, and charts as image files.

Build a chart with plain Altair. `themed` gives it the look; `save_chart` and `to_svg` do so too.
The look is set on the chart, not on Altair, so a user's own charts keep their theme.
"""

import math
import os
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import altair as alt

from kvreplay.errors import UsageError
from kvreplay.files.outputs import write_output
from kvreplay.report.charts.render import ChartError, render

Chart: TypeAlias = (
    alt.Chart
    | alt.LayerChart
    | alt.FacetChart
    | alt.ConcatChart
    | alt.HConcatChart
    | alt.VConcatChart
)

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
PURPLE, SKY = "#cc79a7", "#56b4e9"
INK, GREY, FAINT = "#22272e", "#6b7280", "#e8eaed"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, "#7a5c00", GREY, "#5b3f9e", INK)
BOUND_COLORS = {"compute": BLUE, "memory": ORANGE}

_FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
_TEXT = {"labelColor": INK, "labelFontSize": 11, "titleColor": INK, "titleFontSize": 12}
THEME: dict[str, Any] = {
    "font": _FONT,
    "background": "white",
    "padding": 16,
    "view": {"stroke": None, "continuousWidth": 480, "continuousHeight": 300},
    "title": {
        "anchor": "start",
        "color": INK,
        "fontSize": 14,
        "offset": 12,
        "subtitleColor": GREY,
        "subtitleFontSize": 11,
        "subtitlePadding": 5,
    },
    "axis": _TEXT
    | {
        "domainColor": GREY,
        "gridColor": FAINT,
        "labelLimit": 280,
        "tickColor": GREY,
        "titleFontWeight": "normal",
        "titlePadding": 8,
    },
    "legend": _TEXT | {"labelLimit": 280},
    "header": _TEXT | {"labelFontSize": 12, "labelFontWeight": "bold"},
    "range": {"category": list(PALETTE), "ordinal": {"scheme": "viridis", "extent": [1.02, -0.15]}},
    "mark": {"color": BLUE},
    "line": {"strokeWidth": 2},
    "point": {"filled": True, "size": 50, "opacity": 1},
    "text": {"color": INK, "fontSize": 11},
    "concat": {"spacing": 36},
}

_MARK, _PNG_END_BYTES = b"Drawn by kvreplay", 12


def themed(chart: Chart) -> dict[str, Any]:
    """The chart's Vega-Lite specification, with its data inline and our look."""
    with alt.data_transformers.enable("default", max_rows=None):
        specification: dict[str, Any] = chart.to_dict()
    own = {key: value for key, value in specification.get("config", {}).items() if key != "view"}
    return specification | {"config": THEME | own}


def to_svg(chart: Chart) -> str:
    return render("svg", themed(chart)).decode()


def image_format(path: str | os.PathLike[str]) -> str:
    """`png` or `svg`, from the file's name. Call it before long work, to refuse a name early."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise UsageError(f"{os.fspath(path)}: expected a plot's name to end in .png or .svg")
    return kind


def save_chart(chart: Chart, path: str | os.PathLike[str], force: bool = False) -> None:
    """Write a PNG or an SVG, whole or not at all, with a comment that marks it as ours."""
    kind = image_format(path)
    try:
        image = render(kind, themed(chart))
    except ChartError as error:
        raise ChartError(f"{os.fspath(path)}: cannot draw: {error}") from error
    if kind == "svg":
        image += b"<!-- %s -->" % _MARK
    else:
        chunk = b"tEXtComment\0" + _MARK
        chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        image = image[:-_PNG_END_BYTES] + chunk + image[-_PNG_END_BYTES:]
    write_output(path, image, _MARK, force)


def log_ticks(low: float, high: float, most: int = 7) -> list[float]:
    """Round values between two ends of a log axis, as fine as so many allow."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for d in decades for step in steps if low <= (tick := step * 10.0**d) <= high]
        if len(ticks) <= most:
            break
    return ticks[:: math.ceil(len(ticks) / most) or 1]
