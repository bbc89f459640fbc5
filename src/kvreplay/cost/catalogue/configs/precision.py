"""Gives each part of each layer the number type that the checkpoint keeps it in."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from kvreplay.cost.catalogue.configs.config import Config
from kvreplay.cost.catalogue.configs.modules import Module, ModuleNames
from kvreplay.cost.catalogue.configs.quantization import (
    Quantization,
    UnsupportedQuantization,
    find_settings,
    read_quantization,
)
from kvreplay.cost.catalogue.layers import (
    Attention,
    CompressedAttention,
    DeltaNet,
    Dense,
    FeedForward,
    Kda,
    LatentAttention,
    Layer,
    Mamba,
    Mamba2,
    Mixer,
    Recurrent,
)
from kvreplay.cost.catalogue.model import Model, stacked
from kvreplay.cost.dtypes import Dtype
from kvreplay.cost.weights import gate_outputs, layer_matrices
from kvreplay.errors import DataError

# Each mixer's large matrices as `layer_matrices` names them, and their usual names in checkpoints.
# Engines fuse the queries, keys and values, so those have one type.
_MAMBA: dict[str, tuple[str, ...]] = {"Mamba in": ("in_proj",), "Mamba out": ("out_proj",)}
_MIXER_MATRICES: dict[type[Mixer], dict[str, tuple[str, ...]]] = {
    Attention: {"QKV projection": ("q_proj", "qkv_proj"), "output projection": ("o_proj",)},
    LatentAttention: {
        "latent down": ("kv_a_proj_with_mqa", "fused_qkv_a_proj"),
        "query up": ("q_b_proj", "q_proj"),
        "KV up": ("kv_b_proj",),
        "output projection": ("o_proj",),
    },
    CompressedAttention: {
        "latent down": ("q_a_proj", "fused_wqa_wkv"),
        "query up": ("q_b_proj",),
        "output groups": ("o_a_proj",),
        "output projection": ("o_b_proj",),
    },
    DeltaNet: {
        "linear attention in": ("in_proj_qkv", "in_proj_qkvz"),
        "linear attention out": ("out_proj",),
    },
    Kda: {"linear attention in": ("q_proj",), "linear attention out": ("o_proj",)},
    Mamba: _MAMBA,
    Mamba2: _MAMBA,
}
_MALFORMED = (
    LookupError,
    TypeError,
    AttributeError,
    ValueError,
    OverflowError,
    RecursionError,
    re.error,
)
_UP, _DOWN = ("up_proj", "gate_up_proj"), ("down_proj",)


def with_checkpoint_dtypes(
    model: Model, layers: list[Layer], config: Config, names: ModuleNames
) -> Model:
    """`layers` are the model's own, one for each and in order."""
    # Engines serve FP32 checkpoints in 16 bits.
    stored = config.value("dtype") or config.value("torch_dtype")
    wide: Dtype = "fp16" if stored == "float16" else "bf16"
    unquantized = model.with_dtype(wide, routed_experts_only=False)
    settings, path = find_settings(config)
    if not settings:
        return unquantized
    try:
        quantization = read_quantization(settings, config)
        chooser = _DtypeChooser(model, quantization, names, wide)
        stack = stacked(chooser.layer(layer, number) for number, layer in enumerate(layers))
        head = None if model.tied_embeddings else quantization.dtype_of(Module(names.head))
        if quantization.named and stack == unquantized.stack:
            raise UnsupportedQuantization(f"that names no large matrix of a {config.kind} layer")
    except UnsupportedQuantization as what:
        raise DataError(
            f"{path}: a quantization {what} is not supported. For the nearest that is, use the "
            "unquantized model's config, with --dtype fp8, nvfp4, mxfp4 or int4."
        ) from None
    except _MALFORMED as error:
        raise DataError(
            f"{path}: the quantization settings are unstated or malformed "
            f"({type(error).__name__}: {error})"
        ) from None
    return replace(model, stack=stack, head_dtype=head or model.head_dtype)


class _DtypeChooser:
    """A part has one type. Where its matrices differ, the layers take turns at their types, in
    proportion to the weights of each, so that the model's bytes and FLOPs by type add up."""

    def __init__(
        self, model: Model, quantization: Quantization, names: ModuleNames, wide: Dtype
    ) -> None:
        self._quantization, self._names, self._wide = quantization, names, wide
        self._parameters = Counter[str]()
        for matrix in layer_matrices(model):
            self._parameters[matrix.name] += matrix.parameters
        gates = (n * gate_outputs(m) for m, n in model.mixers.items() if isinstance(m, Attention))
        self._gate_parameters = model.hidden_size * sum(gates) if names.gate else 0
        self._parameters["QKV projection"] -= self._gate_parameters
        self._layers_due: dict[tuple[Hashable, Dtype], float] = defaultdict(float)

    def layer(self, layer: Layer, number: int) -> Layer:
        mixers = tuple(self._mixer(mixer, number) for mixer in layer.mixers)
        part = layer.feed_forward and self._feed_forward(layer.feed_forward, number)
        return replace(layer, mixers=mixers, feed_forward=part)

    def _mixer(self, mixer: Mixer, number: int) -> Mixer:
        names = self._names
        parents = names.recurrent if isinstance(mixer, Recurrent) else names.attention
        matrices = [
            (names.matrix(number, parents, leaves), self._parameters[name])
            for name, leaves in _MIXER_MATRICES[type(mixer)].items()
        ]
        if isinstance(mixer, Attention) and self._gate_parameters:
            matrices.append((names.matrix(number, parents, names.gate), self._gate_parameters))
        return replace(mixer, dtype=self._choose(mixer, matrices))

    def _feed_forward(self, part: FeedForward, number: int) -> FeedForward:
        names, sizes = self._names, {_UP: 2 if part.gated else 1, _DOWN: 1}.items()
        parents = names.dense if isinstance(part, Dense) else names.shared
        unrouted = [(names.matrix(number, parents, leaves), size) for leaves, size in sizes]
        if isinstance(part, Dense):
            return replace(part, dtype=self._choose(part, unrouted))
        routed = [(names.expert_matrix(number, leaves), size) for leaves, size in sizes]
        dtype = self._choose(part, routed)
        has_shared = part.shared_width or part.latent
        shared = self._choose((part, "shared"), unrouted) if has_shared else dtype
        return replace(part, dtype=dtype, shared_dtype=shared)

    def _choose(self, part: Hashable, matrices: Iterable[tuple[Module, int]]) -> Dtype:
        sizes = Counter[Dtype]()
        for module, size in matrices:
            sizes[self._quantization.dtype_of(module) or self._wide] += size
        for dtype, size in sizes.items():
            self._layers_due[part, dtype] += size / sizes.total()
        chosen = max(sizes, key=lambda dtype: self._layers_due[part, dtype])
        self._layers_due[part, chosen] -= 1
        return chosen
