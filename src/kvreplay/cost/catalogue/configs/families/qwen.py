"""Qwen: dense or with experts, and since Qwen3-Next with Gated DeltaNet in most layers."""

from msgspec.structs import replace

from kvreplay.cost.catalogue.configs import parts
from kvreplay.cost.catalogue.configs.config import Config, ConfigKeys
from kvreplay.cost.catalogue.configs.families.llama import HEAD_SIZES, KV_HEADS
from kvreplay.cost.catalogue.configs.family import Family
from kvreplay.cost.catalogue.configs.parts import FULL, INDEXED, LINEAR, SLIDING
from kvreplay.cost.catalogue.layers import Experts, FeedForward, Indexer, Layer, Mixer, Projection


def _dense(config: Config) -> list[Layer]:
    def kind(layer: int) -> str:
        slides = config.flag("use_sliding_window") and layer >= config.count("max_window_layers")
        return SLIDING if slides else FULL

    mixers = parts.mixers(config, parts.attention(config), kind)
    return parts.paired(mixers, parts.all_dense(config))


def _moe(config: Config) -> list[Layer]:
    return parts.paired(parts.mixers(config, parts.attention(config)), _feed_forwards(config))


def _hybrid(config: Config) -> list[Layer]:
    return parts.paired(_hybrid_mixers(config), parts.all_dense(config))


def _hybrid_moe(config: Config) -> list[Layer]:
    return parts.paired(_hybrid_mixers(config), _feed_forwards(config))


def _hybrid_mixers(config: Config) -> list[Mixer]:
    full = parts.attention(config, usually_gated=True)
    return parts.mixers(config, full, lambda layer: _hybrid_kind(config, layer))


def _hybrid_kind(config: Config, layer: int) -> str:
    return parts.full_every(config.positive("full_attention_interval"), layer, LINEAR)


def _feed_forwards(config: Config) -> list[FeedForward]:
    if config.flag("use_sliding_window") and not config.value("layer_types"):
        raise config.variant_error("use_sliding_window")
    step, dense = config.positive("decoder_sparse_step", 1), config.numbers("mlp_only_layers")

    def experts(config: Config) -> Experts:
        return parts.experts(config, config.count("shared_expert_intermediate_size", 0))

    return parts.feed_forwards(config, experts, lambda i: (i + 1) % step == 0 and i not in dense)


def _qwen4_exp(config: Config) -> list[Layer]:
    """All its attention is sparse, whatever the config calls those layers."""
    if config.positive("indexer_kv_heads") != 1:
        raise config.variant_error("indexer_kv_heads")
    indexer = Indexer(
        heads=config.positive("indexer_n_heads"),
        head_dim=config.positive("indexer_head_dim"),
        top_k=config.positive("indexer_budget"),
        ratio=config.positive("indexer_compress_ratio"),
        key_dtype="bf16",
        weighs_heads=False,
    )
    sparse = replace(parts.attention(config, usually_gated=True), indexer=indexer)
    kinds = parts.layer_types(config, (FULL, INDEXED, LINEAR), lambda i: _hybrid_kind(config, i))
    mixers = [parts.delta_net(config) if kind == LINEAR else sparse for kind in kinds]
    layers = parts.paired(mixers, _feed_forwards(config))
    with_ngrams = _ngram_layers(config)
    return [
        replace(layer, projections=_qwen4_projections(config, number in with_ngrams))
        for number, layer in enumerate(layers)
    ]


def _qwen4_projections(config: Config, has_ngrams: bool) -> tuple[Projection, ...]:
    """A hyper-connection for each of a layer's two blocks, and what mixes n-grams in."""
    hidden, streams = config.positive("hidden_size"), config.positive("hc_count")
    residual, rank = streams * hidden, config.positive("hc_lowrank")
    hyper = (
        Projection(inputs=residual, outputs=rank + streams),
        Projection(inputs=rank, outputs=residual),
    )
    ngrams = Projection(inputs=_ngram_width(config), outputs=residual + hidden)
    return (*hyper, *hyper, ngrams) if has_ngrams else (*hyper, *hyper)


def _ngram_layers(config: Config) -> set[int]:
    return {number - 1 for number in config.numbers("ple_layer_ids")} & set(config.layers)


def _ngram_width(config: Config) -> int:
    return config.positive("ple_embed_dim", config.positive("hidden_size"))


def _ngram_parameters(config: Config) -> int:
    """Each head's table has the next prime number of rows, which adds under 0.01%."""
    rows = config.positive("ngram_vocab_size_base")
    return len(_ngram_layers(config)) * rows * _ngram_width(config)


_SHARED = "shared_expert_intermediate_size"
_HYBRID = {"full_attention_interval": 4}
_QWEN2 = Family(_dense, ConfigKeys(required=KV_HEADS))
_QWEN3 = Family(_dense, ConfigKeys(required=HEAD_SIZES))
_HYBRID_MOE = Family(_hybrid_moe, ConfigKeys(defaults=_HYBRID, required=(*HEAD_SIZES, _SHARED)))

QWEN_FAMILIES = {
    **dict.fromkeys(("qwen2", "qwen2_vl", "qwen2_vl_text"), _QWEN2),
    **dict.fromkeys(("qwen2_5_vl", "qwen2_5_vl_text"), _QWEN2),
    **dict.fromkeys(("qwen3", "qwen3_vl_text"), _QWEN3),
    "qwen2_moe": Family(_moe, ConfigKeys(required=(*KV_HEADS, _SHARED))),
    "qwen3_moe": Family(_moe, ConfigKeys(required=KV_HEADS)),
    "qwen3_vl_moe_text": Family(_moe, ConfigKeys(required=HEAD_SIZES)),
    "qwen3_5_text": Family(_hybrid, ConfigKeys(defaults=_HYBRID, required=HEAD_SIZES)),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), _HYBRID_MOE),
    "qwen4_exp_text": Family(
        _qwen4_exp,
        ConfigKeys(
            defaults=_HYBRID | {"ngram_vocab_size_base": 20_000_000},
            required=(*HEAD_SIZES, _SHARED),
        ),
        lookup_parameters=_ngram_parameters,
        lookups_on_host=True,
    ),
}
