"""What each engine does by default with host memory, long prompts and wide EP."""

from dataclasses import replace

import pytest

import kvreplay
from kvreplay.engines.rules import engine_rules
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.resolve import resolve
from kvreplay.experiment.scenario import Scenario

R1 = {"model": "deepseek-r1", "dtype": "nvfp4", "kv_dtype": "fp8", "gpu": "b200", "tp": 4}
R1_BLOCK_BYTES = 100 * 61 * 576
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 1, "layout": "colocated"}


def host(version="", **options):
    experiment = resolve({"tier": "host:600GB", "layout": "colocated", "gpus": 16} | options)
    experiment = replace(experiment, engine=experiment.engine.of_release(version))
    return Scenario(experiment, 100).first.stores()["host"]


@pytest.mark.parametrize(
    ("options", "copies"),
    [({}, 1), ({"version": "0.19.1"}, 4), ({"engine": "sglang"}, 4), ({"tp": 16}, 16)],
)
def test_a_host_tier_is_the_memory_that_one_buys(options, copies):
    tier = host(**R1 | options)
    assert tier.capacity_blocks == 600 * 10**9 // (copies * R1_BLOCK_BYTES)
    assert tier.write_through


def test_ranks_that_repeat_a_kv_head_each_keep_it():
    sizes = [host(model="qwen3-235b-a22b", gpu="b200", tp=tp).capacity_blocks for tp in (4, 8)]
    assert sizes[1] == sizes[0] // 2


def test_only_an_earlier_vllm_splits_the_tail_of_a_prefill():
    vllm = engine_rules("vllm")
    assert [vllm.of_release(v).splits_tail for v in ("", "nightly", "v0.19.1", "0.36")] == [
        False,
        False,
        True,
        False,
    ]
    assert not engine_rules("sglang").of_release("0.5.9").splits_tail


def requests(*prompts):
    return [{"timestamp": 0, "input_length": n, "output_length": 10} for n in prompts]


def served(prompts, **options):
    return kvreplay.run(
        requests(*prompts), time_unit="ms", warmup=0, spread_ties=False, **LLAMA | options
    ).summary


def test_trtllm_rejects_a_prompt_above_a_step():
    summary = served([8192, 8193], engine="trtllm")
    assert summary.serving[0].rejected == 1
    assert "does not chunk (raise --max-batch-tokens)" in " ".join(summary.warnings)
    assert served([8193], engine="trtllm", max_batch_tokens=8193).serving[0].rejected == 0


@pytest.mark.parametrize(("length", "rejected"), [(1010, 2), (1011, 1), (200_010, 0)])
def test_max_model_len_counts_the_output_and_may_pass_the_models_own(length, rejected):
    assert served([1000, 1001, 200_000], max_model_len=length).serving[0].rejected == rejected


def test_vllms_wide_ep_has_256_tokens_a_rank_except_in_a_prefill_pool():
    wide = {"model": "deepseek-v3", "gpu": "h200", "tp": 16, "ep": 16, "attention_dp": True}
    scenario = Scenario(resolve(wide | {"gpus": 32, "layout": "1p1d"}), 64)
    limits = [(p.max_batch_tokens, p.max_seqs) for p in scenario.spec(Layout(1, 1)).pools]
    assert limits == [(8192, 1024), (256, 256)]
