"""The format of a model file. It lists the layers in `stack`, or has version 1's flat fields.

The flat fields describe a model with one kind each of attention, of experts and of recurrent layer.
Version 2 was written with both, so flat fields may stand beside a stack if they agree with it.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace

from kvreplay.cost.catalogue.layers import (
    Attention,
    Count,
    CountOrZero,
    DeltaNet,
    Dense,
    Experts,
    FeedForward,
    Indexer,
    LatentAttention,
    Layer,
    Mixer,
    Part,
)
from kvreplay.cost.catalogue.model import Model, VisionEncoder
from kvreplay.cost.dtypes import Dtype

MODEL_FILE_VERSION = 2

_REQUIRED_WITHOUT_STACK = ("layers", "heads", "kv_heads", "head_dim")
_FLAT_NAMES = {"width": "ffn_width", "window": "tokens"}  # where a layer's name differs
# What a flat field holds beside a stack that has no use for it.
_WHERE_UNUSED = {"chunked": False, "kv_heads": 1, "gated_attention": False}


class FlatExperts(Part, frozen=True, kw_only=True):
    """The model's other layers have a dense feed-forward block."""

    layers: Count
    count: Count
    active: Count
    width: Count
    shared_width: Annotated[CountOrZero, Meta(description="Of all shared experts together.")] = 0
    dtype: Annotated[Dtype | None, Meta(description="If it is not the model's.")] = None


class FlatLatent(Part, frozen=True, kw_only=True):
    """Multi-head latent attention (MLA). The model's `head_dim` includes `rope_dim`."""

    kv_rank: Count
    rope_dim: CountOrZero
    value_dim: Count
    query_rank: Annotated[CountOrZero, Meta(description="0: queries are not compressed.")] = 0


class FlatIndexer(Part, frozen=True, kw_only=True):
    """Sparse attention, in every layer."""

    heads: Count
    head_dim: Count
    top_k: Count


class FlatWindow(Part, frozen=True, kw_only=True):
    """Layers that see only the last `tokens`, or only their own chunk of that size."""

    layers: Count
    tokens: Count
    chunked: bool = False


class FlatRecurrent(Part, frozen=True, kw_only=True):
    """Gated DeltaNet layers."""

    layers: Count
    key_heads: Count
    key_dim: Count
    value_heads: Count
    value_dim: Count
    conv_width: Count = 4
    declares_fp32: Annotated[bool, Meta(description="If not, vLLM caches it in 16 bits.")] = True


class ModelFile(Part, frozen=True, kw_only=True):
    """A decoder-only language model. Give `stack`, or the fields from `layers` on."""

    version: Annotated[int, Meta(ge=1, le=MODEL_FILE_VERSION)] = MODEL_FILE_VERSION
    name: Annotated[str, Meta(min_length=1)]
    hidden_size: Count
    vocab_size: Count
    max_context_tokens: Count
    kv_dtype: Annotated[Dtype | None, Meta(description="If the checkpoint declares one.")] = None
    sglang_kv_dtype: Annotated[
        Dtype | None, Meta(description="If SGLang finds another type in the checkpoint.")
    ] = None
    tied_embeddings: bool = False
    head_dtype: Annotated[Dtype, Meta(description="Of the LM head.")] = "bf16"
    lookup_parameters: Annotated[
        int, Meta(ge=0, le=2**50, description="In 16-bit tables other than the embedding.")
    ] = 0
    lookups_on_host: Annotated[bool, Meta(description="Those tables take no HBM.")] = False
    vision: VisionEncoder | None = None
    stack: tuple[Layer, ...] = ()
    layers: Count | None = None
    heads: Count | None = None
    kv_heads: Count | None = None
    head_dim: Count | None = None
    ffn_width: Annotated[CountOrZero, Meta(description="Of the layers without experts.")] = 0
    dtype: Dtype = "bf16"
    gated_attention: Annotated[bool, Meta(description="Queries come with an output gate.")] = False
    experts: FlatExperts | None = None
    latent: FlatLatent | None = None
    indexer: FlatIndexer | None = None
    window: FlatWindow | None = None
    recurrent: FlatRecurrent | None = None


