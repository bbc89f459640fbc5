"""`--cost simple`: the back-of-envelope form that people have in their own scripts.

    FLOPs = L · n · (4D² + 4DK + 4sD + 6kDF)
    bytes = L · w · (2D² + 2DK + 3kDF + 2K(c + n) + 4nD)

for a context of s tokens, c of them cached and n new. A decode step has n = 1 and c = s.
"""

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.layers import AnyAttention, Attention, Experts, LatentAttention
from kvreplay.cost.dtypes import kv_bytes
from kvreplay.cost.kv import Reach
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.table import AttentionTerms
from kvreplay.cost.work import Parts, Phase, PrefillAttention


class SimpleSteps:
    """The `Steps` of the simple cost. GPUs share the work perfectly and exchange nothing."""

    causal = False
    steady_tokens = 1

    def __init__(self, sharding: Sharding, gpu: Gpu) -> None:
        model, part = sharding.model, sharding.model.main_feed_forward
        layers, hidden, kv_width = model.layers, model.hidden_size, _kv_width(model.main_attention)
        ffn_width = part.width * (part.active if isinstance(part, Experts) else 1)
        value_bytes = kv_bytes(model.dtype)
        weights = layers * (2 * hidden**2 + 2 * hidden * kv_width + 3 * hidden * ffn_width)
        self.token_flops = 2 * weights
        self.pair_flops = layers * 4 * hidden
        self.weight_bytes = value_bytes * weights
        self.token_bytes = layers * value_bytes * 4 * hidden
        self.read_bytes = layers * value_bytes * 2 * kv_width
        self.flops_per_s = sharding.stage_gpus * gpu.peak_flops_per_s(model.dtype)
        self.bytes_per_s = sharding.stage_gpus * gpu.memory_bytes_per_s
        self.bf16_share = gpu.bf16_flops_per_s / gpu.peak_flops_per_s(model.dtype)
        pair_s, read_s = self.pair_flops / self.flops_per_s, self.read_bytes / self.bytes_per_s
        everything = PrefillAttention(
            "attention",
            Reach(),
            flops=AttentionTerms(self.pair_flops, 0.0, 0.0),
            bytes=AttentionTerms(0.0, self.read_bytes, 0.0),
            seconds=AttentionTerms(pair_s, read_s, 0.0),
            bf16_flops=AttentionTerms(self.pair_flops * self.bf16_share, 0.0, 0.0),
        )
        # The form has no local layers, but the simulator sizes their memory by the table's window.
        window = PrefillAttention("", Reach(model.window[0]), *[AttentionTerms(0.0, 0.0, 0.0)] * 4)
        self.attention = [everything, window]

    def own_tokens(self, tokens: Floats, busiest: Floats, decoding: bool) -> Parts:
        return []

    def pooled_tokens(self, tokens: Floats, decoding: bool) -> Parts:
        moved = self.weight_bytes + tokens * self.token_bytes
        return [("weights", self._timed(tokens * self.token_flops, moved))]

    def longest_s(self, decodes: Floats, each: int) -> Floats:
        return np.zeros_like(decodes)

    def overlapped_s(self, busiest: Floats, decoding: bool) -> Floats:
        return np.zeros_like(busiest)

    def sampled(self, sequences: Floats, each: int) -> Parts:
        return []

    def decode_attention(self, decodes: Floats, each: int) -> list[Phase]:
        ones = np.ones_like(decodes)
        full = self._timed(ones * (each * self.pair_flops), ones * self.read_bytes)
        return [full, self._timed(0 * ones, 0 * ones)]

    def decode_extras(self, decodes: Floats, each: int) -> Parts:
        # The form's s leaves out the token being decoded, which a context includes.
        return [("attention", self._timed(decodes * (-each * self.pair_flops), 0 * decodes))]

    def _timed(self, flops: Floats, moved: Floats) -> Phase:
        seconds = np.maximum(flops / self.flops_per_s, moved / self.bytes_per_s)
        return Phase(flops, moved, seconds, flops * self.bf16_share)


def _kv_width(attention: AnyAttention) -> float:
    """Half of what a layer caches for a token."""
    if isinstance(attention, Attention):
        return attention.kv_heads * (attention.head_dim + attention.value_dim) / 2
    if isinstance(attention, LatentAttention):
        return (attention.kv_rank + attention.rope_dim) / 2
    return attention.head_dim / 2
