"""Fits the engine's overheads to end-to-end benchmarks: to all, and without each model and GPU.

    python calibration/fit_engine.py ../shared/measurements

Run fit_kernels.py first. Rewrites the engine in the package's calibration file, and folds.json.
It starts from the values that are installed, so run it again if those move far.
"""

import random
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import public
from msgspec.structs import replace
from parallel import mapped
from store import save, save_folds, values_of, with_values

from kvreplay.cost.calibration import shipped
from kvreplay.fit.calibration.overheads import SLOPE_STEP, OverheadsFit
from kvreplay.fit.calibration.solve import linear_step

# Each free value: a first guess, and the log of the factor by which that may well be off.
GUESSES = {
    "compute_scale": (1.2, 0.2),
    "bf16_tile_scale": (1.2, 0.3),
    "link_scale": (1.0, 0.2),
    "latency_scale": (1.0, 0.7),
    "link_latency_scale": (1.0, 0.7),
    "quantized_scale": (1.0, 0.7),
    "norm_passes": (10.0, 0.7),
    "routing_exponent": (0.9, 0.2),
    "expert_skew": (0.15, 0.7),
    "step_s": (300e-6, 0.7),
    "layer_s": (10e-6, 0.7),
    "sequence_s": (10e-6, 0.7),
    "launch_layer_s": (600e-6, 0.7),
    "launch_moe_layer_s": (300e-6, 0.7),
    "launch_mixer_s": (800e-6, 0.7),
    "launch_eager_s": (800e-6, 0.7),
    "arrival_steps": (0.3, 0.7),
    "front_end_s": (10e-3, 0.7),
    "front_end_token_s": (2e-6, 0.7),
    "hand_over_s": (30e-3, 0.7),
    "hand_over_token_s": (2e-6, 0.7),
    "hand_over_steps": (2.0, 0.7),
    "sglang_latency": (1.0, 0.3),
    "trtllm_latency": (1.0, 0.3),
    "sglang_launch": (1.2, 0.3),
    "trtllm_launch": (1.2, 0.3),
    "blackwell_latency": (1.0, 0.3),
    "grace_launch": (1.3, 0.3),
}
# Rows come in series that share their errors, so ten of them count as one independent point.
ROW_WEIGHT = 0.1
LARGEST_CONCURRENCY = 128  # to keep the fit to minutes; scoring leaves nothing out
AGENT_WEIGHT = 3.0  # of a run of agents' turns, which is the traffic that most users size for
AGENT_CLIENTS_UNDER_PD = 8  # those runs are slow to simulate, and alike at each load
DOUBTFUL_ERROR = 0.2


def trust(errors):
    """Cauchy's weights. A row that is far off likely ran with settings that it does not give."""
    return 1 / (1 + (errors / DOUBTFUL_ERROR) ** 2)


def sample(benchmarks):
    """A quarter of each series, and at least 12 rows."""
    series = defaultdict(list)
    for each in benchmarks:
        row = each.row
        if (row.concurrency or 0) <= LARGEST_CONCURRENCY and not public.was_not_split(row):
            series[row.source, row.model, row.gpu, row.engine, row.weight_dtype, row.mode] += [each]
    pick = random.Random(0).sample
    return [each for s in series.values() for each in pick(s, min(len(s), max(12, len(s) // 4)))]


def fit_to(benchmarks):
    def profile_of(values, gpu):
        return with_values(shipped(), values).profile(gpu)

    guesses, spreads = ({name: pair[n] for name, pair in GUESSES.items()} for n in (0, 1))
    fit = OverheadsFit(benchmarks, profile_of, guesses, spreads)
    of_agents = np.array([each.row.source in public.AGENT_SOURCES for each in benchmarks])
    fit.weights *= np.where(of_agents[fit.owners], AGENT_WEIGHT, 1.0)
    return fit


def improved(fit, moved, errors, jacobian):
    """Two steps on the same slopes."""
    weights = fit.weights * ROW_WEIGHT
    moved = moved + linear_step(errors, jacobian, weights, moved, fit.stiffness, trust)
    return moved + linear_step(fit.errors(moved), jacobian, weights, moved, fit.stiffness, trust)


def main(measurements):
    benchmarks = sample(public.rows(measurements)) + [
        each
        for each in public.reuse_runs(measurements)
        if each.row.layout != "pd" or each.row.concurrency == AGENT_CLIENTS_UNDER_PD
    ]
    fit, last = fit_to(benchmarks), values_of(shipped())
    moved = np.log([last.get(name) or guess for name, guess in fit.guesses.items()])
    moved -= np.log(list(fit.guesses.values()))
    errors, *nudged = mapped(fit.errors, [moved, *(moved + SLOPE_STEP * np.eye(len(moved)))])
    jacobian = (np.stack(nudged, axis=1) - errors[:, None]) / SLOPE_STEP
    moved = improved(fit, moved, errors, jacobian)
    print(f"{len(benchmarks)} benchmarks: {fit.values(moved)}", flush=True)
    save(
        replace(
            with_values(shipped(), fit.values(moved)),
            validated_gpus=tuple(sorted({each.gpu.name for each in benchmarks})),
            fitted_sources=tuple(sorted({each.row.source for each in benchmarks})),
        )
    )
    errors = fit.errors(moved)

    def without(left_out):
        """The full fit lends this one its slopes and a start, and none of its errors."""
        field, value = left_out
        kept = [n for n, each in enumerate(benchmarks) if getattr(each.row, field) != value]
        own, part = np.isin(fit.owners, kept), fit_to([benchmarks[n] for n in kept])
        return part.values(improved(part, moved, errors[own], jacobian[own]))

    keys = sorted({(f, getattr(each.row, f)) for f in ("model", "gpu") for each in benchmarks})
    folds = defaultdict(dict)
    for (field, value), values in zip(keys, mapped(without, keys), strict=True):
        folds[field][value] = values
    save_folds(folds)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
