"""`calibrate` reads users' measurements, and writes a profile that `--cost` takes."""

import json

import msgspec
import numpy as np
import pytest

from accuracy.made_up import DEFAULT, measured, row, write_csv
from kvreplay.cost.calibration import load_profile
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import HardwareOptions
from kvreplay.cost.profile import Kernel
from kvreplay.errors import DataError, UsageError
from kvreplay.fit.calibration import kernels
from kvreplay.fit.calibration.inputs import read_inputs
from kvreplay.fit.calibration.solve import minimise
from kvreplay.fit.calibration.validate import validate
from kvreplay.probe.result import Probe, Timing

H100 = load_gpu("h100")
VLLM = {
    "backend": "vllm",
    "model_id": "meta-llama/Llama-3.1-8B-Instruct",
    "num_prompts": 20,
    "completed": 20,
    "request_rate": "inf",
    "max_concurrency": 4,
    "total_input_tokens": 10_240,
    "total_output_tokens": 640,
    "mean_ttft_ms": 110.0,
    "median_ttft_ms": 100.0,
    "mean_tpot_ms": 9.5,
}
SGLANG = {
    "backend": "sglang",
    "dataset_name": "random",
    "request_rate": float("inf"),
    "max_concurrency": None,
    "random_input_len": 1000,
    "random_range_ratio": 0.5,
    "completed": 10,
    "total_input_tokens": 7500,
    "total_output_tokens": 750,
    "mean_e2e_latency_ms": 900.0,
    "server_info": {"model_path": "Qwen/Qwen3-8B", "tp_size": 2, "kv_cache_dtype": "fp8_e4m3"},
}
NO_REUSE = {"reuse": False, "colocated": True, "pd": True}


def test_three_points_predict_the_other_loads_of_a_deployment(cli, tmp_path):
    points = write_csv(tmp_path / "m.csv", [measured(concurrency=n) for n in (1, 6, 16)])
    profile = str(tmp_path / "profile.json")
    outcome = cli("calibrate", points, "--out", profile)
    assert (outcome.status, outcome.err) == (0, "")
    others = [measured(concurrency=3), measured(concurrency=10, isl=1500, osl=64)]
    assert min(abs(point.error) for point in validate(others).points) > 0.15
    assert max(abs(point.error) for point in validate(others, profile).points) < 0.06

    elsewhere = deploy(HardwareOptions(model="qwen3-8b", gpu="h200", cost=profile))
    with pytest.raises(UsageError, match="made for h100, and cannot time h200"):
        Cost(elsewhere, profile)
    at_home = deploy(HardwareOptions(model="qwen3-8b", gpu="h100", cost=profile))
    accuracy = Cost(at_home, profile).accuracy
    assert "calibrated on three points" in accuracy.statement_for(**NO_REUSE)
    (warning,) = map(str, accuracy.notices(5000, 17))
    assert "made from llama-3.1-8b" in warning
    assert "a batch of 17 (measured up to 16)" in warning


def test_enough_points_give_a_profile_its_own_error(cli, tmp_path):
    points = write_csv(tmp_path / "m.csv", [measured(concurrency=n) for n in range(1, 7)])
    profile = json.loads(cli("calibrate", points, "--out", tmp_path / "p.json", "--json").out)
    assert "its own 6 measurements" in profile["errors"]["basis"]
    assert 0 < profile["errors"]["tpot"] < 0.03


def read(tmp_path, *results, **options):
    (tmp_path / "bench.json").write_text("\n".join(map(json.dumps, results)))
    return read_inputs([tmp_path / "bench.json"], {"gpu": "h100", **options})


def test_vllms_result_is_read(tmp_path):
    paced = VLLM | {"request_rate": 2.0, "request_throughput": 1.99, "completed": 16}
    slow = paced | {"request_throughput": 1.0}  # 0.4 requests in flight: the limit of 4 is idle
    inputs = read(tmp_path, VLLM, paced, slow | {"mean_ttft_ms": 3700.0}, slow, tp=1)
    figures = {"ttft_mean_ms": 110.0, "ttft_p50_ms": 100.0, "tpot_mean_ms": 9.5}
    first = row(id=inputs.rows[0].id, num_requests=20, len_range_ratio=1.0, **figures)
    assert inputs.rows[0] == first
    assert [r.load for r in inputs.rows] == ["closed_loop", "poisson", "closed_loop", "poisson"]
    assert "line 2: some requests failed" in str(inputs.warnings[0])


