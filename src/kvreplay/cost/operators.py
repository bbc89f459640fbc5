"""A step's operators, counted from the model's real shapes and timed on the busiest rank."""

import math

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost import collectives
from kvreplay.cost.attention import AttentionShape, attention_shapes
from kvreplay.cost.dtypes import Dtype, weight_bytes
from kvreplay.cost.gpu import Gpu
from kvreplay.cost.model import Experts
from kvreplay.cost.profile import Kernel, Profile
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.table import AttentionTerms
from kvreplay.cost.weights import Matrix, expert_parameters, layer_matrices, lm_head
from kvreplay.cost.work import Phase, PrefillAttention, seconds_only

ACTIVATION_BYTES = 2
PARTIAL_BYTES = 4  # a rank's share of an attention output is merged in FP32


def experts_touched(experts: Experts, tokens: Floats) -> Floats:
    """The distinct experts of a layer that so many tokens are expected to pick."""
    missed_by_one = 1 - experts.active / experts.count
    missed: Floats = np.power(missed_by_one, np.minimum(tokens, all_touched(experts)))
    return experts.count * (1 - missed)


def all_touched(experts: Experts) -> int:
    """The tokens that leave an expert idle with a chance below a float's precision."""
    return math.ceil(40 * experts.count / experts.active)


