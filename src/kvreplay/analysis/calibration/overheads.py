"""Fits an engine's overheads to measured latencies, through the simulator."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from kvreplay.analysis.calibration.benchmark import Benchmark
from kvreplay.analysis.calibration.logs import LogFit
from kvreplay.analysis.calibration.solve import TYPICAL_ERROR
from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.profile import Overheads, Profile

# A closed loop's figures jump about as steps fall in and out of line, so slopes need a long base.
SLOPE_STEP = -0.15

# Of each kind of latency, the first that a row has is fitted. TTFT repeats far less well than TPOT.
_FITTED = (
    (("tpot_mean_ms", "tpot_p50_ms"), 1.0),
    (("ttft_mean_ms", "ttft_p50_ms"), 0.3),
    (("e2e_mean_ms",), 1.0),
)


class OverheadsFit:
    """The errors of benchmarks, then logs, by how far each field is from its prior.

    `spreads` names the free fields, each with the log of the factor by which it may well be off.
    """

    def __init__(
        self,
        benchmarks: Sequence[Benchmark],
        profile_of: Callable[[Gpu], Profile],
        prior: Overheads,
        spreads: Mapping[str, float],
        logs: Sequence[LogFit] = (),
    ) -> None:
        self.benchmarks, self.prior, self.fields = benchmarks, prior, list(spreads)
        self.logs = logs
        gpus = [*(benchmark.gpu for benchmark in benchmarks), *(each.log.gpu for each in logs)]
        self.profiles = {gpu: profile_of(gpu) for gpu in gpus}
        self.stiffness = (TYPICAL_ERROR / np.array(list(spreads.values()))) ** 2
        self.targets = [_targets(benchmark) for benchmark in benchmarks]
        weights = np.array([t[-1] for targets in self.targets for t in targets])
        self.weights = np.concatenate([weights, *(each.weights for each in logs)])
        self.owners = np.repeat(np.arange(len(benchmarks)), [len(t) for t in self.targets])

    def engine(self, moved: Floats) -> Overheads:
        values = {
            field: float(f"{getattr(self.prior, field) * math.exp(by):.4g}")
            for field, by in zip(self.fields, moved, strict=True)
        }
        if "routing_exponent" in values:
            values["routing_exponent"] = min(1.0, values["routing_exponent"])
        return replace(self.prior, **values)

    def errors(self, moved: Floats) -> Floats:
        engine, errors = self.engine(moved), []
        for benchmark, targets in zip(self.benchmarks, self.targets, strict=True):
            figures = benchmark.predict(replace(self.profiles[benchmark.gpu], engine=engine))
            errors += [figures[row][metric] / measured for row, metric, measured, _ in targets]
        of_logs = (
            each.errors(replace(self.profiles[each.log.gpu], engine=engine)) for each in self.logs
        )
        return np.concatenate([np.log(errors), *of_logs])


def _targets(benchmark: Benchmark) -> list[tuple[int, str, float, float]]:
    found = []
    for index, row in enumerate(benchmark.rows):
        has_gaps = bool((benchmark.workload.output_tokens[benchmark.spans[index]] > 1).any())
        figures = {m: v for m, v in row.figures.items() if has_gaps or not m.startswith("tpot")}
        for metrics, weight in _FITTED:
            metric = next((m for m in metrics if m in figures), None)
            # End-to-end time follows from the other two, where the row has them.
            if metric and not (metric == "e2e_mean_ms" and "tpot_mean_ms" in figures):
                found.append((index, metric, figures[metric], weight))
    return found
