"""A model, as a stack of layers."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Annotated, TypeVar

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.layers import (
    AnyAttention,
    Attention,
    CompressedAttention,
    Count,
    CountOrZero,
    Experts,
    FeedForward,
    LatentAttention,
    Layer,
    Mixer,
    Part,
    Projection,
    Recurrent,
)
from kvreplay.cost.dtypes import Dtype

Kind = TypeVar("Kind")


class VisionEncoder(Part, frozen=True, kw_only=True):
    """A transformer over a picture's patches, in 16 bits."""

    layers: Count
    hidden_size: Count
    ffn_width: Count
    gated: bool = False
    patches_per_token: Annotated[Count, Meta(description="Of the language model.")] = 1
    tile_patches: Annotated[
        CountOrZero, Meta(description="That attention sees at once; 0 for the whole picture's.")
    ] = 0
    window_layers: Annotated[CountOrZero, Meta(description="They see only window_patches.")] = 0
    window_patches: CountOrZero = 0

    @property
    def parameters(self) -> int:
        """Without the patch embedding and the projector, which are a few percent."""
        block = 4 * self.hidden_size + (3 if self.gated else 2) * self.ffn_width
        return self.layers * self.hidden_size * block

    def token_flops(self, picture_tokens: Floats) -> Floats:
        """The encoder's FLOPs for each token, in pictures of `picture_tokens` tokens."""
        seen = self.tile_patches or self.patches_per_token * picture_tokens
        window = self.window_layers * np.minimum(seen, self.window_patches)
        attention = 4 * self.hidden_size * ((self.layers - self.window_layers) * seen + window)
        patch_flops = 2.0 * self.parameters + attention
        return np.full(len(picture_tokens), self.patches_per_token * patch_flops, np.float64)


class Model(Part, frozen=True, kw_only=True, dict=True):
    """A decoder-only language model. No cost depends on the order of its layers."""

    name: str
    hidden_size: int
    vocab_size: int
    max_context_tokens: int
    stack: tuple[Layer, ...]
    kv_dtype: Dtype | None = None  # if the checkpoint declares one
    sglang_kv_dtype: Dtype | None = None  # if SGLang reads another type from the checkpoint
    tied_embeddings: bool = False
    head_dtype: Dtype = "bf16"
    lookup_parameters: int = 0  # in 16-bit tables other than the embedding
    lookups_on_host: bool = False
    vision: VisionEncoder | None = None

    def __post_init__(self) -> None:
        attention = [
            m for layer in self.stack for m in layer.mixers if not isinstance(m, Recurrent)
        ]
        if all(isinstance(mixer, Attention) and mixer.reuses_kv for mixer in attention):
            raise ValueError("a model needs a layer that keeps KV")
        if not any(layer.feed_forward for layer in self.stack):
            raise ValueError("a model needs a layer with a feed_forward part")
        if len({window_of(mixer) for mixer in attention} - {(0, False)}) > 1:
            raise ValueError("windows of several sizes or kinds in one model are not supported")

    @property
    def layers(self) -> int:
        return sum(layer.count for layer in self.stack)

    @cached_property
    def depth(self) -> float:
        """In layers of two blocks, a mixer and a feed-forward part, each with its own norm."""
        blocks = (e.count * (bool(e.mixers) + bool(e.feed_forward)) for e in self.stack)
        return sum(blocks) / 2

    @cached_property
    def mixers(self) -> Counter[Mixer]:
        """Each kind, with the count of its layers."""
        return self._counted(lambda layer: layer.mixers)

    @cached_property
    def feed_forwards(self) -> Counter[FeedForward]:
        return self._counted(lambda layer: [layer.feed_forward] if layer.feed_forward else [])

    @cached_property
    def projections(self) -> Counter[Projection]:
        return self._counted(lambda layer: layer.projections)

    @cached_property
    def attention(self) -> dict[AnyAttention, int]:
        return {kind: n for kind, n in self.mixers.items() if not isinstance(kind, Recurrent)}

    @cached_property
    def recurrent(self) -> dict[Recurrent, int]:
        return {kind: n for kind, n in self.mixers.items() if isinstance(kind, Recurrent)}

    @cached_property
    def experts(self) -> dict[Experts, int]:
        return {kind: n for kind, n in self.feed_forwards.items() if isinstance(kind, Experts)}

    @cached_property
    def hyper_connections(self) -> dict[int, int]:
        """Their count, by the residual streams that each mixes with one narrow projection."""
        found, hidden = Counter[int](), self.hidden_size
        for projection, layers in self.projections.items():
            streams, rest = divmod(projection.inputs, hidden)
            if streams > 1 and not rest and projection.outputs < hidden:
                found[streams] += layers
        return found

    @property
    def moe_layers(self) -> int:
        return sum(self.experts.values())

    @property
    def has_latent_attention(self) -> bool:
        return any(isinstance(kind, LatentAttention) for kind in self.mixers)

    @property
    def window(self) -> tuple[int, bool]:
        """The tokens that its window layers see, or 0; and whether those are chunks."""
        return max(map(window_of, self.attention))

    @property
    def state_bytes(self) -> int:
        """Of all recurrent layers, for one sequence."""
        return sum(layers * kind.state_bytes for kind, layers in self.recurrent.items())

    @cached_property
    def main_attention(self) -> AnyAttention:
        """The most common kind without a window, or else with one."""
        counts = self.attention
        return max(counts, key=lambda kind: (not kind.window, counts[kind]))

    @cached_property
    def main_feed_forward(self) -> FeedForward:
        """The most common experts, or else the most common dense block."""
        counts = self.feed_forwards
        return max(counts, key=lambda kind: (isinstance(kind, Experts), counts[kind]))

    @property
    def dtype(self) -> Dtype:
        """The number type of most of the weights."""
        return self.main_feed_forward.dtype

    def with_dtype(self, dtype: Dtype, routed_experts_only: bool) -> "Model":
        def changed(layer: Layer) -> Layer:
            part = layer.feed_forward
            if isinstance(part, Experts):
                shared = part.shared_dtype if routed_experts_only else dtype
                part = replace(part, dtype=dtype, shared_dtype=shared)
            if routed_experts_only:
                return replace(layer, feed_forward=part)
            mixers = tuple(replace(mixer, dtype=dtype) for mixer in layer.mixers)
            return replace(layer, mixers=mixers, feed_forward=part and replace(part, dtype=dtype))

        return replace(self, stack=tuple(map(changed, self.stack)))

    def _counted(self, parts_of: Callable[[Layer], Iterable[Kind]]) -> Counter[Kind]:
        counts: Counter[Kind] = Counter()
        for layer in self.stack:
            for part in parts_of(layer):
                counts[part] += layer.count
        return counts


def window_of(attention: AnyAttention) -> tuple[int, bool]:
    return attention.window, not isinstance(attention, CompressedAttention) and attention.chunked


def stacked(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    """The layers with equal ones merged into a count, in order of first appearance."""
    counts: Counter[Layer] = Counter()
    for layer in layers:
        counts[replace(layer, count=1)] += layer.count
    return tuple(replace(layer, count=count) for layer, count in counts.items())
