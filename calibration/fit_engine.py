"""Fits the engine's overheads to end-to-end benchmarks: to all, and without each model and GPU.

    python calibration/fit_engine.py ../shared/measurements

Run fit_kernels.py first. Rewrites the engine in the package's calibration file, and folds.json.
"""

import random
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from store import save, save_folds

from kvreplay.analysis.calibration.benchmark import build_benchmarks
from kvreplay.analysis.calibration.inputs import read_inputs
from kvreplay.analysis.calibration.overheads import SLOPE_STEP, OverheadsFit
from kvreplay.analysis.calibration.solve import linear_step, minimise, slopes
from kvreplay.cost.calibration import calibrated, shipped
from kvreplay.cost.profile import Overheads

# Each free value: a first guess, and the log of the factor by which that may well be off.
GUESSES = {
    "compute_scale": (1.0, 0.2),
    "latency_scale": (0.7, 0.7),
    "link_latency_scale": (1.0, 0.7),
    "quantized_scale": (1.0, 0.7),
    "norm_passes": (8.0, 0.7),
    "routing_exponent": (0.9, 0.2),
    "expert_skew": (0.15, 0.7),
    "step_s": (300e-6, 0.7),
    "layer_s": (10e-6, 0.7),
    "sequence_s": (8e-6, 0.7),
    "launch_layer_s": (400e-6, 0.7),
    "launch_moe_layer_s": (400e-6, 0.7),
    "pipeline_steps": (1.5, 0.7),
    "front_end_s": (10e-3, 0.7),
    "front_end_token_s": (2e-6, 0.7),
    "hand_over_s": (50e-3, 0.7),
}
VLLM_GRAPH_TOKENS = 512  # its largest captured size, by default
PRIOR = Overheads(graph_tokens=VLLM_GRAPH_TOKENS, **{k: guess for k, (guess, _) in GUESSES.items()})
SPREADS = {field: spread for field, (_, spread) in GUESSES.items()}
# Rows come in series that share their errors, so ten of them count as one independent point.
ROW_WEIGHT = 0.1
LARGEST_CONCURRENCY = 256  # to keep the fit to minutes; scoring leaves nothing out


def sample(rows):
    """A quarter of each series, and at least 12 rows. The ladders are never fitted."""
    series = defaultdict(list)
    for row in rows:
        if row.load != "poisson" and (row.concurrency or 0) <= LARGEST_CONCURRENCY:
            key = (row.source, row.model, row.gpu, row.engine, row.weight_dtype, row.mode)
            series[key].append(row)
    pick = random.Random(0).sample
    return [row for s in series.values() for row in pick(s, min(len(s), max(12, len(s) // 4)))]


def refit(trials, kept, moved, errors, jacobian, owners):
    """The fit to the kept trials alone. The full fit lends it slopes and a start, and no errors."""
    part = OverheadsFit([trials[i] for i in kept], calibrated, PRIOR, SPREADS)
    own, weights = np.isin(owners, kept), part.weights * ROW_WEIGHT
    moved = moved + linear_step(errors[own], jacobian[own], weights, moved, part.stiffness)
    moved = moved + linear_step(part.errors(moved), jacobian[own], weights, moved, part.stiffness)
    return part.engine(moved)


def main(measurements):
    rows = sample(read_inputs([measurements / "end_to_end.csv"]).rows)
    trials, _ = build_benchmarks(rows)
    fit = OverheadsFit(trials, calibrated, PRIOR, SPREADS)
    moved = minimise(fit.errors, fit.weights * ROW_WEIGHT, fit.stiffness, 3, SLOPE_STEP)
    print(f"{len(trials)} rows: {fit.engine(moved)}", flush=True)
    save(
        replace(
            shipped(),
            engine=fit.engine(moved),
            validated_gpus=tuple(sorted({trial.gpu.name for trial in trials})),
            fitted_sources=tuple(sorted({row.source for row in rows})),
        )
    )
    errors = fit.errors(moved)
    jacobian = slopes(fit.errors, moved, errors, SLOPE_STEP)
    folds = defaultdict(dict)
    for field in ("model", "gpu"):
        values = np.array([getattr(trial.row, field) for trial in trials])
        for value in sorted(set(values.tolist())):
            kept = np.flatnonzero(values != value)
            folds[field][value] = refit(trials, kept, moved, errors, jacobian, fit.owners)
    save_folds(folds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
