"""`validate` rebuilds each row's workload, and scores what the simulator says."""

import json
import os
import re

import numpy as np
import pytest
from msgspec.structs import replace

import kvreplay
from accuracy.made_up import measured, predict, row, write_csv
from kvreplay.fit.calibration.recipes import as_run
from kvreplay.fit.calibration.validate import validate
from kvreplay.fit.calibration.workloads import rebuild

HEADER = "model,gpu,isl,osl,concurrency,tpot_mean_ms\n"


@pytest.mark.parametrize(
    ("described", "options"),
    [
        ({"tp": 2}, {"gpus": 2, "tp": 2, "layout": "colocated"}),
        (
            {"engine": "sglang", "isl": 700},
            {"gpus": 1, "layout": "colocated", "scheduler": "sglang"},
        ),
        ({"mode": "disagg", "prefill_workers": 1, "replicas": 2}, {"gpus": 3, "layout": "1p2d"}),
    ],
)
def test_a_row_is_predicted_as_run_predicts_it(tmp_path, described, options):
    measurement = row(**described, len_range_ratio=1.0)
    request = {"timestamp": 0, "input_length": int(measurement.isl), "output_length": 32}
    (tmp_path / "trace.jsonl").write_text(f"{json.dumps(request)}\n" * 40)
    result = kvreplay.run(
        tmp_path / "trace.jsonl",
        model="llama-3.1-8b",
        gpu="h100",
        concurrency=4,
        cost="roofline",
        **options,
    )
    served, (figures,) = result.to_dict()["serving"][0], predict(measurement, cost="roofline")
    for name in ("ttft", "tpot", "e2e"):
        assert figures[f"{name}_mean_ms"] == pytest.approx(served[f"{name}_ms"]["mean"], rel=1e-4)


def test_loads_are_rebuilt_as_described():
    closed, _ = rebuild([row(concurrency=8, isl=1000)])
    assert (closed.clients, len(closed.arrival)) == (8, 80)
    assert 800 <= closed.input_tokens.min() < closed.input_tokens.max() <= 1000
    assert closed.input_tokens.mean() == pytest.approx(900, abs=0.5)
    burst, _ = rebuild([row(load="burst", concurrency=None, num_requests=30)])
    assert (burst.clients, burst.arrival.tolist()) == (0, [0] * 30)
    paced, _ = rebuild([row(load="poisson", concurrency=None, rate_rps=5.0, num_requests=2000)])
    assert np.diff(paced.arrival).mean() / 1e12 == pytest.approx(0.2, rel=0.05)


def ladder(router):
    shared = {"isl": 2400, "osl": 8, "shared_prefix_len": 2000, "prefix_groups": 12}
    cluster = {"replicas": 4, "kv_capacity_tokens": 20_000, "router": router, "len_range_ratio": 1}
    load = {"load": "poisson", "concurrency": None, "num_requests": 60, "prompts_per_group": 2}
    return [row(**shared, **cluster, **load, rate_rps=rate) for rate in (2.0, 8.0)]


def test_a_ladder_runs_on_warm_caches_where_routing_by_prefix_wins():
    ttft_ms = {
        router: [stage["ttft_mean_ms"] for stage in predict(*ladder(router))]
        for router in ("precise", "estimated", "load", "random")
    }
    for stage in (0, 1):
        aware, blind = (
            [ttft_ms[router][stage] for router in routers]
            for routers in (("precise", "estimated"), ("load", "random"))
        )
        assert max(aware) < min(blind)


def test_errors_are_shares_of_the_measured_value():
    exact = measured("calibrated")
    rows = [replace(exact, tpot_mean_ms=exact.tpot_mean_ms / k) for k in (0.5, 1.1, 1.2)]
    scores = validate(rows).by_metric()
    assert scores["tpot_mean_ms"] == pytest.approx((3, 0.2, 0.44, 0.1))
    assert scores["ttft_mean_ms"] == pytest.approx((3, 0, 0, 0))


def test_ranking_counts_only_distinct_deployments_on_one_workload():
    tpots_ms = {1: 9.0, 2: 6.0, 4: 6.3, 8: 7.5}  # the simulator has TP 8 fastest
    rows = [row(tp=tp, tpot_mean_ms=ms) for tp, ms in tpots_ms.items()]
    assert validate([*rows, row(isl=100, tpot_mean_ms=50.0)]).ranking() == (5, 3)


