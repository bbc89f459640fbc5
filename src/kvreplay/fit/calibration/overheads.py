"""Fits an engine's overheads to measured latencies, through the simulator."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.profile import Profile
from kvreplay.fit.calibration.benchmark import Benchmark
from kvreplay.fit.calibration.logs import LogFit
from kvreplay.fit.calibration.solve import TYPICAL_ERROR

# A closed loop's figures jump about as steps fall in and out of line, so slopes need a long base.
SLOPE_STEP = -0.15

# Of each kind of latency, the first that a row has is fitted. TTFT repeats far less well than TPOT,
# and its mean also has the wait of the first requests for kernels to be compiled.
_FITTED = (
    (("tpot_mean_ms", "tpot_p50_ms"), 1.0),
    (("ttft_p50_ms", "ttft_mean_ms"), 0.5),
    (("e2e_mean_ms",), 1.0),
)


Values = dict[str, float]


class OverheadsFit:
    """The errors of benchmarks, then logs, by how far each value is from its first guess.

    `spreads` names the free values, each with the log of the factor by which it may well be off.
    """

    def __init__(
        self,
        benchmarks: Sequence[Benchmark],
        profile_of: Callable[[Values, Gpu], Profile],
        guesses: Mapping[str, float],
        spreads: Mapping[str, float],
        logs: Sequence[LogFit] = (),
    ) -> None:
        self.benchmarks, self.logs, self.profile_of = benchmarks, logs, profile_of
        self.guesses = {name: guesses[name] for name in spreads}
        self.stiffness = (TYPICAL_ERROR / np.array(list(spreads.values()))) ** 2
        self.targets = [_targets(benchmark) for benchmark in benchmarks]
        weights = np.array([t[-1] for targets in self.targets for t in targets])
        self.weights = np.concatenate([weights, *(each.weights for each in logs)])
        self.owners = np.repeat(np.arange(len(benchmarks)), [len(t) for t in self.targets])

    def values(self, moved: Floats) -> Values:
        values = {
            name: float(f"{guess * math.exp(by):.4g}")
            for (name, guess), by in zip(self.guesses.items(), moved, strict=True)
        }
        if "routing_exponent" in values:
            values["routing_exponent"] = min(1.0, values["routing_exponent"])
        return values

    def errors(self, moved: Floats) -> Floats:
        profile_of, errors = cache(partial(self.profile_of, self.values(moved))), []
        for benchmark, targets in zip(self.benchmarks, self.targets, strict=True):
            figures = benchmark.predict(profile_of(benchmark.gpu))
            errors += [figures[row][metric] / measured for row, metric, measured, _ in targets]
        of_logs = (each.errors(profile_of(each.log.gpu)) for each in self.logs)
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
