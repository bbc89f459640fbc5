"""Hybrids of attention and Mamba. Of these, vLLM keeps only Nemotron's state in FP32 unasked."""

import math

from msgspec.structs import replace

from kvreplay.cost.catalogue.configs import parts
from kvreplay.cost.catalogue.configs.config import MOST_LAYERS, Config, ConfigKeys
from kvreplay.cost.catalogue.configs.families.llama import (
    GRANITE_MODULES,
    HEAD_SIZES,
    KV_HEADS,
    ONE_WIDTH,
    mixtral_experts,
)
from kvreplay.cost.catalogue.configs.family import Family
from kvreplay.cost.catalogue.configs.modules import ModuleNames
from kvreplay.cost.catalogue.configs.parts import FULL, LINEAR
from kvreplay.cost.catalogue.layers import Layer, Mamba, Mamba2


def _nemotron_h(config: Config) -> list[Layer]:
    """Each layer is one block. The list of them is what counts, not `num_hidden_layers`."""
    pattern = config.value("hybrid_override_pattern")
    kinds = config.listed("layers_block_type") or pattern
    if not isinstance(kinds, str | list) or not 0 < len(kinds) <= MOST_LAYERS:
        raise config.error(
            f"expected 1 to {MOST_LAYERS} layers in 'layers_block_type' or "
            f"'hybrid_override_pattern', found {kinds!r:.80}"
        )
    parts.expert_count(config)  # Transformers saves a count of experts for dense models too
    config.asked.add("moe_latent_size")
    return [_nemotron_block(config, kind) for kind in kinds]


def _nemotron_block(config: Config, kind: object) -> Layer:
    if kind in ("M", "mamba", LINEAR):
        mamba = Mamba2(
            heads=config.positive("mamba_num_heads"),
            head_dim=config.positive("mamba_head_dim"),
            state_size=config.positive("ssm_state_size"),
            groups=config.positive("n_groups"),
            conv_width=config.positive("conv_kernel"),
            declares_fp32=config.value("mamba_ssm_cache_dtype") == "float32",
        )
        return Layer(mixers=(mamba,))
    if kind in ("*", "attention", FULL):
        full, has_window = parts.attention(config), config.count("sliding_window", 0)
        return Layer(mixers=(parts.windowed(config, full) if has_window else full,))
    if kind in ("-", "mlp"):
        return Layer(feed_forward=replace(parts.dense(config), gated=False))
    if kind in ("E", "moe"):
        shared = config.count("n_shared_experts")
        width = shared and shared * config.count("moe_shared_expert_intermediate_size")
        experts, latent = parts.experts(config, width), config.count("moe_latent_size", 0)
        return Layer(feed_forward=replace(experts, gated=False, latent=latent))
    raise config.error(f"layers of type {kind!r:.80} are not supported")


def _mamba2(config: Config) -> Mamba2:
    heads = config.positive("mamba_n_heads")
    width = config.count("mamba_d_ssm", 0) or _expanded(config)
    if config.value("mamba_d_head") not in (None, "auto", width / heads) or width % heads:
        raise config.error(f"expected 'mamba_n_heads' × 'mamba_d_head' to be {width}")
    return Mamba2(
        heads=heads,
        head_dim=width // heads,
        state_size=config.positive("mamba_d_state"),
        groups=config.positive("mamba_n_groups"),
        conv_width=config.positive("mamba_d_conv"),
        declares_fp32=False,
    )


def _expanded(config: Config) -> int:
    return config.positive("mamba_expand") * config.positive("hidden_size")


def _granite_hybrid(config: Config) -> list[Layer]:
    kinds = parts.layer_types(config, (FULL, LINEAR), lambda _: LINEAR)
    mixers = [_mamba2(config) if kind == LINEAR else parts.attention(config) for kind in kinds]
    has_experts = config.count("num_local_experts") > 0
    feed_forwards = parts.feed_forwards(
        config, mixtral_experts, lambda _: has_experts, "shared_intermediate_size"
    )
    return parts.paired(mixers, feed_forwards)


def _falcon_h1(config: Config) -> list[Layer]:
    kinds = parts.layer_types(config, ("hybrid",), lambda _: "hybrid")
    mixers = parts.attention(config), _mamba2(config)
    return [Layer(mixers=mixers, feed_forward=parts.dense(config))] * len(kinds)


def _jamba(config: Config) -> list[Layer]:
    def is_periodic(what: str, layer: int) -> bool:
        period = config.positive(f"{what}_layer_period")
        return layer % period == config.count(f"{what}_layer_offset")

    usual_rank = math.ceil(config.positive("hidden_size") / 16)
    is_usual = config.value("mamba_dt_rank") == "auto"
    mamba = Mamba(
        width=_expanded(config),
        state_size=config.positive("mamba_d_state"),
        step_rank=usual_rank if is_usual else config.positive("mamba_dt_rank", usual_rank),
        conv_width=config.positive("mamba_d_conv"),
        declares_fp32=False,
    )
    kinds = parts.layer_types(
        config, (FULL, LINEAR), lambda layer: FULL if is_periodic("attn", layer) else LINEAR
    )
    mixers = [mamba if kind == LINEAR else parts.attention(config) for kind in kinds]
    has_experts = config.count("num_experts") > 1
    feed_forwards = parts.feed_forwards(
        config, parts.experts, lambda layer: has_experts and is_periodic("expert", layer)
    )
    return parts.paired(mixers, feed_forwards)


_LISTED = {"layer_types": ("layers_block_type",)}
_FEED_FORWARD_MODULES = ModuleNames(
    recurrent=("mamba",), dense=("feed_forward",), routed=("feed_forward.experts",)
)

MAMBA_FAMILIES = {
    "nemotron_h": Family(
        _nemotron_h,
        ConfigKeys(
            {
                "layers_block_type": ("layer_types",),
                "head_dim": ("head_dim", "attention_head_dim"),
                "n_groups": ("mamba_n_groups",),
                "conv_kernel": ("mamba_d_conv",),
            },
            defaults={"mamba_ssm_cache_dtype": "float32"},
            required=HEAD_SIZES,
        ),
        ModuleNames(
            roots=("backbone.", "model."),
            attention=("mixer",),
            recurrent=("mixer",),
            dense=("mixer",),
            routed=("mixer.experts",),
            shared=("mixer.shared_experts",),
        ),
    ),
    "granitemoehybrid": Family(
        _granite_hybrid,
        ConfigKeys(_LISTED | ONE_WIDTH, required=("shared_intermediate_size",)),
        GRANITE_MODULES,
    ),
    "falcon_h1": Family(
        _falcon_h1, ConfigKeys(_LISTED, required=(*KV_HEADS, "mamba_d_ssm")), _FEED_FORWARD_MODULES
    ),
    "jamba": Family(
        _jamba, ConfigKeys(_LISTED | ONE_WIDTH, required=KV_HEADS), _FEED_FORWARD_MODULES
    ),
}
