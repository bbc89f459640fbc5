"""The table of a sweep, and the measures that it shows."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvreplay.report.sections.run_tables import AT_WORST
from kvreplay.report.sections.stated import has_own_pools
from kvreplay.report.tables import Meter, Row, Table
from kvreplay.search.sweep.summary import Difference, SweepRow, SweepSummary, as_text, short_name
from kvreplay.words.formatting import amount, capitalized, latency, price, share


class SweepMeasure(NamedTuple):
    column: str
    title: str
    shown: Callable[[float | None], str]  # `share`, `latency`, `amount` or `price`

    @property
    def is_share(self) -> bool:
        return self.shown is share

    @property
    def name(self) -> str:
        return capitalized(self.title).replace("\n", " ")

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
    SweepMeasure("cost", "cost of\nthe run", price),
    SweepMeasure("price_per_million_tokens_as_run", "a million\ntokens,\nas run", price),
    SweepMeasure("price_per_million_tokens", "a million\ntokens at\nfull load", price),
    SweepMeasure("hit_rate", "cluster\nhit rate", share),
    SweepMeasure("ttft_p99_ms", "TTFT\np99", latency),
    SweepMeasure("tpot_p99_ms", "TPOT\np99", latency),
)
REPLAY_MEASURES = (
    SweepMeasure("cache_hit_rate", "hit rate of\none cache", share),
    SweepMeasure("ceiling_hit_rate", "ceiling", share),
)


def axis_name(axis: str) -> str:
    return axis.replace("_", "-")


def sweep_table(sweep: SweepSummary, points: Sequence[SweepRow]) -> Table:
    """A line for each of `points`, from `best_rows`. A measure that none has is left out."""
    measures = known_measures((*SERVING_MEASURES, *REPLAY_MEASURES), points)
    measures[1:1] = _own_measures(points)
    columns = dict.fromkeys(key for point in points for key in point.classes)
    names = [m[1] for key in columns if (m := re.fullmatch("(?s)class_(.*)_slo_attainment", key))]
    measures[1:1] = [
        SweepMeasure(f"class_{name}_slo_attainment", f"of class\n{name}", share)
        for name in names[:4]
    ]
    if any(point.judged_attainment != point.slo_attainment for point in points):
        measures.insert(1, SweepMeasure("judged_attainment", AT_WORST, share))
    labels = ["trace", *map(axis_name, sweep.grid), "best\nlayout", "its pools"]
    rows = []
    for point in points:
        cells: list[str | Meter] = [_question(point, sweep), *map(as_text, point.options.values())]
        cells.append("failed" if point.error else point.layout or "none")
        cells.append(point.pools or "")
        for each in measures:
            has_meter = each is measures[0] and (value := each.of(point)) is not None
            cells.append(Meter(each.cell(point), value or 0.0) if has_meter else each.cell(point))
        rows.append(Row(cells, "overloaded", "bad") if point.overloaded else Row(cells))
    needless = [] if any(point.layout or point.error for point in points) else ["best\nlayout"]
    if not (has_own_pools(sweep.settings | sweep.grid) and any(point.pools for point in points)):
        needless.append("its pools")
    if len(sweep.sources) == 1 and sweep.grid and not any(point.model for point in points):
        needless.append("trace")
    whole = Table([*labels, *(measure.title for measure in measures)], rows)
    return whole.without(*needless)._replace(labels=len(labels) - len(needless))


def differences_listing(
    sweep: SweepSummary, points: Sequence[SweepRow], measures: Sequence[SweepMeasure]
) -> Table:
    """Shares differ by percentage points."""

    def cell(measure: SweepMeasure, found: Difference | None) -> str:
        shown = (lambda value: f"{100 * value:.1f}") if measure.is_share else measure.shown
        if found is None:
            return measure.shown(None)
        half = "" if found.high is None else f" ± {shown(found.high - found.mean)}"
        return f"{'−' if found.mean < 0 else '+'}{shown(abs(found.mean))}{half}"

    leading = ("slo_attainment", "hit_rate", "ttft_p99_ms", "tpot_p99_ms", "cache_hit_rate")
    measures = [*_own_measures(points), *(each for each in measures if each.column in leading)]
    labels = ["trace", *map(axis_name, sweep.grid), "layout"]
    rows = [
        Row(
            [
                _question(point, sweep),
                *map(as_text, point.options.values()),
                point.layout or "none",
                *(cell(each, point.differences.get(each.column)) for each in measures),
            ]
        )
        for point in points
    ]
    whole = Table([*labels, *(measure.title for measure in measures)], rows)
    needless = ["trace"] * (len(sweep.sources) == 1 and not any(p.model for p in points))
    return whole.without(*needless)._replace(labels=len(labels) - len(needless))


def _question(row: SweepRow, sweep: SweepSummary) -> str:
    return ", ".join(filter(None, [short_name(row.trace, sweep.sources), row.model]))


def _own_measures(points: Sequence[SweepRow]) -> list[SweepMeasure]:
    names = dict.fromkeys(name for point in points for name in point.metrics)
    return [SweepMeasure(name, name, _any_number) for name in names]


def _any_number(value: float | None) -> str:
    return amount(None) if value is None else f"{float(f'{value:.4g}'):,g}"


def known_measures(
    measures: Sequence[SweepMeasure], points: Sequence[SweepRow]
) -> list[SweepMeasure]:
    return [each for each in measures if any(each.of(point) is not None for point in points)]
