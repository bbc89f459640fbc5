"""Roofline sheets as plots."""

import altair as alt
import polars as pl

from kvreplay.report.charts.axes import count_axis, level, log_axis, own_legends, roof_layers, title
from kvreplay.report.charts.kernels import attention_plot, gemm_plot
from kvreplay.report.charts.theme import BOUND_COLORS, GREY, INK, PALETTE, PURPLE, Chart
from kvreplay.report.roofline_captions import (
    describe_replica,
    rate_unit,
    table_title,
    threshold_reuse,
)
from kvreplay.roofline.sheet import Roof, Sheet
from kvreplay.words.formatting import format_seconds, given_share, share

_CONTEXT = "Context, tokens"
_HEIGHT = 280
_MOST_OPERATORS = 7  # on the roofline, which has eight symbols


def sheet_plot(sheet: Sheet) -> Chart:
    if "gqa" in sheet.tables:
        return attention_plot(sheet)
    if "gemm" in sheet.tables:
        return gemm_plot(sheet)
    draw = {"decode": _decode, "prefill": _prefill, "threshold": _threshold, "step": _step}
    rows = []
    for name, table in sheet.tables.items():
        notes = [describe_replica(sheet)]
        if "fits" in table.columns and not table["fits"].all():
            notes.append("Hollow points do not fit the replica's KV pool.")
        heading = title(table_title(name, sheet.settings), *notes)
        rows.append(draw[name](table, sheet.roof).properties(title=heading))
    return alt.vconcat(*rows, resolve=own_legends())


def _with_rate(table: pl.DataFrame, roof: Roof) -> pl.DataFrame:
    return table.with_columns(
        rate=pl.col("flops") / pl.col("seconds") / roof.gpus / rate_unit(roof)[1],
        milliseconds=pl.col("seconds") * 1e3,
    )


def _series_color(table: pl.DataFrame, label: str) -> alt.Color:
    order = table["series"].unique(maintain_order=True).to_list()
    return alt.Color("series:O", title=label, scale=alt.Scale(domain=order))


def _points(table: pl.DataFrame, x: alt.X, y: alt.Y, color: alt.Color) -> alt.LayerChart:
    base = alt.Chart(table).encode(x, y)
    hollow = base.transform_filter("!datum.fits").mark_point(size=22, color="white")
    return alt.LayerChart(layer=[base.mark_point().encode(color), hollow])


def _curves(table: pl.DataFrame, x: alt.X, y: alt.Y, color: alt.Color) -> alt.LayerChart:
    lines = alt.Chart(table).mark_line().encode(x, y, color)
    return alt.LayerChart(layer=[lines, _points(table, x, y, color)], width=250, height=_HEIGHT)


def _on_roofline(table: pl.DataFrame, roof: Roof, color: alt.Color) -> Chart:
    roofs, x, y = roof_layers(roof, table["intensity"].to_list(), table["rate"].to_list())
    return alt.LayerChart(layer=[roofs, _points(table, x, y, color)], width=420, height=_HEIGHT)


def _decode(table: pl.DataFrame, roof: Roof) -> Chart:
    table = _with_rate(table, roof).with_columns(series=pl.col("batch").cast(pl.String))
    color = _series_color(table, "Batch")
    x = count_axis("context", _CONTEXT, table["context"])
    time = alt.Y("milliseconds", **log_axis("Time a token, ms", table["milliseconds"]))
    speed = alt.Y("tokens_per_s", **log_axis("Tokens/s a replica", table["tokens_per_s"]))
    return alt.hconcat(
        _on_roofline(table, roof, color),
        _curves(table, x, time, color),
        _curves(table, x, speed, color),
    )


def _prefill(table: pl.DataFrame, roof: Roof) -> Chart:
    table = _with_rate(table, roof).with_columns(
        series=pl.Series([given_share(reuse) for reuse in table["reuse"]])
    )
    color = _series_color(table, "Reuse")
    x = count_axis("context", _CONTEXT, table["context"])
    intensity = alt.Y("intensity", **log_axis("FLOP/byte", [*table["intensity"], roof.ridge]))
    time = alt.Y("milliseconds", **log_axis("Time, ms", table["milliseconds"]))
    return alt.hconcat(
        _on_roofline(table, roof, color),
        _curves(table, x, intensity, color) + level(roof.ridge, "ridge", "right"),
        _curves(table, x, time, color),
    )


