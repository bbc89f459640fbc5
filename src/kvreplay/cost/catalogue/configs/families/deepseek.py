"""DeepSeek, and the families that took its latent attention: GLM, Kimi and Mistral 4."""

from msgspec.structs import replace

from kvreplay.cost.catalogue.configs import parts
from kvreplay.cost.catalogue.configs.config import Config, ConfigKeys
from kvreplay.cost.catalogue.configs.families.llama import MIXTRAL_MODULES
from kvreplay.cost.catalogue.configs.family import Family
from kvreplay.cost.catalogue.configs.modules import ModuleNames
from kvreplay.cost.catalogue.configs.parts import FULL, INDEXED, LINEAR, SLIDING
from kvreplay.cost.catalogue.layers import (
    CompressedAttention,
    Experts,
    FeedForward,
    Indexer,
    Kda,
    Layer,
    Mixer,
    Projection,
)

_SPARSE = "compressed_sparse_attention"
_USUAL_RATIOS = {SLIDING: 0, _SPARSE: 4, "heavily_compressed_attention": 128}


def _feed_forwards(config: Config) -> list[FeedForward]:
    return parts.feed_forwards(config, parts.experts, parts.after_dense_layers(config))


def _latent(config: Config) -> list[Layer]:
    if config.value("index_topk"):
        return _sparse_latent(config)
    mixers = parts.mixers(config, parts.latent_attention(config), parts.sliding_if_set(config))
    return parts.paired(mixers, _feed_forwards(config))


def _sparse_latent(config: Config) -> list[Layer]:
    """All its attention is sparse, whatever the config calls the layers."""
    parts.layer_types(config, (FULL, INDEXED), lambda _: INDEXED)  # refuses any other kind
    if 0 < config.count("sliding_window", 0) < config.max_context_tokens:
        raise config.variant_error("sliding_window")
    latent, indexer = parts.latent_attention(config), _indexer(config)
    indexers = [replace(indexer, reuses_choice=reuses) for reuses in _reuses_choice(config)]
    return parts.paired([replace(latent, indexer=i) for i in indexers], _feed_forwards(config))


def _indexer(config: Config) -> Indexer:
    return Indexer(
        heads=config.positive("index_n_heads"),
        head_dim=config.positive("index_head_dim"),
        top_k=config.positive("index_topk"),
    )


def _reuses_choice(config: Config) -> list[bool]:
    period, offset = config.count("index_topk_freq", 1), config.count("index_skip_topk_offset", 2)
    if listed := config.each_layer("indexer_types", ("full", "shared", "F", "S")):
        return [kind in ("shared", "S") for kind in listed]
    return [max(layer - offset + 1, 0) % max(period, 1) != 0 for layer in config.layers]


def _glm4_moe(config: Config) -> list[Layer]:
    mixers = parts.mixers(config, parts.attention(config), parts.sliding_if_set(config))
    return parts.paired(mixers, _feed_forwards(config))


def _deepseek_v4(config: Config) -> list[Layer]:
    """Layers that route by a hash of the token still weigh their experts with a router."""
    hyper = _hyper_connections(config)
    config.each_layer("mlp_layer_types", ("moe", "hash_moe"))
    experts = parts.experts(config)
    return [
        Layer(mixers=(_compressed(config, kind),), feed_forward=experts, projections=hyper)
        for kind in _compression_kinds(config)
    ]


def _hyper_connections(config: Config) -> tuple[Projection, ...]:
    """One for each of a layer's two blocks."""
    streams = config.positive("hc_mult")
    residual = streams * config.positive("hidden_size")
    return (Projection(inputs=residual, outputs=(2 + streams) * streams),) * 2


def _compression_kinds(config: Config) -> list[str]:
    kinds = {ratio: kind for kind, ratio in _USUAL_RATIOS.items()}
    ratios = config.each_layer("compress_ratios", kinds)
    if not ratios and not config.value("layer_types"):
        raise config.error("expected 'compress_ratios' or 'layer_types'; both are missing")
    return parts.layer_types(config, _USUAL_RATIOS, lambda layer: kinds[ratios[layer]])


def _compressed(config: Config, kind: str) -> CompressedAttention:
    ratio = config.count(f"compress_rates.{kind}", _USUAL_RATIOS[kind])
    return CompressedAttention(
        heads=config.positive("num_attention_heads"),
        head_dim=config.positive("head_dim"),
        rope_dim=config.positive("qk_rope_head_dim"),
        query_rank=config.positive("q_lora_rank"),
        output_groups=config.positive("o_groups"),
        output_rank=config.positive("o_lora_rank"),
        window=config.positive("sliding_window"),
        ratio=ratio,
        overlaps=kind == _SPARSE,
        indexer=replace(_indexer(config), ratio=ratio) if kind == _SPARSE else None,
    )


def _kda(config: Config) -> Kda:
    return Kda(
        heads=config.positive("linear_num_heads"),
        head_dim=config.positive("linear_head_dim"),
        conv_width=config.positive("linear_conv_kernel_dim"),
    )


