"""Gemma, whose configs leave out every key that has Transformers' default value."""

from msgspec.structs import replace

from kvreplay.cost.catalogue.configs import parts
from kvreplay.cost.catalogue.configs.config import Config, ConfigKeys
from kvreplay.cost.catalogue.configs.families.llama import alternating_windows
from kvreplay.cost.catalogue.configs.family import Family
from kvreplay.cost.catalogue.configs.modules import ModuleNames
from kvreplay.cost.catalogue.configs.parts import FULL, SLIDING
from kvreplay.cost.catalogue.layers import Attention, Dense, FeedForward, Layer, Projection


def _gemma2(config: Config) -> list[Layer]:
    _refuse_encoders(config)
    return alternating_windows(config)


def _gemma4(config: Config) -> list[Layer]:
    """The last layer always has full attention, and the last few may read earlier layers' KV."""
    _refuse_encoders(config)
    kinds = parts.layer_types(config, (FULL, SLIDING), lambda i: parts.full_every(6, i, SLIDING))
    first_reusing = len(kinds) - config.count("num_kv_shared_layers", 0)
    layers = []
    for number, kind in enumerate([*kinds[:-1], FULL]):
        reuses_kv = number >= first_reusing
        layer = Layer(
            mixers=(replace(_attention(config, kind, number), reuses_kv=reuses_kv),),
            feed_forward=_feed_forward(config, reuses_kv),
            projections=_input_projections(config),
        )
        layers.append(layer)
    return layers


def _refuse_encoders(config: Config) -> None:
    if config.value("use_bidirectional_attention") in (True, "all"):
        raise config.variant_error("use_bidirectional_attention")


def _attention(config: Config, kind: str, number: int) -> Attention:
    sized = parts.overridden(config, parts.attention(config), number)
    if kind == SLIDING:
        return parts.windowed(config, sized)
    keys_are_values = config.flag("attention_k_eq_v")
    if config.value("per_layer_config") is None:
        head_dim = config.positive("global_head_dim")
        sized = replace(sized, head_dim=head_dim, value_dim=head_dim)
        if keys_are_values:
            kv_heads = config.positive("num_global_key_value_heads", sized.kv_heads)
            sized = replace(sized, kv_heads=kv_heads)
    return replace(sized, keys_are_values=keys_are_values)


def _feed_forward(config: Config, reuses_kv: bool) -> FeedForward:
    """Beside experts, the dense block is one that every token passes through."""
    is_doubled = reuses_kv and config.flag("use_double_wide_mlp")
    width = config.positive("intermediate_size") * (2 if is_doubled else 1)
    if config.flag("enable_moe_block"):
        return parts.experts(config, shared_width=width)
    return Dense(width=width)


def _input_projections(config: Config) -> tuple[Projection, ...]:
    """A layer's own input is projected from the embedding, gated, and projected back."""
    hidden, width = config.positive("hidden_size"), config.count("hidden_size_per_layer_input", 0)
    if not width:
        return ()
    down = Projection(inputs=hidden, outputs=width)
    return down, down, Projection(inputs=width, outputs=hidden)


def _input_table_parameters(config: Config) -> int:
    width = config.count("hidden_size_per_layer_input", 0)
    return width and len(config.layers) * width * config.positive("vocab_size_per_layer_input")


_GEMMA2 = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "sliding_window_pattern": 2,
}
_GEMMA3 = _GEMMA2 | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
}
_GEMMA4 = _GEMMA3 | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
_GEMMA4_UNIFIED = _GEMMA4 | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


def _gemma4_family(defaults: dict[str, int]) -> Family:
    spellings = {
        "num_experts_per_tok": ("top_k_experts",),
        "moe_intermediate_size": ("expert_intermediate_size",),
    }
    modules = ModuleNames(routed=("experts", "moe", "moe.experts"), shared=("mlp",))
    return Family(_gemma4, ConfigKeys(spellings, defaults), modules, _input_table_parameters)


GEMMA_FAMILIES = {
    "gemma2": Family(_gemma2, ConfigKeys(defaults=_GEMMA2)),
    "gemma3_text": Family(_gemma2, ConfigKeys(defaults=_GEMMA3)),
    "gemma4_text": _gemma4_family(_GEMMA4),
    "gemma4_unified_text": _gemma4_family(_GEMMA4_UNIFIED),
}
