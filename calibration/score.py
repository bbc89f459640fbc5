"""Scores the costs on measurements that they were not fitted to, as docs/accuracy.md has them.

    python calibration/score.py ../shared/measurements [SECTION...]

Run the two fits first. Stores the errors that reports state, and draws docs/accuracy.png.
"""

import math
import sys
from collections import defaultdict
from pathlib import Path

import capacity
import numpy as np
import public
from held_out import (
    E2E,
    TPOT,
    TTFT,
    cell,
    pick,
    predicted,
    validation,
    without_gpu,
    without_gpu_or_its_kernels,
    without_model,
)
from msgspec.structs import replace
from parallel import mapped
from store import ROOT, save_errors
from targets import targets

from kvreplay.cost.profile import LAUNCH_FIELDS, Errors, ReuseErrors
from kvreplay.fit.calibration.calibrate import fit_profile
from kvreplay.fit.calibration.recipes import as_run
from kvreplay.fit.calibration.validate import score
from kvreplay.report.charts.theme import save_chart
from kvreplay.report.charts.validation import validation_plot

SATURATED_TTFT_MS = 5000
LEAST_POINTS = 6  # of a deployment, so that as many are scored as are calibrated on
ONE_RUN_SAMPLE = 12  # of the series without reuse, one in so many is scored
TTFT_PARTS = {
    "kernel launches": LAUNCH_FIELDS,
    "front end": ("front_end_s", "front_end_token_s"),
    "the wait to be seen": ("arrival_steps",),
}


def median(points):
    return round(score(points).median_error, 3)


def errors_of(points, benchmarks, basis):
    tpot, ttft = (pick(points, metric, layout="colocated") for metric in (TPOT, TTFT))
    return Errors(
        basis=basis,
        ttft=median(ttft),
        tpot=median(tpot),
        tpot_p90=round(score(tpot).p90_error, 3),
        pd=tuple(median(pick(points, metric, layout="pd")) for metric in (TPOT, TTFT)),
        max_context_tokens=max(each.longest_context for each in benchmarks),
        max_batch=max(each.largest_batch for each in benchmarks),
    )


def reuse_errors(measurements, cost_of, method):
    runs = public.reuse_runs(measurements)
    points = validation("", runs, cost_of).points
    ttft, tpot = (pick(points, metric, layout="colocated") for metric in (TTFT, TPOT))
    split = [pick(points, metric, layout="pd") for metric in (TPOT, TTFT)]
    print("with reuse: TPOT", cell(tpot), "TTFT", cell(ttft), "under PD", *map(cell, split))
    return ReuseErrors(
        basis=f"{len(pick(points, TPOT))} public measurements with prefix reuse{method}",
        ttft=median(ttft),
        tpot=median(tpot),
        pd=tuple(map(median, split)),
        stretch=capacity.describe("agents", capacity.series_of(points)),
    )


def headline(measurements, name, cost_of, key=None, method=""):
    rows = public.rows(measurements)
    result = validation(name, rows, cost_of)
    print(f"\n## {name} (median / p90 / bias)\n")
    for layout in ("colocated", "pd"):
        tpot, ttft = (cell(pick(result.points, metric, layout=layout)) for metric in (TPOT, TTFT))
        print(f"{layout}: TPOT", tpot, "TTFT", ttft)
    print("H20 end to end", cell(pick(result.points, E2E, gpu="H20")))
    for label, same_engine in (("all pairs", False), ("pairs on one engine", True)):
        pairs, right = result.ranking(same_engine)
        print(f"ranking, {label}: {right / pairs:.1%} of {pairs:,}", flush=True)
    reuse = reuse_errors(measurements, cost_of, method)
    if key:
        measured = rows + public.reuse_runs(measurements)
        basis = f"{len(rows):,} public benchmarks without prefix reuse{method}"
        series = capacity.series_of(result.points)
        whole, split = (
            capacity.describe(layout, [each for each in series if each.rows[0].layout == layout])
            for layout in ("colocated", "pd")
        )
        errors = errors_of(result.points, measured, basis)
        save_errors(key, replace(errors, reuse=reuse, stretch=whole, pd_stretch=split))
    return result


def breakdown(result, *groupings):
    for grouping in groupings:
        print(f"\n| {grouping} | rows | TPOT | TTFT | end to end |\n|---|--:|--:|--:|--:|")
        for name in result.by(grouping):
            found = [pick(result.points, m, **{grouping: name}) for m in (TPOT, TTFT, E2E)]
            print(f"| {name} | {max(map(len, found))} | {' | '.join(map(cell, found))} |")


def assumptions(measurements):
    """What the sources' recipes, and each part of TTFT, are worth."""

    def show(name, rows, cost_of=without_model):
        points = validation("", public.checked_benchmarks(rows), cost_of).points
        print(f"{name}: TPOT", cell(pick(points, TPOT)), "TTFT", cell(pick(points, TTFT)))

    rows = [each.row for each in public.rows(measurements)]
    for source in ("aic_nvidia", "aic_inferencex"):
        filled = [row for row in rows if row.source == source and as_run(row) != row]
        show(f"{source}, {len(filled)} rows with their recipes", filled)
        show("  without", [replace(row, source="") for row in filled])
    light = [row for row in rows if row.source == "aic_inferencex" and row.concurrency <= 64][::3]
    show(f"{len(light)} light rows", light)
    for name, fields in TTFT_PARTS.items():

        def lacking(benchmark, fields=fields):
            profile = without_model(benchmark)
            return replace(profile, engine=profile.engine.scaled(fields, 0.0))

        show(f"  without {name}", light, lacking)
    steady = [replace(row, num_requests=50 * row.concurrency) for row in light]
    show("  with a fifth of the first wave's share", steady)


