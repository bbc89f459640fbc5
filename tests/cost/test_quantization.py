"""Each part of a quantized checkpoint has the number type that its settings give it."""

import json
import shutil
import sys
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from cost import sample_configs as c
from cost.builders import deployment_of
from kvreplay.cost.catalogue.layers import Dense
from kvreplay.cost.catalogue.lookup import load_model
from kvreplay.cost.catalogue.model_file import file_of
from kvreplay.cost.weights import layer_matrices
from kvreplay.errors import DataError

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = AWQ | {"quant_method": "gptq"}
FLOAT8 = {"type": "float", "num_bits": 8}
FLOAT4 = {"type": "float", "num_bits": 4, "group_size": 16}
FP8 = {"quant_method": "fp8"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def compressed(weights, inputs, targets=("Linear",), ignore=()):
    group = {"weights": weights, "input_activations": inputs, "targets": targets}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": ignore}


def mixed(**names_by_algorithm):
    layers = {
        name: {"quant_algo": algorithm}
        for algorithm, names in names_by_algorithm.items()
        for name in names
    }
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def each_layer(*patterns, layers=128):
    return [pattern.format(layer) for layer in range(layers) for pattern in patterns]


def dtypes(model):
    """Of the mixers, the dense blocks, the routed experts and the shared ones; - for none."""
    parts = (
        {kind.dtype for kind in model.mixers},
        {kind.dtype for kind in model.feed_forwards if isinstance(kind, Dense)},
        {kind.dtype for kind in model.experts},
        {kind.shared_dtype for kind in model.experts if kind.shared_width},
    )
    return " ".join("+".join(sorted(part)) or "-" for part in parts)


@pytest.fixture
def load(tmp_path):
    return lambda fields, **more: c.load_config(tmp_path, fields | more)


def test_awq_weights_have_a_scale_and_a_zero_for_128(load):
    vocabulary = 2 * 128256 * 8192
    layers = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    expected = 2 * vocabulary + layers / 2 + layers / 128 * (2 + 1 / 2)
    model = load(c.LLAMA_70B, quantization_config=AWQ)
    for options in ({}, {"dtype": "int4"}):
        assert deployment_of(model, tp=1, **options).sharding.rank_weight_bytes == expected
    assert load(c.LLAMA_70B, quantization_config=AWQ | {"group_size": 32}).dtype == "int4"


def test_model_optimizers_own_file_is_read(load, tmp_path):
    settings = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert load(c.LLAMA_70B).dtype == "nvfp4"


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
    assert load(c.LLAMA_70B, quantization_config=settings).kv_dtype == kv_dtype
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert load(c.LLAMA_70B).kv_dtype == kv_dtype


FP8_KV, NO_KV = {"kv_cache_quant_algo": "FP8"}, {"kv_cache_quant_algo": None}
MIXED = mixed(NVFP4=["mlp"], FP8=["self_attn"])
MIXED_BY_NAME = {"quant_method": "modelopt_mixed", "quant_algo": "MIXED_PRECISION"}


@pytest.mark.parametrize(
    ("own", "beside", "in_vllm", "in_sglang"),
    [
        (None, NVFP4 | FP8_KV, "fp8", "fp8"),
        (NVFP4, NVFP4 | FP8_KV, "bf16", "bf16"),
        (NVFP4 | FP8_KV, NVFP4 | NO_KV, "fp8", "fp8"),
        (NVFP4 | FP8_KV, NVFP4 | {"kv_cache_quant_algo": "NVFP4"}, "fp8", "fp8"),
        (MIXED, MIXED | FP8_KV, "bf16", "fp8"),
        (MIXED | NO_KV, MIXED | FP8_KV, "bf16", "bf16"),
        (MIXED | FP8_KV, MIXED | NO_KV, "fp8", "fp8"),
        (MIXED_BY_NAME, MIXED | FP8_KV, "bf16", "fp8"),
        (MIXED_BY_NAME | FP8_KV, MIXED | NO_KV, "fp8", "bf16"),
    ],
)
def test_with_two_files_the_kv_has_the_type_that_the_engine_takes(
    own, beside, in_vllm, in_sglang, load, tmp_path, monkeypatch
):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
    from_folder = load(c.LLAMA_70B, quantization_config=own)
    cache = tmp_path / "cache"
    cache.mkdir()
    hub = SimpleNamespace(hf_hub_download=lambda _, file: shutil.copy(tmp_path / file, cache))
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    printed = tmp_path / "printed.json"
    printed.write_text(json.dumps(file_of(from_folder)))
    for model in (from_folder, *map(load_model, (tmp_path / "config.json", "org/name", printed))):
        found = [deployment_of(model, engine=e).sharding.kv_dtype for e in ("vllm", "sglang")]
        assert found == [in_vllm, in_sglang]


def test_only_mixed_layers_that_the_config_does_not_list_come_from_the_file_beside(load, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": MIXED}))
    unlisted = c.without(MIXED, "quantized_layers")
    assert dtypes(load(c.LLAMA_70B, quantization_config=unlisted)) == "fp8 nvfp4 - -"
    assert dtypes(load(c.LLAMA_70B, quantization_config=mixed(FP8=["mlp"]))) == "bf16 fp8 - -"
    assert dtypes(load(c.LLAMA_70B, quantization_config=FP8)) == "fp8 fp8 - -"


def test_a_null_in_the_text_config_does_not_hide_the_quantization(load):
    text_config = c.LLAMA_70B | {"quantization_config": None}
    assert load({"quantization_config": AWQ}, text_config=text_config).dtype == "int4g128"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (FP8, "fp8"),
        (AWQ, "int4g128"),
        (NVFP4, "nvfp4"),
        (NVFP4 | {"quant_algo": "W4A16_NVFP4"}, "nvfp4a16"),
        (compressed(FLOAT8, FLOAT8), "fp8"),
        (compressed(FLOAT8, None), "fp8a16"),
        (compressed(FLOAT4, None), "nvfp4a16"),
        (compressed(FLOAT4 | {"group_size": 32}, None), "mxfp4"),
    ],
)
def test_the_weights_and_the_activations_give_the_type(load, settings, expected):
    model = load(c.MAVERICK, quantization_config=settings)
    assert (dtypes(model).split(), model.head_dtype) == ([expected] * 4, "bf16")


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        (c.MAVERICK, compressed(FLOAT4, FLOAT4, ["re:.*experts.*"]), "bf16 bf16 nvfp4 bf16"),
        (
            c.MAVERICK,
            GPTQ | {"dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": True}},
            "bf16 int4g128 int4g128 bf16",
        ),
        (
            c.MAVERICK,
            NVFP4 | {"ignore": each_layer("language_model.model.layers.{}.self_attn*")},
            "bf16 nvfp4 nvfp4 nvfp4",
        ),
        (
            c.MAVERICK,
            compressed(FLOAT4, FLOAT4, ignore=each_layer("vision_model.layers.{}.self_attn")),
            "nvfp4 nvfp4 nvfp4 nvfp4",
        ),
        (
            c.MAVERICK,
            AWQ | {"modules_to_not_convert": ["self_attn.q_norm", "gate"]},
            "int4g128 int4g128 int4g128 int4g128",
        ),
        (
            c.MIXTRAL_PARAMS,
            {"quant_method": "mxfp4", "modules_to_not_convert": ["*.self_attn"]},
            "bf16 - mxfp4 -",
        ),
        (c.LLAMA_70B, FP8 | {"modules_to_not_convert": ["self_attn"]}, "bf16 fp8 - -"),
        (
            c.LLAMA_70B,
            GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]},
            "bf16 int4g128 - -",
        ),
        (
            c.GEMMA4_26B,
            NVFP4 | {"exclude_modules": each_layer("model.language_model.layers.{}.mlp*")},
            "nvfp4 - nvfp4 bf16",
        ),
        (
            c.NEMOTRON_3_SUPER,
            mixed(
                FP8=each_layer(
                    "backbone.layers.{}.mixer.in_proj", "backbone.layers.{}.mixer.out_proj"
                ),
                NVFP4=each_layer(
                    "backbone.layers.{}.mixer.experts.0.up_proj",
                    "backbone.layers.{}.mixer.experts.0.down_proj",
                ),
            ),
            "bf16+fp8 - nvfp4 bf16",
        ),
        (
            c.MINIMAX_M3,
            mixed(
                MXFP8=each_layer(
                    "layers.{}.self_attn", "layers.{}.block_sparse_moe.shared_experts"
                ),
                NVFP4=each_layer(
                    "language_model.model.layers.{}.block_sparse_moe.experts.0.w2",
                    "language_model.model.layers.{}.block_sparse_moe.experts.0.w3",
                ),
            ),
            "fp8 bf16 nvfp4 fp8",
        ),
        (
            c.KIMI_LINEAR,
            FP8 | {"ignored_layers": ["self_attn", "shared_experts"]},
            "bf16 fp8 fp8 bf16",
        ),
        (c.STEP_3_5, compressed(FLOAT8, FLOAT8, [r"re:.*\.moe\.\w+_proj"]), "bf16 bf16 fp8 bf16"),
        (c.LING_MINI, FP8 | {"ignored_layers": ["query_key_value", "dense"]}, "bf16 fp8 fp8 fp8"),
        (c.GRANITE_H_TINY, FP8 | {"ignored_layers": ["block_sparse_moe"]}, "fp8 - bf16 fp8"),
        (c.HUNYUAN_A13B, FP8 | {"ignored_layers": ["shared_mlp"]}, "fp8 - fp8 bf16"),
        (c.JAMBA_LARGE, FP8 | {"ignored_layers": ["mamba"]}, "bf16+fp8 fp8 fp8 -"),
        (c.DEEPSEEK_V4_PRO | {"expert_dtype": "fp4"}, FP8, "fp8 - mxfp4 fp8"),
        (c.DEEPSEEK_V4_PRO | {"expert_dtype": "fp8"}, FP8, "fp8 - fp8 fp8"),
        (c.MIMO_PRO, FP8 | {"store_dtype": "mxfp4"}, "fp8 fp8 mxfp4 -"),
        (
            c.DEEPSEEK_V4_PRO | {"expert_dtype": "fp4"},
            mixed(NVFP4=each_layer("layers.{}.ffn.experts"))
            | FP8
            | {"ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head"]},
            "fp8 - nvfp4 fp8",
        ),
        (
            c.DEEPSEEK_V4_PRO | {"expert_dtype": "fp4"},
            compressed(FLOAT8, FLOAT8, ["re:.*attn.*(fused_wqa_wkv|wq_b|wo_a|wo_b)$"]),
            "fp8 - bf16 bf16",
        ),
    ],
)
def test_each_part_is_found_by_its_familys_module_names(load, config, settings, expected):
    assert dtypes(load(config, quantization_config=settings)) == expected


