"""The attention and GEMM sheets as plots."""

import altair as alt
import polars as pl

from kvreplay.errors import UsageError
from kvreplay.report.charts.axes import count_axis, level, panel_heading, title
from kvreplay.report.charts.theme import BLUE, GREEN, GREY, INK, ORANGE, PALETTE, PURPLE, Chart
from kvreplay.report.roofline_captions import (
    NOT_AVAILABLE,
    describe_roof,
    gemm_title,
    gqa_title,
    has_name,
    panel_title,
    shape_title,
    sweep_title,
)
from kvreplay.roofline.sheet import Sheet
from kvreplay.words.formatting import amount, counted, format_bytes, format_seconds, printable

_MOST_PANELS = 24
_MOST_BARS = 120
_MOST_KERNELS = 8
_TRAFFIC = (
    ("Rank-to-rank copies", "copies", "copy_bytes", PURPLE),
    ("Memory reads", "reads", "read_bytes", ORANGE),
    ("Memory writes", "writes", "write_bytes", GREEN),
)


def attention_plot(sheet: Sheet) -> Chart:
    sweep = sheet.tables["sweep"].with_columns(microseconds=pl.col("seconds") * 1e6)
    x = count_axis("batch", "Batch", sweep["batch"])
    line = alt.Chart(sweep, width=245, height=190).mark_line(point=True)
    reachable = sweep["flops"][0] / sweep["roof_seconds"][0] / 1e12
    rate_scale = alt.Scale(domain=[0, reachable * 1.12], nice=False)
    curves = alt.hconcat(
        line.encode(x, alt.Y("microseconds:Q", title="Time, µs")),
        line.encode(x, alt.Y("tflops_per_s:Q", title="TFLOP/s", scale=rate_scale))
        + level(reachable, f"{sweep['bound'][0]} roof"),
        line.encode(
            x,
            alt.Y("linearity:Q", title="Linearity", scale=alt.Scale(domain=[0, 1.12], nice=False)),
        )
        + level(1, "time in proportion to batch"),
        title=title(sweep_title(sheet.settings), describe_roof(sheet.roof)),
    )
    gqa = sheet.tables["gqa"]
    panels = alt.vconcat(
        *(
            _gqa_panel(panel, gqa.filter(phase=panel["phase"][0]), sheet.settings["splits"])
            for panel in gqa.partition_by("phase", "ranks")
        ),
        spacing=18,
        title=title(
            gqa_title(sheet.settings),
            "Totals over ranks, as count · bytes. Bars of bytes share one scale within a phase.",
        ),
    )
    return alt.vconcat(curves, panels)


def _gqa_panel(panel: pl.DataFrame, phase: pl.DataFrame, splits: int) -> Chart:
    rows = panel.to_dicts()
    most_bytes = max(max(phase[size]) for _, _, size, _ in _TRAFFIC)
    names = [counted(r["kv_heads"], "KV head") for r in rows]

    def bars(heading: str, field: str, most: float, color: str, labels: list[str]) -> Chart:
        is_first = field == "gemms"
        data = pl.DataFrame({"heads": names, "value": panel[field], "label": labels})
        axis = alt.Axis(title=None, ticks=False, labels=is_first, labelPadding=6)
        base = alt.Chart(data, width=110 if is_first else 180, height=alt.Step(17)).encode(
            alt.X("value:Q", axis=None, scale=alt.Scale(domain=[0, most * 1.85], nice=False)),
            alt.Y("heads:N", sort=None, axis=axis),
        )
        text = base.mark_text(align="left", dx=4).encode(text="label:N")
        name = alt.Title(heading, fontSize=11, fontWeight="normal", frame="group", offset=4)
        return alt.LayerChart(layer=[base.mark_bar(color=color), text], title=name)

    cells = [bars("GEMMs", "gemms", max(phase["gemms"]), BLUE, [f"{r['gemms']:,}" for r in rows])]
    for heading, count, size, color in _TRAFFIC:
        labels = [f"{r[count]:,} · {format_bytes(r[size])}" if r[count] else "none" for r in rows]
        cells.append(bars(heading, size, most_bytes, color, labels))
    times = [f"{format_seconds(r['roof_seconds'])}, {r['bound']}" for r in rows]
    cells.append(bars("Roof time, bound", "roof_seconds", max(phase["roof_seconds"]), GREY, times))
    heading = panel_title(rows[0]["phase"], rows[0]["ranks"], splits)
    return alt.hconcat(*cells, spacing=12, title=panel_heading(heading))


