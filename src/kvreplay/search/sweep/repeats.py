"""One point's rows under several seeds, as means and paired differences with intervals."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from msgspec import structs

from kvreplay.experiment.target import rank
from kvreplay.search.sweep.summary import Difference, SweepRow
from kvreplay.words.notices import notice

# Student's t for 95%, by degrees of freedom from 1.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def t_quantile(freedom: int) -> float:
    """Beyond the table, Fisher's expansion about the normal quantile."""
    return _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.372 / freedom + 3.05 / freedom**2


def interval(values: Sequence[float]) -> tuple[float, float]:
    half = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def over_seeds(repeats: list[list[SweepRow]]) -> list[SweepRow]:
    """Average each layout's rows over the seeds. A point fails if any seed did."""
    if len(repeats) == 1:
        return repeats[0]
    if failed := [rows for rows in repeats if rows[0].error]:
        return failed[0]
    rows = [_mean_row(alike) for alike in zip(*repeats, strict=True)]
    notices = list(dict.fromkeys(each for rows in repeats for row in rows for each in row.notices))
    if not any(low < high for row in rows for low, high in row.intervals.values()):
        notices.append(notice("seeds_change_nothing").saved())
        rows = [structs.replace(row, intervals={}) for row in rows]
    served = sorted(
        (r for r in rows if r.completed), key=lambda r: (rank(r.score), r.score.e2e_p90)
    )
    best = {row.model: row for row in reversed(served)}
    return [
        structs.replace(
            row.with_notices(notices), best=row is best.get(row.model) if row.layout else None
        )
        for row in rows
    ]


def _mean_row(rows: Sequence[SweepRow]) -> SweepRow:
    means: dict[str, Any] = {}
    intervals = {}
    for column in _figures(rows):
        values = [value for row in rows if (value := row.figure(column)) is not None]
        is_count, mean = type(values[0]) is int, fmean(values)
        means[column] = max(round(mean), int(mean > 0)) if is_count else mean
        if len(set(values) if is_count else values) > 1:
            low, high = interval(values)
            is_share = column.endswith(("attainment", "hit_rate"))
            bounded = max(low, 0.0), min(high, 1.0) if is_share else high
            intervals[column] = (low, high) if column in rows[0].metrics else bounded
    for group in ("classes", "metrics"):
        means[group] = {column: means.pop(column, None) for column in getattr(rows[0], group)}
    overloaded = rows[0].overloaded if rows[0].layout is None else any(r.overloaded for r in rows)
    return structs.replace(rows[0], **means, seed=None, overloaded=overloaded, intervals=intervals)


def _figures(rows: Sequence[SweepRow]) -> Iterator[str]:
    """The columns in which some row has a number that was measured."""
    for column in (*SweepRow.__struct_fields__, *rows[0].classes, *rows[0].metrics):
        is_number = any(type(row.figure(column)) in (int, float) for row in rows)
        if is_number and column not in ("point", "seed", "attainment_target"):
            yield column


def with_differences(
    row: SweepRow, repeats: list[list[SweepRow]], baseline: list[list[SweepRow]]
) -> SweepRow:
    """Add differences, paired by seed, from the baseline's same layout or else its best."""
    alike = [each for each in over_seeds(baseline) if each.model == row.model]
    other = min(alike, key=lambda each: (each.layout != row.layout, not each.best), default=None)
    if other is None or any(rows[0].error for rows in (*repeats, *baseline)):
        return row
    own, theirs = (
        [
            each
            for rows in side
            for each in rows
            if (each.model, each.layout) == (like.model, like.layout)
        ]
        for side, like in ((repeats, row), (baseline, other))
    )
    found = {}
    for column in _figures(own):
        pairs = [(a.figure(column), b.figure(column)) for a, b in zip(own, theirs, strict=True)]
        if gains := [a - b for a, b in pairs if a is not None and b is not None]:
            low, high = interval(gains) if len(gains) > 1 else (None, None)
            found[column] = Difference(mean=fmean(gains), low=low, high=high)
    return structs.replace(
        row, baseline_point=other.point, baseline_layout=other.layout, differences=found
    )
