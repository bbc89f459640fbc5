"""A probe as a plot: the roofline, and each sweep's share of the roof."""

import altair as alt
import polars as pl

from kvreplay.probe.result import Probe
from kvreplay.report.charts.axes import (
    count_axis,
    level,
    own_legends,
    panel_heading,
    roof_layers,
    title,
)
from kvreplay.report.charts.theme import GREY, PALETTE, Chart
from kvreplay.report.probe_tables import OPERATION_NAMES, measured_roof, probe_frame
from kvreplay.report.roofline_captions import rate_unit

_SWEEPS = (
    ("weights", "m", "Tokens"),
    ("kv_read", "batch", "Users"),
    ("attention", "batch", "Batch"),
    ("gated_gemm", "m", "M"),
)
_ROOF_SETTERS = "roof kernels"


def probe_plot(probe: Probe) -> Chart:
    roof = measured_roof(probe)
    names = {
        kind: _ROOF_SETTERS if n.startswith("roof") else n for kind, n in OPERATION_NAMES.items()
    }
    table = probe_frame(probe).with_columns(
        operation=pl.col("kind").replace(names),
        intensity=pl.col("flops") / pl.col("bytes"),
        rate=pl.col("flops") / pl.col("seconds") / rate_unit(roof)[1],
    )
    # A copy has no FLOPs, so it has no place on these axes.
    points = table.filter(pl.col("status") == "ok", pl.col("flops") > 0)
    serving = [name for name in names.values() if name != _ROOF_SETTERS]
    domain = [*serving, _ROOF_SETTERS]
    color = alt.Color(
        "operation:N",
        title=None,
        scale=alt.Scale(domain=domain, range=[*PALETTE[: len(serving)], GREY]),
    )
    symbol = alt.Shape("operation:N", title=None, scale=alt.Scale(domain=domain))
    roofs, x, y = roof_layers(roof, points["intensity"].to_list(), points["rate"].to_list())
    marks = alt.Chart(points).mark_point(size=70, opacity=0.85).encode(x, y, color, symbol)

    weights = points.filter(kind="weights").with_columns(label=pl.col("m").cast(pl.String))
    tokens = alt.Chart(weights).mark_text(align="left", dx=6, dy=8, fontSize=10, color=PALETTE[0])

    share_scale = alt.Scale(domain=[0, max(1, *points["roof_share"]) + 0.12], nice=False)
    share = alt.Y("roof_share:Q", title="Share of the roof", scale=share_scale).axis(format=".0%")
    panels = []
    for kind, field, label in _SWEEPS:
        sweep = table.filter(kind=kind)
        line = alt.Chart(sweep, width=170, height=150).mark_line(
            point=True, invalid="break-paths-filter-domains"
        )
        curve = line.encode(
            count_axis(field, label, sweep[field], most_ticks=6),
            share,
            color.legend(None),
            detail="n:N",
        )
        heading = panel_heading(sweep["operation"][0])
        panels.append((curve + level(1, "roof")).properties(title=heading))

    absent = table.filter(pl.col("status") != "ok").height
    note = f" {absent} failed or skipped operations are not drawn." if absent else ""
    return alt.vconcat(
        (roofs + marks + tokens.encode(x, y, text="label:N")).properties(width=740, height=380),
        alt.hconcat(*panels, spacing=20),
        title=title(
            f"Measured roofline of {probe.device_name}",
            f"{probe.backend}, {probe.dtype}; medians from cold caches.{note}",
        ),
        resolve=own_legends(),
    )
