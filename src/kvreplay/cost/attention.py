"""What attention costs for each query-key pair and each token of KV."""

import math
from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost import collectives
from kvreplay.cost.profile import Kernel
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.table import AttentionTerms
from kvreplay.cost.timing import ACTIVATION_BYTES, KernelTimes, decode_kernel
from kvreplay.cost.work import Phase, PrefillAttention, seconds_only

PARTIAL_BYTES = 4  # a rank's share of an attention output is merged in FP32


class AttentionShape(NamedTuple):
    """The layers of one kind together. FLOPs and bytes count one copy."""

    name: str
    layers: int
    prefill_pair_flops: float
    decode_pair_flops: float
    expand_flops: float  # for each cached token that a prefill chunk reads
    token_bytes: float
    compute_ranks: int  # the tensor-parallel ranks that split the FLOPs


class AttentionCosts:
    """The attention half of `Steps`."""

    causal = True

    def __init__(self, sharding: Sharding, timing: KernelTimes) -> None:
        self.sharding, self.timing = sharding, timing
        self.model = model = sharding.model
        self.full, self.local = attention_shapes(sharding)
        self.names = self.full.name, self.local.name
        self.window = model.window.tokens if model.window else 0
        self.window = model.indexer.top_k if model.indexer else self.window
        self.chunked = bool(model.window and model.window.chunked)
        self._prefill_kernel = timing.kernel("prefill_attention")
        self._decode_kernel = timing.kernel(decode_kernel(bool(model.latent), sharding.kv_dtype))

    def prefill_attention(self) -> tuple[PrefillAttention, PrefillAttention]:
        return self._prefill(self.full), self._prefill(self.local)

    def prefill_overhead_s(self, rows: Floats) -> Floats:
        """What does not grow with the pairs: the calls, and passes over each token's heads."""
        model, sharding, kernel = self.model, self.sharding, self._prefill_kernel
        head_values = model.head_dim + model.value_dim
        kv_heads = model.heads if model.latent else model.kv_heads
        rank_heads = (model.heads + max(kv_heads, sharding.attention_tp)) / sharding.attention_tp
        token_bytes = model.attention_layers * rank_heads * head_values * ACTIVATION_BYTES
        token_s = kernel.activation_passes * self.timing.memory_s(token_bytes)
        return rows * token_s + (self.full.layers + self.local.layers) * kernel.latency_s

    def decode_attention(self, decodes: Floats, each: int) -> tuple[Phase, Phase]:
        return self._decode(self.full, decodes, each), self._decode(self.local, decodes, each)

    def decode_extras(self, decodes: Floats, each: int) -> dict[str, Phase]:
        sharding, tokens = self.sharding, decodes * each
        token_bytes = self.full.token_bytes + self.local.token_bytes
        write_s = self.kv_seconds(each * token_bytes / sharding.kv_ranks / sharding.cp)
        parts = {
            shape.name: seconds_only(
                np.full_like(tokens, shape.layers * self._decode_kernel.latency_s)
            )
            for shape in (self.full, self.local)
        }
        parts["KV write"] = Phase(
            np.zeros_like(tokens),
            tokens * (token_bytes * sharding.kv_copies),
            sharding.busiest(decodes) * write_s,
        )
        if sharding.cp > 1:
            parts["context merge"] = seconds_only(self._merge_s(tokens))
        return parts

    def kv_seconds(self, rank_bytes: float) -> float:
        return self.timing.memory_s(rank_bytes) / self._decode_kernel.bandwidth

    def _merge_s(self, tokens: Floats) -> Floats:
        """A rank merges its own splits of the KV, then the ranks merge what each has found."""
        model, sharding = self.model, self.sharding
        width = model.latent.kv_rank if model.latent else model.value_dim
        partial_bytes = model.heads / sharding.tp * (width + 1) * PARTIAL_BYTES
        send_s = tokens * self._ring_s((sharding.cp - 1) * partial_bytes)
        return model.attention_layers * (send_s + self._ring_kernel().latency_s)

    def _ring_kernel(self) -> Kernel:
        return self.timing.kernel(collectives.kernel_name(False, self.sharding.cp))

    def _ring_s(self, sent_bytes: float) -> float:
        link = collectives.slowest_link_bytes_per_s(self.timing.gpu, self.sharding.gpus)
        return sent_bytes / (link * self._ring_kernel().bandwidth)

    def _prefill(self, shape: AttentionShape) -> PrefillAttention:
        sharding, cp = self.sharding, self.sharding.cp
        flop_s = self.timing.compute_s(1 / shape.compute_ranks / cp) / self._prefill_kernel.compute
        rank_bytes = shape.token_bytes / sharding.kv_ranks
        memory_s = self.kv_seconds(rank_bytes)
        # Around a ring every rank sees all the KV; sending overlaps with attending.
        ring_s = self._ring_s(rank_bytes * (cp - 1) / cp)
        copied = shape.token_bytes * sharding.kv_copies
        return PrefillAttention(
            flops=AttentionTerms(shape.prefill_pair_flops, 0.0, 0.0, shape.expand_flops),
            bytes=AttentionTerms(0.0, copied * cp, copied),
            seconds=AttentionTerms(
                pair=shape.prefill_pair_flops * flop_s,
                read=max(memory_s, ring_s),
                new=memory_s / cp,
                expand=shape.expand_flops * flop_s * cp,  # each rank expands what passes it
            ),
        )

    def _decode(self, shape: AttentionShape, decodes: Floats, each: int) -> Phase:
        sharding, flops = self.sharding, each * shape.decode_pair_flops
        compute_s = self.timing.compute_s(flops / shape.compute_ranks) / self._decode_kernel.compute
        memory_s = self.kv_seconds(shape.token_bytes / sharding.kv_ranks)
        roof_s = (
            math.hypot(compute_s, memory_s) if self.timing.profile else max(compute_s, memory_s)
        )
        return Phase(
            np.full_like(decodes, flops),
            np.full_like(decodes, shape.token_bytes * sharding.kv_copies),
            sharding.busiest(decodes) / decodes * (roof_s / sharding.cp),
        )


