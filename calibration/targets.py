"""The cases that decide between layouts, each scored with its model left out of the fit."""

import csv
import math
from collections import defaultdict
from itertools import combinations, product

import capacity
import public
from held_out import E2E, TPOT, TTFT, cell, pick, profile_without, validation, without_model
from msgspec.structs import replace

from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import HardwareOptions

PAIRED_GPUS = 16
THROUGHPUT = "out_tok_s_per_gpu"


def targets(measurements):
    rows = public.rows(measurements)
    runs = public.reuse_runs(measurements) + public.logged_runs(measurements)
    points = validation("", rows + runs, without_model).points
    old = {each.row.source for each in public.old_rows(measurements)}
    groups = {
        "the old rows": [point for point in points if point.row.source in old],
        "llmd_pd_70b, PD": [point for point in points if public.was_not_split(point.row)],
        "  its replicas each serving whole requests": _as_colocated(rows),
        "mooncake_pd on H800": _changed(rows, "mooncake_pd", gpu="H800"),
    }
    for source in sorted({point.row.source for point in points} - old | {"qwen_h20"}):
        groups[source] = [point for point in points if point.row.source == source]
    groups["ucm on H20"] = [point for point in groups["ucm"] if point.row.gpu == "H20"]
    groups["GLM-5 and Qwen3.5"] = groups["ix_glm-5"] + groups["ix_qwen3.5-397b-a17b"]
    for source, column in (
        ("llmd_offload", "model"),
        ("inferencex_amd", "gpu"),
        ("dsv4", "layout"),
    ):
        for point in groups[source]:
            groups.setdefault(f"{source}, {getattr(point.row, column)}", []).append(point)
    print("\n| median / p90 / bias | TPOT | TTFT | end to end |\n|---|--:|--:|--:|")
    for name, found in groups.items():
        print(f"| {name} | {' | '.join(cell(pick(found, m)) for m in (TPOT, TTFT, E2E))} |")
    print("\nPD and colocated pairs ranked rightly: {} of {}".format(*_pairs(points)))
    _agents([point for point in points if point.row.source in public.AGENT_SOURCES])
    print("dstack's best split is found at {} of {} loads".format(*_best_splits(groups["dstack"])))
    for source in ("replays", "agentic_kimi", "llmd_offload", "mooncake_pd"):
        print(f"\n| {source} | metric | measured | error |\n|---|---|--:|--:|")
        for point in pick(points, TTFT, source=source) + pick(points, E2E, source=source):
            name = f"{point.row.model}, {point.row.id}"
            print(f"| {name} | {point.metric} | {point.measured:,.0f} | {point.error:+.0%} |")
    _h20_steps(measurements)


def _agents(points):
    print("\n| series | error in capacity | true time over predicted |\n|---|--:|--:|")
    for each in capacity.series_of(points):
        row = each.rows[0]
        print(f"| {row.source}, {row.id} | {each.error():+.0%} | {each.factor:.2f} |")
    print("\n| clients | offload's gain in throughput | predicted |\n|---|--:|--:|")
    for off, on in combinations(pick(points, THROUGHPUT, source="agentx"), 2):
        if off.row.concurrency == on.row.concurrency:
            gains = on.measured / off.measured, on.predicted / off.predicted
            print("| {} | {:.2f} | {:.2f} |".format(on.row.concurrency, *gains))
    right = [
        (one.measured < other.measured) == (one.predicted < other.predicted)
        for one, other in combinations(pick(points, TPOT, source="dsv4"), 2)
        if one.row.concurrency == other.row.concurrency
        and abs(math.log(one.measured / other.measured)) > math.log(1.1)
    ]
    print(f"\ndsv4's deployments that are 10% apart, ranked rightly: {sum(right)} of {len(right)}")


def _best_splits(points):
    loads = defaultdict(list)
    for point in pick(points, THROUGHPUT):
        loads[point.row.id.partition("-")[2]].append(point)
    right = [
        max(own, key=lambda p: p.measured) is max(own, key=lambda p: p.predicted)
        for own in loads.values()
    ]
    return sum(right), len(right)


def _changed(benchmarks, source, **fields):
    rows = [replace(each.row, **fields) for each in benchmarks if each.row.source == source]
    return validation("", public.checked_benchmarks(rows), without_model).points


def _as_colocated(benchmarks):
    """The PD rows whose two pools are alike, as one colocated pool."""
    split = [each.row for each in benchmarks if public.was_not_split(each.row)]
    whole = {"mode": "colocated", "prefill_workers": 0, "prefill_tp": None}
    rows = [
        replace(row, replicas=row.replicas + row.prefill_workers, **whole)
        for row in split
        if row.prefill_tp == row.tp
    ]
    return validation("", public.checked_benchmarks(rows), without_model).points


def _pairs(points):
    """Of llmd_pd_70b's layouts on the same GPUs at one load, those that are ranked rightly."""

    def on_all_gpus(layout):
        found = pick(points, TPOT, source="llmd_pd_70b", layout=layout)
        return [point for point in found if _gpus(point.row) == PAIRED_GPUS]

    right = [
        (split.measured < whole.measured) == (split.predicted < whole.predicted)
        for split, whole in product(on_all_gpus("pd"), on_all_gpus("colocated"))
        if split.row.concurrency == whole.row.concurrency
    ]
    return sum(right), len(right)


def _gpus(row):
    return row.replicas * row.tp + row.prefill_workers * (row.prefill_tp or row.tp)


def _h20_steps(measurements):
    print("\n| one step on H20 | tokens a second for each GPU | error in its time |\n|---|--:|--:|")
    with (measurements / "more/infersim_h20_steps.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            options = {name: row[name] for name in ("model", "gpu", "engine", "ep")}
            options |= {"tp": row["gpus"], "attention_dp": row["attn_dp"] == "1"}
            deployment = deploy(HardwareOptions.take(options | {"dtype": row["weight_dtype"]}))
            profile = profile_without("model", row["model"], deployment.gpu)
            cost = Cost(deployment, "calibrated", profile.run_by(deployment.engine))
            new, cached, batch = (
                int(row[name]) for name in ("new_tokens", "cached_tokens", "batch_per_gpu")
            )
            seconds = sum(op.seconds for op in cost.operators(new, cached, batch * deployment.gpus))
            error = seconds / (new * batch / float(row["tok_s_per_gpu"])) - 1
            print(f"| {row['model']}, {row['phase']} | {row['tok_s_per_gpu']} | {error:+.0%} |")