def model_of(file: ModelFile, given: dict[str, Any]) -> Model:
    """`given` is the file as it was read. Raises ValueError."""
    shared = {name: getattr(file, name) for name in Model.__struct_fields__ if name != "stack"}
    model = Model(**shared, stack=file.stack or _stack(file))
    held = {*_values(msgspec.to_builtins(file.stack)), ("layers", model.layers)}
    held |= {(_FLAT_NAMES.get(name, name), value) for name, value in held}
    held |= {("gated_attention", value == "value") for name, value in held if name == "gate"}
    held |= {pair for pair in _WHERE_UNUSED.items() if pair[0] not in dict(held)}
    held |= set() if ("kind", "dense") in held else {("ffn_width", 0)}
    for name in {*map(str.lower, given)} - {*shared, "version", "stack"} if file.stack else ():
        for key, value in _values({name: msgspec.to_builtins(getattr(file, name))}):
            if (key, value) not in held and (key != "layers" or name == key):
                raise ValueError(
                    f"`{name}` differs from `stack`. Set it in the stack's layers, and leave it "
                    "out here"
                )
    return model


def _values(data: Any, key: str = "") -> Iterator[tuple[str, object]]:
    """Each value at any depth, with its own key."""
    if isinstance(data, dict | list | tuple):
        for name, item in data.items() if isinstance(data, dict) else zip(repeat(key), data):
            yield from _values(item, name)
    elif data is not None:
        yield key, data


def file_of(model: Model) -> dict[str, Any]:
    return {"version": MODEL_FILE_VERSION, **msgspec.to_builtins(model)}


def _stack(file: ModelFile) -> tuple[Layer, ...]:
    if missing := [name for name in _REQUIRED_WITHOUT_STACK if getattr(file, name) is None]:
        raise ValueError(f"missing required field `{missing[0]}`, or else `stack`")
    mixers, feed_forwards, stack = _mixers(file), _feed_forwards(file), []
    while mixers:
        mixer, part = next(iter(mixers)), next(iter(feed_forwards))
        count = min(mixers[mixer], feed_forwards[part])
        stack.append(Layer(count=count, mixers=(mixer,), feed_forward=part))
        mixers -= Counter({mixer: count})
        feed_forwards -= Counter({part: count})
    return tuple(stack)


def _mixers(file: ModelFile) -> Counter[Mixer]:
    layers, kv_heads = file.layers or 0, file.kv_heads or 1
    shape: dict[str, Any] = {"heads": file.heads, "head_dim": file.head_dim, "dtype": file.dtype}
    shape["gate"] = "value" if file.gated_attention else "none"
    if file.indexer and (file.window or not file.latent):
        raise ValueError("without `stack`, an indexer needs latent attention and no window")
    if file.latent:
        indexer = Indexer(**asdict(file.indexer)) if file.indexer else None
        full: Mixer = LatentAttention(**shape, **asdict(file.latent), indexer=indexer)
    else:
        full = Attention(**shape, kv_heads=kv_heads)
    others: Counter[Mixer] = Counter()
    if window := file.window:
        others[replace(full, window=window.tokens, chunked=window.chunked)] = window.layers
    if file.recurrent:
        sizes = asdict(file.recurrent)
        count = sizes.pop("layers")
        others[DeltaNet(**sizes, dtype=file.dtype)] = count
    if others.total() > layers:
        raise ValueError("window.layers and recurrent.layers do not fit in layers")
    return Counter({full: layers - others.total()}) + others


def _feed_forwards(file: ModelFile) -> Counter[FeedForward]:
    assert file.layers
    parts: Counter[FeedForward] = Counter()
    dense_layers = file.layers - (file.experts.layers if file.experts else 0)
    if dense_layers < 0:
        raise ValueError("experts.layers exceeds layers")
    if dense_layers and not file.ffn_width:
        raise ValueError(f"{dense_layers} layers have no experts, so ffn_width is needed")
    if dense_layers:
        parts[Dense(width=file.ffn_width, dtype=file.dtype)] = dense_layers
    if file.experts:
        sizes: dict[str, Any] = asdict(file.experts) | {"dtype": file.experts.dtype or file.dtype}
        layers = sizes.pop("layers")
        parts[Experts(**sizes, shared_dtype=file.dtype)] = layers
    return parts
