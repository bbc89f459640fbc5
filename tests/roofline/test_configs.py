"""Real-world variations of config.json are understood or refused, never guessed."""

import json

import pytest

from cost.builders import deployment_of
from kvreplay.cost.catalogue.lookup import load_model
from kvreplay.cost.weights import active_parameters, total_parameters
from kvreplay.errors import DataError

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
MISTRAL_7B = LLAMA_70B | {
    "model_type": "mistral",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "head_dim": None,
    "vocab_size": 32000,
    "sliding_window": 4096,
}
PHI_4_MINI = MISTRAL_7B | {
    "model_type": "phi3",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "vocab_size": 200064,
    "sliding_window": 262144,
    "tie_word_embeddings": True,
}
QWEN2_57B = LLAMA_70B | {
    "model_type": "qwen2_moe",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2560,
    "shared_expert_intermediate_size": 20480,
}
MAVERICK = LLAMA_70B | {
    "model_type": "llama4_text",
    "num_hidden_layers": 48,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_attention_heads": 40,
    "head_dim": 128,
    "vocab_size": 202048,
    "num_local_experts": 128,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": 8192,
    "no_rope_layers": [],
}
DEEPSEEK_V2_LITE = LLAMA_70B | {
    "model_type": "deepseek_v2",
    "num_hidden_layers": 27,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_attention_heads": 16,
    "vocab_size": 102400,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = AWQ | {"quant_method": "gptq"}
FLOAT8 = {"type": "float", "num_bits": 8}
FLOAT4 = {"type": "float", "num_bits": 4, "group_size": 16}


def compressed(weights, inputs, targets=("Linear",), ignore=()):
    group = {"weights": weights, "input_activations": inputs, "targets": targets}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": ignore}


@pytest.fixture
def load(tmp_path):
    def write_and_load(fields, **more):
        (tmp_path / "config.json").write_text(json.dumps(fields | more))
        return load_model(tmp_path)

    return write_and_load


@pytest.mark.parametrize(
    ("config", "published_b", "window_layers"),
    [
        (MISTRAL_7B, 7.24, 32),
        (PHI_4_MINI, 3.84, 0),
        (QWEN2_57B, 57.4, 0),
        (MAVERICK, 400, 36),
        (DEEPSEEK_V2_LITE, 15.7, 0),
    ],
)
def test_models_beyond_the_catalogue_have_their_sizes(load, config, published_b, window_layers):
    model = load(config)
    assert total_parameters(model) / 1e9 == pytest.approx(published_b, rel=0.003)
    assert model.window_layers == window_layers


def test_only_every_other_layer_of_maverick_has_experts(load):
    assert active_parameters(load(MAVERICK)) / 1e9 == pytest.approx(17.2, abs=0.05)


def test_the_listing_shows_the_kv_of_a_model_with_only_window_layers(load, cli, tmp_path):
    load(MISTRAL_7B)
    *_, kv_bytes, _ = cli("models", tmp_path).out.splitlines()[2].split()
    assert kv_bytes == f"{32 * 2 * 8 * 128 * 2:,}"


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (MISTRAL_7B, "num_key_value_heads"),
        (MISTRAL_7B, "sliding_window"),
        (MAVERICK, "head_dim"),
        (MAVERICK, "attention_chunk_size"),
        (QWEN2_57B, "shared_expert_intermediate_size"),
        (DEEPSEEK_V2_LITE, "q_lora_rank"),
        (DEEPSEEK_V2_LITE, "n_shared_experts"),
    ],
)
def test_a_missing_key_whose_default_depends_on_the_family_is_refused(load, config, key):
    with pytest.raises(DataError, match=f"'{key}'.*missing"):
        load({name: value for name, value in config.items() if name != key})


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (LLAMA_70B, "tie_word_embeddings", "false"),
        (QWEN2_57B, "num_hidden_layers", 10**30),
        (LLAMA_70B, "num_local_experts", 8),
        (LLAMA_70B, "kv_lora_rank", 512),
        (MISTRAL_7B, "sliding_window_pattern", 4),
        (QWEN2_57B, "use_sliding_window", True),
        (DEEPSEEK_V2_LITE, "index_topk_freq", 4),
    ],
)
def test_a_key_that_would_be_misread_or_overlooked_is_refused(load, config, key, value):
    with pytest.raises(DataError, match=f"'{key}'"):
        load(config | {key: value})