def attention_shapes(sharding: Sharding) -> tuple[AttentionShape, AttentionShape]:
    """The layers that see the whole context, and those that see a part of it."""
    model = sharding.model
    if indexer := model.indexer:
        layers = model.attention_layers
        score_flops = layers * 2 * indexer.heads * indexer.head_dim
        key_bytes = model.indexer_bytes_per_token
        scorer = AttentionShape("indexer", layers, score_flops, score_flops, 0, key_bytes, 1)
        sparse = _shape(sharding, "sparse attention", layers)
        # Each query picks its own keys, so they are never expanded, even in prefill.
        return scorer, sparse._replace(prefill_pair_flops=sparse.decode_pair_flops, expand_flops=0)
    local = "chunked attention" if model.window and model.window.chunked else "window attention"
    return (
        _shape(sharding, "attention", model.full_layers),
        _shape(sharding, local, model.window_layers),
    )


def _shape(sharding: Sharding, name: str, layers: int) -> AttentionShape:
    model = sharding.model
    pair_flops = 2 * model.heads * (model.head_dim + model.value_dim)
    decode_pair_flops, expand_flops = pair_flops, 0
    if latent := model.latent:
        # Prefill expands the latents to keys and values. Decode attends to the latents themselves.
        expanded = model.heads * (model.head_dim - latent.rope_dim + latent.value_dim)
        expand_flops = 2 * latent.kv_rank * expanded
        decode_pair_flops = 2 * model.heads * (2 * latent.kv_rank + latent.rope_dim)
    return AttentionShape(
        name=name,
        layers=layers,
        prefill_pair_flops=layers * pair_flops,
        decode_pair_flops=layers * decode_pair_flops,
        expand_flops=layers * expand_flops,
        token_bytes=layers * sharding.layer_kv_bytes,
        compute_ranks=sharding.attention_tp,
    )
