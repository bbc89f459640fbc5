"""Measurements of PD deployments whose pools differ."""

import json

import pytest

import kvreplay
from kvreplay.fit.calibration.benchmark import build_benchmarks
from kvreplay.fit.calibration.inputs import read_inputs
from kvreplay.fit.calibration.validate import validate

ROW = {"model": "llama-3.1-8b", "gpu": "h100", "mode": "disagg", "prefill_workers": 1}
LOAD = {"concurrency": 1, "isl": 3000, "osl": 8, "ttft_mean_ms": 100, "tpot_mean_ms": 10}
RESULT = {
    "backend": "vllm",
    "model_id": "Qwen/Qwen3-30B-A3B",
    "completed": 4,
    "max_concurrency": 2,
    "total_input_tokens": 2000,
    "total_output_tokens": 40,
    "mean_ttft_ms": 110.0,
}


@pytest.fixture
def csv(tmp_path):
    def write(**columns):
        cells = ROW | LOAD | columns
        (tmp_path / "m.csv").write_text(f"{','.join(cells)}\n{','.join(map(str, cells.values()))}")
        return tmp_path / "m.csv"

    return write


@pytest.fixture
def result(tmp_path):
    (tmp_path / "b.json").write_text(json.dumps(RESULT))
    return tmp_path / "b.json"


def described(path, **options):
    inputs = read_inputs([path], options)
    [benchmark], _ = build_benchmarks(inputs.rows)
    assert inputs.warnings == []
    return benchmark.layout.name, [
        (d.gpu.name, d.tp, d.sharding.ep, d.sharding.attention_dp, d.max_seqs, d.options.kv_pool)
        for d in (pool.deployment for pool in benchmark.experiment.pools[1:])
    ]


def test_a_prefill_pool_on_another_gpu_is_scored_as_run_simulates_it(csv, tmp_path):
    scored = validate(read_inputs([csv(prefill_gpu="h20", prefill_max_batch_tokens=512)]).rows)
    (tmp_path / "t.csv").write_text("timestamp,input_length,output_length\n0,3000,8\n")
    [ran] = kvreplay.run(
        tmp_path / "t.csv",
        model="llama-3.1-8b",
        gpu="h100",
        layout="1p1d",
        prefill_gpu="h20",
        prefill_max_batch_tokens=512,
    ).summary.serving
    predicted = [point.predicted for point in scored.points]
    assert predicted == pytest.approx([ran.ttft_ms.mean, ran.tpot_ms.mean])
    assert list(scored.by("gpu")) == ["h20 + h100"]


def test_a_pools_column_takes_the_place_of_the_rows(csv):
    path = csv(
        prefill_tp=2,
        max_seqs=64,
        decode_max_seqs=32,
        kv_capacity_tokens=90_000,
        prefill_kv_capacity_tokens=50_000,
    )
    assert described(path) == (
        "1p1d",
        [("h100", 2, 1, False, 64, "50000tok"), ("h100", 1, 1, False, 32, "90000tok")],
    )


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"prefill_gpu": "h20", "kv_capacity_tokens": 90_000}, "prefill_kv_capacity_tokens"),
        ({"prefill_gpu": "h2000"}, "the prefill pool: unknown GPU"),
        ({"mode": "colocated", "prefill_workers": 0, "decode_max_seqs": 4}, "should be disagg"),
    ],
)
def test_a_row_whose_pools_cannot_be_modelled_is_skipped_with_the_reason(columns, reason, csv):
    [(_, found)] = validate(read_inputs([csv(**columns)]).rows).skipped
    assert reason in found


def test_a_profile_is_not_fitted_to_two_gpus(csv, cli, tmp_path):
    outcome = cli("calibrate", csv(prefill_gpu="h20"), "--out", tmp_path / "p.json")
    assert "a profile is for one GPU, and these measurements are from: h100, h20" in outcome.err


def test_flags_describe_the_pools_of_a_result_file(result):
    cluster = {"gpu": "h100", "tp": 4, "ep": 4, "attention_dp": True, "max_num_seqs": 8}
    prefill = {"prefill_gpu": "h200", "prefill_tp": 2, "prefill_attention_dp": False}
    assert described(
        result, **cluster, **prefill, prefill_replicas=3, replicas=2, decode_kv_pool="80ktok"
    ) == ("3p2d", [("h200", 2, 2, False, 8, None), ("h100", 4, 4, True, 32, "80000tok")])


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--prefill-gpu h200 --decode-gpu h20 --prefill-tp 1 --decode-tp 2", 0, '"h200 + h20"'),
        ("--gpu h200 --decode-tp 2", 2, "give --tp"),
        ("--gpu h200 --tp 1 --decode-kv-pool 8GB", 2, "--decode-kv-pool: expected tokens"),
    ],
)
def test_validate_takes_the_pools_flags(flags, status, said, result, cli):
    outcome = cli("validate", result, "--json", *flags.split())
    assert outcome.status == status
    assert said in outcome.out + outcome.err


def test_a_pools_flag_is_refused_beside_a_csv(csv, cli):
    assert "only for a benchmark's JSON" in cli("validate", csv(), "--no-decode-attention-dp").err


@pytest.mark.parametrize("name", ["inferencex_amd", "inferencex_pd", "llmd_pd_70b", "mooncake_pd"])
def test_every_row_of_the_public_pd_measurements_is_modelled(name, shared):
    inputs = read_inputs([shared / "measurements" / "more" / f"{name}.csv"])
    benchmarks, skipped = build_benchmarks(inputs.rows)
    assert (len(benchmarks), skipped, inputs.warnings) == (len(inputs.rows), [], [])
