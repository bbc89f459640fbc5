"""A Hugging Face `config.json` as the fields of a model file."""

from pathlib import Path
from typing import Any

from kvreplay.cost.catalogue.quantization import read_kv_dtype, read_quantization
from kvreplay.errors import DataError

_DENSE = {"llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_vl_text", "qwen3_5_text"}
_QWEN_MOE = {"qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text", "qwen3_next", "qwen3_5_moe_text"}
_LATENT = {"deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa"}
_DEEPSEEK_MOE = _LATENT | {"glm4_moe"}
_MIXTRAL_MOE = {"mixtral", "gpt_oss", "minimax_m2"}
_HYBRID = {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
_KNOWN = _DENSE | _QWEN_MOE | _DEEPSEEK_MOE | _MIXTRAL_MOE | {"llama4_text"}
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "linear_attention"}
# Where these families leave the key out, Transformers takes one particular model's value for it.
_REQUIRED_OF = {
    "num_key_value_heads": _KNOWN - _LATENT - {"llama", "phi3"},
    "head_dim": _HYBRID
    | {"qwen3", "qwen3_vl_text", "qwen3_vl_moe_text", "gpt_oss", "minimax_m2", "llama4_text"},
    "sliding_window": {"mistral"},
    "attention_chunk_size": {"llama4_text"},
    "q_lora_rank": _LATENT,
    "n_shared_experts": _DEEPSEEK_MOE,
    "shared_expert_intermediate_size": {"qwen2_moe", "qwen3_next", "qwen3_5_moe_text"},
}

Fields = dict[str, Any]


class _Config:
    """The language model's settings. What shapes the cost is required, never defaulted."""

    def __init__(self, outer: Fields, path: Path) -> None:
        nested = outer.get("text_config")
        inner: Fields = nested if isinstance(nested, dict) else {}
        self.fields = outer | {k: v for k, v in inner.items() if v is not None or k not in outer}
        self.path = path
        self.kind = str(self.fields.get("model_type"))

    def count(self, key: str, default: int | None = None) -> int:
        value = self.fields.get(key)
        if value is None and (key in self.fields or self.kind not in _REQUIRED_OF.get(key, ())):
            value = default
        if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value <= 2**31:
            found = "it is missing" if value is None else f"found {value!r}"
            raise self.error(f"expected a whole number for {key!r} of a {self.kind} model; {found}")
        return value

    def positive(self, key: str, default: int | None = None) -> int:
        if value := self.count(key, default):
            return value
        raise self.error(f"expected {key!r} to be at least 1, found 0")

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.fields.get(key)
        if value is not None and value not in (True, False):
            raise self.error(f"expected true or false for {key!r}, found {value!r}")
        return default if value is None else bool(value)

    def listed(self, key: str) -> list[Any] | None:
        value = self.fields.get(key)
        if value is None or isinstance(value, list):
            return value
        raise self.error(f"expected a list for {key!r}, found {value!r}")

    def error(self, message: str) -> DataError:
        return DataError(f"{self.path}: {message}")


def is_config(fields: Fields) -> bool:
    return any(
        key in fields for key in ("model_type", "architectures", "num_hidden_layers", "text_config")
    )


def model_fields(outer: Fields, name: str, path: Path) -> Fields:
    config = _Config(outer, path)
    if config.kind not in _KNOWN:
        raise config.error(
            f"the architecture {config.kind!r} ({outer.get('architectures', 'unnamed')}) is not "
            f"supported. Known model types: {', '.join(sorted(_KNOWN))}. If its layers are of "
            "kinds that these have, describe it in a model file (see docs/cost-model.md)."
        )
    _refuse_variants(config)
    layers, experts = config.positive("num_hidden_layers"), _experts(config)
    dtype = _unquantized(config)
    if quantization := read_quantization(config.fields, path, layers, experts is not None):
        narrow, experts_only = quantization
        if experts and experts_only:
            experts["dtype"] = narrow
        else:
            dtype = narrow
    width_key = "intermediate_size_mlp" if config.kind == "llama4_text" else "intermediate_size"
    return {
        "name": name,
        "layers": layers,
        "hidden_size": config.positive("hidden_size"),
        "ffn_width": 0 if experts and experts["layers"] == layers else config.count(width_key),
        "vocab_size": config.count("vocab_size"),
        "max_context_tokens": _max_context(config),
        "dtype": dtype,
        "kv_dtype": read_kv_dtype(config.fields, path),
        "tied_embeddings": config.flag("tie_word_embeddings"),
        "experts": experts,
        **_attention(config),
        "window": _window(config),
        "recurrent": _recurrent(config),
    }


