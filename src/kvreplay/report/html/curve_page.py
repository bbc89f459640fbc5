"""The page of `kvreplay curve`."""

import math
from itertools import cycle

from kvreplay.analysis.curve import CurveSummary, Point, Target
from kvreplay.report.charts import BLUE, INK, PALETTE
from kvreplay.report.html import plots, words
from kvreplay.report.html.capacity import CURVE_COLUMNS, Mark, capacity_figure
from kvreplay.report.html.parts import Figure, Key, Page, Row, Section, Table, Tile
from kvreplay.report.saved import CURVE, Saved

_USUAL_TARGET = 0.9
_TARGET = "least size for a target"


def curve_page(saved: Saved) -> Page:
    summary = saved.summary(CurveSummary)
    settings, ceiling = summary.settings, summary.ceiling
    targets = summary.targets if ceiling.hit_tokens else []
    tiles = [Tile("Ceiling", words.share(ceiling.hit_rate), "hit rate with endless room")]
    tiles += [
        Tile(
            f"{_share_of(target)} of the ceiling",
            words.size(target.point.capacity_bytes),
            f"hit rate {words.share(target.point.hit_rate)}",
        )
        for target in targets[:7]
    ]
    return Page(
        kind="Cache sizing",
        answer=_answer(summary),
        subject=f"{settings['model']} · " + words.traffic(summary.sources, summary.trace, settings),
        tiles=tiles,
        warnings=summary.warnings,
        sections=[_sizes(summary, saved)] if ceiling.hit_tokens else [],
        assumptions=[
            *words.trace_assumptions(summary.trace, settings),
            words.model_assumption(settings),
            words.hit_assumption(settings),
            (
                "Cache",
                "One cache sees all the traffic, a request at a time. Spread over replicas, the "
                "same room usually hits less; kvreplay run simulates that.",
            ),
            ("Prefill time", "That of each request run alone, with no batching."),
        ],
        commands=[words.reproduce(saved.command(CURVE), summary.sources)],
        settings=words.every_setting(settings),
        version=summary.version,
    )


def _share_of(target: Target) -> str:
    return f"{target.share * 100:g}%"


def _answer(summary: CurveSummary) -> str:
    if summary.ceiling.hit_tokens == 0:
        return "No prefix is reused, so no cache helps."
    if not summary.targets:
        return f"A cache can serve up to {words.share(summary.ceiling.hit_rate)} of prompt tokens."
    target = min(summary.targets, key=lambda target: abs(target.share - _USUAL_TARGET))
    point = target.point
    return (
        f"{words.size(point.capacity_bytes)} of cache gets {_share_of(target)} of the possible "
        f"hits. It serves {words.share(point.hit_rate)} of prompt tokens and saves "
        f"{words.share(point.saved_share)} of prefill time."
    )


def _sizes(summary: CurveSummary, saved: Saved) -> Section:
    ceiling = summary.ceiling
    policies = dict.fromkeys(point.policy for point in summary.caches)
    colors = dict(zip(policies, cycle(PALETTE[1:-1])))
    named = [(_TARGET, INK, target.point) for target in summary.targets]
    named += [(point.policy, colors[point.policy], point) for point in summary.caches]
    marks = [Mark(name, color, p.capacity_bytes or 0, p.hit_rate) for name, color, p in named]
    corners = saved.table(CURVE, CURVE_COLUMNS)
    caption = "Exact at every size, from one pass over the trace."
    lru = [(point, "") for point in summary.points]
    lru += [(target.point, f"{_share_of(target)} target") for target in summary.targets]
    lru.sort(key=_by_size)
    listed = sorted(lru + [(point, "") for point in summary.caches], key=_by_size)
    rows = [_row(point, tag) for point, tag in listed]
    header = ["Policy", "Size", "Hit rate", "Of the ceiling", "Prefill time saved", "Tokens"]
    return Section(
        "What does each size buy?",
        f"The hit rate levels off at {words.share(ceiling.hit_rate)}, which takes "
        f"{words.size(corners['capacity_bytes'][-1])}. With no cache, prefill takes "
        f"{words.duration(summary.uncached_prefill_gpu_s)} of GPU time; the most that a cache can "
        f"save of it is {words.share(ceiling.saved_share)}.",
        [
            capacity_figure(corners, marks, ceiling.hit_rate, caption),
            _saving_figure([point for point, _ in lru], named, ceiling),
        ],
        [Table(header, [*rows, _row(ceiling, "ceiling")])],
    )


def _by_size(row: tuple[Point, str]) -> float:
    blocks = row[0].capacity_blocks
    return math.inf if blocks is None else blocks


def _saving_figure(lru: list[Point], named: list[tuple[str, str, Point]], ceiling: Point) -> Figure:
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
            "tip": f"{name}, {words.size(point.capacity_bytes)}: {words.share(point.saved_share)}",
        }
        for name, color, point in named
    ]
    layers = (
        plots.level(ceiling.saved_share, y),
        plots.lines([line], x, y),
        plots.dots(points, x, y),
    )
    keys = list(dict.fromkeys(Key(name, color, "dot") for name, color, _ in named))
    keys.insert(1, Key(f"ceiling, {words.share(ceiling.saved_share)}", INK, "dash"))
    caption = "At the sizes in the table."
    return Figure("Prefill time saved", plots.panel(*layers), keys, caption)


def _row(point: Point, tag: str) -> Row:
    cells = [
        point.policy,
        words.size(point.capacity_bytes),
        words.meter(point.hit_rate),
        words.share(point.share_of_ceiling),
        f"{words.duration(point.saved_gpu_s)} ({words.share(point.saved_share)})",
        "" if point.capacity_tokens is None else f"{point.capacity_tokens:,}",
    ]
    return Row(cells, tag, "good" if tag.endswith("target") else "")
