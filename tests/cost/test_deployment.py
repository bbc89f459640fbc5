"""Defaults, memory and refusals of one replica."""

import pickle

import pytest
from msgspec.structs import replace

from cost.builders import DENSE, GQA, deployment_of, tiny, warnings_of
from kvreplay.cost.catalogue.lookup import load_gpu, model_names
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import PER_RANK_LIMITS, HardwareOptions
from kvreplay.errors import DeploymentError, UsageError


@pytest.mark.parametrize(
    ("model", "gpu", "tp"),
    [
        ("qwen3-coder-30b-a3b", "h20", 1),
        ("qwen3-coder-30b-a3b", "h100", 2),  # the weights fit on one, but not with a full context
        ("llama-3.1-70b", "h100", 4),
        ("deepseek-r1", "h200", 8),
        ("llama-2-7b", "rtx4090", 1),  # 7 GiB is no small pool where a step needs only 1.4
        ("llama-4-scout", "h100", 4),  # no TP holds its ten million tokens
    ],
)
def test_the_default_tp_is_the_least_that_holds_a_full_context(model, gpu, tp):
    assert deployment_of(model, gpu).tp == tp


def test_the_default_tp_stays_within_the_gpus_if_the_weights_allow():
    assert deploy(HardwareOptions(gpu="h100"), max_gpus=1).tp == 1
    assert deploy(HardwareOptions(model="llama-3.1-70b", gpu="h100"), max_gpus=1).tp == 2


@pytest.mark.parametrize(
    ("engine", "gpu", "limits"),
    [
        ("vllm", "h20", (8192, 1024)),
        ("vllm", "b200", (16384, 1024)),
        ("vllm", "a100", (2048, 256)),
        ("vllm", "l40s", (2048, 256)),
        ("sglang", replace(load_gpu("l40s"), memory_bytes=16 * 2**30), (2048, 2048)),
        ("sglang", "rtx4090", (4096, 2048)),
        ("sglang", "a100", (8192, 2048)),
        ("sglang", "b200", (16384, 2048)),
        ("trtllm", "b200", (8192, 2048)),
    ],
)
def test_step_limits_are_the_engines_for_the_gpu(engine, gpu, limits):
    deployment = deployment_of(gpu=gpu, engine=engine)
    assert (deployment.max_batch_tokens, deployment.max_seqs) == limits


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({"engine": "vllm"}, (4 * 8192, 4 * 1024)),
        ({"engine": "sglang"}, (8192, 4 * 2048)),
        ({"engine": "sglang", "tp": 3}, (3 * 2730, 3 * 2048)),
        ({"engine": "sglang", "max_batch_tokens": 100, "max_num_seqs": 5}, (100, 4 * 5)),
    ],
)
def test_only_sglang_divides_its_chunk_among_attention_ranks(options, limits):
    deployment = deployment_of(**{"tp": 4, "attention_dp": True} | options)
    assert (deployment.max_batch_tokens, deployment.max_seqs) == limits


@pytest.mark.parametrize(
    ("model", "gpu", "kv_dtype", "layer_bytes"),
    [
        ("deepseek-v3.2", "h20", "fp8", (512 + 4 * 4 + 64 * 2) + (128 + 4)),
        ("deepseek-v3.2", "b200", "fp8", 576 + (128 + 4)),
        ("deepseek-v3.2", "h20", "bf16", 576 * 2 + (128 + 4)),
        ("deepseek-v3", "h20", "fp8", 576),
    ],
)
def test_sparse_attention_caches_scales_with_its_fp8_values(model, gpu, kv_dtype, layer_bytes):
    assert deployment_of(model, gpu, kv_dtype=kv_dtype).kv_bytes_per_token == 61 * layer_bytes


@pytest.mark.parametrize(
    ("declared", "options", "kv_dtype"),
    [
        (None, {}, "bf16"),
        ("fp8", {}, "fp8"),
        ("fp8", {"kv_dtype": "bf16"}, "bf16"),
        ("nvfp4", {}, "nvfp4"),
        ("nvfp4", {"engine": "sglang"}, "bf16"),
    ],
)
def test_the_kv_type_is_the_checkpoints_unless_given(declared, options, kv_dtype):
    deployment = deployment_of(replace(DENSE, kv_dtype=declared), **options)
    assert deployment.settings()["kv_dtype"] == kv_dtype


