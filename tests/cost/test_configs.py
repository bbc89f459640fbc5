"""Real-world variations of config.json are understood or refused, never guessed."""

import pytest

from cost import sample_configs as c
from cost.sample_configs import FULL, LINEAR, SLIDING
from kvreplay.cost.catalogue.configs.families import FAMILIES
from kvreplay.cost.catalogue.layers import Indexer
from kvreplay.cost.weights import active_parameters, total_parameters
from kvreplay.errors import DataError
from kvreplay.report.terminal.catalogue import model_summary

# Billions of parameters without vision and MTP; values a token in the layers that keep a whole
# context, and in those with a window.
SIZES = {
    "MISTRAL_7B": (7.24, 0, 32 * 2 * 8 * 128),
    "PHI_4_MINI": (3.84, 32 * 2 * 8 * 128, 0),
    "QWEN2_57B": (57.4, 28 * 2 * 4 * 128, 0),
    "MAVERICK": (400, 12 * 2 * 8 * 128, 36 * 2 * 8 * 128),
    "DEEPSEEK_V2_LITE": (15.7, 27 * 576, 0),
    "GEMMA2_9B": (9.24, 21 * 2 * 8 * 256, 21 * 2 * 8 * 256),
    "GEMMA3_4B": (3.88, 5 * 2 * 4 * 256, 29 * 2 * 4 * 256),
    "GEMMA4_E2B": (4.63, 3 * 2 * 512, 12 * 2 * 256),
    "GEMMA4_26B": (25.2, 5 * 2 * 2 * 512, 25 * 2 * 8 * 256),
    "GEMMA4_31B": (30.7, 10 * 2 * 4 * 512, 50 * 2 * 16 * 256),
    "DEEPSEEK_V4_PRO": (1573, 30 * 512 // 4 + 31 * 512 // 128, 61 * 512),
    "GLM_4_7_FLASH": (29.9, 47 * 576, 0),
    "KIMI_LINEAR": (49.1, 7 * 576, 0),
    "GLM_5_3_FLASH": (313.3, 11 * 512, 0),
    "MUSE_GLIMMER": (27.85, 13 * 2 * 2 * 128, 39 * 2 * 2 * 128),
    "NEMOTRON_H_56B": (56.3, 10 * 2 * 8 * 128, 0),
    "NEMOTRON_3_SUPER": (120.6, 8 * 2 * 2 * 128, 0),
    "GRANITE_2B": (2.53, 40 * 2 * 8 * 64, 0),
    "GRANITE_3B_MOE": (3.30, 32 * 2 * 8 * 64, 0),
    "GRANITE_H_MICRO": (3.19, 4 * 2 * 8 * 64, 0),
    "GRANITE_H_TINY": (6.94, 4 * 2 * 4 * 128, 0),
    "FALCON_H1_34B": (33.6, 72 * 2 * 4 * 128, 0),
    "JAMBA_LARGE": (398.6, 9 * 2 * 8 * 128, 0),
    "COMMAND_A": (111, 16 * 2 * 8 * 128, 48 * 2 * 8 * 128),
    "ERNIE_300B": (300, 54 * 2 * 8 * 128, 0),
    "HUNYUAN_A13B": (80.4, 32 * 2 * 8 * 128, 0),
    "LING_MINI": (16.26, 20 * 2 * 4 * 128, 0),
    "MIMO_PRO": (1021, 10 * 8 * 320, 60 * 8 * 320),
    "MINIMAX_M3": (426, 60 * 2 * 4 * 128, 0),
    "STEP_3_5": (196.8, 12 * 2 * 8 * 128, 33 * 2 * 8 * 128),
    "QWEN_VL_72B": (72.7, 80 * 2 * 8 * 128, 0),
    "QWEN_27B": (26.9, 16 * 2 * 4 * 256, 0),
    "QWEN4_EXP": (177, 12 * 2 * 2 * 256, 0),
    "MINISTRAL_8B_PARAMS": (8.02, 9 * 2 * 8 * 128, 27 * 2 * 8 * 128),
    "MIXTRAL_PARAMS": (46.7, 32 * 2 * 8 * 128, 0),
    "MISTRAL_LARGE_PARAMS": (673, 61 * 576, 0),
}


@pytest.fixture
def load(tmp_path):
    return lambda fields, **more: c.load_config(tmp_path, fields | more)


@pytest.mark.parametrize("name", SIZES)
def test_each_family_has_its_parameters_and_kv(load, name):
    parameters_b, kv_values, window_values = SIZES[name]
    found = model_summary(load(getattr(c, name)))
    assert found["parameters"] / 1e9 == pytest.approx(parameters_b, rel=0.003)
    assert found["kv_bytes_per_token"] == 2 * kv_values
    assert found["window_kv_bytes_per_token"] == 2 * window_values


@pytest.mark.parametrize(
    ("config", "layers", "state_values", "conv_channels", "is_fp32"),
    [
        (c.NEMOTRON_H_56B, 54, 256 * 64 * 256, 256 * 64 + 2 * 8 * 256, True),
        (c.GRANITE_H_TINY, 36, 48 * 64 * 128, 48 * 64 + 2 * 128, False),
        (c.FALCON_H1_34B, 72, 4096 * 256, 4096 + 2 * 2 * 256, False),
        (c.JAMBA_LARGE, 63, 16384 * 16, 16384, False),
        (c.KIMI_LINEAR, 20, 32 * 128 * 128, 3 * 32 * 128, True),
        (c.GLM_5_3_FLASH, 34, 64 * 128 * 128, 3 * 64 * 128, True),
        (c.QWEN_27B, 48, 48 * 128 * 128, (2 * 16 + 48) * 128, True),
        (c.without(c.QWEN_27B, "mamba_ssm_dtype"), 48, 48 * 128 * 128, 80 * 128, False),
    ],
)
def test_recurrent_layers_have_their_state_in_the_type_that_vllm_keeps(
    load, config, layers, state_values, conv_channels, is_fp32
):
    model = load(config)
    assert model.state_bytes == layers * (4 * state_values + 2 * 3 * conv_channels)
    assert [kind.declares_fp32 for kind in model.recurrent] == [is_fp32]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (c.DEEPSEEK_V4_PRO, {"heads": 64, "top_k": 1024, "ratio": 4}),
        (c.GLM_5_3_FLASH, {"heads": 32, "top_k": 2048, "ratio": 4}),
        (c.MINIMAX_M3, {"heads": 4, "top_k": 2048, "key_dtype": "bf16", "weighs_heads": False}),
        (
            c.QWEN4_EXP,
            {"heads": 4, "top_k": 2048, "ratio": 4, "key_dtype": "bf16", "weighs_heads": False},
        ),
    ],
)
def test_an_indexer_keeps_its_keys_as_the_engines_do(load, config, expected):
    indexers = {kind.indexer for kind in load(config).attention} - {None}
    assert indexers == {Indexer(head_dim=128, **expected)}


