"""The page of `kvreplay curve`."""

from itertools import cycle

from kvreplay.files.saved import CURVE
from kvreplay.report.captions import lifetime_sentence, no_hits_sentence
from kvreplay.report.charts.theme import BLUE, INK, PALETTE
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import plots, words
from kvreplay.report.html.capacity import CURVE_COLUMNS, Mark, capacity_figure
from kvreplay.report.html.parts import Figure, Key, Section, Tile, WebPage
from kvreplay.report.tables import curve_table, lifetime_table
from kvreplay.search.curve.summary import CurvePoint, CurveSummary
from kvreplay.words.formatting import duration, given_share, share, size

_USUAL_TARGET = 0.9
_TARGET = "least size for a target"


def curve_page(saved: Saved) -> WebPage:
    summary = saved.summary(CurveSummary)
    settings, ceiling = summary.settings, summary.ceiling
    targets = summary.targets if ceiling.hit_tokens else []
    tiles = [Tile("Ceiling", share(ceiling.hit_rate), "hit rate with endless room")]
    tiles += [
        Tile(
            f"{given_share(target.share)} of the ceiling",
            size(target.point.capacity_bytes),
            f"hit rate {share(target.point.hit_rate)}",
        )
        for target in targets[:7]
    ]
    return WebPage(
        kind="Cache sizing",
        answer=_answer(summary),
        subject=f"{settings['model']} · " + words.traffic(summary.sources, summary.trace, settings),
        tiles=tiles,
        warnings=summary.warnings,
        sections=[*([_sizes(summary, saved)] if ceiling.hit_tokens else []), *_lifetimes(summary)],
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


def _answer(summary: CurveSummary) -> str:
    if summary.ceiling.hit_tokens == 0:
        return no_hits_sentence(summary)
    if not summary.targets:
        return f"A cache can serve up to {share(summary.ceiling.hit_rate)} of prompt tokens."
    target = min(summary.targets, key=lambda target: abs(target.share - _USUAL_TARGET))
    point = target.point
    return (
        f"{size(point.capacity_bytes)} of cache gets {given_share(target.share)} of the possible "
        f"hits. It serves {share(point.hit_rate)} of prompt tokens and saves "
        f"{share(point.saved_share)} of prefill time."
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
    if summary.replayed:
        caption = "Replayed at each doubling of the size, with straight lines between."
    lru = [*summary.points, *(target.point for target in summary.targets)]
    lru.sort(key=lambda point: point.size_key)
    return Section(
        "What does each size buy?",
        f"The hit rate levels off at {share(ceiling.hit_rate)}, which takes "
        f"{size(corners['capacity_bytes'][-1])}. With no cache, prefill takes "
        f"{duration(summary.uncached_prefill_gpu_s)} of GPU time; the most that a cache can "
        f"save of it is {share(ceiling.saved_share)}.",
        [
            capacity_figure(corners, marks, ceiling.hit_rate, caption),
            _saving_figure(lru, named, ceiling),
        ],
        [curve_table(summary)],
    )


def _lifetimes(summary: CurveSummary) -> list[Section]:
    if not summary.ttls:
        return []
    title = "How long is a prefix worth keeping?"
    return [Section(title, lifetime_sentence(summary), tables=[lifetime_table(summary)])]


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
