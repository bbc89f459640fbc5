"""The parts of a layer, from the keys that most families use for them."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from msgspec.structs import replace

from kvreplay.cost.catalogue.configs.config import Config
from kvreplay.cost.catalogue.layers import (
    Attention,
    DeltaNet,
    Dense,
    Experts,
    FeedForward,
    LatentAttention,
    Layer,
    Mixer,
)

Heads = TypeVar("Heads", Attention, LatentAttention)

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
LINEAR = "linear_attention"
INDEXED = "indexed_attention"

# As original checkpoints and older releases of Transformers name them.
_OLDER_TYPES = {
    "attention": FULL,
    "mamba": LINEAR,
    "deepseek_sparse_attention": INDEXED,
    "qwen_sparse_attention": INDEXED,
    "minimax_m3_sparse": INDEXED,
}
# Transformers derives `layer_types` from these, so a config that has it has no use for them.
_PATTERN_KEYS = ("sliding_window_pattern", "interleaved_sliding_window")
_EXPERT_COUNTS = ("n_routed_experts", "moe_num_experts", "num_local_experts", "num_experts")
_OVERRIDABLE = {"num_attention_heads", "num_key_value_heads", "head_dim"}


def paired(mixers: Sequence[Mixer], feed_forwards: Sequence[FeedForward]) -> list[Layer]:
    pairs = zip(mixers, feed_forwards, strict=True)
    return [Layer(mixers=(mixer,), feed_forward=part) for mixer, part in pairs]


def layer_types(config: Config, known: Collection[str], usual: Callable[[int], str]) -> list[str]:
    """`usual` gives a layer's type where the config lists none."""
    older = [name for name, kind in _OLDER_TYPES.items() if kind in known]
    if listed := config.each_layer("layer_types", [*known, *older]):
        config.asked.update(_PATTERN_KEYS)
        return [_OLDER_TYPES.get(kind, kind) for kind in listed]
    return [usual(layer) for layer in config.layers]


def full_every(period: int, layer: int, otherwise: str) -> str:
    """The last layer of each period has full attention."""
    return otherwise if (layer + 1) % period else FULL


def mixers(config: Config, full: Heads, usual: Callable[[int], str] | None = None) -> list[Mixer]:
    """Each layer's mixer. Those with a window are otherwise like `full`."""

    def mixer(kind: str) -> Mixer:
        if kind == LINEAR:
            return delta_net(config)
        if kind == CHUNKED and (tokens := config.count("attention_chunk_size", 0)):
            return replace(full, window=tokens, chunked=True)
        return windowed(config, full) if kind == SLIDING else full

    kinds = layer_types(config, (FULL, SLIDING, CHUNKED, LINEAR), usual or (lambda _: FULL))
    return [mixer(kind) for kind in kinds]


def sliding_if_set(config: Config) -> Callable[[int], str]:
    """Every layer has the window, if the config has one."""
    return lambda _: SLIDING if config.count("sliding_window", 0) else FULL


def windowed(config: Config, full: Heads) -> Heads:
    """A window that holds the longest context is no window."""
    tokens = config.positive("sliding_window")
    return replace(full, window=tokens) if tokens < config.max_context_tokens else full