@pytest.mark.parametrize(
    ("keys", "scoring_layers"),
    [
        ({}, 27),
        ({"index_topk_freq": 4}, 8),  # 0, 1, 5, 9, ..., 25
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, 9),  # 0, 1, 2, 6, ..., 26
        ({"index_topk_pattern": "FSS" * 9}, 9),
        ({"indexer_types": ["full"] * 2 + ["shared"] * 25, "index_topk_freq": 4}, 2),
    ],
)
def test_layers_that_reuse_a_choice_of_tokens_keep_no_indexer_keys(load, keys, scoring_layers):
    model = load(c.DEEPSEEK_V2_LITE | c.INDEXER | keys, model_type="glm_moe_dsa")
    assert model_summary(model)["indexer_bytes_per_token"] == scoring_layers * 128


def test_tables_that_are_looked_up_are_not_active_parameters(load):
    assert load(c.QWEN4_EXP).lookup_parameters == 20_000_000 * 2560
    e2b = load(c.GEMMA4_E2B)
    assert e2b.lookup_parameters == 262144 * 35 * 256
    assert total_parameters(e2b) - active_parameters(e2b) == e2b.lookup_parameters


def test_kimi_k3s_additions_are_read(load):
    linear = c.KIMI_LINEAR["linear_attn_config"] | {"use_full_rank_gate": True}
    k3 = load(
        c.KIMI_LINEAR,
        linear_attn_config=linear,
        mla_use_output_gate=True,
        routed_expert_hidden_size=1152,
    )
    gates = 7 * 2304 * 4096 + 20 * (2304 * 4096 - 128 * (2304 + 4096))
    latent = 26 * (2 * 2304 * 1152 - 256 * 3 * 1024 * 1152)
    assert total_parameters(k3) - total_parameters(load(c.KIMI_LINEAR)) == gates + latent


