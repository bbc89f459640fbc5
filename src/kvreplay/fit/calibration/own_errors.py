"""The errors that a profile claims, and how they grow away from what was measured."""

from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import asdict, replace

from kvreplay.arrays import Floats
from kvreplay.cost.accuracy import Stretch
from kvreplay.cost.calibration import shipped
from kvreplay.cost.profile import Errors, ReplicaLoad
from kvreplay.fit.calibration.benchmark import Benchmark
from kvreplay.fit.calibration.logs import LogScore
from kvreplay.fit.calibration.overheads import SLOPE_STEP, OverheadsFit
from kvreplay.fit.calibration.solve import linear_step, slopes

POOR_FIT = {"tpot": 0.15, "ttft": 0.6, "e2e_": 0.3}  # by the first letters of a metric
_LEAST_POINTS, _ENOUGH_TO_HOLD_OUT = 3, 6
# An assumption. Where the default cost was far off, its way of scaling is in doubt as well: each
# doubling adds this share of the log by which it was off, up to a log of 1.
_DOUBT_A_DOUBLING = 0.25


def _anchored(errors: Errors, loads: Iterable[ReplicaLoad], before: float, after: float) -> Errors:
    """The fit took the log of the latencies' error from `before` to `after`."""
    usual = shipped().errors["one-run"]
    assert usual.stretch
    fast, slow = Stretch(*usual.stretch) | Stretch(1.0, 1.0).widened(by=after)
    return replace(
        errors,
        stretch=(round(fast, 3), round(slow, 3)),
        pd_stretch=None,
        loads=tuple(dict.fromkeys(loads)),
        widening=round(max(usual.widening, _DOUBT_A_DOUBLING * min(1.0, before)), 3),
    )


def _point_of(benchmark: Benchmark) -> tuple[object, ...]:
    """What was run, without what was measured: repeats of one point are equal."""
    fields = asdict(benchmark.row)
    figures = ("id", "ttft_", "tpot_", "e2e_", "out_tok_")
    return tuple(value for name, value in fields.items() if not name.startswith(figures))


def errors_on_points(fit: OverheadsFit, moved: Floats, weights: Floats) -> Errors | None:
    """The leave-one-out errors of the user's points if there are enough, or else the usual.

    None where the fit is too poor for the usual error to hold.
    """
    benchmarks = fit.benchmarks
    metrics = np.array([metric[:4] for targets in fit.targets for _, metric, _, _ in targets])
    loads = list(map(_point_of, benchmarks))
    load = np.array([loads.index(each) for each in loads])[fit.owners]
    fewest = min(len(set(load[metrics == name])) for name in ("ttft", "tpot"))
    errors = fit.errors(moved)
    for name in set(metrics):
        if np.median(np.abs(np.expm1(errors[metrics == name]))) > POOR_FIT[name]:
            return None
    is_steady = metrics != "ttft"
    if not is_steady.any():  # nothing was learned of decodes
        return None
    before, after = (
        float(np.median(np.abs(e[is_steady]))) for e in (fit.errors(0 * moved), errors)
    )
    usual = replace(
        shipped().errors["one-run" if fewest < _LEAST_POINTS else "three-points"],
        reuse=shipped().errors["new-model"].reuse,  # such points say nothing of that
        max_context_tokens=max(benchmark.longest_context for benchmark in benchmarks),
        max_batch=max(benchmark.largest_batch for benchmark in benchmarks),
    )
    usual = _anchored(usual, (each.load for each in benchmarks), before, after)
    if fewest < _ENOUGH_TO_HOLD_OUT:
        return usual
    jacobian, left_out = slopes(fit.errors, moved, errors, SLOPE_STEP), errors.copy()
    for each in set(load):
        own = load == each
        step = linear_step(errors[~own], jacobian[~own], weights[~own], moved, fit.stiffness)
        left_out[own] += jacobian[own] @ step
    ttft, tpot = (np.abs(np.expm1(left_out[metrics == name])) for name in ("ttft", "tpot"))
    return replace(
        usual,
        basis=f"its own {len(benchmarks)} measurements, each left out of the fit in turn",
        pd=None,
        ttft=float(np.median(ttft)),
        tpot=float(np.median(tpot)),
        tpot_p90=float(np.quantile(tpot, 0.9)),
    )


def errors_on_logs(scores: Sequence[LogScore]) -> Errors | None:
    """The errors by request on held-out requests, each from the log where it is worst."""
    ttfts = [found for score in scores if (found := score.after.ttft_ms)]
    tpots = [found for score in scores if (found := score.after.tpot_ms)]
    if not (ttfts and tpots):
        return None
    errors = Errors(
        basis=f"each of {sum(s.held_out for s in scores):,} logged requests after those fitted",
        ttft=max(each.median_error for each in ttfts),
        tpot=max(each.median_error for each in tpots),
        tpot_p90=max(each.p90_error for each in tpots),
        max_context_tokens=max(score.longest_context for score in scores),
        max_batch=max(score.load.batch for score in scores),
    )
    before = max(score.misfit(fitted=False) for score in scores)
    after = max(abs(float(np.log1p(each.error_of_mean))) for each in tpots)
    return _anchored(errors, (score.load for score in scores), before, after)
