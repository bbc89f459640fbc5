"""From a config's fields to a model: its family's layers, in the checkpoint's number types."""

from pathlib import Path

from msgspec.structs import replace

from kvreplay.config.checking import converted
from kvreplay.cost.catalogue.configs.config import Config, Fields
from kvreplay.cost.catalogue.configs.families import FAMILIES
from kvreplay.cost.catalogue.configs.families.mistral import PARAMS_KIND, is_params
from kvreplay.cost.catalogue.configs.family import Family
from kvreplay.cost.catalogue.configs.precision import with_checkpoint_dtypes
from kvreplay.cost.catalogue.configs.quantization import read_kv_dtype, read_sglang_kv_dtype
from kvreplay.cost.catalogue.configs.vision import read_vision
from kvreplay.cost.catalogue.model import Model, stacked
from kvreplay.cost.catalogue.model_file import ModelFile, file_of
from kvreplay.errors import DataError

# Models borrow a family's `model_type`, and add layers that only their own code knows. These keys
# change a model's shape, so one that is set and that the family's reader did not ask for is a sign.
_SHAPING_KEYS = (
    *("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "zero_expert_num"),
    *("moe_latent_size", "routed_expert_hidden_size", "moe_layer_num_skipped"),
    *("kv_lora_rank", "v_head_dim", "use_mla", "attention_output_gate", "mla_use_output_gate"),
    *("index_topk", "index_topk_freq", "index_topk_pattern", "indexer_types", "indexer_budget"),
    *("dsa", "dsa_config", "sparse_attention_config", "compress_ratios"),
    *("sliding_window_pattern", "interleaved_sliding_window"),
    *("hybrid_layer_pattern", "ragged_attention", "layer_types", "layers_block_type"),
    *("attn_type_list", "attn_layer_indices", "hybrid_override_pattern", "layer_group_size"),
    *("linear_attn_config", "block_configs", "per_layer_config", "num_loops"),
    *("use_cla", "kv_sharing", "num_kv_shared_layers", "hc_mult", "hc_count"),
    *("hidden_size_per_layer_input", "ple_layer_ids", "engram_layer_ids"),
)
_PLAIN_AT_ONE = ("index_topk_freq", "layer_group_size", "num_loops", "hc_mult", "hc_count")


def is_config(fields: Fields) -> bool:
    keys = ("model_type", "architectures", "num_hidden_layers", "text_config")
    return any(key in fields for key in keys) or is_params(fields)


def read_config(outer: Fields, name: str, path: Path) -> Model:
    nested = outer.get("text_config")
    inner: Fields = nested if isinstance(nested, dict) else {}
    fields = outer | {k: v for k, v in inner.items() if v is not None or k not in outer}
    kind = PARAMS_KIND if is_params(fields) else str(fields.get("model_type"))
    if kind not in FAMILIES:
        raise DataError(
            f"{path}: the architecture {kind!r} ({outer.get('architectures', 'unnamed')}) is not "
            f"supported. Known model types: {', '.join(sorted(FAMILIES))}. If its layers are of "
            "kinds that these have, describe it in a model file (see docs/models.md)."
        )
    config = Config(fields, path, kind, FAMILIES[kind].keys)
    try:
        model = replace(_model(config, FAMILIES[kind], name), vision=read_vision(outer))
        converted(file_of(model), ModelFile)  # checks each size's range
    except (ValueError, TypeError) as error:
        raise config.error(f"not a valid {kind} model: {error}") from None
    return model


def _model(config: Config, family: Family, name: str) -> Model:
    layers = family.layers(config)
    lookup_parameters = family.lookup_parameters(config) if family.lookup_parameters else 0
    for key in _SHAPING_KEYS:
        if key not in config.asked and _changes_shape(config, key):
            raise config.variant_error(key)
    model = Model(
        name=name,
        hidden_size=config.positive("hidden_size"),
        vocab_size=config.positive("vocab_size"),
        max_context_tokens=config.max_context_tokens,
        stack=stacked(layers),
        kv_dtype=read_kv_dtype(config) or family.kv_dtype,
        sglang_kv_dtype=read_sglang_kv_dtype(config),
        tied_embeddings=config.flag("tie_word_embeddings"),
        lookup_parameters=lookup_parameters,
        lookups_on_host=family.lookups_on_host,
    )
    return with_checkpoint_dtypes(model, layers, config, family.modules)


def _changes_shape(config: Config, key: str) -> bool:
    if not (value := config.fields.get(key)):
        return False
    if key == "v_head_dim":
        return bool(value != config.value("head_dim"))
    if key == "attn_type_list":
        return 0 in config.listed(key)
    if key == "indexer_types":
        return "shared" in config.listed(key)
    return not (key in _PLAIN_AT_ONE and value == 1)