def test_sglangs_result_is_read(tmp_path):
    (found,) = read(tmp_path, SGLANG).rows
    assert (found.engine, found.model, found.tp, found.kv_dtype) == ("sglang", "qwen3-8b", 2, "fp8")
    assert (found.load, found.isl, found.osl) == pytest.approx(("burst", 1000, 100))
    assert found.figures == {"e2e_mean_ms": 900.0}


def test_sglangs_result_says_that_it_ran_under_pd(tmp_path):
    server = {"model_path": "Qwen/Qwen3-8B", "tp_size": 2}
    pools = {"prefill": [server | {"tp_size": 1}] * 3, "decode": [server | {"dp_size": 2}]}
    (found,) = read(tmp_path, SGLANG | {"server_info": pools}).rows
    assert (found.mode, found.prefill_workers, found.prefill_tp) == ("disagg", 3, 1)
    assert (found.model, found.replicas, found.tp) == ("qwen3-8b", 2, 2)

    decoder = SGLANG | {"server_info": server | {"disaggregation_mode": "decode"}}
    (found,) = read(tmp_path, decoder, prefill_tp=4).rows
    assert (found.mode, found.prefill_tp, found.tp) == ("disagg", 4, 2)
    with pytest.raises(UsageError, match="give --tp"):
        read(tmp_path, decoder)


def test_a_ramp_or_a_shared_prefix_is_not_taken_for_a_burst_of_random_prompts(tmp_path):
    ramp = {"ramp_up_strategy": "linear", "max_concurrency": None, "duration": 10.0}
    with pytest.raises(DataError, match="its rate ramped up"):
        read(tmp_path, VLLM | ramp, tp=1)
    with pytest.raises(DataError, match="its burstiness is not 1"):
        read(tmp_path, VLLM | {"max_concurrency": None, "request_rate": 2, "burstiness": 0.2}, tp=1)
    [warning] = read(tmp_path, VLLM | {"endpoint_type": "openai"}, tp=1).warnings
    assert "give --shared-prefix" in str(warning)
    inputs = read(tmp_path, VLLM | {"endpoint_type": "openai"}, tp=1, shared_prefix=512)
    assert (inputs.rows[0].shared_prefix_len, inputs.warnings) == (512, [])


def test_a_deployment_is_asked_for_and_never_guessed(cli, tmp_path):
    (tmp_path / "b.json").write_text(json.dumps(VLLM | {"model_id": "Qwen/Qwen3-8B-FP8"}))
    out = tmp_path / "p.json"
    outcome = cli("calibrate", tmp_path / "b.json", "--out", out)
    assert outcome.status == 2
    assert "give --model and --gpu and --tp" in outcome.err
    flags = ("--model", "qwen3-8b", "--gpu", "h100", "--tp", 1, "--out", out)
    assert cli("calibrate", tmp_path / "b.json", *flags).status == 0
    assert load_profile(H100, str(out)).models == ("qwen3-8b",)


@pytest.mark.parametrize(
    ("rows", "status", "message"),
    [
        ([row(), row(gpu="h200")], 2, "one GPU"),
        ([row(), row(model="gpt-9")], 1, "line 3: cannot be modelled"),
        ([row(tpot_mean_ms=None, ttft_p99_ms=5.0)], 1, "no row has a mean or median"),
    ],
)
def test_what_cannot_be_fitted_writes_nothing(cli, tmp_path, rows, status, message):
    outcome = cli("calibrate", write_csv(tmp_path / "m.csv", rows), "--out", tmp_path / "p.json")
    assert outcome.status == status
    assert message in outcome.err
    assert not (tmp_path / "p.json").exists()


