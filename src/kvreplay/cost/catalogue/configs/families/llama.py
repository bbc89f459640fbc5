"""Llama and Mixtral, and the families that differ from them only in their windows and gates."""

from kvreplay.cost.catalogue.configs import parts
from kvreplay.cost.catalogue.configs.config import Config, ConfigKeys
from kvreplay.cost.catalogue.configs.family import Family
from kvreplay.cost.catalogue.configs.modules import ModuleNames
from kvreplay.cost.catalogue.configs.parts import CHUNKED, FULL, SLIDING
from kvreplay.cost.catalogue.layers import Experts, FeedForward, Layer


def _llama(config: Config) -> list[Layer]:
    mixers = parts.mixers(config, parts.attention(config), parts.sliding_if_set(config))
    return parts.paired(mixers, parts.all_dense(config))


def _without_windows(config: Config) -> list[Layer]:
    return parts.paired(parts.mixers(config, parts.attention(config)), parts.all_dense(config))


def alternating_windows(config: Config) -> list[Layer]:
    def kind(layer: int) -> str:
        return parts.full_every(config.positive("sliding_window_pattern"), layer, SLIDING)

    mixers = parts.mixers(config, parts.attention(config), kind)
    return parts.paired(mixers, parts.all_dense(config))


def _muse_glimmer(config: Config) -> list[Layer]:
    """Every fourth layer has full attention, counting back from the last."""

    def kind(layer: int) -> str:
        return SLIDING if (config.layers[-1] - layer) % 4 else FULL

    mixers = parts.mixers(config, parts.attention(config, usually_gated=True), kind)
    return parts.paired(mixers, parts.all_dense(config))


def mixtral_experts(config: Config) -> Experts:
    return parts.experts(config, config.count("shared_intermediate_size", 0))


def _all_experts(config: Config) -> list[FeedForward]:
    return parts.feed_forwards(config, mixtral_experts, lambda _: True)


def _mixtral(config: Config) -> list[Layer]:
    mixers = parts.mixers(config, parts.attention(config), parts.sliding_if_set(config))
    return parts.paired(mixers, _all_experts(config))


def _gpt_oss(config: Config) -> list[Layer]:
    full = parts.attention(config)
    mixers = parts.mixers(config, full, lambda layer: parts.full_every(2, layer, SLIDING))
    return parts.paired(mixers, _all_experts(config))


def _llama4(config: Config) -> list[Layer]:
    rotary = config.each_layer("no_rope_layers", (0, 1))  # despite its name, 1 means rotary
    listed, step = config.numbers("moe_layers"), config.positive("interleave_moe_layer_step", 1)

    def kind(layer: int) -> str:
        if rotary:
            return CHUNKED if rotary[layer] else FULL
        return parts.full_every(config.positive("no_rope_layer_interval", 4), layer, CHUNKED)

    def has_experts(layer: int) -> bool:
        return (layer + 1) % step == 0 if config.value("moe_layers") is None else layer in listed

    def experts(config: Config) -> Experts:
        return parts.experts(config, shared_width=config.positive("moe_intermediate_size"))

    mixers = parts.mixers(config, parts.attention(config), kind)
    feed_forwards = parts.feed_forwards(config, experts, has_experts, "intermediate_size_mlp")
    return parts.paired(mixers, feed_forwards)


KV_HEADS = ("num_key_value_heads",)
HEAD_SIZES = ("num_key_value_heads", "head_dim")
TIED = {"tie_word_embeddings": True}
ONE_WIDTH = {"moe_intermediate_size": ("intermediate_size",)}
MIXTRAL_MODULES = ModuleNames(
    routed=("block_sparse_moe.experts", "mlp.experts"),
    shared=("block_sparse_moe.shared_experts", "mlp.shared_experts"),
    renamed={"up_proj": "w3", "down_proj": "w2"},
)
GRANITE_MODULES = ModuleNames(
    recurrent=("mamba",),
    dense=("shared_mlp",),
    routed=("block_sparse_moe", "block_sparse_moe.experts"),
    shared=("shared_mlp",),
    renamed={"up_proj": "input_linear", "down_proj": "output_linear"},
)
_GRANITE_MOE = Family(_mixtral, ConfigKeys(ONE_WIDTH), GRANITE_MODULES)
_MUSE_GLIMMER = Family(
    _muse_glimmer,
    ConfigKeys({"attn_output_gate": ("use_attn_output_gate",)}, required=HEAD_SIZES),
    ModuleNames(gate=("gate_proj", "output_gate_proj")),
)

LLAMA_FAMILIES = {
    "llama": Family(_llama),
    "phi3": Family(_llama),
    "mistral": Family(_llama, ConfigKeys(required=(*KV_HEADS, "sliding_window"))),
    "ministral": Family(_llama, ConfigKeys(required=(*KV_HEADS, "sliding_window"))),
    "ministral3": Family(_llama, ConfigKeys(required=HEAD_SIZES)),
    "granite": Family(_without_windows),
    "ernie4_5": Family(_without_windows, ConfigKeys(defaults=TIED, required=HEAD_SIZES)),
    "cohere": Family(
        _without_windows, ConfigKeys({"max_position_embeddings": ("model_max_length",)}, TIED)
    ),
    "cohere2": Family(
        alternating_windows,
        ConfigKeys(defaults=TIED | {"sliding_window_pattern": 4, "sliding_window": 4096}),
    ),
    **dict.fromkeys(("muse_glimmer", "muse_glimmer_text"), _MUSE_GLIMMER),
    "mixtral": Family(_mixtral, ConfigKeys(ONE_WIDTH, required=KV_HEADS), MIXTRAL_MODULES),
    "minimax_m2": Family(_mixtral, ConfigKeys(ONE_WIDTH, required=HEAD_SIZES), MIXTRAL_MODULES),
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE,
    "gpt_oss": Family(_gpt_oss, ConfigKeys(ONE_WIDTH, required=HEAD_SIZES)),
    "llama4_text": Family(
        _llama4,
        ConfigKeys(ONE_WIDTH, required=(*HEAD_SIZES, "attention_chunk_size")),
        ModuleNames(
            dense=("feed_forward",),
            routed=("feed_forward.experts",),
            shared=("feed_forward.shared_expert",),
        ),
    ),
}
