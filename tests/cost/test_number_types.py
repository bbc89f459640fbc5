"""The peak at which each operator runs, the label that follows, drafts, and slow links."""

import pytest
from msgspec.structs import replace

import kvreplay
from cost.builders import FFN, GQA, by_name, cost_of, deployment_of, layer, tiny, warnings_of
from kvreplay.cost.catalogue.lookup import load_gpu

LLAMA = "llama-3.1-8b"


@pytest.mark.parametrize(
    ("model", "gpu", "new", "is_fp8"),
    [
        (LLAMA, "h100", 4096, True),
        (LLAMA, "b200", 4096, True),
        (LLAMA, "l40s", 4096, False),
        (LLAMA, "a100", 4096, False),
        ("deepseek-v3", "h20", 1, True),
        ("deepseek-v3", "h20", 4096, False),  # the latents are expanded
    ],
)
def test_attention_runs_at_the_fp8_peak_where_engines_do(model, gpu, new, is_fp8):
    attention = by_name(cost_of(model, gpu, tp=1, kv_dtype="fp8").operators(new, 4096))["attention"]
    peak = load_gpu(gpu).peak_flops_per_s("fp8" if is_fp8 else "bf16")
    assert attention.seconds == pytest.approx(attention.flops / peak)


def test_each_part_of_a_layer_has_its_own_type():
    model = tiny(layer(replace(GQA, dtype="fp8"), feed_forward=replace(FFN, dtype="nvfp4")))
    operators = by_name(cost_of(model, "b200", tp=1).operators(64, 0))
    shares = {name: op.bf16_flops / op.flops for name, op in operators.items() if op.flops}
    assert (shares["QKV projection"], shares["dense FFN up"], shares["attention"]) == (0.5, 0.25, 1)


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("context", [2000, 128_000])
def test_a_prefill_turns_where_its_operators_at_their_own_peaks_outlast_its_bytes(dtype, context):
    cost, gpu = cost_of(LLAMA, "b200", tp=1, dtype=dtype), load_gpu("b200")

    def is_compute_bound(new):
        operators = cost.operators(new, context - new)
        compute_s = sum(
            op.flops
            / gpu.peak_flops_per_s("bf16" if op.name in ("attention", "LM head") else dtype)
            for op in operators
        )
        return compute_s > sum(op.bytes for op in operators) / gpu.memory_bytes_per_s

    turn = cost.memory_bound_below(context)
    assert (is_compute_bound(turn - 1), is_compute_bound(turn)) == (False, True)


def test_a_report_gives_attentions_ridge_beside_that_of_narrow_weights(cli, root):
    words = "run", root / "traces/w600.jsonl", "--model", LLAMA, "--gpu", "h100", "--layout", "none"
    assert "under 295 FLOPs a byte waits" in cli(*words).out
    assert "591 FLOPs a byte (295 in attention) waits" in cli(*words, "--dtype", "fp8").out


def test_a_draft_layer_is_one_more_layer_and_the_head_for_each_drafted_token():
    plain = by_name(cost_of(LLAMA, tp=1).operators(1, 999))
    drafting = cost_of(LLAMA, tp=1, draft_tokens=3, acceptance_rate=0.5)
    head = plain.pop("LM head").flops
    one_pass = sum(op.flops for op in plain.values()) / 32 + head + 2 * 8192 * 4096
    assert by_name(drafting.operators(1, 999))["draft layer"].flops == pytest.approx(
        3 * one_pass / 1.875
    )
    assert drafting.deployment.kv_bytes_per_token == 33 * 4096
    assert drafting.deployment.pool_blocks(16) < deployment_of(LLAMA, tp=1).pool_blocks(16)


@pytest.mark.parametrize(("link", "bytes_per_s"), [(None, 17e9), ("30GB/s", 30e9)])
def test_an_all_reduce_over_pcie_is_slow_unless_the_user_says_otherwise(link, bytes_per_s):
    cost = cost_of(LLAMA, "rtxpro6000", "calibrated", tp=2, gpu_link=link)
    one, two = (by_name(cost.operators(new, 0))["all-reduce"].seconds for new in (1024, 2048))
    assert two - one == pytest.approx(2 * 32 * 1024 * 4096 * 2 / bytes_per_s, rel=0.01)
    assert any("--gpu-link" in each for each in warnings_of(cost.deployment)) == (link is None)


def test_nvlink_and_a_single_gpu_get_no_warning_about_pcie():
    for gpu, tp in (("h100", 2), ("rtxpro6000", 1)):
        assert not any("PCIe" in each for each in warnings_of(deployment_of(LLAMA, gpu, tp=tp)))
    with pytest.raises(kvreplay.UsageError, match="--gpu-link"):
        deployment_of(gpu_link="fast")


def test_only_on_a_low_peak_does_the_query_tile_limit_decode_attention():
    def bytes_per_s(gpu):
        cost = cost_of(LLAMA, gpu, "calibrated", tp=1)
        short, long = (by_name(cost.operators(1, n))["attention"] for n in (10_000, 20_000))
        return (long.bytes - short.bytes) / (long.seconds - short.seconds)

    assert bytes_per_s("h20") == pytest.approx(148e12 / 64)
    assert bytes_per_s("h200") > 3e12
