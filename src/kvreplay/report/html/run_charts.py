"""The charts of `kvreplay run`."""

from itertools import cycle
from typing import Any

import numpy as np
import polars as pl

from kvreplay.evaluate.summary import Serving, Summary
from kvreplay.files.saved import CURVE, LATENCIES, REQUESTS
from kvreplay.report.charts.theme import BLUE, GREEN, INK, PALETTE
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import plots
from kvreplay.report.html.breakdowns import (
    BOUND_COLORS,
    gpu_time_figure,
    hits_figure,
    latency_figure,
)
from kvreplay.report.html.capacity import CURVE_COLUMNS, Mark, capacity_figure
from kvreplay.report.html.chart_data import log_cells
from kvreplay.report.html.latency import LATENCY_COLUMNS, fleet_charts, latency_charts, load_charts
from kvreplay.report.html.model_charts import model_charts
from kvreplay.report.html.parts import Charts, Figure, Key
from kvreplay.report.sections.run import CACHE, FLEET, LATENCY, LOAD, ROOFLINE, TIME
from kvreplay.report.sections.run_tables import leading
from kvreplay.report.sections.stated import Stated
from kvreplay.words.formatting import amount, counted, share, size

_PHASE_COLORS = {"prefill": BLUE, "decode": GREEN}
_TERA, _MOST_DRAWN = 1e12, 10


def run_charts(summary: Summary, saved: Saved) -> dict[str, Charts]:
    if summary.models:
        return model_charts(dict(zip(summary.models, summary.serving, strict=False)))
    drawn = leading([layout for layout in summary.serving if layout.completed], _MOST_DRAWN)
    charts = {ROOFLINE: _roofline_charts(summary, saved)}
    if summary.ceiling.hit_rate:
        charts[CACHE] = _cache_charts(summary, summary.ceiling.hit_rate, drawn, saved)
    if drawn:
        latencies, named = saved.table(LATENCIES, LATENCY_COLUMNS), {e.layout: e for e in drawn}
        charts[LATENCY] = latency_charts(summary, drawn, latencies)
        charts[LOAD] = load_charts(summary, drawn, latencies)
        charts[FLEET] = fleet_charts(drawn)
        charts[TIME] = Charts([latency_figure(named), gpu_time_figure(leading(drawn, 5))])
    return charts


def _cache_charts(summary: Summary, ceiling: float, layouts: list[Serving], saved: Saved) -> Charts:
    marks = [
        Mark(cache.spec, color, cache.capacity_bytes or 0, cache.hit_rate or 0.0)
        for cache, color in zip(summary.caches, cycle(PALETTE[1:]))
    ]
    caption = "One cache that sees all the traffic, a request at a time."
    if has_ttl := Stated.of(summary.settings).ttl is not None:
        caption += " The line has no time to live; the dots do."
    if summary.caches[0].prefix_hit_rate is not None:
        caption += " The line was replayed at each doubling of the size."
    corners = saved.table(CURVE, CURVE_COLUMNS)
    figures = [capacity_figure(corners, marks, ceiling, caption)]
    most, of_what = ceiling, "the ceiling"
    if summary.caches[0].prefix_hit_rate is not None:
        most = float(corners["hit_rate"][-1])
        of_what = f"the {share(most)} that the engine's checkpoints allow"
    enough = np.interp(0.9 * most, corners["hit_rate"].cum_max(), corners["capacity_bytes"])
    finding = (
        f"One LRU cache of about {size(round(float(f'{enough:.2g}')))} would get nine tenths of "
        f"{of_what}{' if nothing expired' if has_ttl else ''}."
    )
    if layouts:
        figures.append(hits_figure({layout.layout: layout for layout in layouts}))
    return Charts(figures, finding)


def _roofline_charts(summary: Summary, saved: Saved) -> Charts:
    columns = [f"{phase}_{name}" for phase in _PHASE_COLORS for name in ("flops", "intensity", "s")]
    requests = saved.table(REQUESTS, ["warmup", *columns]).filter(~pl.col("warmup"))
    shares, caption = summary.roofline.memory_bound_shares(), ""
    if blur := summary.roofline.block_blur:
        shares["prefills, finest blocks"] = (
            blur.memory_bound_at_most / summary.trace.measured_requests
        )
        caption = "The last bar is the most that finer blocks could make memory-bound."
    bars = {
        name: {"compute-bound": 1 - part, "memory-bound": part} for name, part in shares.items()
    }
    by_phase = plots.share_bars("What bounds each phase", bars, BOUND_COLORS, caption)
    return Charts([_roofline(summary, requests), by_phase])


def _roofline(summary: Summary, requests: pl.DataFrame) -> Figure:
    roofline = summary.roofline
    # By label and colour: a ridge and a peak.
    shapes = {("datasheet roof", INK): (roofline.ridge, roofline.peak_flops_per_s / _TERA)}
    if len({(pool.ridge, pool.peak_flops_per_s) for pool in roofline.pools}) > 1:
        shapes = {
            (f"{pool.role} roof, {pool.gpu}", _PHASE_COLORS[pool.role]): (
                pool.ridge,
                pool.peak_flops_per_s / _TERA,
            )
            for pool in roofline.pools
        }
    ridges = sorted({ridge for ridge, _ in shapes.values()})
    cells: list[dict[str, Any]] = []
    for phase, color in _PHASE_COLORS.items():
        rates = requests[f"{phase}_flops"] / requests[f"{phase}_s"] / _TERA
        intensity = requests[f"{phase}_intensity"].to_numpy()
        for cell in log_cells(intensity, rates.to_numpy()).to_dicts():
            tip = (
                f"{counted(cell['count'], phase)} near {amount(cell['x'])} FLOPs a "
                f"byte and {amount(cell['y'])} TFLOP/s"
            )
            cells.append(cell | {"color": color, "tip": tip})
    intensities = [ridges[0] / 10, ridges[-1] * 10, *(cell["x"] for cell in cells)]
    roofs, rates_shown = [], [cell["y"] for cell in cells]
    for (label, color), (ridge, peak) in shapes.items():
        corners = [min(intensities) / 1.3, ridge, max(intensities) * 1.3]
        heights = [peak * min(1, corner / ridge) for corner in corners]
        roofs.append(plots.Series(label, color, corners, heights))
        rates_shown += [peak * min(intensities) / ridge, peak]
    x = plots.log_axis("FLOPs a byte", intensities)
    y = plots.log_axis("TFLOP/s of a replica", rates_shown)
    chart = plots.panel(
        *(plots.limit(ridge, x) for ridge in ridges),
        plots.lines(roofs, x, y, strokeWidth=1.5),
        plots.counted_dots(cells, x, y),
    )
    keys = [Key(phase, color, "dot") for phase, color in _PHASE_COLORS.items()]
    keys += [*plots.line_keys(roofs), *(Key(f"ridge, {r:,.0f}", INK, "dash") for r in ridges)]
    caption = "Each request run alone. A larger dot holds more requests."
    return Figure("Requests on the roofline", chart, keys, caption)