def _refuse_variants(config: _Config) -> None:
    """Models borrow a family's `model_type`, and add layers that only their own code knows."""
    kind = config.kind
    unlisted = config.listed("layer_types") is None
    is_foreign = {
        "num_experts": kind in _DENSE,
        "num_local_experts": kind in _DENSE,
        "n_routed_experts": kind in _DENSE,
        "kv_lora_rank": kind not in _LATENT,
        "v_head_dim": kind not in _LATENT
        and config.fields.get("v_head_dim") != config.fields.get("head_dim"),
        "index_topk": kind not in _LATENT,
        "index_topk_freq": config.count("index_topk_freq", 1) > 1,
        "index_topk_pattern": True,
        "indexer_types": "shared" in (config.listed("indexer_types") or ()),
        "attn_type_list": 0 in (config.listed("attn_type_list") or ()),
        "sliding_window_pattern": unlisted,
        "interleaved_sliding_window": unlisted,
        "use_sliding_window": unlisted and kind in _QWEN_MOE,
        "block_configs": True,
    }
    for key, foreign in is_foreign.items():
        if foreign and config.fields.get(key):
            raise config.error(
                f"{key!r} makes this a variant of {kind} that is not supported. If its layers are "
                "of kinds that kvreplay has, describe it in a model file (see docs/cost-model.md)."
            )


