"""Tables of results, each defined once for the terminal, report.html and notebooks.

Every cell is plain text. A line break in a header is where a terminal may wrap it.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from kvreplay.evaluate.summary import Hits, PoolFigures, Serving, Summary, merit
from kvreplay.experiment.options import ServingOptions
from kvreplay.report.captions import has_own_pools
from kvreplay.search.curve.summary import CurveSummary
from kvreplay.search.sweep.summary import SweepRow, SweepSummary, as_text
from kvreplay.words.formatting import (
    UNKNOWN,
    amount,
    count,
    duration,
    given_share,
    latency,
    price,
    share,
    size,
)


class Meter(NamedTuple):
    """A cell with a bar beside its text."""

    text: str
    fraction: float


class Row(NamedTuple):
    cells: Sequence[str | Meter]
    tag: str = ""  # a word beside the first cell
    tone: Literal["", "good", "bad"] = ""


class Table(NamedTuple):
    """The first `labels` columns are words, and the others figures."""

    header: Sequence[str]
    rows: Sequence[Row]
    caption: str = ""
    labels: int = 1
    best_column: int | None = None

    def without(self, *titles: str) -> "Table":
        """For a medium that has no room for these columns."""
        kept = [place for place, title in enumerate(self.header) if title not in titles]
        rows = [row._replace(cells=[row.cells[place] for place in kept]) for row in self.rows]
        return self._replace(header=[self.header[place] for place in kept], rows=rows)


class SweepMeasure(NamedTuple):
    column: str
    title: str
    shown: Callable[[float | None], str]  # `share`, `latency`, `amount` or `price`

    @property
    def is_share(self) -> bool:
        return self.shown is share

    def of(self, row: SweepRow) -> float | None:
        value: float | None = row.figure(self.column)
        return value

    def cell(self, row: SweepRow) -> str:
        """With several seeds, the mean and the wider side of its interval."""
        value, ends = self.of(row), row.intervals.get(self.column)
        if value is None or ends is None:
            return self.shown(value)
        return f"{self.shown(value)} ± {self.shown(max(value - ends[0], ends[1] - value))}"


SERVING_MEASURES = (
    SweepMeasure("slo_attainment", "meet the\nSLO", share),
    SweepMeasure("output_tokens_per_s_per_gpu", "output\ntokens/s\na GPU", amount),
    SweepMeasure("tokens_per_s_per_user", "tokens/s\na user", amount),
    SweepMeasure("price_per_million_tokens", "price of\na million\ntokens", price),
    SweepMeasure("hit_rate", "cluster\nhit rate", share),
    SweepMeasure("ttft_p99_ms", "TTFT\np99", latency),
    SweepMeasure("tpot_p99_ms", "TPOT\np99", latency),
)
REPLAY_MEASURES = (
    SweepMeasure("cache_hit_rate", "hit rate of\none cache", share),
    SweepMeasure("ceiling_hit_rate", "ceiling", share),
)
_MOST_CLASSES = 12
GOODPUT = "goodput,\nrequests/s"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> Table:
    """A table of plain rows, with no tags or meters."""
    return Table(header, [Row(cells) for cells in rows], labels=labels)


def meter(fraction: float | None) -> Meter | str:
    return UNKNOWN if fraction is None else Meter(share(fraction), fraction)


def latencies(*milliseconds: float | None) -> str:
    return UNKNOWN if None in milliseconds else " / ".join(map(latency, milliseconds))


def cache_table(summary: Summary) -> Table:
    prefills = summary.trace.measured_requests

    def cells(hits: Hits) -> list[str]:
        bound = hits.memory_bound_prefills
        return [
            share(hits.hit_rate),
            count(prefills - bound),
            f"{bound:,} ({share(bound / prefills)})",
        ]

    rows = [
        [cache.spec, size(cache.capacity_bytes), count(cache.capacity_blocks), *cells(cache)]
        for cache in summary.caches
    ]
    header = [
        "cache",
        "size",
        "blocks",
        "hit rate",
        "compute-bound\nprefills",
        "memory-bound\nprefills",
    ]
    return table(header, [*rows, ["ceiling", size(None), "", *cells(summary.ceiling)]])


def leading(layouts: Sequence[Serving], most: int) -> list[Serving]:
    """The best layouts, always with the colocated one, in their own order."""
    ranked = sorted(layouts, key=lambda layout: (len(layout.pools) > 1, merit(layout)))
    chosen = {layout.layout for layout in ranked[:most]}
    return [layout for layout in layouts if layout.layout in chosen]


def layout_table(layouts: Sequence[Serving]) -> Table:
    best, rows = min(layouts, key=merit), []
    for layout in layouts:
        ttft, tpot, completed = layout.ttft_ms, layout.tpot_ms, layout.completed
        cells = [
            layout.layout,
            meter(layout.slo_attainment),
            *map(latency, (ttft.p50, ttft.p99, tpot.p50, tpot.p99, layout.e2e_ms.p90)),
            share(layout.hit_rate),
            share(layout.memory_bound_prefills / completed if completed else None),
            amount(layout.goodput_rps),
        ]
        if layout.overloaded:
            rows.append(Row(cells, "best, overloaded" if layout is best else "overloaded", "bad"))
        elif layout is best and completed and len(layouts) > 1:
            rows.append(Row(cells, "best", "good"))
        else:
            rows.append(Row(cells))
    times = ["TTFT\np50", "TTFT\np99", "TPOT\np50", "TPOT\np99", "end to\nend p90"]
    return Table(
        ["layout", "meet the\nSLO", *times, "hit\nrate", "mem-bound\nprefills", GOODPUT], rows
    )


def window_words(settings: Mapping[str, Any]) -> str:
    """Results that an earlier release stored have no such setting."""
    return duration(ServingOptions(window=settings.get("window")).window_s)


def price_note(settings: Mapping[str, Any]) -> str:
    """Empty without prices. Release 220a711 had no --window, and priced a plan as it ran."""
    is_as_run = any(settings.get(name) for name in ("concurrency", "fail", "autoscale"))
    load = (
        "this run's load"
        if is_as_run or "window" not in settings
        else "the most load that the SLO allows"
    )
    note = f"Prices are in the currency of --price. Tokens, in and out, are priced at {load}."
    return note if settings.get("price") else ""


def throughput_tables(layouts: Sequence[Serving], settings: Mapping[str, Any]) -> list[Table]:
    """What each layout gives, and how hard its pools work. None for an earlier release's."""
    measures: dict[str, Callable[[Serving], str]] = {
        f"meet the SLO in\nthe worst {window_words(settings)}": lambda s: share(
            s.worst_window_attainment
        ),
        "output\ntokens/s\na GPU": lambda s: amount(s.output_tokens_per_s_per_gpu),
        "input\ntokens/s\na GPU": lambda s: amount(s.input_tokens_per_s_per_gpu),
        "tokens/s\na user": lambda s: amount(s.tokens_per_s_per_user),
        "GPU-hours": lambda s: amount(s.gpu_hours),
    }
    if any(each.price_per_hour for each in layouts):
        measures |= {
            "price\nan hour": lambda s: price(s.price_per_hour),
            "price of\na million\ntokens": lambda s: price(s.price_per_million_tokens),
            "priced at\nthis many\ntimes the load": lambda s: amount(s.priced_at_speedup),
        }
    for tier in dict.fromkeys(name for each in layouts for name in each.written_bytes_by_tier):
        measures[f"written\nto {tier}"] = partial(_written, tier)
    rows = [Row([each.layout, *(cell(each) for cell in measures.values())]) for each in layouts]
    loads = [
        [
            each.layout,
            pool.role,
            *map(share, (load.busy, load.compute_roof, load.bandwidth_roof, load.kv_used)),
            amount(load.decode_batch),
        ]
        for each in layouts
        for pool in each.pools
        if (load := pool.peak_load)
    ]
    header = ["layout", "pool, at\nits peak", "busy", "compute\nroof", "bandwidth\nroof"]
    tables = [
        Table(["layout", *measures], rows, price_note(settings)),
        table([*header, "KV in\nuse", "decode\nbatch"], loads, labels=2),
    ]
    return tables if loads else []