def models(measurements):
    name, method = "each model left out of the fit", ", each with its model left out of the fit"
    result = headline(measurements, name, without_model, "new-model", method)
    breakdown(result, "layout", "model", "engine", "source")
    (ROOT / "docs/accuracy.png").unlink(missing_ok=True)
    save_chart(validation_plot(result), ROOT / "docs/accuracy.png")


def gpus(measurements):
    breakdown(headline(measurements, "each GPU left out of the fit", without_gpu), "gpu")
    name, method = "and its kernel timings too", ", each with its GPU left out of the fit"
    breakdown(headline(measurements, name, without_gpu_or_its_kernels, "new-gpu", method), "gpu")


def datasheet(measurements):
    for kind in ("roofline", "simple"):
        headline(measurements, kind, lambda _, kind=kind: kind, kind)


def three_points(measurements):
    """Calibrate on a deployment's lightest, middle and heaviest load, and score its others."""
    deployments = defaultdict(lambda: defaultdict(list))
    for each in public.old_rows(measurements):
        row = each.row
        if row.tpot_mean_ms and row.concurrency:
            deployments[row.deployment][row.concurrency, row.isl, row.osl].append(each)
    splits = [_split(loads) for loads in deployments.values() if len(loads) >= LEAST_POINTS]

    def before_and_after(split):
        given, others = split
        profile = fit_profile(given, without_model(given[0]))
        return predicted(others, without_model), predicted(others, lambda _: profile)

    sides = zip(*mapped(before_and_after, splits), strict=True)
    before, after = ([point for part in side for point in part] for side in sides)
    scored = [each for _, others in splits for each in others]
    print(f"\n## three points: {len(splits)} deployments, {len(scored):,} other rows\n")
    for metric in (TPOT, TTFT):
        print(metric, "before", cell(pick(before, metric)), "after", cell(pick(after, metric)))
    basis = f"other loads of {len(splits)} public deployments, each calibrated on three points"
    save_errors("three-points", errors_of(after, scored, basis))


def one_run(measurements):
    """Calibrate on the middle load of each series of agents, and of some others; score the rest."""
    groups = defaultdict(dict)
    for each in public.agent_runs(measurements) + public.old_rows(measurements):
        if capacity.is_in_series(row := each.rows[0]):
            groups[capacity.series_key(row)].setdefault(row.concurrency, each)
    series = [
        [loads[n] for n in sorted(loads)]
        for loads in groups.values()
        if len(loads) >= capacity.LEAST_LOADS
    ]
    agents = [each for each in series if each[0].row.source in public.AGENT_SOURCES]
    series = agents + series[len(agents) :: ONE_RUN_SAMPLE]

    def after(runs):
        given = runs[len(runs) // 2]
        profile = fit_profile([given], without_model(given))
        return predicted(runs, lambda _: profile)

    fits, others, errors, misses = mapped(after, series), [], [], []
    for runs, points in zip(series, fits, strict=True):
        given = runs[len(runs) // 2]
        errors.append(capacity.series_of(points)[0].error(without=given.row.concurrency))
        others += [point for point in points if point.row != given.rows[0]]
        misses += [
            abs(math.log1p(point.error)) / (1 + run.load.doublings_from(given.load))
            for run, point in zip(runs, pick(points, TPOT), strict=True)
            if run is not given
        ]
    print(f"\n## one run: {len(series)} series\n")
    print("TPOT", cell(pick(others, TPOT)), "TTFT", cell(pick(others, TTFT)))
    for name, own in (("agents", errors[: len(agents)]), ("others", errors[len(agents) :])):
        print(f"capacity, {name}: {np.median(np.abs(own)):.0%}, bias {np.median(own):+.0%}")
    widening = round(float(np.quantile(misses, 1 - 2 * capacity.OUTSIDE)), 3)
    stretch = round(math.exp(-widening), 3), round(math.exp(widening), 3)
    print(f"stretch {stretch}, and as much again for each doubling")
    basis = f"other loads of {len(series)} public deployments, each calibrated on one run"
    found = errors_of(others, [run for runs in series for run in runs], basis)
    save_errors("one-run", replace(found, stretch=stretch, widening=widening))


def _split(loads):
    order = sorted(loads)
    chosen = [order[0], order[len(order) // 2], order[-1]]
    others = [each for load in order if load not in chosen for each in loads[load]]
    return [loads[load][0] for load in chosen], others


def ladder(measurements):
    trials = [each for each in public.old_rows(measurements) if each.row.load == "poisson"]
    points = predicted(trials, without_model)
    print("\n| router | saturates at, req/s | predicted | mean TTFT, s | predicted |")
    print("|---|--:|--:|--:|--:|")
    for trial in trials:
        stages = pick(points, TTFT, router=trial.row.router)
        rates, means = [], []
        for side in ("measured", "predicted"):
            slow = [p.row.rate_rps for p in stages if getattr(p, side) > SATURATED_TTFT_MS]
            rates.append(f"{min(slow):.0f}" if slow else f"over {stages[-1].row.rate_rps:.0f}")
            requests = [point.row.num_requests for point in stages]
            mean_ms = np.average([getattr(point, side) for point in stages], weights=requests)
            means.append(f"{mean_ms / 1e3:.2f}")
        print(f"| {trial.row.router} | {' | '.join(rates + means)} |")


SECTIONS = {
    f.__name__: f
    for f in (targets, models, one_run, three_points, ladder, gpus, datasheet, assumptions)
}

if __name__ == "__main__":
    for section in sys.argv[2:] or SECTIONS:
        SECTIONS[section](Path(sys.argv[1]).resolve())
