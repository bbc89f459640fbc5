"""How far the simulator's latencies are from measured ones."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from kvreplay.cost.calibration import read_profile, shipped
from kvreplay.cost.options import COST_KINDS
from kvreplay.cost.profile import Profile
from kvreplay.errors import DeploymentError
from kvreplay.fit.calibration.benchmark import Benchmark, build_benchmarks, engine_notices
from kvreplay.fit.calibration.logs import as_measurement
from kvreplay.fit.calibration.measurement import METRICS, Measurement
from kvreplay.fit.calibration.recipes import as_run
from kvreplay.fit.compare.log import ServedLog
from kvreplay.progress import Progress, ignore_progress
from kvreplay.words.notices import Notice, notice

SCHEMA_VERSION = 1
GROUPINGS = ("layout", "model", "gpu", "engine", "source")
MAIN_METRICS = {"tpot_mean_ms": "TPOT", "ttft_mean_ms": "TTFT", "e2e_mean_ms": "end to end"}
_DISTINCT = 1.1  # two TPOTs are worth ranking if one is this many times the other


class Comparison(NamedTuple):
    row: Measurement
    metric: str
    measured: float
    predicted: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


class ErrorStats(NamedTuple):
    """Errors are fractions of the measured value."""

    points: int
    median_error: float
    p90_error: float
    bias: float  # the median signed error: above 0, predictions are too high


def score(points: Sequence[Comparison]) -> ErrorStats:
    errors = np.array([point.error for point in points])
    median, p90 = np.quantile(np.abs(errors), [0.5, 0.9]).tolist()
    return ErrorStats(len(points), median, p90, float(np.median(errors)))


@dataclass(frozen=True)
class Validation:
    cost: str
    rows: int
    points: list[Comparison]
    skipped: list[tuple[Measurement, str]]  # with the reason
    warnings: list[Notice]

    def by_metric(self) -> dict[str, ErrorStats]:
        return _by_metric(self.points)

    def main_metrics(self) -> list[str]:
        """The `MAIN_METRICS` that were measured, or else the first three measured metrics."""
        scored = self.by_metric()
        return [metric for metric in MAIN_METRICS if metric in scored] or list(scored)[:3]

    def by(self, grouping: str) -> dict[str, dict[str, ErrorStats]]:
        groups: dict[str, list[Comparison]] = {}
        for point in self.points:
            groups.setdefault(point.row.group(grouping), []).append(point)
        return {name: _by_metric(groups[name]) for name in sorted(groups)}

    def reasons(self) -> dict[str, int]:
        return dict(Counter(reason for _, reason in self.skipped).most_common())

    def ranking(self, same_engine: bool = False) -> tuple[int, int]:
        """Pairs of deployments over 10% apart in TPOT on one workload, and those ranked rightly."""
        workloads: dict[object, list[Comparison]] = {}
        for point in self.points:
            if point.metric == "tpot_mean_ms":
                row = point.row
                load = (row.load, row.concurrency, row.rate_rps, row.isl, row.osl)
                key = (row.source, row.model, *load, same_engine and row.engine)
                workloads.setdefault(key, []).append(point)
        right = [
            low.predicted < high.predicted
            for points in workloads.values()
            for low, high in combinations(sorted(points, key=lambda point: point.measured), 2)
            if high.measured > _DISTINCT * low.measured
            and low.row.deployment != high.row.deployment
        ]
        return len(right), sum(right)

    def point_rows(self) -> list[dict[str, Any]]:
        return [
            {name: point.row.group(name) for name in ("id", *GROUPINGS)}
            | {name: getattr(point, name) for name in ("metric", "measured", "predicted", "error")}
            for point in self.points
        ]

    def to_dict(self) -> dict[str, Any]:
        def plain(scores: dict[str, ErrorStats]) -> dict[str, Any]:
            return {metric: found._asdict() for metric, found in scores.items()}

        pairs, right = self.ranking()
        return {
            "schema_version": SCHEMA_VERSION,
            "cost": self.cost,
            "rows": self.rows,
            "modelled": self.rows - len(self.skipped),
            "skipped": [{"id": row.id, "reason": reason} for row, reason in self.skipped],
            "metrics": plain(self.by_metric()),
            "groups": {g: {k: plain(v) for k, v in self.by(g).items()} for g in GROUPINGS},
            "ranking": {"pairs": pairs, "right": right},
            "points": self.point_rows(),
            "warnings": list(map(str, self.warnings)),
        }


def validate(
    rows: Sequence[Measurement],
    cost: str = "calibrated",
    progress: Progress = ignore_progress,
    logs: Sequence[ServedLog] = (),
) -> Validation:
    """A log counts as one row, and brings its own --cost."""
    if cost.lower() not in COST_KINDS:
        read_profile(cost)  # a bad --cost is no reason to skip rows
    benchmarks, skipped = build_benchmarks(rows)
    points, failed = compare(benchmarks, lambda _: cost, progress)
    warnings = _warnings(benchmarks, cost)
    for row, predicted, rejections in map(as_measurement, logs):
        warnings += rejections
        points += [Comparison(row, m, value, predicted[m]) for m, value in row.figures.items()]
        if not row.figures:
            failed.append((row, "no request of the log that fits has an observed latency"))
    return Validation(cost, len(rows) + len(logs), points, skipped + failed, warnings)


def compare(
    benchmarks: Sequence[Benchmark],
    cost_of: Callable[[Benchmark], str | Profile],
    progress: Progress = ignore_progress,
) -> tuple[list[Comparison], list[tuple[Measurement, str]]]:
    """Every measured figure beside its prediction, and the rows that have none, with the reason."""
    points, skipped = [], []
    for done, benchmark in enumerate(benchmarks):
        progress("Simulating", done / len(benchmarks))
        try:
            predictions = benchmark.predict(cost_of(benchmark))
        except DeploymentError as error:
            skipped += [(row, str(error)) for row in benchmark.rows]
            continue
        for row, predicted in zip(benchmark.rows, predictions, strict=True):
            found = [
                Comparison(row, m, v, predicted[m])
                for m, v in row.figures.items()
                if m in predicted
            ]
            points += found
            if not found:
                skipped.append((row, "it has no figure to compare"))
    return points, skipped


def _by_metric(points: Sequence[Comparison]) -> dict[str, ErrorStats]:
    groups = {metric: [point for point in points if point.metric == metric] for metric in METRICS}
    return {metric: score(found) for metric, found in groups.items() if found}


def _warnings(benchmarks: Sequence[Benchmark], cost: str) -> list[Notice]:
    rows = [row for benchmark in benchmarks for row in benchmark.rows]
    found = engine_notices(benchmarks)
    seen = sum(row.source in shipped().fitted_sources for row in rows)
    if seen and cost.lower() == "calibrated":
        found.append(notice("rows_were_fitted", count=seen))
    if filled := [row.source for row in rows if as_run(row) != row]:
        found.append(
            notice("rows_filled_in", count=len(filled), sources=" and ".join(sorted(set(filled))))
        )
    return found
