"""What a model's attention layers cache, and what their queries read of it."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from kvreplay.cost.catalogue.layers import (
    AnyAttention,
    Attention,
    CompressedAttention,
    Indexer,
    LatentAttention,
)
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.dtypes import Dtype, kv_bytes, scaled_fp8_bytes


class Reach(NamedTuple):
    """Which entries of a cache a query reads."""

    window: int = 0  # at most so many; 0 for all
    chunked: bool = False  # only those of its own chunk of that size
    ratio: int = 1  # tokens for each entry

    @property
    def window_tokens(self) -> int:
        return self.window * self.ratio


class KvStream(NamedTuple):
    """One sort of cached entry, in each of `layers` layers. FLOPs and bytes are one layer's."""

    name: str
    kind: Literal["heads", "latent", "sparse", "compressed", "indexer"]
    reach: Reach
    kept: Literal["context", "window", "elsewhere"]
    entry_bytes: float
    prefill_pair_flops: int
    decode_pair_flops: int
    expand_flops: int = 0  # for each cached entry that a prefill chunk reads
    kv_heads: int = 1  # an entry cannot be split finer than one a rank
    is_fp8: bool = False  # and so can be multiplied at that peak
    heads: int = 1  # of queries, where they all share one entry
    layers: int = 1

    @property
    def token_bytes(self) -> float:
        """One copy, in all its layers."""
        return self.layers * self.entry_bytes / self.reach.ratio


class KvLayout(NamedTuple):
    dtype: Dtype = "bf16"
    scales_keys: bool = True  # an indexer's FP8 keys have a scale each
    scales_latents: bool = False  # so have sparse FP8 latents, whose rotary part keeps 16 bits


@lru_cache(maxsize=64)
def kv_streams(model: Model, layout: KvLayout) -> tuple[KvStream, ...]:
    layers = Counter[KvStream]()
    for mixer, count in model.attention.items():
        for stream in _streams(mixer, layout):
            layers[stream] += count
    return tuple(stream._replace(layers=count) for stream, count in layers.items())


def _streams(mixer: AnyAttention, layout: KvLayout) -> Iterator[KvStream]:
    name, reach = "attention", Reach()
    if indexer := mixer.indexer:
        name, reach = "sparse attention", Reach(indexer.top_k)
        if not indexer.reuses_choice:
            yield _indexer(indexer, layout)
    if isinstance(mixer, CompressedAttention):
        yield from _compressed(mixer, layout, reach)
        return
    if mixer.window:
        name = "chunked attention" if mixer.chunked else "window attention"
        reach = Reach(mixer.window, mixer.chunked)
    if isinstance(mixer, Attention):
        yield _heads(mixer, layout, name, reach)
    else:
        yield _latent(mixer, layout, name, reach)


def _indexer(indexer: Indexer, layout: KvLayout) -> KvStream:
    is_fp8, flops = indexer.key_dtype == "fp8", 2 * indexer.heads * indexer.head_dim
    key_bytes = indexer.head_dim * kv_bytes(indexer.key_dtype)
    if is_fp8 and layout.scales_keys:
        key_bytes = scaled_fp8_bytes(indexer.head_dim)
    reach = Reach(ratio=indexer.ratio)
    return KvStream("indexer", "indexer", reach, "context", key_bytes, flops, flops, is_fp8=is_fp8)


def _heads(mixer: Attention, layout: KvLayout, name: str, reach: Reach) -> KvStream:
    values = mixer.head_dim + mixer.value_dim
    return KvStream(
        name=name,
        kind="heads",
        reach=reach,
        kept="elsewhere" if mixer.reuses_kv else "window" if mixer.window else "context",
        entry_bytes=mixer.kv_heads * values * kv_bytes(layout.dtype),
        prefill_pair_flops=2 * mixer.heads * values,
        decode_pair_flops=2 * mixer.heads * values,
        kv_heads=mixer.kv_heads,
        is_fp8=layout.dtype == "fp8",
    )


def _latent(mixer: LatentAttention, layout: KvLayout, name: str, reach: Reach) -> KvStream:
    """Prefill expands the latents to keys and values. Decode attends to the latents themselves.

    With an indexer each query picks its own keys, so they are never expanded.
    """
    absorbed_flops = 2 * mixer.heads * (2 * mixer.kv_rank + mixer.rope_dim)
    expanded = mixer.heads * (mixer.head_dim - mixer.rope_dim + mixer.value_dim)
    expanded_flops = 2 * mixer.heads * (mixer.head_dim + mixer.value_dim)
    entry_bytes = (mixer.kv_rank + mixer.rope_dim) * kv_bytes(layout.dtype)
    is_scaled = layout.dtype == "fp8" and layout.scales_latents and mixer.indexer is not None
    if is_scaled:
        entry_bytes = scaled_fp8_bytes(mixer.kv_rank) + mixer.rope_dim * kv_bytes("bf16")
    return KvStream(
        name=name,
        kind="sparse" if mixer.indexer else "latent",
        reach=reach,
        kept="window" if mixer.window else "context",
        entry_bytes=entry_bytes,
        prefill_pair_flops=absorbed_flops if mixer.indexer else expanded_flops,
        decode_pair_flops=absorbed_flops,
        expand_flops=0 if mixer.indexer else 2 * mixer.kv_rank * expanded,
        is_fp8=layout.dtype == "fp8" and not is_scaled,
        heads=mixer.heads,
    )


def _compressed(mixer: CompressedAttention, layout: KvLayout, reach: Reach) -> Iterator[KvStream]:
    flops, entry_bytes = 4 * mixer.heads * mixer.head_dim, mixer.head_dim * kv_bytes(layout.dtype)
    if layout.dtype == "fp8":
        # As in vLLM 0.35.0: a one-byte scale for each 64 values, padded to 8, and a rotary part in
        # 16 bits. It is widened to multiply.
        plain = mixer.head_dim - mixer.rope_dim
        entry_bytes = plain + 8 * math.ceil(plain / 64 / 8) + mixer.rope_dim * kv_bytes("bf16")
    window = Reach(mixer.window)
    stream = KvStream(
        "window attention",
        "compressed",
        window,
        "window",
        entry_bytes,
        flops,
        flops,
        heads=mixer.heads,
    )
    yield stream
    if mixer.ratio:
        name = "sparse attention" if mixer.indexer else "compressed attention"
        yield stream._replace(name=name, reach=reach._replace(ratio=mixer.ratio), kept="context")