def test_an_indexer_and_listed_expert_layers_are_read_whatever_the_type_is_called(load):
    kinds = ["dense"] * 3 + ["sparse"] * 24
    indexer = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
    model = load(DEEPSEEK_V2_LITE | indexer, mlp_layer_types=kinds)
    assert (model.indexer.top_k, model.experts.layers) == (2048, 24)


def test_awq_weights_have_a_scale_and_a_zero_for_128(load):
    vocabulary = 2 * 128256 * 8192
    layers = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    expected = 2 * vocabulary + layers / 2 + layers / 128 * (2 + 1 / 2)
    model = load(LLAMA_70B, quantization_config=AWQ)
    for options in ({}, {"dtype": "int4"}):
        assert deployment_of(model, tp=1, **options).sharding.rank_weight_bytes == expected
    assert load(LLAMA_70B, quantization_config=AWQ | {"group_size": 32}).dtype == "int4"


def test_model_optimizers_own_file_is_read(load, tmp_path):
    settings = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert load(LLAMA_70B).dtype == "nvfp4"


@pytest.mark.parametrize(
    ("declared", "kv_dtype"),
    [
        ({}, None),
        ({"kv_cache_scheme": None}, None),
        ({"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}}, "fp8"),
        ({"kv_cache_scheme": {"type": "float", "num_bits": 4}}, "nvfp4"),
        ({"kv_cache_scheme": {"type": "int", "num_bits": 8}}, None),
        ({"kv_cache_quant_algo": "FP8"}, "fp8"),
    ],
)
def test_a_declared_kv_type_is_read_from_either_file(declared, kv_dtype, load, tmp_path):
    settings = {"quant_algo": "NVFP4"} | declared
    assert load(LLAMA_70B, quantization_config=settings).kv_dtype == kv_dtype
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert load(LLAMA_70B).kv_dtype == kv_dtype


def test_a_null_in_the_text_config_does_not_hide_the_quantization(load):
    text_config = LLAMA_70B | {"quantization_config": None}
    assert load({"quantization_config": AWQ}, text_config=text_config).dtype == "int4g128"


def each_layer(pattern, layers=48):
    return [pattern.format(layer) for layer in range(layers)]


@pytest.mark.parametrize(
    ("settings", "dense", "experts"),
    [
        (
            compressed(
                FLOAT8, FLOAT8, ignore=each_layer("language_model.model.layers.{}.self_attn.q_proj")
            ),
            "bf16",
            "fp8",
        ),
        (compressed(FLOAT4, FLOAT4, targets=["re:.*experts.*"]), "bf16", "nvfp4"),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": True}}, "bf16", "int4g128"),
        (
            {"quant_algo": "NVFP4", "ignore": each_layer("model.layers.{}.self_attn*")},
            "bf16",
            "nvfp4",
        ),
        (
            compressed(
                FLOAT4, FLOAT4, ignore=each_layer("vision_model.layers.{}.self_attn.o_proj")
            ),
            "nvfp4",
            None,
        ),
        (
            AWQ | {"modules_to_not_convert": ["self_attn.q_norm", "model.layers.1.", "gate"]},
            "int4g128",
            None,
        ),
    ],
)
def test_the_modules_left_out_tell_if_only_experts_are_narrow(load, settings, dense, experts):
    model = load(MAVERICK, quantization_config=settings)
    assert (model.dtype, model.experts.dtype) == (dense, experts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["self_attn"]}, "attention"),
        (AWQ | {"modules_to_not_convert": each_layer("model.layers.{}.mlp", 8)}, "feed-forward"),
        (compressed(FLOAT8, None), "float8 weights with 16-bit activations"),
        (compressed(FLOAT4, None), "float4 weights with 16-bit activations"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "4 and 8 bits"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        (AWQ | {"ignore": ["re:("]}, "malformed"),
        (AWQ | {"group_size": "128"}, "malformed"),
        ("awq", "malformed"),
    ],
)
def test_a_quantization_that_cannot_be_costed_is_refused(load, settings, message):
    with pytest.raises(DataError, match=message):
        load(LLAMA_70B, quantization_config=settings)
