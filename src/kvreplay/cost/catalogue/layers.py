"""The kinds of layer. A layer has mixers, which look at other tokens, and a feed-forward part."""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from kvreplay.cost.dtypes import Dtype

Count = Annotated[int, Meta(ge=1, le=2**31)]
CountOrZero = Annotated[int, Meta(ge=0, le=2**31)]
Gate = Annotated[
    Literal["none", "head", "value"], Meta(description="On the output: for each head or value.")
]


class Part(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """msgspec reports a ValueError in `__post_init__` as a validation error of the file."""


class _Weighted(Part, frozen=True, kw_only=True, tag_field="kind"):
    dtype: Dtype = "bf16"


class Indexer(Part, frozen=True, kw_only=True):
    """Sparse attention: a small scorer sees every key, and attention reads the best `top_k`."""

    heads: Count
    head_dim: Count
    top_k: Annotated[Count, Meta(description="Tokens, or entries where those are compressed.")]
    ratio: Annotated[Count, Meta(description="Tokens for each of its keys.")] = 1
    key_dtype: Literal["fp8", "bf16"] = "fp8"
    weighs_heads: Annotated[bool, Meta(description="It projects a weight for each head.")] = True
    reuses_choice: Annotated[
        bool, Meta(description="An earlier layer's, so it has no weights and no keys.")
    ] = False


class _CachesTokens(_Weighted, frozen=True, kw_only=True):
    heads: Count
    head_dim: Count
    window: Annotated[CountOrZero, Meta(description="The tokens that it sees; 0 for all.")] = 0
    chunked: Annotated[bool, Meta(description="It sees its own chunk of that size.")] = False
    gate: Gate = "none"
    indexer: Indexer | None = None

    def __post_init__(self) -> None:
        if self.indexer and self.window:
            raise ValueError("a layer has an indexer or a window, not both")
        if self.chunked and not self.window:
            raise ValueError("chunked attention needs a window")


class Attention(_CachesTokens, frozen=True, kw_only=True, tag="attention"):
    """Multi-head or grouped-query attention."""

    kv_heads: Count
    value_dim: Annotated[CountOrZero, Meta(description="0: the same as head_dim.")] = 0
    keys_are_values: Annotated[bool, Meta(description="One projection; both are cached.")] = False
    reuses_kv: Annotated[bool, Meta(description="It reads an earlier layer's KV.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        force_setattr(self, "value_dim", self.value_dim or self.head_dim)
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")


class LatentAttention(_CachesTokens, frozen=True, kw_only=True, tag="latent"):
    """Multi-head latent attention (MLA). `head_dim` includes `rope_dim`."""

    kv_rank: Count
    rope_dim: CountOrZero
    value_dim: Count
    query_rank: Annotated[CountOrZero, Meta(description="0: queries are not compressed.")] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_dim > self.head_dim:
            raise ValueError("rope_dim exceeds head_dim, which includes it")


class CompressedAttention(_Weighted, frozen=True, kw_only=True, tag="compressed"):
    """One vector is every head's key and value: for each token of a window, and for each `ratio`
    tokens of the whole context."""

    heads: Count
    head_dim: Count
    rope_dim: Count
    query_rank: Count
    output_groups: Count
    output_rank: Annotated[Count, Meta(description="Of each group.")]
    window: Count
    ratio: Annotated[CountOrZero, Meta(description="0: it has only the window.")] = 0
    overlaps: Annotated[bool, Meta(description="An entry also pools the group before.")] = False
    indexer: Indexer | None = None

    def __post_init__(self) -> None:
        if self.heads % self.output_groups:
            raise ValueError("output_groups must divide heads")
        if self.indexer and not self.ratio:
            raise ValueError("an indexer needs compressed entries to choose from")


class Recurrent(_Weighted, frozen=True, kw_only=True):
    """Keeps a state of fixed size and no KV. Its inputs pass through a short convolution."""

    conv_width: Count = 4
    declares_fp32: Annotated[bool, Meta(description="If not, vLLM caches it in 16 bits.")] = True

    @property
    def state_values(self) -> int:
        """For one sequence."""
        raise NotImplementedError

    @property
    def conv_channels(self) -> int:
        raise NotImplementedError

    @property
    def split_heads(self) -> int:
        """What tensor parallelism divides among the ranks."""
        raise NotImplementedError

    @property
    def state_bytes(self) -> int:
        """An FP32 state, and the convolution's BF16 history."""
        return 4 * self.state_values + 2 * (self.conv_width - 1) * self.conv_channels

    @property
    def declared_state_bytes(self) -> int:
        """The same, with the state in the type that the checkpoint asks for."""
        return self.state_bytes - (0 if self.declares_fp32 else 2 * self.state_values)


class DeltaNet(Recurrent, frozen=True, kw_only=True, tag="deltanet"):
    """Gated DeltaNet: the delta rule, with a decay for each head."""

    key_heads: Count
    key_dim: Count
    value_heads: Count
    value_dim: Count

    @property
    def state_values(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def split_heads(self) -> int:
        return self.key_heads


class Kda(Recurrent, frozen=True, kw_only=True, tag="kda"):
    """Kimi Delta Attention: the delta rule, with a decay for each channel."""

    heads: Count
    head_dim: Count
    full_rank_gate: bool = False

    @property
    def state_values(self) -> int:
        return self.heads * self.head_dim**2

    @property
    def conv_channels(self) -> int:
        return 3 * self.heads * self.head_dim

    @property
    def split_heads(self) -> int:
        return self.heads


class Mamba(Recurrent, frozen=True, kw_only=True, tag="mamba"):
    width: Count
    state_size: Count
    step_rank: Count

    @property
    def state_values(self) -> int:
        return self.width * self.state_size

    @property
    def conv_channels(self) -> int:
        return self.width

    @property
    def split_heads(self) -> int:
        return self.width


class Mamba2(Recurrent, frozen=True, kw_only=True, tag="mamba2"):
    heads: Count
    head_dim: Count
    state_size: Count
    groups: Count = 1

    @property
    def state_values(self) -> int:
        return self.heads * self.head_dim * self.state_size

    @property
    def conv_channels(self) -> int:
        return self.heads * self.head_dim + 2 * self.groups * self.state_size

    @property
    def split_heads(self) -> int:
        return self.heads


class Dense(_Weighted, frozen=True, kw_only=True, tag="dense"):
    width: Count
    gated: Annotated[bool, Meta(description="Three matrices rather than two.")] = True


class Experts(_Weighted, frozen=True, kw_only=True, tag="experts"):
    """Routed experts, and those that every token passes through."""

    count: Count
    active: Count
    width: Count
    shared_width: Annotated[CountOrZero, Meta(description="Of all shared experts together.")] = 0
    shared_dtype: Annotated[Dtype | None, Meta(description="If it is not the others'.")] = None
    gated: Annotated[bool, Meta(description="Three matrices rather than two.")] = True
    latent: Annotated[
        CountOrZero, Meta(description="The routed experts' input size, if not the hidden size.")
    ] = 0

    def __post_init__(self) -> None:
        has_own = self.shared_dtype and (self.shared_width or self.latent)
        force_setattr(self, "shared_dtype", self.shared_dtype if has_own else self.dtype)
        if self.active > self.count:
            raise ValueError("active exceeds the count of experts")


class Projection(Part, frozen=True, kw_only=True):
    """Any other matrix that each token is multiplied by, in 16 bits and on every rank."""

    inputs: Count
    outputs: Count


AnyAttention: TypeAlias = Attention | LatentAttention | CompressedAttention
Mixer: TypeAlias = AnyAttention | DeltaNet | Kda | Mamba | Mamba2
FeedForward: TypeAlias = Dense | Experts


class Layer(Part, frozen=True, kw_only=True):
    """`count` layers that are alike. Several mixers run side by side."""

    count: Count = 1
    mixers: tuple[Mixer, ...] = ()
    feed_forward: FeedForward | None = None
    projections: tuple[Projection, ...] = ()

    def __post_init__(self) -> None:
        if not self.mixers and self.feed_forward is None:
            raise ValueError("a layer needs mixers or a feed_forward part")
