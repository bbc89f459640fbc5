"""Fits a profile to a user's own measurements, starting from the calibrated cost."""

from collections.abc import Iterator, Sequence
from itertools import count
from statistics import median
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from kvreplay.arrays import Floats
from kvreplay.config.checking import converted
from kvreplay.cost.calibration import calibrated
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.cost.profile import LAUNCH_FIELDS, KernelName, Overheads, Profile
from kvreplay.errors import DataError, UsageError
from kvreplay.fit.calibration.benchmark import Benchmark, build_benchmarks, engine_notices
from kvreplay.fit.calibration.inputs import Inputs
from kvreplay.fit.calibration.kernels import fit_probes
from kvreplay.fit.calibration.logs import LogFit, LogScore
from kvreplay.fit.calibration.measurement import Measurement
from kvreplay.fit.calibration.overheads import SLOPE_STEP, OverheadsFit, Values
from kvreplay.fit.calibration.own_errors import POOR_FIT, errors_on_logs, errors_on_points
from kvreplay.fit.calibration.solve import minimise, polish
from kvreplay.fit.calibration.validate import Comparison, compare
from kvreplay.fit.compare.service import LATENCY_METRICS
from kvreplay.progress import Progress, ignore_progress
from kvreplay.words.notices import Notice, notice

# The log of the factor by which one deployment may well differ from the mean of all.
SPREADS = {
    "compute_scale": 0.3,
    "weight_read_scale": 0.2,
    "kv_read_scale": 0.4,
    "latency_scale": 0.5,
    "link_scale": 0.3,
    "sequence_s": 1.0,
    "routing_exponent": 0.15,
    "launch_layer_s": 0.7,
    "front_end_s": 1.5,
    "arrival_steps": 1.0,
    "hand_over_s": 1.0,
}
# A log's prompts differ in length and in hits, which tells tokenizing from prefill.
LOG_SPREADS = SPREADS | {"front_end_token_s": 1.0}
_POINT_WEIGHT = 10.0  # one deployment's points repeat to about 3%, well within TYPICAL_ERROR
_ROUNDS, _LAST_ROUNDS = 6, 2


class Calibrated(NamedTuple):
    profile: Profile
    before: list[Comparison]
    after: list[Comparison]
    probed: dict[KernelName, int]  # the timings behind each kernel that a probe changed
    warnings: list[Notice]
    start: Overheads  # where the fit began
    logs: Sequence[LogScore] = ()


def calibrate(
    inputs: Inputs, gpu_name: str | None = None, progress: Progress = ignore_progress
) -> Calibrated:
    """Probes set the kernels; benchmarks and logs then set what the engine adds."""
    benchmarks, skipped = build_benchmarks(inputs.rows)
    _refuse_skipped(skipped)
    gpu = _only_gpu(benchmarks, inputs, gpu_name)
    default, warnings = calibrated(gpu), [*inputs.warnings, *engine_notices(benchmarks)]
    profile, probed = fit_probes(gpu, inputs.probes, replace(default, errors=None))
    if wide := sorted({probe.dtype for probe in inputs.probes} - {"bf16", "fp16"}):
        warnings.append(notice("probe_type", types=", ".join(wide)))
    if not (benchmarks or inputs.logs):
        return Calibrated(profile, [], [], probed, warnings, default.engine)
    before, skipped = compare(benchmarks, lambda _: default)
    _refuse_skipped(skipped)
    logs = [LogFit(log, default) for log in inputs.logs]
    warnings += [warning for log in logs for warning in log.warnings]
    start = _as_its_engine_runs(profile, benchmarks, logs)
    profile = fit_profile(benchmarks, start, progress, logs)
    try:
        converted(msgspec.to_builtins(profile), Profile)
    except ValueError as error:
        raise DataError(f"no plausible cost fits these times; are they in ms? {error}") from None
    scores = [log.score(profile) for log in logs]
    if sum(s.misfit(fitted=True) - s.misfit(fitted=False) for s in scores) > 0:
        profile = replace(_as_its_engine_runs(default, benchmarks, logs), models=profile.models)
        scores = [log.score(profile) for log in logs]
        warnings.append(notice("fit_is_no_better"))
    after, _ = compare(benchmarks, lambda _: profile)
    _refuse_poor_fit(after)
    if scores:
        profile = replace(profile, errors=errors_on_logs(scores))
        warnings += [warning for score in scores for warning in _log_warnings(score)]
    for point in after:
        if point.metric.endswith("_mean_ms") and abs(point.error) > POOR_FIT[point.metric[:4]]:
            name = point.metric.partition("_")[0].upper()
            warnings.append(
                notice("fit_is_off", metric=name, error=point.error).about(point.row.id)
            )
    return Calibrated(profile, before, after, probed, warnings, start.engine, scores)