def test_the_pool_is_what_the_weights_leave_less_the_copies():
    # Set aside: 768 MiB of workspace, 12 MiB of graphs for each of 48 layers, and the logits.
    usable = 97871 * 2**20 * 0.92 - (768 + 48 * 12) * 2**20 - 1024 * 151936 * 18

    def blocks(size, **options):
        return deployment_of(gpu_memory_utilization=0.92, **options).pool_blocks(size)

    assert blocks(1, tp=1) == pytest.approx((usable - 61.06e9) / 98304, rel=1e-3)
    # Eight ranks hold each of the four KV heads twice.
    expected = (8 * usable - 61.06e9) / 2 / 98304
    assert blocks(1, tp=8) == pytest.approx(expected, rel=1e-3)
    assert blocks(512, tp=1, cp=2) // 2 == blocks(512, tp=1)
    assert deployment_of(kv_pool="32GB").pool_blocks(512) == 635


def test_data_parallel_attention_keeps_one_copy_of_the_latents():
    copied = deployment_of("deepseek-r1", "h200", tp=8).pool_blocks(1)
    apart = deployment_of("deepseek-r1", "h200", tp=8, ep=8, attention_dp=True).pool_blocks(1)
    assert 5 * copied < apart < 8 * copied


@pytest.mark.parametrize(
    ("dtype", "each"),
    [("fp16", 2), ("FP8", 1 + 4 / 128**2), ("fp4", 0.5625), ("mxfp4", 0.53125), ("int4", 0.5625)],
)
def test_weights_take_their_scales_and_the_vocabulary_stays_wide(dtype, each):
    vocabulary = 2 * 128256 * 4096
    expected = 2 * vocabulary + each * (8_029_995_008 - vocabulary)
    assert deployment_of("llama-3.1-8b", dtype=dtype).sharding.rank_weight_bytes == expected


def test_four_bits_narrow_only_the_experts_of_a_mixture():
    model = deployment_of("deepseek-r1", "b200", dtype="fp4").model
    others = {
        part.dtype for part in [*model.mixers, *model.feed_forwards] if part not in model.experts
    }
    assert (model.dtype, model.main_feed_forward.shared_dtype, others) == ("nvfp4", "fp8", {"fp8"})
    assert deployment_of("gpt-oss-120b", dtype="fp4").dtype == "mxfp4"


def test_the_ridge_is_that_of_the_weights_type():
    assert deployment_of(gpu="b200", dtype="fp4").ridge == 9000 / 8
    assert deployment_of(gpu="b200", dtype="int4").ridge == 2250 / 8
    unpacked = deployment_of(gpu="h100", dtype="fp4")
    assert unpacked.ridge == pytest.approx(989 / 3.35)
    assert any("BF16 peak" in warning for warning in warnings_of(unpacked))


def test_windows_and_recurrent_state_count_in_memory():
    scout = deployment_of("llama-4-scout")
    assert (scout.window, scout.window_tokens, scout.state_tokens) == (8192, 3 * 8192, 0)
    hybrid = deployment_of("qwen3-next-80b-a3b", tp=2)
    assert hybrid.state_tokens * 24576 == 4 * 18_874_368 + 36 * 2 * 3 * 8192
    all_windows = deployment_of(tiny(*[replace(GQA, window=8)] * 3))
    assert all_windows.kv_bytes_per_token == deployment_of(DENSE).kv_bytes_per_token
    assert all_windows.window_tokens == 0
    assert "any cached prefix hits" in warnings_of(all_windows)[0]


def test_weights_that_overflow_say_what_would_fit():
    deployment = deployment_of("llama-3.1-70b", "h100", tp=1)
    with pytest.raises(DeploymentError, match=r"141\.1 GB.*--tp 2 would hold.*--dtype fp8 would"):
        deployment.pool_blocks(16)
    with pytest.raises(DeploymentError, match="cannot hold one block"):
        deployment_of(kv_pool="1MB").pool_blocks(512)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tp": 3}, DeploymentError, "does not divide the 32 heads"),
        ({"model": "minimax-m2.5", "tp": 6}, DeploymentError, "8 KV heads"),
        ({"model": "qwen3-8b", "ep": 2}, DeploymentError, "has none"),
        ({"tp": 2, "ep": 4}, UsageError, "--ep 4 does not divide --tp 2"),
        ({"attention_dp": True, "cp": 2}, UsageError, "choose one"),
        ({"dtype": "fp7"}, UsageError, "Did you mean"),
        ({"kv_pool": "64"}, UsageError, "--kv-pool"),
        ({"tp": 0}, UsageError, "--tp"),
    ],
)
def test_impossible_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        deploy(HardwareOptions.take(options))


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("model", model_names())
def test_settings_give_the_same_deployment_again(model, engine):
    first = deploy(HardwareOptions(model=model.upper(), gpu="H200", engine=engine))
    again = pickle.loads(pickle.dumps(deploy(HardwareOptions.take(first.settings()))))
    assert (again.sharding, again.settings()) == (first.sharding, first.settings())
    assert again.free_bytes == first.free_bytes
    assert first.settings().keys() == set(HardwareOptions.__struct_fields__) - set(PER_RANK_LIMITS)