def test_mistrals_own_quantization_key_is_read(load):
    model = load(c.MISTRAL_LARGE_PARAMS, quantization={"qformat_weight": "fp8_e4m3"})
    assert dtypes(model) == "fp8 fp8 fp8 fp8"


@pytest.mark.parametrize(
    "entry", ["model.layers.1.", "model.layers.1.*", r"re:.*layers\.1\.mlp.*", r"re:.*\.(1|99)\..*"]
)
def test_one_layer_that_is_left_out_keeps_16_bits(load, entry):
    model = load(c.LLAMA_70B, quantization_config=FP8 | {"ignored_layers": [entry]})
    assert {kind.dtype: n for kind, n in model.feed_forwards.items()} == {"fp8": 79, "bf16": 1}


def test_a_named_group_goes_before_the_one_for_every_matrix(load):
    settings = compressed(FLOAT4, FLOAT4)
    settings["config_groups"]["1"] = compressed(FLOAT8, FLOAT8, ["re:.*attn.*"])["config_groups"][
        "0"
    ]
    assert dtypes(load(c.LLAMA_70B, quantization_config=settings)) == "fp8 nvfp4 - -"


def test_types_that_differ_within_a_part_keep_their_shares_of_the_weights(load):
    model = load(c.LLAMA_70B, quantization_config=NVFP4 | {"ignore": ["o_proj", "down_proj"]})
    weights = Counter()
    for matrix in layer_matrices(model):
        weights[matrix.dtype] += matrix.parameters
    assert weights["bf16"] == pytest.approx(80 * 8192 * (8192 + 28672), rel=0.02)
    assert weights["nvfp4"] == pytest.approx(80 * 8192 * (10240 + 2 * 28672), rel=0.02)


