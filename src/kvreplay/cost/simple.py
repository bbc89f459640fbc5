"""`--cost simple`: the back-of-envelope form that people have in their own scripts.

    FLOPs = L · n · (4D² + 4DK + 4sD + 6kDF)
    bytes = L · w · (2D² + 2DK + 3kDF + 2K(c + n) + 4nD)

for a context of s tokens, c of them cached and n new. A decode step has n = 1 and c = s.
"""

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.dtypes import kv_bytes
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.table import AttentionTerms
from kvreplay.cost.work import NO_ATTENTION, Phase, PrefillAttention


class SimpleSteps:
    """The `Steps` of the simple cost. GPUs share the work perfectly and exchange nothing."""

    names = ("attention", "")
    chunked = False
    causal = False
    steady_tokens = 1

    def __init__(self, sharding: Sharding, gpu: Gpu) -> None:
        model, experts = sharding.model, sharding.model.experts
        # The form has no local layers, but the simulator sizes their memory by the table's window.
        self.window = model.window.tokens if model.window else 0
        layers, hidden, kv_width = model.layers, model.hidden_size, model.kv_values / 2
        ffn_width = experts.active * experts.width if experts else model.ffn_width
        value_bytes = kv_bytes(sharding.expert_dtype)
        weights = layers * (2 * hidden**2 + 2 * hidden * kv_width + 3 * hidden * ffn_width)
        self.token_flops = 2 * weights
        self.pair_flops = layers * 4 * hidden
        self.weight_bytes = value_bytes * weights
        self.token_bytes = layers * value_bytes * 4 * hidden
        self.read_bytes = layers * value_bytes * 2 * kv_width
        self.flops_per_s = sharding.gpus * gpu.peak_flops_per_s(sharding.expert_dtype)
        self.bytes_per_s = sharding.gpus * gpu.memory_bytes_per_s

    def own_tokens(self, tokens: Floats, busiest: Floats, decoding: bool) -> dict[str, Phase]:
        return {}

    def pooled_tokens(self, tokens: Floats, decoding: bool) -> dict[str, Phase]:
        moved = self.weight_bytes + tokens * self.token_bytes
        return {"weights": self._timed(tokens * self.token_flops, moved)}

    def sampled(self, sequences: Floats, each: int) -> dict[str, Phase]:
        return {}

    def prefill_attention(self) -> tuple[PrefillAttention, PrefillAttention]:
        pair_s, read_s = self.pair_flops / self.flops_per_s, self.read_bytes / self.bytes_per_s
        attention = PrefillAttention(
            AttentionTerms(self.pair_flops, 0.0, 0.0),
            AttentionTerms(0.0, self.read_bytes, 0.0),
            AttentionTerms(pair_s, read_s, 0.0),
        )
        return attention, NO_ATTENTION

    def decode_attention(self, decodes: Floats, each: int) -> tuple[Phase, Phase]:
        ones = np.ones_like(decodes)
        full = self._timed(ones * (each * self.pair_flops), ones * self.read_bytes)
        return full, self._timed(0 * ones, 0 * ones)

    def decode_extras(self, decodes: Floats, each: int) -> dict[str, Phase]:
        # The form's s leaves out the token being decoded, which a context includes.
        nothing = np.zeros_like(decodes)
        return {"attention": Phase(decodes * (-each * self.pair_flops), nothing, nothing)}

    def _timed(self, flops: Floats, moved: Floats) -> Phase:
        return Phase(flops, moved, np.maximum(flops / self.flops_per_s, moved / self.bytes_per_s))
