"""`--engine`, and what can be set apart from it."""

import shlex

import pytest

import kvreplay
from kvreplay.experiment.resolve import resolve
from kvreplay.fit.calibration.measurement import Measurement
from kvreplay.fit.calibration.validate import validate

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}
CHOICES = [
    ({}, "vllm", "vllm"),
    ({"engine": "SGLang"}, "sglang", "sglang"),
    ({"engine": "trtllm"}, "trtllm", "vllm"),
    ({"scheduler": "sglang"}, "sglang", "sglang"),
    ({"scheduler": "vllm"}, "vllm", "vllm"),
    ({"engine": "vllm", "scheduler": "sglang"}, "vllm", "sglang"),
    ({"engine": "sglang", "scheduler": "vllm"}, "sglang", "vllm"),
]


@pytest.mark.parametrize(("given", "engine", "scheduler"), CHOICES)
def test_an_engine_sets_the_scheduler_and_a_scheduler_alone_the_engine(given, engine, scheduler):
    experiment = resolve(given)
    assert (experiment.pools[0].deployment.options.engine, experiment.engine.scheduler) == (
        engine,
        scheduler,
    )


@pytest.mark.parametrize(("given", "engine", "scheduler"), CHOICES)
def test_a_results_command_gives_the_same_engine_and_scheduler(given, engine, scheduler, demo):
    result = kvreplay.run(demo, layout="none", **given)
    words = shlex.split(result.command)
    named = {
        name: words[words.index(f"--{name}") + 1]
        for name in ("engine", "scheduler")
        if f"--{name}" in words
    }
    for settings in (result.summary.settings, resolve(named).options):
        assert (settings["engine"], settings["scheduler"]) == (engine, scheduler)
    assert bool(named) == ((engine, scheduler) != ("vllm", "vllm"))


@pytest.mark.parametrize("command", ["run", "plan", "curve"])
def test_an_unknown_engine_is_refused_with_the_nearest(command, cli, demo_path):
    outcome = cli(command, demo_path, "--engine", "sglan")
    assert outcome.status == 2
    assert "unknown --engine 'sglan'. Did you mean 'sglang'?" in outcome.err


def test_a_sweep_varies_the_engine(demo, demo_path, tmp_path):
    (tmp_path / "s.toml").write_text(
        f"traces = ['{demo_path}']\n[options]\ngpus = 2\nlayout = 'colocated'\n"
        "[grid]\nengine = ['vllm', 'sglang']"
    )
    vllm, sglang = kvreplay.sweep(tmp_path / "s.toml", workers=1).summary.rows
    [ran] = kvreplay.run(demo, gpus=2, layout="colocated", engine="sglang").summary.serving
    assert vllm.e2e_mean_ms != sglang.e2e_mean_ms == ran.e2e_ms.mean


def scored(engine):
    row = Measurement(**LLAMA, engine=engine, concurrency=1, isl=128, osl=4, ttft_mean_ms=1)
    found = validate([row])
    return found.points[0].predicted, found.warnings


@pytest.mark.parametrize(
    ("spelt", "name"), [("vLLM 0.9", "vllm"), ("SGLang", "sglang"), ("TensorRT-LLM", "trtllm")]
)
def test_a_measurement_may_spell_its_engine_as_its_makers_do(spelt, name):
    assert scored(spelt) == (scored(name)[0], [])


def test_a_measurement_of_an_unknown_engine_is_scored_with_a_warning():
    ttft_ms, [warning] = scored("atom")
    assert "'atom' is unknown" in str(warning)
    assert ttft_ms > scored("vllm")[0]


def test_a_measurement_that_the_default_share_cannot_hold_takes_a_larger_one():
    # 131 GiB of weights, of an H200's 140: SGLang would keep 14 for its steps.
    row = {"model": "llama-3.1-70b", "gpu": "h200", "engine": "sglang", "concurrency": 1}
    row |= {"isl": 64, "osl": 4, "ttft_mean_ms": 1}
    found = validate([Measurement(**row)])
    assert (len(found.points), found.skipped) == (1, [])
    assert "1 rows would not start" in str(found.warnings[0])
    assert validate([Measurement(**row, gpu_memory_utilization=0.97)]).warnings == []
    assert len(validate([Measurement(**row, gpu_memory_utilization=0.9)]).skipped) == 1


def test_a_plan_states_the_share_and_kv_type_that_it_took_and_warns_of_a_small_pool(demo):
    options = {"model": "qwen3-32b", "gpu": "h100", "tp": 1, "layout": "colocated", "gpus": 1}
    plan = kvreplay.plan(demo, **options, workers=1).summary
    assert (plan.settings["gpu_memory_utilization"], plan.settings["kv_dtype"]) == (1.0, "bf16")
    assert "--gpu-memory-utilization" not in plan.command
    assert any("the pool that it logs as --kv-pool" in warning for warning in plan.warnings)


def test_sglang_runs_more_sequences_than_a_step_has_tokens(demo):
    options = {"engine": "sglang", "tp": 8, "attention_dp": True, "layout": "colocated"}
    summary = kvreplay.run(demo, **options).summary
    assert summary.settings["max_seqs"] > summary.settings["max_batch_tokens"]
    assert summary.serving[0].completed == summary.trace.requests
