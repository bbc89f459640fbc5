"""A model's dimensions. This struct is also the format of a model file."""

from typing import Annotated

import msgspec
from msgspec import Meta

from kvreplay.cost.dtypes import Dtype

MODEL_FILE_VERSION = 1

_Count = Annotated[int, Meta(ge=1, le=2**31)]
_CountOrZero = Annotated[int, Meta(ge=0, le=2**31)]


class _Part(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Experts(_Part, frozen=True, kw_only=True):
    """The mixture-of-experts layers. The model's other layers have a dense feed-forward block."""

    layers: _Count
    count: _Count
    active: _Count
    width: _Count
    shared_width: Annotated[_CountOrZero, Meta(description="Of all shared experts together.")] = 0
    dtype: Annotated[Dtype | None, Meta(description="If it is not the model's.")] = None


class Latent(_Part, frozen=True, kw_only=True):
    """Multi-head latent attention (MLA). The model's `head_dim` includes `rope_dim`."""

    kv_rank: _Count
    rope_dim: _Count
    value_dim: _Count
    query_rank: Annotated[_CountOrZero, Meta(description="0: queries are not compressed.")] = 0


class Indexer(_Part, frozen=True, kw_only=True):
    """Sparse attention: a small scorer sees every token, and attention sees the best `top_k`."""

    heads: _Count
    head_dim: _Count
    top_k: _Count


class Window(_Part, frozen=True, kw_only=True):
    """Layers that see only the last `tokens`, or only their own chunk of that size."""

    layers: _Count
    tokens: _Count
    chunked: bool = False


class Recurrent(_Part, frozen=True, kw_only=True):
    """Linear-attention (Gated DeltaNet) layers, which keep a state of fixed size and no KV."""

    layers: _Count
    key_heads: _Count
    key_dim: _Count
    value_heads: _Count
    value_dim: _Count
    conv_width: _Count = 4
    declares_fp32: Annotated[bool, Meta(description="If not, vLLM caches it in 16 bits.")] = True

    @property
    def state_values(self) -> int:
        """In one layer, for one sequence."""
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_bytes(self) -> int:
        """In all layers, for one sequence: an FP32 state and the convolution's BF16 history."""
        history = (self.conv_width - 1) * self.conv_channels
        return self.layers * (4 * self.state_values + 2 * history)

    @property
    def declared_state_bytes(self) -> int:
        """The same, with the state in the type that the checkpoint asks for."""
        return self.state_bytes - (0 if self.declares_fp32 else 2 * self.layers * self.state_values)


class Model(_Part, frozen=True, kw_only=True):
    """A decoder-only transformer with gated feed-forward blocks."""

    version: Annotated[int, Meta(ge=1, le=MODEL_FILE_VERSION)] = MODEL_FILE_VERSION
    name: Annotated[str, Meta(min_length=1)]
    layers: _Count
    hidden_size: _Count
    heads: _Count
    kv_heads: _Count
    head_dim: _Count
    ffn_width: Annotated[_CountOrZero, Meta(description="Of the layers without experts.")] = 0
    vocab_size: _Count
    max_context_tokens: _Count
    dtype: Dtype = "bf16"
    kv_dtype: Annotated[Dtype | None, Meta(description="If the checkpoint declares one.")] = None
    tied_embeddings: bool = False
    gated_attention: Annotated[bool, Meta(description="Queries come with an output gate.")] = False
    experts: Experts | None = None
    latent: Latent | None = None
    indexer: Indexer | None = None
    window: Window | None = None
    recurrent: Recurrent | None = None

    def __post_init__(self) -> None:
        # msgspec reports a ValueError here as a validation error of the file.
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.experts and self.experts.active > self.experts.count:
            raise ValueError("experts.active exceeds experts.count")
        if self.dense_layers < 0:
            raise ValueError("experts.layers exceeds layers")
        if self.dense_layers and not self.ffn_width:
            raise ValueError(f"{self.dense_layers} layers have no experts, so ffn_width is needed")
        if self.full_layers < 0 or self.attention_layers < 1:
            raise ValueError("window.layers and recurrent.layers do not fit in layers")
        if self.latent and self.latent.rope_dim > self.head_dim:
            raise ValueError("latent.rope_dim exceeds head_dim, which includes it")
        if self.indexer and (self.window or not self.latent):
            raise ValueError("an indexer needs latent attention and no window")

    @property
    def moe_layers(self) -> int:
        return self.experts.layers if self.experts else 0

    @property
    def dense_layers(self) -> int:
        return self.layers - self.moe_layers

    @property
    def attention_layers(self) -> int:
        """The layers that keep KV."""
        return self.layers - (self.recurrent.layers if self.recurrent else 0)

    @property
    def window_layers(self) -> int:
        return self.window.layers if self.window else 0

    @property
    def full_layers(self) -> int:
        """The layers that keep the KV of the whole context."""
        return self.attention_layers - self.window_layers

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def kv_values(self) -> int:
        """What one layer caches for one token."""
        if self.latent:
            return self.latent.kv_rank + self.latent.rope_dim
        return 2 * self.kv_heads * self.head_dim

    @property
    def indexer_bytes_per_token(self) -> int:
        """In all layers. The indexer's keys, without their scales: FP8 whatever the KV's type."""
        return self.attention_layers * self.indexer.head_dim if self.indexer else 0
