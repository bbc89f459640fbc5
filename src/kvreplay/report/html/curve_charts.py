"""The charts of `kvreplay curve`."""

from itertools import cycle

from kvreplay.files.saved import CURVE
from kvreplay.report.charts.theme import BLUE, INK, PALETTE
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import plots
from kvreplay.report.html.capacity import CURVE_COLUMNS, Mark, capacity_figure
from kvreplay.report.html.parts import Charts, Figure, Key
from kvreplay.report.sections.curve import SIZES
from kvreplay.search.curve.summary import CurvePoint, CurveSummary
from kvreplay.words.formatting import share, size

_TARGET = "least size for a target"


def curve_charts(summary: CurveSummary, saved: Saved) -> dict[str, Charts]:
    if not (ceiling := summary.ceiling).hit_tokens:
        return {}
    policies = dict.fromkeys(point.policy for point in summary.caches)
    colors = dict(zip(policies, cycle(PALETTE[1:-1])))
    named = [(_TARGET, INK, target.point) for target in summary.targets]
    named += [(point.policy, colors[point.policy], point) for point in summary.caches]
    marks = [Mark(name, color, p.capacity_bytes or 0, p.hit_rate) for name, color, p in named]
    corners = saved.table(CURVE, CURVE_COLUMNS)
    caption = "Exact at every size, from one pass over the trace."
    if summary.replayed:
        caption = "Replayed at each doubling of the size, with straight lines between."
    lru = [*summary.points, *(target.point for target in summary.targets)]
    lru.sort(key=lambda point: point.size_key)
    figures = [
        capacity_figure(corners, marks, ceiling.hit_rate, caption),
        _saving_figure(lru, named, ceiling),
    ]
    most = size(corners["capacity_bytes"][-1])
    finding = f"The hit rate levels off at {share(ceiling.hit_rate)}, which takes {most}."
    return {SIZES: Charts(figures, finding)}


def _saving_figure(
    lru: list[CurvePoint], named: list[tuple[str, str, CurvePoint]], ceiling: CurvePoint
) -> Figure:
    lru = [point for point in lru if point.capacity_bytes]
    named = [each for each in [*(("LRU", BLUE, p) for p in lru), *named] if each[2].capacity_bytes]
    x = plots.log_axis("Cache size", [p.capacity_bytes or 0 for *_, p in named], plots.BYTES)
    y = plots.linear_axis("Prefill time saved", min(1.0, ceiling.saved_share * 1.05), plots.SHARE)
    line = plots.Series("LRU", BLUE, [p.capacity_bytes for p in lru], [p.saved_share for p in lru])
    points = [
        {
            "x": point.capacity_bytes,
            "y": point.saved_share,
            "color": color,
            "tip": f"{name}, {size(point.capacity_bytes)}: {share(point.saved_share)}",
        }
        for name, color, point in named
    ]
    layers = (
        plots.level(ceiling.saved_share, y),
        plots.lines([line], x, y),
        plots.dots(points, x, y),
    )
    keys = list(dict.fromkeys(Key(name, color, "dot") for name, color, _ in named))
    keys.insert(1, Key(f"ceiling, {share(ceiling.saved_share)}", INK, "dash"))
    caption = "At the sizes in the table."
    return Figure("Prefill time saved", plots.panel(*layers), keys, caption)