def test_rows_that_cannot_be_modelled_are_counted_with_the_reason(cli, tmp_path):
    reasons = {
        "unknown model 'gpt-9'": row(model="gpt-9"),
        "--tp 2 would hold them": row(model="llama-3.1-70b"),
        "speculative decoding": row(spec_decode="mtp"),
        "needs concurrency": row(concurrency=None),
        "the load 'trace'": row(load="trace"),
        "needs prefill_workers": row(mode="disagg"),
        "does not fit in the KV pool": row(kv_capacity_tokens=64),
        "no figure to compare": row(osl=1),
    }
    path = write_csv(tmp_path / "m.csv", [row(), *reasons.values()])
    report, summary = cli("validate", path).out, json.loads(cli("validate", path, "--json").out)
    assert "1 of 9 rows simulated" in report
    assert (summary["rows"], summary["modelled"], len(summary["skipped"])) == (9, 1, 8)
    for reason in reasons:
        assert reason in report
    nothing = cli("validate", write_csv(path, [row(model="gpt-9")]))
    assert nothing.status == 1
    assert "line 2: unknown model" in nothing.err


def test_the_report_is_also_json_csv_and_a_plot(cli, tmp_path):
    path = write_csv(tmp_path / "m.csv", [measured(), measured(tp=2)])
    summary = json.loads(cli("validate", path, "--json", "--plot", tmp_path / "p.svg").out)
    assert summary["groups"]["gpu"]["h100"] == summary["metrics"]
    assert summary["metrics"]["tpot_mean_ms"]["bias"] < -0.1
    assert "Mean TPOT" in (tmp_path / "p.svg").read_text()
    assert len(cli("validate", path, "--csv").out.splitlines()) == 1 + len(summary["points"]) == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header lacks model, gpu, isl, osl"),
        ("model,gpu,isl,osl\nx,y,1,1\n", "header lacks a figure"),
        (HEADER, "no measurements"),
        (
            HEADER + "qwen3-8b,h100,many,8,1,5\n",
            "line 2.*isl: expected a .* got 'many'",
        ),
        (HEADER + "qwen3-8b,h100,8,8,1,nan\n", "line 2.*tpot_mean_ms"),
        (HEADER + "qwen3-8b,h100,8,8,1\n", "line 2: found 5 fields; the header has 6"),
        (HEADER + "qwen3-8b,,8,8,1,5\n", "line 2: gpu: expected some text, got nothing"),
        ('{"completed": ', "expected a benchmark's JSON"),
        ('{"hello": 1}', "line 1.*'completed'"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_fault(cli, tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    outcome = cli("validate", tmp_path / "m.csv")
    assert outcome.status == 1
    assert re.search(f"m.csv.*{message}", outcome.err)


def test_a_mistyped_column_or_a_flag_without_effect_is_not_passed_over(cli, tmp_path):
    (tmp_path / "m.csv").write_text(f"tpp,{HEADER}2,qwen3-8b,h100,8,8,1,5\n")
    assert "unknown columns: tpp" in cli("validate", tmp_path / "m.csv").err
    assert cli("validate", tmp_path / "m.csv", "--tp", "2").status == 2
    assert cli("validate", tmp_path / "m.csv", "--cost", "rofline").status == 2


def test_measurements_may_come_through_a_pipe(cli):
    source, sink = os.pipe()
    os.write(sink, f"{HEADER}qwen3-8b,h100,8,8,1,5\n".encode())
    os.close(sink)
    outcome = cli("validate", f"/dev/fd/{source}")
    os.close(source)
    assert "1 of 1 rows simulated" in outcome.out


def test_a_sources_recipe_fills_only_that_sources_blanks():
    known = row(source="aic_inferencex", engine="sglang", gpu="B200")
    assert [as_run(replace(known, concurrency=n)).recv_interval for n in (8, 16)] == [10, 30]
    assert as_run(replace(known, recv_interval=2)).recv_interval == 2
    assert as_run(replace(known, source="mine")).recv_interval is None