def _written(tier: str, layout: Serving) -> str:
    return size(layout.written_bytes_by_tier.get(tier, 0))


def lifetime_table(summary: CurveSummary) -> Table:
    rows = [
        [
            duration(each.ttl_s),
            share(each.hit_rate),
            share(each.saved_share),
            *map(amount, (each.mean_resident_gb, each.peak_resident_gb, each.gb_hours)),
        ]
        for each in summary.ttls
    ]
    header = ["time to\nlive", "hit\nrate", "prefill time\nsaved", "mean GB\nresident"]
    return table([*header, "peak GB\nresident", "GB-hours"], rows)


def class_tables(layouts: Mapping[str, Serving]) -> list[Table]:
    """One table, or none without classes. Of many, each layout shows those that do worst."""
    rows = []
    for label, layout in layouts.items():
        worst = sorted(layout.classes.items(), key=lambda item: item[1].slo_attainment)
        for name, each in sorted(
            worst[:_MOST_CLASSES], key=lambda item: (item[1].priority, item[0])
        ):
            cells = [
                label,
                name,
                count(each.requests),
                str(each.priority),
                latencies(each.slo_ttft_ms, each.slo_tpot_ms),
                meter(each.slo_attainment),
                *map(latency, (each.ttft_ms.p50, each.ttft_ms.p99, each.tpot_ms.p99)),
            ]
            rows.append(Row(cells))
    header = ["layout", "class", "requests", "priority", "SLO:\nTTFT / TPOT", "meet the\nSLO"]
    most = max((len(layout.classes) for layout in layouts.values()), default=0)
    caption = f"The {_MOST_CLASSES} that do worst, of {most:,}." if most > _MOST_CLASSES else ""
    whole = Table([*header, "TTFT\np50", "TTFT\np99", "TPOT\np99"], rows, caption, labels=2)
    return [whole] if rows else []


