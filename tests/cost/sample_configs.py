"""Short configs of each family, mostly in other sizes than the catalogue's."""

import json

from kvreplay.cost.catalogue.lookup import load_model

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def load_config(folder, fields, file="config.json"):
    (folder / file).write_text(json.dumps(fields))
    return load_model(folder)


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def sized(kind, layers, hidden, width, heads, kv_heads, vocabulary, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
    } | more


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

# fmt: off
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
DELTA_NET = {
    "head_dim": 256, "linear_num_key_heads": 16, "linear_key_head_dim": 128,
    "linear_num_value_heads": 48, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
}
MAMBA2 = {"mamba_expand": 2, "mamba_d_conv": 4, "mamba_n_groups": 1}

GEMMA2_9B = sized("gemma2", 42, 3584, 14336, 16, 8, 256000, max_position_embeddings=8192)
GEMMA3_4B = {
    "model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560,
    "intermediate_size": 10240, "sliding_window": 1024,
}
GEMMA4_E2B = sized(
    "gemma4_text", 35, 1536, 6144, 8, 1, 262144, layer_types=([SLIDING] * 4 + [FULL]) * 7,
    num_kv_shared_layers=20, use_double_wide_mlp=True,
)
GEMMA4_31B = sized(
    "gemma4_text", 60, 5376, 21504, 32, 16, 262144, sliding_window=1024, attention_k_eq_v=True,
    num_global_key_value_heads=4, hidden_size_per_layer_input=0,
)
GEMMA4_26B = GEMMA4_31B | sized(
    "gemma4_text", 30, 2816, 2112, 16, 8, 262144, num_global_key_value_heads=2,
    enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
)
DEEPSEEK_V4_PRO = sized(
    "deepseek_v4", 61, 7168, None, 128, 1, 129280, head_dim=512, qk_rope_head_dim=64,
    q_lora_rank=1536, o_groups=16, o_lora_rank=1024, sliding_window=128, hc_mult=4,
    compress_ratios=[128] + [128, 4] * 30 + [0], num_nextn_predict_layers=1,
    n_routed_experts=384, n_shared_experts=1, num_experts_per_tok=6, moe_intermediate_size=3072,
    **INDEXER | {"index_topk": 1024},
)
GLM_4_7_FLASH = DEEPSEEK_V2_LITE | sized(
    "glm4_moe_lite", 47, 2048, 10240, 20, 20, 154880, q_lora_rank=768, qk_nope_head_dim=192,
    v_head_dim=256, n_shared_experts=1, num_experts_per_tok=4, moe_intermediate_size=1536,
)
KIMI_LINEAR = sized(
    "kimi_linear", 27, 2304, 9216, 32, 32, 163840, **LATENT, first_k_dense_replace=1,
    num_experts=256, num_experts_per_token=8, num_shared_experts=1, moe_intermediate_size=1024,
    linear_attn_config={
        "kda_layers": [number for number in range(1, 27) if number % 4],
        "num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4,
    },
)
GLM_5_3_FLASH = sized(
    "glm5_next_text", 45, 4096, 12288, 64, 64, 154880, head_dim=0, q_lora_rank=1536,
    kv_lora_rank=512, qk_nope_head_dim=256, qk_rope_head_dim=0, v_head_dim=256, hc_mult=4,
    n_routed_experts=288, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048,
    index_topk=2048, index_n_heads=32, index_head_dim=128, index_kpool=4,
    linear_attn_config={"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4},
)
MUSE_GLIMMER = sized(
    "muse_glimmer_text", 52, 6656, 19968, 32, 2, 202048, head_dim=128, sliding_window=2048
)
NEMOTRON_H_56B = sized(
    "nemotron_h", 118, 8192, 32768, 64, 8, 131072, attention_head_dim=128, mamba_num_heads=256,
    mamba_head_dim=64, ssm_state_size=256, n_groups=8, conv_kernel=4,
    hybrid_override_pattern="M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-M-M-M-M-",
)
NEMOTRON_3_SUPER = NEMOTRON_H_56B | sized(
    "nemotron_h", 88, 4096, 2688, 32, 2, 131072, mamba_num_heads=128, ssm_state_size=128,
    hybrid_override_pattern="MEMEMEMEM*E" * 8, n_routed_experts=512, num_experts_per_tok=22,
    moe_intermediate_size=2688, moe_latent_size=1024, n_shared_experts=1,
    moe_shared_expert_intermediate_size=5376,
)
GRANITE_2B = sized("granite", 40, 2048, 8192, 32, 8, 49155, tie_word_embeddings=True)
GRANITE_3B_MOE = GRANITE_2B | sized(
    "granitemoe", 32, 1536, 512, 24, 8, 49155, num_local_experts=40, num_experts_per_tok=8
)
GRANITE_H_MICRO = GRANITE_2B | MAMBA2 | {
    "model_type": "granitemoehybrid", "vocab_size": 100352, "shared_intermediate_size": 8192,
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "num_local_experts": 0,
    "mamba_n_heads": 64, "mamba_d_head": 64, "mamba_d_state": 128,
}
GRANITE_H_TINY = GRANITE_H_MICRO | sized(
    "granitemoehybrid", 40, 1536, 512, 12, 4, 100352, shared_intermediate_size=1024,
    num_local_experts=64, num_experts_per_tok=6, mamba_n_heads=48, mamba_d_head="auto",
)
FALCON_H1_34B = MAMBA2 | sized(
    "falcon_h1", 72, 5120, 21504, 20, 4, 261120, head_dim=128, mamba_d_ssm=4096, mamba_n_heads=32,
    mamba_d_head=128, mamba_d_state=256, mamba_n_groups=2,
)
JAMBA_LARGE = sized(
    "jamba", 72, 8192, 24576, 64, 8, 65536, attn_layer_period=8, attn_layer_offset=4,
    expert_layer_period=2, expert_layer_offset=1, num_experts=16, num_experts_per_tok=2,
    mamba_expand=2, mamba_d_conv=4, mamba_d_state=16, mamba_dt_rank="auto",
)
COMMAND_A = sized("cohere2", 64, 12288, 36864, 96, 8, 256000)
ERNIE_300B = sized(
    "ernie4_5_moe", 54, 8192, 28672, 64, 8, 103424, moe_num_experts=64, moe_k=8,
    moe_intermediate_size=3584, moe_layer_start_index=3, moe_layer_end_index=-1,
    moe_num_shared_experts=0, tie_word_embeddings=False,
)
HUNYUAN_A13B = sized(
    "hunyuan_v1_moe", 32, 4096, 3072, 32, 8, 128167, num_experts=64, moe_topk=[8] * 32,
    num_shared_expert=[1] * 32, tie_word_embeddings=True,
)
LING_MINI = sized(
    "bailing_moe", 20, 2048, 5120, 16, 4, 157184, first_k_dense_replace=1, num_experts=256,
    num_experts_per_tok=8, moe_intermediate_size=512, num_shared_experts=1,
    sliding_window=4096, use_sliding_window=False,
)
MIMO_PRO = sized(
    "mimo_v2", 70, 6144, 16384, 128, 8, 152576, head_dim=192, v_head_dim=128,
    swa_num_key_value_heads=8, sliding_window_size=128, moe_layer_freq=[0] + [1] * 69,
    hybrid_layer_pattern=([0] + [1] * 6) * 10, n_routed_experts=384, num_experts_per_tok=8,
    moe_intermediate_size=2048,
)
MINIMAX_M3 = sized(
    "minimax_m3_vl", 60, 6144, 3072, 64, 4, 200064, head_dim=128, dense_intermediate_size=12288,
    shared_intermediate_size=3072, num_local_experts=128, num_experts_per_tok=4,
    moe_layer_freq=[0] * 3 + [1] * 57,
    sparse_attention_config={
        "sparse_attention_freq": [0] * 3 + [1] * 57, "sparse_block_size": 128,
        "sparse_topk_blocks": 16, "sparse_index_dim": 128, "sparse_num_index_heads": 4,
    },
)
STEP_3_5 = sized(
    "step3p5", 45, 4096, 11264, 64, None, 128896, head_dim=128, num_attention_groups=8,
    layer_types=([FULL] + [SLIDING] * 3) * 12, num_nextn_predict_layers=3, sliding_window=512,
    attention_other_setting={"num_attention_heads": 96, "num_attention_groups": 8},
    moe_layers_enum=",".join(map(str, range(3, 45))), moe_num_experts=288, moe_top_k=8,
    moe_intermediate_size=1280, share_expert_dim=1280,
)
QWEN_VL_72B = sized(
    "qwen2_5_vl", 80, 8192, 29568, 64, 8, 152064, sliding_window=32768, use_sliding_window=False
)
QWEN_27B = sized("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, **DELTA_NET)
QWEN4_EXP = sized(
    "qwen4_exp_text", 48, 2560, None, 24, 2, 248320, **DELTA_NET, num_experts=512,
    num_experts_per_tok=10, moe_intermediate_size=640, shared_expert_intermediate_size=640,
    hc_count=4, hc_lowrank=320, ple_layer_ids=[2], indexer_n_heads=4, indexer_kv_heads=1,
    indexer_head_dim=128, indexer_budget=2048, indexer_compress_ratio=4,
)
MINISTRAL_8B_PARAMS = {
    "dim": 4096, "n_layers": 36, "hidden_dim": 12288, "n_heads": 32, "n_kv_heads": 8,
    "head_dim": 128, "vocab_size": 131072, "sliding_window": [None, 32768, 32768, 32768],
}
MIXTRAL_PARAMS = without(MINISTRAL_8B_PARAMS, "sliding_window") | {
    "n_layers": 32, "hidden_dim": 14336, "vocab_size": 32000,
    "moe": {"num_experts": 8, "num_experts_per_tok": 2},
}
MISTRAL_LARGE_PARAMS = LATENT | {
    "dim": 7168, "n_layers": 61, "hidden_dim": 16384, "n_heads": 128, "q_lora_rank": 1536,
    "vocab_size": 131072, "max_position_embeddings": 294912,
    "moe": {
        "num_experts": 128, "num_experts_per_tok": 4, "expert_hidden_dim": 4096,
        "num_shared_experts": 1, "first_k_dense_replace": 3, "route_every_n": 1,
    },
}
# fmt: on
