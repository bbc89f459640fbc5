"""A run's sections on one cache that sees all the traffic, and on each request run alone."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import polars as pl

from kvreplay.evaluate.summary import Bounds, Serving, Summary, merit
from kvreplay.files.saved import CURVE, REQUESTS
from kvreplay.report.captions import NO_REUSE, describe_ridge, roofline_subject
from kvreplay.report.charts.theme import BLUE, GREEN, INK, PALETTE
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import plots
from kvreplay.report.html.breakdowns import BOUND_COLORS, hits_figure, hits_finding
from kvreplay.report.html.capacity import CURVE_COLUMNS, Mark, capacity_figure
from kvreplay.report.html.chart_data import log_cells
from kvreplay.report.html.parts import Figure, Key, Section
from kvreplay.report.tables import cache_table
from kvreplay.words.formatting import amount, counted, share, size

_PHASE_COLORS = {"prefill": BLUE, "decode": GREEN}
_TERA = 1e12


def cache_section(summary: Summary, layouts: Sequence[Serving], saved: Saved) -> list[Section]:
    """Empty if the trace has no block ids."""
    title, ceiling = "How much cache is enough?", summary.ceiling
    if ceiling.hit_rate is None:
        return []
    if ceiling.hit_tokens == 0:
        return [Section(title, NO_REUSE)]
    marks = [
        Mark(cache.spec, color, cache.capacity_bytes or 0, cache.hit_rate or 0.0)
        for cache, color in zip(summary.caches, cycle(PALETTE[1:]))
    ]
    caption = "One cache that sees all the traffic, a request at a time."
    if has_ttl := summary.settings["ttl"] is not None:
        caption += " The line has no time to live; the dots do."
    if summary.caches[0].prefix_hit_rate is not None:
        caption += " The line was replayed at each doubling of the size."
    corners = saved.table(CURVE, CURVE_COLUMNS)
    figures = [capacity_figure(corners, marks, ceiling.hit_rate, caption)]
    most, of_what = ceiling.hit_rate, "them"
    if summary.caches[0].prefix_hit_rate is not None:
        most = float(corners["hit_rate"][-1])
        of_what = f"the {share(most)} that the engine's checkpoints allow"
    enough = np.interp(0.9 * most, corners["hit_rate"].cum_max(), corners["capacity_bytes"])
    finding = (
        f"{share(ceiling.hit_rate)} of prompt tokens repeat an earlier prefix; that is the "
        f"ceiling. One LRU cache of about {size(round(float(f'{enough:.2g}')))} would get "
        f"nine tenths of {of_what}{' if nothing expired' if has_ttl else ''}."
    )
    if layouts:
        figures.append(hits_figure({layout.layout: layout for layout in layouts}))
        finding += " " + hits_finding(min(layouts, key=merit), ceiling)
    table = cache_table(summary).without("blocks", "compute-bound\nprefills")
    if layouts:
        note = "A single replica's cache with no --tier, were it to see all the traffic."
        table = table._replace(caption=note)
    return [Section(title, finding, figures, [table])]


def roofline_section(summary: Summary, saved: Saved) -> Section:
    roofline = summary.roofline
    columns = [f"{phase}_{name}" for phase in _PHASE_COLORS for name in ("flops", "intensity", "s")]
    requests = saved.table(REQUESTS, ["warmup", *columns]).filter(~pl.col("warmup"))
    counts = {"prefills": roofline.prefill, "decodes": roofline.decode}
    shares = {name: _shares(bounds) for name, bounds in counts.items() if _total(bounds)}
    parts = [f"{share(each['memory-bound'])} of {name}" for name, each in shares.items()]
    finding = (
        f"Work that does under {describe_ridge(roofline)} waits for memory, not for arithmetic. "
        f"Run alone, that is {' and '.join(parts)}. {roofline_subject(summary)}"
    ).rstrip()
    caption = ""
    if (blur := roofline.block_blur) is not None:
        at_most = blur.memory_bound_at_most / summary.trace.measured_requests
        shares["prefills, finest blocks"] = {"compute-bound": 1 - at_most, "memory-bound": at_most}
        caption = (
            f"The trace shows reuse only in blocks of {summary.trace.block_size:,} tokens. The "
            "last bar is the most that finer blocks could make memory-bound."
        )
    bars = plots.share_bars("What bounds each phase", shares, BOUND_COLORS, caption)
    return Section("Compute or memory?", finding, [_roofline(summary, requests), bars])


def _total(bounds: Bounds) -> int:
    return bounds.compute_bound + bounds.memory_bound


def _shares(bounds: Bounds) -> dict[str, float]:
    return {
        "compute-bound": bounds.compute_bound / _total(bounds),
        "memory-bound": bounds.memory_bound / _total(bounds),
    }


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