def gemm_plot(sheet: Sheet) -> Chart:
    """A panel against M for each swept shape, and bars for those with one M."""
    table = sheet.tables["gemm"].with_columns(
        pl.col("kernel").map_elements(printable, return_dtype=pl.String)
    )
    kernels = table["kernel"].unique(maintain_order=True).to_list()
    roofs = table.filter(status="roof")["kernel"].n_unique()
    is_swept = pl.col("m").n_unique().over("shape") > 1
    swept = table.filter(is_swept).partition_by("shape")
    single = table.filter(~is_swept)
    for count, most, what in (
        (len(swept), _MOST_PANELS, "swept shapes"),
        (single.height, _MOST_BARS, "bars"),
        (len(kernels) - roofs, _MOST_KERNELS, "measured kernels"),
    ):
        if count > most:
            raise UsageError(
                f"--plot: {count:,} {what} would be unreadable; up to {most} fit. "
                "Choose fewer with --shape, or in the --measured file"
            )
    if single.is_empty():
        single = table.filter(pl.col("m") == pl.col("m").max().over("shape"))

    colors = [INK, "#9ca3af"][:roofs] + [color for color in PALETTE if color != GREY]
    legend = alt.Legend(orient="top", title=None, columns=4)
    color = alt.Color("kernel:N", scale=alt.Scale(domain=kernels, range=colors), legend=legend)
    top = 1.08 * max(table["tflops_per_s"].drop_nulls())
    scale = alt.Scale(domain=[0, top], nice=False)
    columns = 2 if len(swept) <= 4 else 3
    parts: list[Chart] = []
    if swept:
        panels = (_against_m(shape, color, scale) for shape in swept)
        parts.append(alt.concat(*panels, columns=columns))
    parts.append(_shape_bars(single, kernels, color, top))
    return alt.vconcat(*parts, title=title(gemm_title(sheet.settings), describe_roof(sheet.roof)))


def _against_m(shape: pl.DataFrame, color: alt.Color, scale: alt.Scale) -> Chart:
    x = count_axis("m", "M", shape["m"])
    y = alt.Y("tflops_per_s:Q", title="TFLOP/s", scale=scale)
    # A line breaks at a point without a time: joining its neighbours would draw a figure for it.
    base = alt.Chart(shape, width=360, height=240).encode(x, y, color)
    layers = [
        base.mark_line(invalid="break-paths-filter-domains"),
        base.mark_point(invalid="filter", size=40),
    ]
    absent = shape.filter(pl.col("seconds").is_null())
    if absent.height:
        stacked = absent.with_columns(row=pl.int_range(pl.len()).over("m"))
        text = alt.Chart(stacked).mark_text(
            text=NOT_AVAILABLE, fontWeight="bold", fontSize=10, dy=alt.expr("-8 - 12 * datum.row")
        )
        layers.append(text.encode(x=x, y=alt.value("height"), color=color))
    return alt.LayerChart(layer=layers, title=panel_heading(shape_title(shape.row(0, named=True))))


def _shape_bars(table: pl.DataFrame, kernels: list[str], color: alt.Color, top: float) -> Chart:
    names, labels = [], []
    for row in table.to_dicts():
        sizes = f"{row['m']}×{row['n']}×{row['k']}"
        names.append(printable(f"{row['shape']}: {sizes}") if has_name(row) else sizes)
        share = f" ({row['roof_share']:.0%})" if row["roof_share"] else ""
        labels.append(amount(row["tflops_per_s"]) + share if row["seconds"] else NOT_AVAILABLE)
    data = table.with_columns(
        name=pl.Series(names), label=pl.Series(labels), end=pl.col("tflops_per_s").fill_null(0)
    )
    scale = alt.Scale(domain=[0, top * 1.06], nice=False)
    height = table["shape"].n_unique() * (16 * len(kernels) + 12)
    base = alt.Chart(data, width=780, height=height).encode(
        alt.Y("name:N", sort=None, axis=alt.Axis(title=None, ticks=False, labelPadding=6)),
        alt.YOffset("kernel:N", sort=kernels),
    )
    x = alt.X("tflops_per_s:Q", title="TFLOP/s", scale=scale).axis(tickCount=8)
    bars = base.mark_bar().encode(x, color)
    ink = alt.when(alt.datum.label == NOT_AVAILABLE).then(color).otherwise(alt.value(INK))
    text = base.mark_text(align="left", dx=4).encode(x="end:Q", text="label:N", color=ink)
    return alt.LayerChart(layer=[bars, text], title=panel_heading("By shape, M×N×K"))