def _threshold(table: pl.DataFrame, roof: Roof) -> Chart:
    new_labels, reuse_labels = [], []
    for context, below, cached, _ in table.iter_rows():
        extreme = {None: "never", 0: "always"}.get(cached)
        new_labels.append(extreme or f"{below:,}")
        reuse_labels.append(extreme or threshold_reuse(cached, context))
    table = table.with_columns(
        pl.col("reuse").fill_null(1.0),
        new_label=pl.Series(new_labels),
        reuse_label=pl.Series(reuse_labels),
    )
    base = alt.Chart(table, width=420, height=_HEIGHT).encode(
        count_axis("context", _CONTEXT, table["context"], margin=1.5)
    )

    most = 1.15 * max(table["memory_bound_below"])
    least = max(-0.08, 1 - 1.15 * max(1 - min(table["reuse"]), 1e-4))  # room for a label below 0
    new = alt.Y("memory_bound_below:Q", title="New tokens; memory-bound where shaded")
    reuse = alt.Y("reuse:Q", title="Reuse; memory-bound where shaded").axis(format="~%")
    return alt.hconcat(
        _border(base.encode(new.scale(domain=[0, most], nice=False)), "new_label", 0, -9),
        _border(base.encode(reuse.scale(domain=[least, 1], nice=False)), "reuse_label", 1, 12),
    )


def _border(curve: alt.Chart, label: str, shaded_to: float, label_dy: int) -> Chart:
    shade = curve.mark_area(color=BOUND_COLORS["memory"], opacity=0.18)
    return alt.LayerChart(
        layer=[
            shade.encode(y2=alt.datum(shaded_to)),
            curve.mark_line(point=True),
            curve.mark_text(align="left", dx=5, dy=label_dy).encode(text=label),
        ]
    )


def _step(table: pl.DataFrame, roof: Roof) -> Chart:
    table = _with_rate(table, roof)
    labels = [f"{format_seconds(r['seconds'])}, {share(r['time_share'])}" for r in table.to_dicts()]
    operators = table.with_columns(label=pl.Series(labels)).head(-1)
    whole = format_seconds(table["seconds"][-1])
    colors = BOUND_COLORS | {"link": PURPLE, "overhead": GREY}
    present = [bound for bound in colors if bound in operators["bound"]]
    bound = alt.Color("bound:N", title="Bound").legend(orient="bottom", titleOrient="left")
    scale = alt.Scale(domain=[0, 1.35 * max(operators["milliseconds"])], nice=False)
    base = alt.Chart(operators, width=320, height=_HEIGHT).encode(
        alt.X("milliseconds:Q", title=f"Time, ms ({whole} in all)", scale=scale),
        alt.Y("operator:N", sort=None, axis=alt.Axis(title=None, ticks=False, labelPadding=6)),
    )
    bars = base.mark_bar().encode(bound.scale(domain=present, range=[colors[b] for b in present]))

    placed = table.filter(pl.col("intensity") > 0)
    points = pl.concat([placed.tail(1), placed.head(-1).head(_MOST_OPERATORS)])
    roofs, x, y = roof_layers(roof, points["intensity"].to_list(), points["rate"].to_list())
    names = points["operator"].to_list()
    heading = f"Total and slowest {len(names) - 1}"
    # Operators often coincide, so each is drawn smaller than the one below it.
    sizes = pl.Series([100.0, *(420 * 0.65**n for n in range(len(names) - 1))])
    marks = alt.Chart(points.with_columns(size=sizes)).mark_point(stroke="white", strokeWidth=0.6)
    marks = marks.encode(
        x,
        y,
        alt.Color("operator:N", title=heading).scale(domain=names, range=[INK, *PALETTE]),
        alt.Shape("operator:N", title=heading).scale(domain=names),
        alt.Size("size:Q", scale=None, legend=None),
    )
    return alt.hconcat(
        bars + base.mark_text(align="left", dx=4).encode(text="label:N"),
        (roofs + marks).properties(width=420, height=_HEIGHT),
        resolve=own_legends(),
    )