def _kimi_linear(config: Config) -> list[Layer]:
    full_rank_gate = config.flag("linear_attn_config.use_full_rank_gate")
    linear = replace(_kda(config), full_rank_gate=full_rank_gate)
    gate = "value" if config.flag("mla_use_output_gate") else "none"
    latent = replace(parts.latent_attention(config), gate=gate)
    from_one = config.numbers("linear_attn_config.kda_layers")
    if config.value("linear_attn_config.kda_layers") is None and not config.value("layer_types"):
        raise config.error("expected 'kda_layers' or 'layer_types'; both are missing")

    def experts(config: Config) -> Experts:
        return replace(parts.experts(config), latent=config.count("routed_expert_hidden_size", 0))

    kinds = parts.layer_types(
        config, (FULL, LINEAR), lambda layer: LINEAR if layer + 1 in from_one else FULL
    )
    mixers = [linear if kind == LINEAR else latent for kind in kinds]
    feed_forwards = parts.feed_forwards(config, experts, parts.after_dense_layers(config))
    return parts.paired(mixers, feed_forwards)


def _glm5_next(config: Config) -> list[Layer]:
    """All its attention is sparse, whatever the config calls those layers."""
    linear, latent = _kda(config), parts.latent_attention(config)
    indexer = replace(_indexer(config), ratio=config.positive("index_kpool"))
    # A gate weighs the tokens that are pooled into each of the indexer's keys.
    pool_gate = Projection(inputs=config.positive("hidden_size"), outputs=indexer.head_dim)
    hyper = _hyper_connections(config)

    def layer(kind: str, reuses_choice: bool, part: FeedForward) -> Layer:
        mixer: Mixer = linear
        projections = hyper if config.flag("mhc", True) else ()
        if kind != LINEAR:
            mixer = replace(latent, indexer=replace(indexer, reuses_choice=reuses_choice))
            projections += () if reuses_choice else (pool_gate,)
        return Layer(mixers=(mixer,), feed_forward=part, projections=projections)

    return list(map(layer, _glm5_kinds(config), _reuses_choice(config), _feed_forwards(config)))


def _glm5_kinds(config: Config) -> list[str]:
    """Unlike Kimi's, its `kda_layers` count from 0."""
    key = "linear_attn_config.kda_layers"
    listed = config.numbers(key)

    def kind(layer: int) -> str:
        if config.value(key) is None:
            return parts.full_every(4, layer, LINEAR)
        return LINEAR if layer in listed else FULL

    return parts.layer_types(config, (FULL, INDEXED, LINEAR), kind)


_KEYS = ConfigKeys(
    {"indexer_types": ("index_topk_pattern",)}, required=("q_lora_rank", "n_shared_experts")
)
_KDA_SPELLINGS = {
    "linear_num_heads": ("linear_attn_config.num_heads",),
    "linear_head_dim": ("linear_attn_config.head_dim",),
    "linear_conv_kernel_dim": ("linear_attn_config.short_conv_kernel_size",),
}
_GLM5_NEXT = Family(
    _glm5_next,
    ConfigKeys({**_KEYS.spellings, **_KDA_SPELLINGS}, {"first_k_dense_replace": 3}, _KEYS.required),
    ModuleNames(recurrent=("self_attn",)),
)
_V4 = Family(
    _deepseek_v4,
    ConfigKeys(
        {
            "compress_rates.compressed_sparse_attention": ("compress_rate_csa",),
            "compress_rates.heavily_compressed_attention": ("compress_rate_hca",),
        },
        required=("n_shared_experts",),
    ),
    ModuleNames(
        roots=("", "model."),
        attention=("attn", "self_attn"),
        routed=("ffn.experts", "mlp.experts"),
        shared=("ffn.shared_experts", "mlp.shared_experts"),
        head=("head", "lm_head"),
        renamed={
            **MIXTRAL_MODULES.renamed,
            **{"q_a_proj": "wq_a", "q_b_proj": "wq_b", "o_a_proj": "wo_a", "o_b_proj": "wo_b"},
        },
    ),
    kv_dtype="fp8",
)

DEEPSEEK_FAMILIES = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2", "mistral4"), Family(_latent, _KEYS)),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), Family(_sparse_latent, _KEYS)),
    **dict.fromkeys(("deepseek_v4", "deepseek_ref"), _V4),
    "glm4_moe": Family(_glm4_moe, ConfigKeys(required=("num_key_value_heads", "n_shared_experts"))),
    "glm4_moe_lite": Family(_latent, _KEYS),
    **dict.fromkeys(("glm5_next", "glm5_next_text"), _GLM5_NEXT),
    "kimi_linear": Family(
        _kimi_linear,
        ConfigKeys(
            {
                "max_position_embeddings": ("model_max_length",),
                "num_experts_per_tok": ("num_experts_per_token",),
                "n_shared_experts": ("num_shared_experts",),
                **_KDA_SPELLINGS,
            },
            required=("n_shared_experts",),
        ),
        ModuleNames(
            recurrent=("self_attn",),
            routed=MIXTRAL_MODULES.routed,
            shared=MIXTRAL_MODULES.shared,
            renamed=MIXTRAL_MODULES.renamed,
        ),
    ),
}