def test_muse_glimmer_has_a_gate_as_wide_as_its_queries(load):
    attention = 6656 * (3 * 32 * 128 + 2 * 2 * 128)  # queries, gate and output; keys and values
    layers, table = 52 * (attention + 3 * 6656 * 19968), 202048 * 6656
    model = load({"model_type": "muse_glimmer"}, text_config=c.MUSE_GLIMMER)
    assert total_parameters(model) == active_parameters(model) == layers + 2 * table
    assert total_parameters(load(c.MUSE_GLIMMER, tie_word_embeddings=True)) == layers + table
    ungated = load(c.MUSE_GLIMMER, use_attn_output_gate=False)
    assert total_parameters(model) - total_parameters(ungated) == 52 * 6656 * 32 * 128


def test_muse_glimmer_counts_its_full_layers_back_from_the_last(load):
    model = load(c.MUSE_GLIMMER, num_hidden_layers=6)
    assert {kind.window: n for kind, n in model.attention.items()} == {0: 2, 2048: 4}


# Queries from the compressed ones; then the key, the pooling gate and the heads' weights.
GLM_INDEXER = 1536 * 32 * 128 + 4096 * (128 + 128 + 32)
GLM_HYPER_CONNECTIONS = 45 * 2 * (4 * 4096) * 24


def test_glm5_next_has_each_matrix_of_its_modelling_code(load):
    kda = 4 * 4096 * 8192 + 2 * 128 * (4096 + 8192) + 4096 * 64  # q, k, v, o; two gates; rates
    latent = 4096 * (1536 + 512) + 1536 * 64 * 256 + 512 * 64 * 512 + 64 * 256 * 4096
    expert = 3 * 4096 * 2048
    unrouted = 34 * kda + 11 * (latent + GLM_INDEXER) + GLM_HYPER_CONNECTIONS
    unrouted += 3 * 3 * 4096 * 12288 + 42 * (expert + 4096 * 288) + 2 * 154880 * 4096
    found = model_summary(load({"model_type": "glm5_next"}, text_config=c.GLM_5_3_FLASH))
    assert found["parameters"] == unrouted + 42 * 288 * expert
    assert found["active_parameters"] == unrouted + 42 * 8 * expert
    assert found["indexer_bytes_per_token"] == 11 * 128 / 4


def test_glm5_next_may_lack_indexers_or_hyper_connections(load):
    whole = total_parameters(load(c.GLM_5_3_FLASH))
    reusing = load(c.GLM_5_3_FLASH, index_topk_pattern="F" * 4 + "S" * 41)
    assert whole - total_parameters(reusing) == 10 * GLM_INDEXER
    assert model_summary(reusing)["indexer_bytes_per_token"] == 128 / 4
    assert whole - total_parameters(load(c.GLM_5_3_FLASH, mhc=False)) == GLM_HYPER_CONNECTIONS


def test_glm5_next_numbers_its_listed_layers_from_zero(load):
    linear = c.GLM_5_3_FLASH["linear_attn_config"] | {"kda_layers": [0, 1]}
    model = load(c.GLM_5_3_FLASH, linear_attn_config=linear, first_k_dense_replace=1)
    assert (sum(model.recurrent.values()), model.moe_layers) == (2, 44)


NEMOTRON_KINDS = {"M": LINEAR, "*": FULL, "E": "moe"}
COMPRESSED, SPARSE = "heavily_compressed_attention", "compressed_sparse_attention"
GLOBAL_HEADS = {"head_dim": 512, "num_key_value_heads": 4}