@pytest.mark.parametrize("tile_rows", [64, 128])
def test_a_probes_timings_set_the_kernels(cli, tmp_path, tile_rows):
    true = Kernel(compute=0.5, bandwidth=0.6, latency_s=20e-6, activation_passes=0.4)
    m, side = 2.0 ** np.arange(14), np.tile([1024.0, 8192.0], 7)
    seconds = kernels.gemm_law(H100, "bf16", m, side, side, 2 * side**2, tile_rows)(true)
    timings = [
        Timing(
            kind="weights",
            shape={"m": int(rows), "n": int(n), "k": int(n)},
            dtype="bf16",
            flops=int(2 * rows * n * n),
            bytes=int(2 * n * n + 4 * rows * n),
            status="ok",
            seconds=float(taken),
        )
        for rows, n, taken in zip(m, side, seconds, strict=True)
    ]
    names = dict.fromkeys(("kvreplay_version", "device", "device_name", "backend"), "test")
    roofs = dict.fromkeys(("flops_per_s", "memory_bytes_per_s", "ridge", "elapsed_s"), 1.0)
    probe = Probe(**names, **roofs, dtype="bf16", gpu=H100, operations=tuple(timings))
    (tmp_path / "probe.json").write_bytes(msgspec.json.encode(probe))
    assert (
        "gemm_bf16" in cli("calibrate", tmp_path / "probe.json", "--out", tmp_path / "p.json").out
    )

    profile = load_profile(H100, str(tmp_path / "p.json"))
    found = msgspec.structs.astuple(profile.kernels["gemm_bf16"])
    assert found == pytest.approx(msgspec.structs.astuple(true), rel=0.1)
    assert profile.tile_rows == tile_rows
    assert profile.kernels["prefill_attention"] == DEFAULT.kernels["prefill_attention"]
    assert "not been measured" in Cost(
        deploy(HardwareOptions(gpu="h100")), profile=profile
    ).accuracy.statement_for(**NO_REUSE)


def test_the_solver_is_not_steered_by_an_odd_point():
    targets = np.log([2.0, 2.0, 2.0, 2.0, 200.0])
    moved = minimise(lambda at: at[0] - targets, np.ones(5), np.array([1e-6]), 20, 0.01)
    assert np.exp(moved[0]) == pytest.approx(2.0, rel=0.03)


def test_sglangs_server_settings_are_used_or_refused(tmp_path):
    def served_by(**server):
        return read(tmp_path, SGLANG | {"server_info": SGLANG["server_info"] | server}).rows[0]

    got = served_by(max_running_requests=4, chunked_prefill_size=4096, quantization="awq_marlin")
    assert (got.max_seqs, got.max_batch_tokens, got.weight_dtype) == (4, 4096, "int4g128")
    for ranks in ({"enable_dp_attention": True, "dp_size": 2}, {"attn_dp_size": 2}):
        got = served_by(chunked_prefill_size=1024, **ranks)
        assert (got.attn_dp, got.replicas, got.max_batch_tokens) == (True, 1, 2048)
    with pytest.raises(DataError, match="pipeline parallelism"):
        served_by(pp_size=4)
    with pytest.raises(DataError, match=r"'generated-shared-prefix' shared, .* --shared-prefix"):
        read(tmp_path, SGLANG | {"dataset_name": "generated-shared-prefix"})


def calibrate_on(cli, tmp_path, points, more=("", "")):
    """From (concurrency, TTFT, TPOT), and the name and the value of one more column."""
    lines = [f"model,gpu,isl,osl,concurrency,ttft_mean_ms,tpot_mean_ms{more[0]}"]
    lines += [f"llama-3.1-8b,h100,256,16,{c},{ttft},{tpot}{more[1]}" for c, ttft, tpot in points]
    (tmp_path / "points.csv").write_text("\n".join(lines))
    return cli("calibrate", tmp_path / "points.csv", "--out", tmp_path / "profile.json")


def test_a_poor_fit_is_refused(cli, tmp_path):
    in_seconds = [(1, 0.03, 7), (4, 0.05, 7.5), (16, 0.1, 8)]
    assert "TTFT is still" in calibrate_on(cli, tmp_path, in_seconds).err
    assert not (tmp_path / "profile.json").exists()


def test_repeats_of_one_point_claim_the_error_of_one_run(cli, tmp_path):
    calibrate_on(cli, tmp_path, [(4, 50, 7.5)] * 6)
    errors = json.loads((tmp_path / "profile.json").read_text())["errors"]
    assert ("on one run" in errors["basis"], len(errors["loads"])) == (True, 1)


@pytest.mark.parametrize(
    ("more", "message"),
    [((",prefix_cache", ",false"), "on or off"), ((",prefill_workers", ",2"), "should be disagg")],
)
def test_a_column_that_would_be_misread_is_refused(cli, tmp_path, more, message):
    outcome = calibrate_on(cli, tmp_path, [(4, 50, 7.5)], more)
    assert outcome.status == 1
    assert message in outcome.err