def fleet_tables(layouts: Sequence[Serving]) -> list[Table]:
    """One table, or none where every fleet is fixed and nothing is shed."""

    def replicas(pool: PoolFigures) -> str:
        serving = [each for _, each, _ in pool.replicas_over_time] or [pool.replicas]
        return " to ".join(f"{each:,}" for each in sorted({min(serving), max(serving)}))

    rows = [
        [
            each.layout,
            " and ".join(map(replicas, each.pools)),
            amount(each.gpu_hours or 0),
            amount(each.gpus * each.duration_s / 3600),
            *map(count, (each.restarts, each.shed)),
        ]
        for each in layouts
    ]
    header = ["layout", "replicas serving", "GPU-hours", "if fixed", "restarts", "shed"]
    return [table(header, rows, 2)] if any(e.fleet_changes or e.shed for e in layouts) else []


def curve_table(summary: CurveSummary) -> Table:
    """The listed sizes, the least for each target, and the other policies, from small to large."""
    tagged = [(point, "") for point in summary.points]
    if summary.ceiling.hit_tokens:
        tagged += [(each.point, f"{given_share(each.share)} target") for each in summary.targets]
    tagged += [(point, "") for point in summary.caches]
    tagged.sort(key=lambda pair: pair[0].size_key)
    rows = []
    for point, tag in [*tagged, (summary.ceiling, "ceiling")]:
        cells = [
            point.policy,
            size(point.capacity_bytes),
            count(point.capacity_tokens),
            count(point.capacity_blocks),
            meter(point.hit_rate),
            share(point.share_of_ceiling),
            f"{duration(point.saved_gpu_s)} ({share(point.saved_share)})",
        ]
        rows.append(Row(cells, tag, "good" if tag.endswith("target") else ""))
    header = [
        "policy",
        "size",
        "tokens",
        "blocks",
        "hit\nrate",
        "of the\nceiling",
        "prefill time\nsaved",
    ]
    return Table(header, rows)


def sweep_table(sweep: SweepSummary, points: Sequence[SweepRow]) -> Table:
    """A line for each of `points`, from `best_rows`. A measure that none has is left out."""
    measures = known_measures((*SERVING_MEASURES, *REPLAY_MEASURES), points)
    columns = dict.fromkeys(key for point in points for key in point.classes)
    names = [m[1] for key in columns if (m := re.fullmatch("(?s)class_(.*)_slo_attainment", key))]
    measures[1:1] = [
        SweepMeasure(f"class_{name}_slo_attainment", f"of class\n{name}", share)
        for name in names[:4]
    ]
    labels = ["trace", *(axis.replace("_", "-") for axis in sweep.grid), "best\nlayout"]
    labels.append("its pools")
    rows = []
    for point in points:
        cells: list[str | Meter] = [point.trace, *map(as_text, point.options.values())]
        cells.append("failed" if point.error else point.layout or "none")
        cells.append(point.pools or "")
        for each in measures:
            has_meter = each is measures[0] and (value := each.of(point)) is not None
            cells.append(Meter(each.cell(point), value or 0.0) if has_meter else each.cell(point))
        rows.append(Row(cells, "overloaded", "bad") if point.overloaded else Row(cells))
    needless = [] if any(point.layout or point.error for point in points) else ["best\nlayout"]
    if not (has_own_pools(sweep.settings | sweep.grid) and any(point.pools for point in points)):
        needless.append("its pools")
    if len(sweep.sources) == 1 and sweep.grid:
        needless.append("trace")
    whole = Table([*labels, *(measure.title for measure in measures)], rows)
    return whole.without(*needless)._replace(labels=len(labels) - len(needless))


def known_measures(
    measures: Sequence[SweepMeasure], points: Sequence[SweepRow]
) -> list[SweepMeasure]:
    return [each for each in measures if any(each.of(point) is not None for point in points)]