@pytest.mark.parametrize(
    ("config", "dropped", "added"),
    [
        (
            c.GEMMA4_31B,
            ["num_global_key_value_heads"],
            {"per_layer_config": {f"{n:02}": GLOBAL_HEADS for n in range(5, 60, 6)}},
        ),
        (
            c.DEEPSEEK_V4_PRO,
            ["compress_ratios"],
            {
                "layer_types": [COMPRESSED] + [COMPRESSED, SPARSE] * 30,
                "compress_rates": {SPARSE: 4, COMPRESSED: 128},
                "mlp_layer_types": ["hash_moe"] * 3 + ["moe"] * 58,
            },
        ),
        (c.DEEPSEEK_V2_LITE | c.INDEXER, [], {"layer_types": ["deepseek_sparse_attention"] * 27}),
        (
            c.NEMOTRON_3_SUPER,
            ["hybrid_override_pattern", "num_hidden_layers"],
            {"layers_block_type": [NEMOTRON_KINDS[kind] for kind in "MEMEMEMEM*E" * 8]},
        ),
        (c.NEMOTRON_H_56B, [], {"n_routed_experts": 8, "moe_intermediate_size": 7688}),
        (c.GRANITE_H_TINY, [], {"layer_types": ([LINEAR] * 5 + [FULL] + [LINEAR] * 4) * 4}),
        (
            c.KIMI_LINEAR,
            ["linear_attn_config", "first_k_dense_replace"],
            {
                "layer_types": ([LINEAR] * 3 + [FULL]) * 6 + [LINEAR, LINEAR, FULL],
                "mlp_layer_types": ["dense"] + ["sparse"] * 26,
                **{"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4},
            },
        ),
        (
            c.MINIMAX_M3,
            ["sparse_attention_config", "moe_layer_freq"],
            {
                "layer_types": [FULL] * 3 + ["indexed_attention"] * 57,
                "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 57,
                **{"index_n_heads": 4, "index_head_dim": 128},
                **{"index_block_size": 128, "index_topk_blocks": 16},
            },
        ),
        (
            c.MIMO_PRO,
            ["hybrid_layer_pattern"],
            {"layer_types": ([FULL] + [SLIDING] * 6) * 10, "sliding_window": 129},
        ),
        (
            c.STEP_3_5,
            ["attention_other_setting", "moe_layers_enum", "moe_num_experts"],
            {
                "per_layer_config": {
                    f"{n:02}": {"num_attention_heads": 96} for n in range(45) if n % 4
                },
                "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 42,
                "n_routed_experts": 288,
            },
        ),
        (c.QWEN4_EXP, [], {"layer_types": ([LINEAR] * 3 + ["qwen_sparse_attention"]) * 12}),
        (
            c.GLM_5_3_FLASH,
            ["linear_attn_config"],
            {
                "layer_types": ([LINEAR] * 3 + ["deepseek_sparse_attention"]) * 11 + [LINEAR],
                "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 42,
                "indexer_types": ["full"] * 45,
                **{"linear_num_heads": 64, "linear_head_dim": 128, "linear_conv_kernel_dim": 4},
            },
        ),
        (c.MUSE_GLIMMER, [], {"layer_types": ([SLIDING] * 3 + [FULL]) * 13}),
        (c.COMMAND_A, [], {"layer_types": ([SLIDING] * 3 + [FULL]) * 16}),
    ],
)
def test_a_config_that_transformers_saved_again_is_the_same_model(load, config, dropped, added):
    assert load(c.without(config, *dropped) | added) == load(config)


@pytest.mark.parametrize("name", SIZES)
def test_any_key_of_any_type_gives_a_model_or_a_plain_error(load, name):
    config, refused = getattr(c, name), 0
    for key in config:
        for value in (None, 0, -1, 2**31, 1.5, "auto", [], [[0]], {"a": []}):
            try:
                assert total_parameters(load(config | {key: value})) > 0
            except DataError:
                refused += 1
    assert refused > 4 * len(config)


def test_the_manual_lists_every_model_type(root):
    manual = (root / "docs" / "models.md").read_text("utf-8")
    assert [kind for kind in FAMILIES if f"`{kind}`" not in manual] == []


def test_only_every_other_layer_of_maverick_has_experts(load):
    assert active_parameters(load(c.MAVERICK)) / 1e9 == pytest.approx(17.2, abs=0.05)


def test_the_listing_shows_the_kv_of_a_model_with_only_window_layers(load, cli, tmp_path):
    load(c.MISTRAL_7B)
    *_, kv_bytes, _ = cli("models", tmp_path).out.splitlines()[2].split()
    assert kv_bytes == f"{32 * 2 * 8 * 128 * 2:,}"


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (c.MISTRAL_7B, "num_key_value_heads"),
        (c.MISTRAL_7B, "sliding_window"),
        (c.MAVERICK, "head_dim"),
        (c.MAVERICK, "attention_chunk_size"),
        (c.QWEN2_57B, "shared_expert_intermediate_size"),
        (c.DEEPSEEK_V2_LITE, "q_lora_rank"),
        (c.DEEPSEEK_V2_LITE, "n_shared_experts"),
        (c.DEEPSEEK_V4_PRO, "compress_ratios"),
        (c.GLM_5_3_FLASH, "index_kpool"),
        (c.GLM_5_3_FLASH, "q_lora_rank"),
        (c.GLM_5_3_FLASH, "n_shared_experts"),
        (c.MUSE_GLIMMER, "head_dim"),
        (c.MUSE_GLIMMER, "sliding_window"),
        (c.FALCON_H1_34B, "mamba_d_ssm"),
        (c.MIMO_PRO, "hybrid_layer_pattern"),
        (c.STEP_3_5, "moe_num_experts"),
        (c.MIXTRAL_PARAMS, "hidden_dim"),
    ],
)
def test_a_missing_key_whose_default_depends_on_the_family_is_refused(load, config, key):
    with pytest.raises(DataError, match=f"'{key}'.*missing"):
        load(c.without(config, key))


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (c.LLAMA_70B, "tie_word_embeddings", "false"),
        (c.QWEN2_57B, "num_hidden_layers", 10**30),
        (c.LLAMA_70B, "num_local_experts", 8),
        (c.LLAMA_70B, "kv_lora_rank", 512),
        (c.MISTRAL_7B, "sliding_window_pattern", 4),
        (c.QWEN2_57B, "use_sliding_window", True),
        (c.DEEPSEEK_V2_LITE, "index_topk_freq", 4),
        (c.LLAMA_70B, "num_hidden_layers", 2**31),
        (c.DEEPSEEK_V2_LITE | c.INDEXER, "sliding_window", 4096),
        (c.LLAMA_70B, "per_layer_config", {"3": {"head_dim": 64}}),
        (c.GEMMA3_4B, "use_bidirectional_attention", True),
        (c.GEMMA3_4B, "num_kv_shared_layers", 10),
        (c.DEEPSEEK_V4_PRO, "compress_ratios", [2] * 61),
        (c.DEEPSEEK_V4_PRO, "engram_layer_ids", [1]),
        (c.KIMI_LINEAR, "dsa_config", {"dsa_layers": [4]}),
        (c.HUNYUAN_A13B, "use_cla", True),
        (c.HUNYUAN_A13B, "moe_topk", [8] * 31),
        (c.LING_MINI, "layer_group_size", 5),
        (c.NEMOTRON_H_56B, "block_configs", [{}]),
        (c.MINIMAX_M3, "attention_output_gate", True),
        (c.FALCON_H1_34B, "mamba_d_head", 64),
        (c.QWEN4_EXP, "indexer_kv_heads", 2),
        (c.MISTRAL_LARGE_PARAMS, "dsa", {"topk": 2048}),
    ],
)
def test_a_key_that_would_be_misread_or_overlooked_is_refused(load, config, key, value):
    with pytest.raises(DataError, match=f"'{key}'"):
        load(config | {key: value})


def test_an_indexer_and_listed_expert_layers_are_read_whatever_the_type_is_called(load):
    kinds = ["dense"] * 3 + ["sparse"] * 24
    model = load(c.DEEPSEEK_V2_LITE | c.INDEXER, mlp_layer_types=kinds)
    assert ([kind.indexer.top_k for kind in model.mixers], model.moe_layers) == ([2048], 24)
