"""Mistral's own `params.json`, which names no architecture: its keys tell which parts it has."""

from msgspec.structs import replace

from kvreplay.cost.catalogue.configs import parts
from kvreplay.cost.catalogue.configs.config import Config, ConfigKeys, Fields
from kvreplay.cost.catalogue.configs.families.llama import MIXTRAL_MODULES
from kvreplay.cost.catalogue.configs.family import Family
from kvreplay.cost.catalogue.configs.modules import ModuleNames
from kvreplay.cost.catalogue.layers import Layer

PARAMS_KIND = "mistral_params"


def is_params(fields: Fields) -> bool:
    is_untyped = fields.get("model_type") in (None, "transformer")
    return is_untyped and "dim" in fields and "n_layers" in fields


def _params(config: Config) -> list[Layer]:
    is_latent = config.value("qk_nope_head_dim")
    full = parts.latent_attention(config) if is_latent else parts.attention(config)
    mixers = [replace(full, window=tokens) for tokens in _windows(config)]
    if not config.value("moe"):
        return parts.paired(mixers, parts.all_dense(config))
    feed_forwards = parts.feed_forwards(config, parts.experts, parts.after_dense_layers(config))
    return parts.paired(mixers, feed_forwards)


def _windows(config: Config) -> list[int]:
    """Each layer's window, or 0. A list of windows repeats through the layers."""
    given = config.value("sliding_window")
    pattern = given if isinstance(given, list) and given else [config.count("sliding_window", 0)]
    if not all(tokens is None or isinstance(tokens, int) for tokens in pattern):
        raise config.error(f"expected whole numbers or nulls in 'sliding_window': {given!r:.80}")
    windows = (pattern[layer % len(pattern)] or 0 for layer in config.layers)
    return [tokens if tokens < config.max_context_tokens else 0 for tokens in windows]


_SPELLINGS = {
    "hidden_size": ("dim",),
    "num_hidden_layers": ("n_layers",),
    "num_attention_heads": ("n_heads",),
    "num_key_value_heads": ("n_kv_heads",),
    "intermediate_size": ("hidden_dim",),
    "tie_word_embeddings": ("tied_embeddings",),
    "max_position_embeddings": ("max_position_embeddings", "max_seq_len"),
    "quantization_config": ("quantization",),
    "n_routed_experts": ("moe.num_experts",),
    "num_experts_per_tok": ("moe.num_experts_per_tok",),
    "moe_intermediate_size": ("moe.expert_hidden_dim", "hidden_dim"),
    "n_shared_experts": ("moe.num_shared_experts",),
    "first_k_dense_replace": ("moe.first_k_dense_replace",),
    "moe_layer_freq": ("moe.route_every_n",),
}
_DEFAULTS = {"max_position_embeddings": 128_000, "first_k_dense_replace": 0}  # as in vLLM 0.35.0
# Its lists of modules have the checkpoint's names, or those that vLLM gives them.
_MODULES = ModuleNames(
    roots=("", "model.", "language_model.model."),
    attention=("attention", "self_attn"),
    dense=("feed_forward", "mlp"),
    routed=("experts", "feed_forward.experts", *MIXTRAL_MODULES.routed),
    shared=("shared_experts", "mlp.shared_experts"),
    head=("output", "lm_head"),
    renamed={
        **MIXTRAL_MODULES.renamed,
        **{"q_proj": "wq", "o_proj": "wo", "q_b_proj": "wq_b", "kv_b_proj": "wkv_b"},
        "kv_a_proj_with_mqa": "wkv_a_with_mqa",
    },
)

MISTRAL_FAMILIES = {PARAMS_KIND: Family(_params, ConfigKeys(_SPELLINGS, _DEFAULTS), _MODULES)}