def attention(config: Config, usually_gated: bool = False) -> Attention:
    heads = config.positive("num_attention_heads")
    return Attention(
        heads=heads,
        kv_heads=config.positive("num_key_value_heads", heads),
        head_dim=config.positive("head_dim", config.positive("hidden_size") // heads),
        gate="value" if config.flag("attn_output_gate", usually_gated) else "none",
    )


def resized(config: Config, base: Attention, prefix: str) -> Attention:
    """With the sizes that the config gives again under a prefix, for some of its layers."""
    head_dim = config.positive(f"{prefix}head_dim", base.head_dim)
    return replace(
        base,
        heads=config.positive(f"{prefix}num_attention_heads", base.heads),
        kv_heads=config.positive(f"{prefix}num_key_value_heads", base.kv_heads),
        head_dim=head_dim,
        value_dim=head_dim,
    )


def overridden(config: Config, base: Attention, layer: int) -> Attention:
    """With the layer's own sizes in `per_layer_config`, whose numbers may be padded with zeros."""
    table = config.value("per_layer_config") or {}
    if not isinstance(table, dict):
        raise config.variant_error("per_layer_config")
    for digits in range(1, 5):
        if (name := str(layer).zfill(digits)) in table:
            if not isinstance(table[name], dict) or table[name].keys() - _OVERRIDABLE:
                raise config.variant_error(f"per_layer_config.{name}")
            return resized(config, base, f"per_layer_config.{name}.")
    return base


def latent_attention(config: Config) -> LatentAttention:
    rope_dim = config.count("qk_rope_head_dim")
    return LatentAttention(
        heads=config.positive("num_attention_heads"),
        head_dim=config.count("qk_nope_head_dim") + rope_dim,
        kv_rank=config.positive("kv_lora_rank"),
        rope_dim=rope_dim,
        value_dim=config.positive("v_head_dim"),
        query_rank=config.count("q_lora_rank", 0),
    )


def delta_net(config: Config) -> DeltaNet:
    return DeltaNet(
        key_heads=config.positive("linear_num_key_heads"),
        key_dim=config.positive("linear_key_head_dim"),
        value_heads=config.positive("linear_num_value_heads"),
        value_dim=config.positive("linear_value_head_dim"),
        conv_width=config.positive("linear_conv_kernel_dim"),
        declares_fp32=config.value("mamba_ssm_dtype") == "float32",
    )


def dense(config: Config, key: str = "intermediate_size") -> Dense:
    return Dense(width=config.positive(key))


def all_dense(config: Config) -> list[FeedForward]:
    return [dense(config)] * len(config.layers)


def expert_count(config: Config, layer: int | None = None) -> int:
    """Transformers takes these keys for one another. 0 if the config has none."""
    counts = [config.count(key, 0, layer) for key in _EXPERT_COUNTS]
    return next(filter(None, counts), 0)


def experts(config: Config, shared_width: int | None = None, layer: int | None = None) -> Experts:
    """Unless `shared_width` is given, shared experts are as wide as the routed ones."""
    if not (count := expert_count(config, layer)):
        names = " or ".join(map(repr, _EXPERT_COUNTS))
        raise config.error(f"expected {names} of a {config.kind} model; it is missing or 0")
    width = config.positive("moe_intermediate_size", layer=layer)
    if shared_width is None:
        shared_width = config.count("n_shared_experts", 0) * width
    active = config.positive("num_experts_per_tok", layer=layer)
    return Experts(count=count, active=active, width=width, shared_width=shared_width)


def feed_forwards(
    config: Config,
    routed: Callable[[Config], Experts],
    usual: Callable[[int], bool],
    dense_key: str = "intermediate_size",
) -> list[FeedForward]:
    """Each layer's feed-forward part. `usual` tells which have experts, if the config does not."""
    expert_count(config)  # marks these keys as read, even if every layer is dense
    if kinds := config.each_layer("mlp_layer_types", ("dense", "sparse")):
        has_experts = [kind == "sparse" for kind in kinds]
    elif isinstance(listed := config.value("moe_layer_freq"), list) and listed:
        has_experts = config.each_layer("moe_layer_freq", (0, 1))
    else:
        has_experts = [usual(layer) for layer in config.layers]
    return [routed(config) if sparse else dense(config, dense_key) for sparse in has_experts]


def after_dense_layers(config: Config) -> Callable[[int], bool]:
    """Whether a layer has experts, by DeepSeek's keys."""
    return lambda layer: (
        layer >= config.count("first_k_dense_replace")
        and layer % config.positive("moe_layer_freq", 1) == 0
    )