def test_the_lm_head_is_narrow_only_where_it_is_named_and_is_not_the_embedding(load):
    settings = mixed(W4A16_NVFP4=["lm_head", "mlp"])
    assert load(c.LLAMA_70B, quantization_config=settings).head_dtype == "nvfp4a16"
    assert load(c.PHI_4_MINI, quantization_config=settings).head_dtype == "bf16"
    assert load(c.LLAMA_70B, quantization_config=GPTQ | {"lm_head": True}).head_dtype == "int4g128"


def test_the_kv_of_deepseek_v4_is_fp8_though_its_config_does_not_say_so(load):
    assert load(c.DEEPSEEK_V4_PRO).kv_dtype == "fp8"


def test_lists_of_every_expert_of_every_layer_are_read_quickly(load):
    names = [f"model.layers.{{}}.mlp.experts.{expert}.down_proj" for expert in range(256)]
    settings = mixed(FP8=each_layer(*names, "model.layers.{}.mlp.experts.0.up_proj"))
    settings["ignore"] = each_layer(*(f"model.layers.{{}}.norm{n}*" for n in range(16)))
    start = time.process_time()
    assert dtypes(load(c.MIMO_PRO, quantization_config=settings)) == "bf16 bf16 fp8 -"
    assert time.process_time() - start < 3