def _attention(config: _Config) -> Fields:
    heads = config.positive("num_attention_heads")
    if config.kind not in _LATENT:
        return {
            "heads": heads,
            "kv_heads": config.count("num_key_value_heads", heads),
            "head_dim": config.count("head_dim", config.count("hidden_size") // heads),
            "gated_attention": config.flag("attn_output_gate", config.kind in _HYBRID),
        }
    rope_dim = config.count("qk_rope_head_dim")
    fields: Fields = {
        "heads": heads,
        "kv_heads": 1,
        "head_dim": config.count("qk_nope_head_dim") + rope_dim,
        "latent": {
            "kv_rank": config.count("kv_lora_rank"),
            "rope_dim": rope_dim,
            "value_dim": config.count("v_head_dim"),
            "query_rank": config.count("q_lora_rank", 0),
        },
    }
    if config.kind in ("deepseek_v32", "glm_moe_dsa") or config.fields.get("index_topk"):
        fields["indexer"] = {
            "heads": config.count("index_n_heads"),
            "head_dim": config.count("index_head_dim"),
            "top_k": config.count("index_topk"),
        }
    return fields


def _experts(config: _Config) -> Fields | None:
    if config.kind in _DENSE:
        return None
    layers = range(config.count("num_hidden_layers"))
    if config.kind in _QWEN_MOE:
        step, dense = config.positive("decoder_sparse_step", 1), config.listed("mlp_only_layers")
        sparse = len(layers[step - 1 :: step])
        sparse -= sum(i in layers[step - 1 :: step] for i in dense or ())
        count_key = "num_local_experts" if "num_local_experts" in config.fields else "num_experts"
        count, width = config.count(count_key), config.count("moe_intermediate_size")
        shared_width = config.count("shared_expert_intermediate_size", 0)
    elif config.kind in _DEEPSEEK_MOE:
        first, step = config.count("first_k_dense_replace"), config.positive("moe_layer_freq", 1)
        sparse = len(layers[::step]) - len(layers[:first:step])
        count, width = config.count("n_routed_experts"), config.count("moe_intermediate_size")
        shared_width = config.count("n_shared_experts", 0) * width
    else:
        count, width = config.count("num_local_experts"), config.count("intermediate_size")
        sparse, shared_width = len(layers), config.count("shared_intermediate_size", 0)
        if config.kind == "llama4_text":
            listed = config.listed("moe_layers")
            step = config.positive("interleave_moe_layer_step", 1)
            sparse, shared_width = len(layers) // step if listed is None else len(listed), width
    if kinds := config.listed("mlp_layer_types"):
        sparse = kinds.count("sparse")
    if not sparse:
        return None
    return {
        "layers": sparse,
        "count": count,
        "active": config.count("num_experts_per_tok"),
        "width": width,
        "shared_width": shared_width,
    }


def _layers_of_type(config: _Config, wanted: str) -> int | None:
    """None where the config does not list its layers."""
    if (types := config.listed("layer_types")) is None:
        return None
    if unknown := sorted(set(map(str, types)) - _LAYER_TYPES):
        raise config.error(f"layers of type {unknown[0]!r} are not supported")
    if len(types) != (layers := config.count("num_hidden_layers")):
        raise config.error(f"layer_types lists {len(types)} layers, expected {layers}")
    return types.count(wanted)


def _window(config: _Config) -> Fields | None:
    layers = config.count("num_hidden_layers")
    if config.kind == "llama4_text" or _layers_of_type(config, "chunked_attention"):
        local = _layers_of_type(config, "chunked_attention")
        if _layers_of_type(config, "sliding_attention"):
            raise config.error("sliding and chunked layers in one model are not supported")
        if local is None:
            # The layers with rotary positions are chunked; by default all but every fourth.
            rotary = config.listed("no_rope_layers")
            interval = config.positive("no_rope_layer_interval", 4)
            local = sum(map(bool, rotary)) if rotary else layers - layers // interval
        tokens = config.count("attention_chunk_size", 0)
        return {"layers": local, "tokens": tokens, "chunked": True} if local and tokens else None
    local = _layers_of_type(config, "sliding_attention")
    if local is None and config.kind == "gpt_oss":
        local = (layers + 1) // 2
    elif local is None and config.kind.startswith("qwen"):
        sliding = config.flag("use_sliding_window")
        local = max(0, layers - config.count("max_window_layers")) if sliding else 0
    elif local is None:
        local = layers if config.count("sliding_window", 0) else 0
    if not local or config.count("sliding_window") >= _max_context(config):
        return None
    return {"layers": local, "tokens": config.count("sliding_window")}


def _recurrent(config: _Config) -> Fields | None:
    linear = _layers_of_type(config, "linear_attention")
    if linear is None and config.kind in _HYBRID:
        layers = config.count("num_hidden_layers")
        linear = layers - layers // config.positive("full_attention_interval")
    if not linear:
        return None
    return {
        "layers": linear,
        "key_heads": config.count("linear_num_key_heads"),
        "key_dim": config.count("linear_key_head_dim"),
        "value_heads": config.count("linear_num_value_heads"),
        "value_dim": config.count("linear_value_head_dim"),
        "conv_width": config.count("linear_conv_kernel_dim"),
        "declares_fp32": config.fields.get("mamba_ssm_dtype") == "float32",
    }


def _max_context(config: _Config) -> int:
    """YaRN stretches the trained context, whether or not the config's own limit shows it."""
    limit = config.count("max_position_embeddings")
    rope = config.fields.get("rope_scaling") or config.fields.get("rope_parameters")
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "yarn":
        trained, factor = rope.get("original_max_position_embeddings", limit), rope.get("factor")
        if isinstance(trained, int) and isinstance(factor, int | float) and 1 < factor < 2**20:
            return max(limit, int(trained * factor))
    return limit


def _unquantized(config: _Config) -> str:
    """Engines serve FP32 checkpoints in 16 bits."""
    stored = config.fields.get("dtype") or config.fields.get("torch_dtype")
    return "fp16" if stored == "float16" else "bf16"
