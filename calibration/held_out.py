"""The costs as fitted without a benchmark's model or GPU, and their errors."""

from functools import cache

from msgspec.structs import replace
from parallel import mapped
from store import load_folds, with_values

from kvreplay.cost.calibration import shipped
from kvreplay.fit.calibration.validate import Validation, compare, score

TPOT, TTFT, E2E = "tpot_mean_ms", "ttft_mean_ms", "e2e_mean_ms"
FOLDS = load_folds()


@cache
def profile_without(field, value, gpu, own_kernels=True):
    """What has no fold, such as a model of the per-request logs only, was never fitted."""
    calibration = shipped()
    if value in FOLDS[field]:
        calibration = with_values(calibration, FOLDS[field][value])
    if not own_kernels:
        others = {name: found for name, found in calibration.kernels.items() if name != gpu.name}
        calibration = replace(calibration, kernels=others)
    return calibration.profile(gpu)


def without_model(benchmark):
    return profile_without("model", benchmark.row.model, benchmark.gpu)


def without_gpu(benchmark):
    return profile_without("gpu", benchmark.row.gpu, benchmark.gpu)


def without_gpu_or_its_kernels(benchmark):
    return profile_without("gpu", benchmark.row.gpu, benchmark.gpu, own_kernels=False)


def predicted(benchmarks, cost_of):
    """Every measured figure beside its prediction."""
    points, skipped = compare(benchmarks, cost_of)
    assert not skipped, skipped
    return points


def validation(name, benchmarks, cost_of):
    parts = mapped(lambda benchmark: predicted([benchmark], cost_of), benchmarks)
    rows = sum(len(benchmark.rows) for benchmark in benchmarks)
    return Validation(name, rows, [point for part in parts for point in part], [], [])


def pick(points, metric, **wanted):
    like = [p for p in points if all(getattr(p.row, k) == v for k, v in wanted.items())]
    return [point for point in like if point.metric == metric]


def cell(points):
    """Median, p90 and bias."""
    if not points:
        return ""
    found = score(points)
    return f"{found.median_error:.1%} / {found.p90_error:.0%} / {found.bias:+.0%}"