def test_patterns_that_together_take_too_long_are_refused(load, monkeypatch):
    monkeypatch.setattr("kvreplay.cost.catalogue.configs.modules._MOST_CPU_S", 0.05)
    with pytest.raises(DataError, match="take too long"):
        load(c.LLAMA_70B, quantization_config=AWQ | {"ignore": ["re:.*.*.*.*!"] * 100})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "4 and 8 bits"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        (compressed({"type": "int", "num_bits": 8}, None), "int8 weights with 16-bit activations"),
        (mixed(FP8=["mlp"], INT8_PB_WO=["self_attn"]), "'int8_pb_wo'"),
        (FP8 | {"expert_dtype": "int2"}, "'int2'"),
        (compressed(FLOAT8, FLOAT8, ["FusedMoE"]), "class 'FusedMoE'"),
        (compressed(FLOAT8, FLOAT8, ["re:transformer.h.*"]), "names no large matrix"),
        (NVFP4 | {"quant_algo": "MIXED_PRECISION"}, "unstated"),
        (AWQ | {"ignore": ["re:("]}, "malformed"),
        (AWQ | {"ignore": ["re:(.*)*!"]}, "too long"),
        (AWQ | {"ignore": ["re:" + ".*" * 20 + "!"]}, "too long"),
        (AWQ | {"ignore": ["re:" + "(.|.)" * 40 + "!"]}, "too long"),
        (AWQ | {"group_size": "128"}, "malformed"),
        ("awq", "malformed"),
    ],
)
def test_a_quantization_that_cannot_be_costed_is_refused(load, settings, message):
    with pytest.raises(DataError, match=message):
        load(c.LLAMA_70B, quantization_config=settings)


@pytest.mark.parametrize("gate", ["gate_proj", "output_gate_proj"])
def test_an_attention_gate_that_is_left_out_keeps_its_share_of_16_bits(load, gate):
    model = load(c.MUSE_GLIMMER, quantization_config=NVFP4 | {"ignore": [f"*self_attn.{gate}"]})
    wide_layers = sum(n for kind, n in model.mixers.items() if kind.dtype == "bf16")
    assert wide_layers == pytest.approx(52 * 4096 / (3 * 4096 + 2 * 256), abs=1)
    assert model.dtype == "nvfp4"


def test_glm5_nexts_linear_layers_are_named_as_attention(load):
    skipped = [f"model.layers.{n}.self_attn" for n in range(45) if n % 4 != 3]
    model = load(c.GLM_5_3_FLASH, quantization_config=FP8 | {"modules_to_not_convert": skipped})
    assert [kind.dtype for kind in (*model.recurrent, *model.attention)] == ["bf16", "fp8"]


@pytest.mark.parametrize(
    ("gpu", "options", "latent_bytes"),
    [
        ("h200", {}, 1024),
        ("b200", {}, 512),
        ("b200", {"engine": "sglang"}, 512),
        ("b200", {"kv_dtype": "bf16"}, 1024),
    ],
)
def test_glm5_next_has_fp8_kv_unasked_on_blackwell(load, gpu, options, latent_bytes):
    deployment = deployment_of(load(c.GLM_5_3_FLASH), gpu, tp=8, **options)
    assert deployment.sharding.kv_bytes_per_token == 11 * (latent_bytes + 132 / 4)
