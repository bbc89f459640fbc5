"""Other families with grouped-query attention and experts, each with keys of its own."""

from msgspec.structs import replace

from kvreplay.cost.catalogue.configs import parts
from kvreplay.cost.catalogue.configs.config import Config, ConfigKeys
from kvreplay.cost.catalogue.configs.families.llama import (
    HEAD_SIZES,
    KV_HEADS,
    MIXTRAL_MODULES,
    ONE_WIDTH,
    TIED,
    mixtral_experts,
)
from kvreplay.cost.catalogue.configs.family import Family
from kvreplay.cost.catalogue.configs.modules import ModuleNames
from kvreplay.cost.catalogue.configs.parts import FULL, INDEXED, SLIDING
from kvreplay.cost.catalogue.layers import Attention, Experts, FeedForward, Indexer, Layer


def _ernie(config: Config) -> list[Layer]:
    is_to_the_end = config.value("moe_layer_end_index") in (None, -1)
    last = config.layers[-1] if is_to_the_end else config.count("moe_layer_end_index")
    first, step = config.count("moe_layer_start_index"), config.positive("moe_layer_interval", 1)
    feed_forwards = parts.feed_forwards(
        config, parts.experts, lambda layer: first <= layer <= last and (layer + 1) % step == 0
    )
    return parts.paired(parts.mixers(config, parts.attention(config)), feed_forwards)


def _hunyuan(config: Config) -> list[Layer]:
    def feed_forward(layer: int) -> FeedForward:
        if parts.expert_count(config, layer) <= 1:
            return parts.dense(config)
        has_shared = config.flag("use_mixed_mlp_moe", True)
        shared = config.count("num_shared_expert", 1, layer) if has_shared else 0
        return parts.experts(config, shared * config.positive("intermediate_size"), layer)

    mixers = parts.mixers(config, parts.attention(config))
    return parts.paired(mixers, [feed_forward(layer) for layer in config.layers])


def _ling(config: Config) -> list[Layer]:
    def experts(config: Config) -> Experts:
        usual = config.positive("moe_intermediate_size")
        width = config.count("moe_shared_expert_intermediate_size", usual)
        return parts.experts(config, config.count("num_shared_experts", 0) * width)

    feed_forwards = parts.feed_forwards(config, experts, parts.after_dense_layers(config))
    return parts.paired(parts.mixers(config, parts.attention(config)), feed_forwards)


def _mimo(config: Config) -> list[Layer]:
    """Values are narrower than keys, and the layers with a window have sizes of their own."""
    full = replace(parts.attention(config), value_dim=config.positive("v_head_dim"))
    local = parts.resized(config, replace(full, kv_heads=2 * full.kv_heads), "swa_")
    local = replace(local, value_dim=config.positive("swa_v_head_dim", full.value_dim))
    slides = config.each_layer("hybrid_layer_pattern", (0, 1))
    if not slides and not config.value("layer_types"):
        raise config.error("expected 'hybrid_layer_pattern' or 'layer_types'; both are missing")
    kinds = parts.layer_types(config, (FULL, SLIDING), lambda i: SLIDING if slides[i] else FULL)
    mixers = [parts.windowed(config, local) if kind == SLIDING else full for kind in kinds]
    return parts.paired(mixers, parts.feed_forwards(config, parts.experts, lambda i: i > 0))


def _minimax_m3(config: Config) -> list[Layer]:
    """Its indexer scores every token, and attention reads the blocks with the best of them."""
    is_sparse = config.each_layer("sparse_attention_config.sparse_attention_freq", (0, 1))
    kinds = parts.layer_types(
        config, (FULL, INDEXED), lambda layer: INDEXED if is_sparse and is_sparse[layer] else FULL
    )
    no_values = config.each_layer("sparse_attention_config.sparse_disable_index_value", (0, 1))
    if any(kind == INDEXED and not off for kind, off in zip(kinds, no_values, strict=False)):
        raise config.variant_error("sparse_disable_index_value")

    def mixer(kind: str) -> Attention:
        if kind == FULL:
            return parts.attention(config)
        indexer = Indexer(
            heads=config.positive("index_n_heads"),
            head_dim=config.positive("index_head_dim"),
            top_k=config.positive("index_topk_blocks") * config.positive("index_block_size"),
            key_dtype="bf16",
            weighs_heads=False,
        )
        return replace(parts.attention(config), indexer=indexer)

    feed_forwards = parts.feed_forwards(
        config, mixtral_experts, lambda _: True, "dense_intermediate_size"
    )
    return parts.paired([mixer(kind) for kind in kinds], feed_forwards)


