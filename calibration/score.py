"""Scores the costs on measurements that they were not fitted to, as docs/accuracy.md has them.

    python calibration/score.py ../shared/measurements [SECTION...]

Run the two fits first. Stores the errors that reports state, and draws docs/accuracy.png.
"""

import json
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from store import ROOT, load_folds, save_errors

import kvreplay
from kvreplay.analysis.calibration.benchmark import build_benchmarks, source_batch_tokens
from kvreplay.analysis.calibration.calibrate import fit_profile
from kvreplay.analysis.calibration.inputs import read_inputs
from kvreplay.analysis.calibration.validate import Validation, compare, score
from kvreplay.cost.calibration import calibrated, shipped
from kvreplay.cost.profile import Errors
from kvreplay.report.charts.theme import save_chart
from kvreplay.report.charts.validation import validation_plot

SATURATED_TTFT_MS = 5000
LEAST_POINTS = 6  # of a deployment, so that as many are scored as are calibrated on
LOGS = {
    "RTX4090_Llama-3.1-8B": ("rtx4090", "llama-3.1-8b"),
    "RTXPRO6000_Llama-3.1-8B": ("rtxpro6000", "llama-3.1-8b"),
    "RTXPRO6000_Qwen3-30B-A3B-Instruct-2507": ("rtxpro6000", "qwen3-30b-a3b-instruct-2507"),
}
TTFT = "ttft_mean_ms"
TTFT_PARTS = {
    "kernel launches": ("launch_layer_s", "launch_moe_layer_s"),
    "front end": ("front_end_s", "front_end_token_s"),
    "pipelining": ("pipeline_steps",),
    "hand-over": ("hand_over_s",),
    "expert skew": ("expert_skew",),
}
FOLDS = load_folds()


def without_model(trial):
    return replace(calibrated(trial.gpu), engine=FOLDS["model"][trial.row.model])


def without_gpu(trial):
    return replace(calibrated(trial.gpu), engine=FOLDS["gpu"][trial.row.gpu])


def without_gpu_or_its_kernels(trial):
    return replace(kernels_without(trial.gpu), engine=FOLDS["gpu"][trial.row.gpu])


@cache
def kernels_without(gpu):
    others = {name: found for name, found in shipped().kernels.items() if name != gpu.name}
    return replace(shipped(), kernels=others).profile(gpu)


@cache
def all_trials(measurements):
    trials, skipped = build_benchmarks(read_inputs([measurements / "end_to_end.csv"]).rows)
    assert not skipped, skipped
    return trials


def benchmarks(measurements):
    return [trial for trial in all_trials(measurements) if trial.row.load != "poisson"]


def run(name, trials, cost_of):
    points, skipped = compare(trials, cost_of)
    assert not skipped, skipped
    return Validation(name, sum(len(trial.rows) for trial in trials), points, [], [])


def pick(points, metric, **wanted):
    like = [p for p in points if all(getattr(p.row, k) == v for k, v in wanted.items())]
    return [point for point in like if point.metric == metric]


def cell(points):
    if not points:
        return ""
    found = score(points)
    return f"{found.median_error:.1%} / {found.p90_error:.0%} / {found.bias:+.0%}"


def store(key, points, trials, basis):
    metrics = ("tpot_mean_ms", "ttft_mean_ms")
    tpot, ttft = (score(pick(points, metric)) for metric in metrics)
    split = [pick(points, metric, layout="pd") for metric in metrics]
    errors = Errors(
        basis=basis,
        ttft=round(ttft.median_error, 3),
        tpot=round(tpot.median_error, 3),
        tpot_p90=round(tpot.p90_error, 3),
        pd=tuple(round(score(found).median_error, 3) for found in split) if all(split) else None,
        max_context_tokens=max(trial.longest_context for trial in trials),
        max_batch=max(trial.largest_batch for trial in trials),
    )
    save_errors(key, errors)


def headline(measurements, name, cost_of, key=None, basis=""):
    trials = benchmarks(measurements)
    result = run(name, trials, cost_of)
    points = result.points
    print(f"\n## {name} (median / p90 / bias)\n")
    print("colocated TPOT", cell(pick(points, "tpot_mean_ms", layout="colocated")))
    print("PD TPOT", cell(pick(points, "tpot_mean_ms", layout="pd")))
    print("TTFT", cell(pick(points, "ttft_mean_ms")))
    print("H20 end to end", cell(pick(points, "e2e_mean_ms", gpu="H20")))
    for label, same_engine in (("all pairs", False), ("pairs on one engine", True)):
        pairs, right = result.ranking(same_engine)
        print(f"ranking, {label}: {right / pairs:.1%} of {pairs:,}", flush=True)
    if key:
        store(key, points, trials, f"{len(trials):,} public benchmarks{basis}")
    return result


def breakdown(result, *groupings):
    for grouping in groupings:
        print(f"\n| {grouping} | rows | TPOT | TTFT | end to end |\n|---|--:|--:|--:|--:|")
        for name in result.by(grouping):
            metrics = ("tpot_mean_ms", "ttft_mean_ms", "e2e_mean_ms")
            found = [pick(result.points, metric, **{grouping: name}) for metric in metrics]
            print(f"| {name} | {max(map(len, found))} | {' | '.join(map(cell, found))} |")