class OperatorSteps:
    """The `Steps` of the calibrated and roofline costs."""

    def __init__(self, sharding: Sharding, gpu: Gpu, profile: Profile) -> None:
        self.sharding, self.gpu, self.profile = sharding, gpu, profile
        self.model = model = sharding.model
        self.full, self.local = attention_shapes(sharding)
        self.names = self.full.name, self.local.name
        self.window = model.window.tokens if model.window else 0
        self.window = model.indexer.top_k if model.indexer else self.window
        self.chunked = bool(model.window and model.window.chunked)
        self.steady_tokens = sharding.cp * (all_touched(model.experts) if model.experts else 1)

    def tokens(self, tokens: Floats, decoding: bool) -> dict[str, Phase]:
        sharding, model = self.sharding, self.model
        # Context-parallel groups split a prefill's tokens, and all repeat a decode's.
        group = tokens if decoding else np.maximum(tokens / sharding.cp, 1)
        parts = {m.name: self._gemm(m, tokens, group) for m in layer_matrices(model)}
        if model.recurrent:
            parts["linear attention"] = self._recurrence(tokens, group)
        if model.experts:
            parts["routed experts"] = self._experts(model.experts, tokens, group)
        if sharding.tp > 1:
            parts |= self._collectives(group)
        overhead_s = model.layers * self.profile.layer_s
        overhead_s += model.moe_layers * self.profile.moe_layer_s
        if overhead_s:
            parts["layer overheads"] = seconds_only(np.full_like(tokens, overhead_s))
        return parts

    def sampled(self, sequences: Floats, each: int) -> dict[str, Phase]:
        tokens = sequences * each
        parts = {"LM head": self._gemm(lm_head(self.model), tokens, tokens)}
        if recurrent := self.model.recurrent:
            moved = 2 * recurrent.state_bytes  # read and written back
            rank_bytes = self._busiest(sequences) * moved / self.sharding.attention_tp
            parts["recurrent state"] = Phase(
                np.zeros_like(sequences),
                sequences * (moved * self.sharding.cp),
                rank_bytes / (self.gpu.memory_bytes_per_s * self.profile.attention.memory),
            )
        if self.profile.sequence_s:
            parts["sampling"] = seconds_only(self._busiest(sequences) * self.profile.sequence_s)
        return parts

    def prefill_attention(self) -> tuple[PrefillAttention, PrefillAttention]:
        return self._prefill_attention(self.full), self._prefill_attention(self.local)

    def decode_attention(self, decodes: Floats, each: int) -> tuple[Phase, Phase]:
        return (
            self._decode_attention(self.full, decodes, each),
            self._decode_attention(self.local, decodes, each),
        )

    def decode_extras(self, decodes: Floats, each: int) -> dict[str, Phase]:
        sharding, model, tokens = self.sharding, self.model, decodes * each
        token_bytes = self.full.token_bytes + self.local.token_bytes
        rank_bytes = self._busiest(decodes) * (each * token_bytes / sharding.kv_ranks / sharding.cp)
        parts = {
            "KV write": Phase(
                np.zeros_like(tokens),
                tokens * (token_bytes * sharding.kv_copies),
                rank_bytes / (self.gpu.memory_bytes_per_s * self.profile.attention.memory),
            )
        }
        if sharding.cp > 1:
            # A rank merges its own splits of the KV, then the ranks merge what each has found.
            width = model.latent.kv_rank if model.latent else model.value_dim
            partial_bytes = model.heads / sharding.tp * (width + 1) * PARTIAL_BYTES
            link = collectives.slowest_link_bytes_per_s(self.gpu, sharding.gpus)
            kernel = self.profile.collective
            send_s = tokens * ((sharding.cp - 1) * partial_bytes / (link * kernel.memory))
            merge_s = send_s + kernel.latency_s * math.log2(sharding.cp)
            parts["context merge"] = seconds_only(model.attention_layers * merge_s)
        return parts

    def _busiest(self, count: Floats) -> Floats:
        """The share of the data-parallel attention rank that has the most."""
        ranks = self.sharding.attention_ranks
        return count if ranks == 1 else np.ceil(count / ranks)

    def _seconds(
        self, kernel: Kernel, dtype: Dtype, calls: int, flops: Floats, moved: Floats
    ) -> Floats:
        compute_s = flops / (self.gpu.peak_flops_per_s(dtype) * kernel.compute)
        memory_s = moved / (self.gpu.memory_bytes_per_s * kernel.memory)
        return calls * kernel.latency_s + np.maximum(compute_s, memory_s)

    def _gemm(self, matrix: Matrix, tokens: Floats, group: Floats) -> Phase:
        sharding = self.sharding
        inputs, outputs = sharding.rank_shape(matrix)
        residual = matrix.layers * matrix.residual_passes * self.model.hidden_size
        token_bytes, weights = residual * ACTIVATION_BYTES, sharding.rank_bytes(matrix)
        rows = self._busiest(group)
        rank_flops = rows * (2 * matrix.layers * inputs * outputs)
        rank_bytes = weights + rows * token_bytes
        dtype = sharding.dtype_of(matrix)
        return Phase(
            tokens * (2 * matrix.parameters),
            sharding.gpus * weights + group * (token_bytes * sharding.attention_tp * sharding.cp),
            self._seconds(self.profile.gemm, dtype, matrix.layers, rank_flops, rank_bytes),
        )

    def _experts(self, experts: Experts, tokens: Floats, group: Floats) -> Phase:
        sharding, parameters = self.sharding, expert_parameters(self.model)
        token_flops = 2 * experts.active * parameters
        token_bytes = experts.layers * 2 * self.model.hidden_size * ACTIVATION_BYTES
        one_expert_bytes = parameters * weight_bytes(sharding.expert_dtype)
        group_bytes = experts_touched(experts, group) * one_expert_bytes
        group_bytes += group * (token_bytes * sharding.attention_tp)
        seconds = self._seconds(
            self.profile.gemm,
            sharding.expert_dtype,
            experts.layers,
            group * (token_flops / sharding.tp),
            group_bytes / sharding.tp,
        )
        return Phase(tokens * token_flops, group_bytes * sharding.cp, seconds)

    def _recurrence(self, tokens: Floats, group: Floats) -> Phase:
        recurrent = self.model.recurrent
        assert recurrent is not None
        # The delta rule reads the state by the key, updates it, and reads it by the query.
        delta_rule = 3 * 2 * recurrent.state_values
        convolution = 2 * recurrent.conv_width * recurrent.conv_channels
        token_flops = recurrent.layers * (delta_rule + convolution)
        rank_flops = self._busiest(group) * (token_flops / self.sharding.attention_tp)
        seconds = rank_flops / (self.gpu.bf16_flops_per_s * self.profile.attention.compute)
        return Phase(tokens * token_flops, np.zeros_like(tokens), seconds)

    def _collectives(self, group: Floats) -> dict[str, Phase]:
        sharding, model, kernel = self.sharding, self.model, self.profile.collective
        token_bytes = model.hidden_size * ACTIVATION_BYTES
        if not (sharding.attention_dp and model.experts):
            one_s = collectives.all_reduce_seconds(
                self.gpu, kernel, sharding.tp, group * token_bytes
            )
            return {"all-reduce": seconds_only(2 * model.layers * one_s)}
        # A token goes once to each rank that holds a part of any of its experts, and comes back.
        expert_groups = sharding.ep * (1 - (1 - 1 / sharding.ep) ** model.experts.active)
        destinations = expert_groups * sharding.tp / sharding.ep
        addressed = self._busiest(group) * (destinations * token_bytes)
        one_s = collectives.exchange_seconds(self.gpu, kernel, sharding.tp, addressed)
        return {"all-to-all": seconds_only(2 * model.moe_layers * one_s)}

    def _prefill_attention(self, shape: AttentionShape) -> PrefillAttention:
        sharding, gpu, kernel, cp = (
            self.sharding,
            self.gpu,
            self.profile.attention,
            self.sharding.cp,
        )
        spread = sharding.attention_ranks
        flops_per_s = gpu.bf16_flops_per_s * kernel.compute * shape.compute_ranks * spread
        rank_bytes = shape.token_bytes / sharding.kv_ranks / spread
        memory_s = rank_bytes / (gpu.memory_bytes_per_s * kernel.memory)
        # Around a ring every rank sees all the KV; sending overlaps with attending.
        link = collectives.slowest_link_bytes_per_s(gpu, sharding.gpus)
        ring_s = rank_bytes * (cp - 1) / cp / (link * self.profile.collective.memory)
        expand_s = shape.expand_flops / flops_per_s / cp
        copied = shape.token_bytes * sharding.kv_copies
        return PrefillAttention(
            AttentionTerms(shape.prefill_pair_flops, shape.expand_flops, -shape.expand_flops),
            AttentionTerms(0.0, copied * cp, copied),
            AttentionTerms(
                shape.prefill_pair_flops / flops_per_s / cp,
                max(memory_s, ring_s) + expand_s,
                memory_s / cp - expand_s,
            ),
        )

    def _decode_attention(self, shape: AttentionShape, decodes: Floats, each: int) -> Phase:
        sharding, gpu, kernel = self.sharding, self.gpu, self.profile.attention
        flops = each * shape.decode_pair_flops
        compute_s = flops / shape.compute_ranks / (gpu.bf16_flops_per_s * kernel.compute)
        memory_s = shape.token_bytes / sharding.kv_ranks / (gpu.memory_bytes_per_s * kernel.memory)
        busiest_share = self._busiest(decodes) / decodes / sharding.cp
        return Phase(
            np.full_like(decodes, flops),
            np.full_like(decodes, shape.token_bytes * sharding.kv_copies),
            busiest_share * max(compute_s, memory_s),
        )