def _step(config: Config) -> list[Layer]:
    """The layers with a window have more query heads."""
    gate = "head" if config.flag("use_head_wise_attn_gate", True) else "none"
    full = replace(parts.attention(config), gate=gate)
    local = replace(full, heads=config.positive("num_sliding_attention_heads", full.heads))
    for key, size in (("head_dim", full.head_dim), ("num_attention_groups", full.kv_heads)):
        if config.count(f"attention_other_setting.{key}", size) != size:
            raise config.variant_error(f"attention_other_setting.{key}")
    kinds = parts.layer_types(config, (FULL, SLIDING), lambda _: FULL)
    mixers = [parts.windowed(config, local) if kind == SLIDING else full for kind in kinds]
    mixers = [parts.overridden(config, mixer, layer) for layer, mixer in enumerate(mixers)]
    listed = config.value("moe_layers_enum")
    if isinstance(listed, str):
        numbers = {int(number) for number in listed.split(",") if number.strip()}
    else:
        numbers = config.numbers("moe_layers_enum")

    def has_experts(layer: int) -> bool:
        if listed is None:
            return layer >= config.count("first_k_dense_replace", 3)
        return layer in numbers

    def experts(config: Config) -> Experts:
        return parts.experts(config, config.count("share_expert_dim"))

    return parts.paired(mixers, parts.feed_forwards(config, experts, has_experts))


_HUNYUAN = Family(
    _hunyuan,
    ConfigKeys(
        {
            "head_dim": ("head_dim", "attention_head_dim"),
            "num_experts_per_tok": ("moe_topk",),
            "moe_intermediate_size": ("moe_intermediate_size", "intermediate_size"),
        }
    ),
    ModuleNames(shared=("mlp.shared_mlp",)),
)
_MIMO = Family(_mimo, ConfigKeys({"sliding_window": ("sliding_window_size",)}, required=HEAD_SIZES))
_MINIMAX_M3 = Family(
    _minimax_m3,
    ConfigKeys(
        ONE_WIDTH
        | {
            "index_n_heads": ("sparse_attention_config.sparse_num_index_heads",),
            "index_head_dim": ("sparse_attention_config.sparse_index_dim",),
            "index_block_size": ("sparse_attention_config.sparse_block_size",),
            "index_topk_blocks": ("sparse_attention_config.sparse_topk_blocks",),
        },
        required=(*HEAD_SIZES, "shared_intermediate_size"),
    ),
    MIXTRAL_MODULES,
)
_STEP = Family(
    _step,
    ConfigKeys(
        {
            "num_key_value_heads": ("num_attention_groups",),
            "num_experts_per_tok": ("moe_top_k",),
            "share_expert_dim": ("share_expert_dims",),
            "num_sliding_attention_heads": ("attention_other_setting.num_attention_heads",),
        },
        required=HEAD_SIZES,
    ),
    ModuleNames(
        routed=("moe", "moe.experts", "mlp.experts"),
        shared=("share_expert", "mlp.shared_experts"),
    ),
)

MOE_FAMILIES = {
    "ernie4_5_moe": Family(
        _ernie,
        ConfigKeys(
            {"num_experts_per_tok": ("moe_k",), "n_shared_experts": ("moe_num_shared_experts",)},
            defaults=TIED,
            required=(*KV_HEADS, "n_shared_experts"),
        ),
    ),
    "bailing_moe": Family(
        _ling,
        ConfigKeys(required=(*KV_HEADS, "num_shared_experts")),
        ModuleNames(
            attention=("attention", "self_attn"),
            renamed={"q_proj": "query_key_value", "o_proj": "dense"},
        ),
    ),
    **dict.fromkeys(("hunyuan", "hunyuan_v1_dense", "hunyuan_v1_moe"), _HUNYUAN),
    **dict.fromkeys(("mimo_v2_flash", "mimo_v2"), _MIMO),
    **dict.fromkeys(("minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text"), _MINIMAX_M3),
    **dict.fromkeys(("step3p5", "step3p7"), _STEP),
}
