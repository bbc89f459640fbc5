"""Values that would give a wrong figure are refused, and their neighbours keep their meaning."""

import math

import pytest

import kvreplay
from accuracy.served import FLAGS, profile_with, requests, served, write
from kvreplay.config.units import Bare
from kvreplay.errors import DeploymentError, UsageError
from kvreplay.experiment.resolve import resolve

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1}


@pytest.fixture
def trace(tmp_path):
    return write(tmp_path / "trace.jsonl", requests(20))


@pytest.mark.parametrize(
    ("words", "number"),
    [
        ("run TRACE --slo-ttft 500", "500"),
        ("run TRACE --slo-tpot 15", "15"),
        ("plan TRACE --slo-tpot 15", "15"),
        ("frontier TRACE --slo-ttft 2000", "2000"),
        ("run TRACE --class-by tier --class 1:ttft=2000", "2000"),
        ("run TRACE --class-by tier --class 1:ttft=2,tpot=15", "15"),
        ("run TRACE --router-delay 50", "50"),
        ("run TRACE --ttl 300000", "300000"),
        ("curve TRACE --ttl 300000", "300000"),
        ("run TRACE --window 60000", "60000"),
        ("run TRACE --fail 20000:0", "20000"),
        ("run TRACE --fail 20:0:5000", "5000"),
        ("run TRACE --autoscale every=500", "500"),
        ("run TRACE --autoscale startup=60000", "60000"),
        ("run TRACE --autoscale cooldown=30000", "30000"),
        ("run TRACE --timeline 0:2000 --out OUT", "2000"),
        ("run TRACE --sessions 2 --duration 60000", "60000"),
        ("convert TRACE --out OUT --end 60000", "60000"),
        ("synth --out OUT --duration 60000", "60000"),
        ("roofline attention --launch 10", "10"),
    ],
)
def test_a_bare_number_that_could_be_milliseconds_is_refused(cli, trace, tmp_path, words, number):
    paths = {"TRACE": trace, "OUT": tmp_path / "out.jsonl"}
    outcome = cli(*(paths.get(word, word) for word in words.split()))
    assert outcome.status == 2
    assert f"{number}ms or {number}s" in " ".join(outcome.err.split())


def test_keywords_and_sweep_files_refuse_it_too(cli, trace, tmp_path):
    with pytest.raises(UsageError, match=r"^--slo-tpot: 15 needs a unit; write 15ms or 15s$"):
        kvreplay.run(trace, slo_tpot=15.0)
    study = tmp_path / "study.toml"
    study.write_text('traces = ["trace.jsonl"]\n[grid]\nslo_tpot = [0.05, 15]\n')
    assert "write 15ms or 15s" in cli("sweep", study, "--out", tmp_path / "out").err


def test_a_bare_number_that_cannot_be_milliseconds_is_seconds():
    times = {"slo_ttft": 2, "slo_tpot": 0.05, "window": 300, "ttl": 3600, "router_delay": 0.5}
    times |= {"sessions": 2, "duration": 1800, "fail": "20:0:90", "autoscale": "every=15"}
    found = resolve(times | {"layout": "colocated"})
    assert (found.target.slo, found.target.window_s, found.ttl_s) == ((2, 0.05), 300, 3600)
    assert (found.router_delay_s, found.load.duration_s, found.autoscale.every) == (0.5, 1800, 15)
    assert found.failures == ((20, 0, 90),)


def test_a_result_saved_with_bare_seconds_is_still_reported(cli, trace, tmp_path, monkeypatch):
    saved, bare = tmp_path / "run", ["--slo-ttft", 500, "--slo-tpot", 15, "--window", 3600]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Bare, "refused_from", math.inf)
        assert cli("run", trace, "--gpus", 1, *bare, "--out", saved).status == 0
    (saved / "report.html").unlink()
    assert cli("report", saved).status == 0
    assert "at most 15 s each" in (saved / "report.html").read_text()


# An H100 has 85.5 GB, and the weights take 16.1 GB. A token takes 131,072 bytes, and a block 64.
@pytest.mark.parametrize("pool", ["640GB", "70GB", "535ktok", "8360blocks"])
def test_a_pool_that_the_hbm_cannot_hold_beside_the_weights_is_refused(trace, pool):
    with pytest.raises(DeploymentError, match=r"more than the HBM can hold.* at most 69\.46 GB"):
        kvreplay.run(trace, **LLAMA, gpus=1, kv_pool=pool)


def test_a_logged_pool_may_exceed_our_estimate_of_it():
    deployment = resolve(LLAMA | {"kv_pool": "69GB"}).pools[0].deployment
    assert deployment.free_bytes < 69e9
    assert deployment.pool_blocks(1) == 69 * 10**9 // 131_072


def test_a_pd_pool_is_held_to_its_own_hbm():
    options = LLAMA | {"layout": "1p1d", "gpus": 2, "decode_kv_pool": "100GB"}
    with pytest.raises(DeploymentError, match="decode pool: --decode-kv-pool 100GB is more than"):
        resolve(options)
    assert resolve(options | {"decode_gpu": "h200"}).pools[2].deployment.pool_blocks(1) == 762_939


def test_a_plan_leaves_out_a_gpu_that_cannot_hold_the_pool(trace):
    options = LLAMA | {"gpus": 2, "kv_pool": "100GB", "layout": "colocated", "workers": 1}
    with pytest.raises(DeploymentError, match="more than the HBM can hold"):
        kvreplay.plan(trace, **options)
    plan = kvreplay.plan(trace, **options | {"gpu": ["h100", "h200"]})
    assert plan.summary.winner.gpu == "h200"


@pytest.mark.parametrize(
    "words",
    [
        "run --gpu h200",
        "run --gpu h100 --layout 1p1d --gpus 2 --decode-gpu h200",
        "plan --gpu h100 --gpu h200 --gpus 2",
        "validate --gpu h200 --gpus 1",
    ],
)
def test_a_profile_of_another_gpu_is_refused(cli, tmp_path, words):
    log, profile = served(tmp_path / "log.jsonl", requests(20)), profile_with(tmp_path / "p.json")
    outcome = cli(*words.split(), log, "--model", "qwen3-8b", "--cost", profile)
    assert outcome.status == 2
    assert "made for h100, and cannot time h200" in " ".join(outcome.err.split())


@pytest.mark.parametrize("missing", ["--model", "--gpu", "--gpus"])
def test_a_calibration_must_be_told_what_served_its_log(cli, tmp_path, missing):
    log, out = served(tmp_path / "log.jsonl", requests(20)), tmp_path / "p.json"
    at = FLAGS.index(missing)
    outcome = cli("calibrate", log, *FLAGS[:at], *FLAGS[at + 2 :], "--out", out)
    assert (outcome.status, outcome.err.split()[-2:]) == (2, ["give", missing])
    assert not out.exists()