def fit_profile(
    benchmarks: Sequence[Benchmark],
    start: Profile,
    progress: Progress = ignore_progress,
    logs: Sequence[LogFit] = (),
) -> Profile:
    start = _as_its_engine_runs(start, benchmarks, logs)
    guesses, spreads = asdict(start.engine), LOG_SPREADS if logs else SPREADS
    fit = OverheadsFit(benchmarks, lambda v, _: _with_values(start, v), guesses, spreads, logs)
    if not fit.weights.size:
        raise DataError("no row has a mean or median TTFT or TPOT, or an end-to-end time, to fit")
    weights, calls = fit.weights * _POINT_WEIGHT, count()
    expected_calls = (_ROUNDS + _LAST_ROUNDS + 4) * (len(spreads) + 2)

    def errors(moved: Floats) -> Floats:
        progress("Fitting", min(1.0, next(calls) / expected_calls))
        return fit.errors(moved)

    moved = minimise(errors, weights, fit.stiffness, _ROUNDS, SLOPE_STEP)
    moved = polish(errors, weights, fit.stiffness, moved)
    # Polishing may have crossed a jump at which the slopes had stalled.
    moved = minimise(errors, weights, fit.stiffness, _LAST_ROUNDS, SLOPE_STEP, moved)
    models = {benchmark.decode.model.name for benchmark in benchmarks}
    models |= {each.log.deployments[0].model.name for each in logs}
    return replace(
        _with_values(start, fit.values(moved)),
        models=tuple(sorted(models)),
        errors=None if logs else errors_on_points(fit, moved, weights),
    )


def _refuse_poor_fit(points: Sequence[Comparison]) -> None:
    for name, limit in POOR_FIT.items():
        means = [e.error for e in points if e.metric.startswith(name) and "_mean_" in e.metric]
        if means and median(map(abs, means)) > limit:
            raise DataError(
                f"no plausible cost fits these measurements: {name.strip('_').upper()} is still "
                f"{median(means):+.0%} off. Check that times are in ms, that the deployment is "
                "described rightly, and that len_range_ratio is given if the lengths varied"
            )


def _refuse_skipped(skipped: Sequence[tuple[Measurement, str]]) -> None:
    if skipped:
        row, reason = skipped[0]
        raise DataError(f"{row.id}: cannot be modelled: {reason}")


def _as_its_engine_runs(
    profile: Profile, benchmarks: Sequence[Benchmark], logs: Sequence[LogFit]
) -> Profile:
    """A fit to one engine starts from that engine's values, and the result then serves any."""
    engines = {each.experiment.engine for each in benchmarks}
    engines |= {each.log.experiment.engine for each in logs}
    return profile.run_by(engines.pop()) if len(engines) == 1 else profile


def _with_values(start: Profile, values: Values) -> Profile:
    """One model cannot tell the parts of its launch time apart, so they move together."""
    launch_factor = values["launch_layer_s"] / start.engine.launch_layer_s
    engine = start.engine.scaled(LAUNCH_FIELDS, launch_factor)
    return replace(start, engine=replace(engine, **values))


def _log_warnings(score: LogScore) -> Iterator[Notice]:
    if score.hits_are_off:
        yield notice("fit_takes_hits_for_speed").about(score.name)
    if score.after.ttft_ms is None:
        yield notice("log_has_no_ttft", log=score.name)
    for metric, found in score.after.known().items():
        if metric in LATENCY_METRICS and abs(error := found.error_of_mean) > POOR_FIT[metric[:4]]:
            yield notice("fit_is_off_on_held_out", metric=metric, error=error).about(score.name)


def _only_gpu(benchmarks: Sequence[Benchmark], inputs: Inputs, name: str | None) -> Gpu:
    gpus = {pool.deployment.gpu for each in benchmarks for pool in each.experiment.pools}
    gpus |= {each.gpu for log in inputs.logs for each in log.deployments}
    gpus |= {load_gpu(name)} if name else set()
    gpus = gpus or {probe.gpu for probe in inputs.probes}
    if len(gpus) != 1:
        names = ", ".join(sorted(gpu.name for gpu in gpus)) or "none"
        raise UsageError(f"a profile is for one GPU, and these measurements are from: {names}")
    return gpus.pop()