def assumptions(measurements):
    """What the step budget assumed for NVIDIA's runs, and each source of TTFT, is worth."""
    rows = [trial.row for trial in benchmarks(measurements)]
    ruled = [row for row in rows if source_batch_tokens(row)]
    for name, variant in (
        ("its rule", ruled),
        ("vLLM's default", [replace(r, source="") for r in ruled]),
    ):
        points = run("", build_benchmarks(variant)[0], without_model).points
        cells = (cell(pick(points, metric)) for metric in ("tpot_mean_ms", "ttft_mean_ms"))
        print(f"aic_nvidia, {len(ruled)} rows, budget by {name}: TPOT, TTFT", *cells)
    light = [row for row in rows if row.source == "aic_inferencex" and row.concurrency <= 64][::3]
    trials = build_benchmarks(light)[0]
    print(f"TTFT of {len(light)} rows:", cell(pick(run("", trials, without_model).points, TTFT)))
    for name, fields in TTFT_PARTS.items():

        def lacking(trial, fields=fields):
            profile = without_model(trial)
            return replace(profile, engine=replace(profile.engine, **dict.fromkeys(fields, 0.0)))

        print(f"  without {name}:", cell(pick(run("", trials, lacking).points, TTFT)))
    steady = build_benchmarks([replace(row, num_requests=50 * row.concurrency) for row in light])[0]
    print(
        "  with a fifth of the first wave's share:",
        cell(pick(run("", steady, without_model).points, TTFT)),
    )


def models(measurements):
    name, basis = "each model left out of the fit", ", each with its model left out of the fit"
    result = headline(measurements, name, without_model, "new-model", basis)
    breakdown(result, "layout", "model", "engine", "source")
    (ROOT / "docs/accuracy.png").unlink(missing_ok=True)
    save_chart(validation_plot(result), ROOT / "docs/accuracy.png")


def gpus(measurements):
    breakdown(headline(measurements, "each GPU left out of the fit", without_gpu), "gpu")
    name, basis = "and its kernel timings too", ", each with its GPU left out of the fit"
    breakdown(headline(measurements, name, without_gpu_or_its_kernels, "new-gpu", basis), "gpu")


def datasheet(measurements):
    for kind in ("roofline", "simple"):
        headline(measurements, kind, lambda _, kind=kind: kind, kind)


def three_points(measurements):
    """Calibrate on a deployment's lightest, middle and heaviest load, and score its others."""
    deployments = defaultdict(lambda: defaultdict(list))
    for trial in benchmarks(measurements):
        row = trial.row
        if row.tpot_mean_ms and row.concurrency:
            deployments[row.deployment][row.concurrency, row.isl, row.osl].append(trial)
    before, after, scored = [], [], []
    eligible = [loads for loads in deployments.values() if len(loads) >= LEAST_POINTS]
    for loads in eligible:
        order = sorted(loads)
        chosen = [order[0], order[len(order) // 2], order[-1]]
        given = [loads[load][0] for load in chosen]
        others = [trial for load in order if load not in chosen for trial in loads[load]]
        profile = fit_profile(given, without_model(given[0]))
        before += run("", others, without_model).points
        after += run("", others, lambda _, profile=profile: profile).points
        scored += others
    print(f"\n## three points: {len(eligible)} deployments, {len(scored):,} other rows\n")
    for metric in ("tpot_mean_ms", "ttft_mean_ms"):
        print(metric, "before", cell(pick(before, metric)), "after", cell(pick(after, metric)))
    basis = f"other loads of {len(eligible)} public deployments, each calibrated on three points"
    store("three-points", after, scored, basis)


def logs(measurements):
    print("\n| log | TTFT, s | predicted | end to end, s | predicted |\n|---|--:|--:|--:|--:|")
    for name, (gpu, model) in LOGS.items():
        folder = measurements / "replays" / name
        meta = json.loads((folder / "meta.json").read_text())
        engine, pool = meta["engine_kwargs"], meta.get("kv_cache", {}).get("num_kv_tokens")
        ranks = engine["data_parallel_size"]
        result = kvreplay.run(
            folder / "trace_block16.jsonl",
            time_unit="ms",
            model=model,
            gpu=gpu,
            gpus=ranks,
            tp=ranks,
            ep=ranks,
            attention_dp=ranks > 1,
            layout="colocated",
            max_seqs=ranks * engine["max_num_seqs"],
            max_batch_tokens=ranks * engine["max_num_batched_tokens"],
            gpu_memory_utilization=0.9,
            kv_pool=pool and f"{pool}tok",
        )
        served = result.to_dict()["serving"][0]
        seen = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
        cells = []
        for metric, end in (("ttft_ms", "first_token_ts"), ("e2e_ms", "last_token_ts")):
            measured = np.mean([request[end] - request["queued_ts"] for request in seen])
            predicted = served[metric]["mean"] / 1e3
            cells += [f"{measured:.2f}", f"{predicted:.2f} ({predicted / measured - 1:+.0%})"]
        print(f"| {name} | {' | '.join(cells)} |")


def ladder(measurements):
    trials = [trial for trial in all_trials(measurements) if trial.row.load == "poisson"]
    points = run("", trials, without_model).points
    print("\n| router | saturates at, req/s | predicted | mean TTFT, s | predicted |")
    print("|---|--:|--:|--:|--:|")
    for trial in trials:
        stages = pick(points, "ttft_mean_ms", router=trial.row.router)
        rates, means = [], []
        for side in ("measured", "predicted"):
            slow = [p.row.rate_rps for p in stages if getattr(p, side) > SATURATED_TTFT_MS]
            rates.append(f"{min(slow):.0f}" if slow else f"over {stages[-1].row.rate_rps:.0f}")
            requests = [point.row.num_requests for point in stages]
            mean_ms = np.average([getattr(point, side) for point in stages], weights=requests)
            means.append(f"{mean_ms / 1e3:.2f}")
        print(f"| {trial.row.router} | {' | '.join(rates + means)} |")


SECTIONS = {
    f.__name__: f for f in (models, three_points, logs, ladder, gpus, datasheet, assumptions)
}

if __name__ == "__main__":
    for section in sys.argv[2:] or SECTIONS:
        SECTIONS[section](Path(sys.argv[1]))
