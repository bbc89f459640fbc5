"""A step's operators, counted from the model's real shapes and timed on the busiest rank."""

import math

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost import collectives
from kvreplay.cost.attention import AttentionCosts
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.model import Experts, Recurrent
from kvreplay.cost.dtypes import weight_bytes
from kvreplay.cost.profile import Profile
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.timing import ACTIVATION_BYTES, KernelTimes
from kvreplay.cost.weights import Matrix, expert_parameters, layer_matrices, lm_head
from kvreplay.cost.work import Phase, seconds_only


def experts_touched(experts: Experts, tokens: Floats) -> Floats:
    """The distinct experts of a layer that so many tokens are expected to pick."""
    missed_by_one = 1 - experts.active / experts.count
    missed: Floats = np.power(missed_by_one, np.minimum(tokens, all_touched(experts)))
    return experts.count * (1 - missed)


def all_touched(experts: Experts) -> int:
    """The tokens that leave an expert idle with a chance below a float's precision."""
    return math.ceil(40 * experts.count / experts.active)


def busiest_ranks_experts(experts: Experts, touched: Floats, ep: int) -> Floats:
    """The expected greatest of `ep` counts of touched experts, each about normal."""
    mean = touched / ep
    variance = mean * (1 - touched / experts.count) * (1 - 1 / ep)
    # The greatest of n normal values tends to sqrt(2 ln n) deviations above the mean, but slowly:
    # it is 0.70 of that at n = 8 and 0.85 at n = 256. The larger share errs towards a slower step.
    spread: Floats = 0.85 * np.sqrt(2 * math.log(ep) * variance)
    return np.minimum(mean + spread, math.ceil(experts.count / ep))


class OperatorSteps(AttentionCosts):
    """The `Steps` of every cost but the simple one. Without a profile, it is the roofline."""

    def __init__(self, sharding: Sharding, gpu: Gpu, profile: Profile | None) -> None:
        super().__init__(sharding, KernelTimes(gpu, profile))
        experts = self.model.experts
        self.steady_tokens = sharding.cp * (all_touched(experts) if experts else 1)

    def own_tokens(self, tokens: Floats, busiest: Floats, decoding: bool) -> dict[str, Phase]:
        sharding, model, engine = self.sharding, self.model, self.timing.engine
        group, rows = self._of_group(tokens, decoding), self._of_group(busiest, decoding)
        parts = {m.name: self._gemm(m, tokens, group, rows) for m in layer_matrices(model)}
        if model.recurrent:
            parts["linear attention"] = self._recurrence(model.recurrent, tokens, rows)
        if sharding.tp > 1:
            parts |= self._collectives(rows)
        if self.timing.profile:
            norm_bytes = model.layers * engine.norm_passes * model.hidden_size * ACTIVATION_BYTES
            small_s = rows * self.timing.memory_s(norm_bytes) + model.layers * engine.layer_s
            parts["norms and small kernels"] = seconds_only(small_s)
            if not decoding:
                parts[self.names[0]] = seconds_only(self.prefill_overhead_s(rows))
        return parts

    def pooled_tokens(self, tokens: Floats, decoding: bool) -> dict[str, Phase]:
        parts, engine = {}, self.timing.engine
        if experts := self.model.experts:
            parts["routed experts"] = self._experts(
                experts, tokens, self._of_group(tokens, decoding)
            )
        if self.timing.profile:
            parts["scheduling"] = seconds_only(np.full_like(tokens, engine.step_s))
        return parts

    def sampled(self, sequences: Floats, each: int) -> dict[str, Phase]:
        tokens, busiest = sequences * each, self.sharding.busiest(sequences)
        parts = {"LM head": self._gemm(lm_head(self.model), tokens, tokens, busiest * each)}
        if recurrent := self.model.recurrent:
            moved = 2 * recurrent.state_bytes  # read and written back
            parts["recurrent state"] = Phase(
                np.zeros_like(sequences),
                sequences * (moved * self.sharding.cp),
                busiest * self.kv_seconds(moved / self.sharding.attention_tp),
            )
        if self.timing.profile:
            parts["sampling"] = seconds_only(busiest * self.timing.engine.sequence_s)
        return parts

    def _of_group(self, tokens: Floats, decoding: bool) -> Floats:
        """Context-parallel groups split a prefill's tokens, and all repeat a decode's."""
        cp = self.sharding.cp
        return tokens if decoding or cp == 1 else np.maximum(tokens / cp, 1)

    def _gemm(self, matrix: Matrix, tokens: Floats, group: Floats, rows: Floats) -> Phase:
        sharding = self.sharding
        residual = matrix.layers * matrix.residual_passes * self.model.hidden_size
        token_bytes, weights = residual * ACTIVATION_BYTES, sharding.rank_bytes(matrix)
        return Phase(
            tokens * (2 * matrix.parameters),
            sharding.gpus * weights + group * (token_bytes * sharding.attention_tp * sharding.cp),
            self.timing.gemm_s(
                sharding.dtype_of(matrix),
                matrix.layers,
                rows,
                *sharding.rank_shape(matrix),
                least_bytes=weights + rows * token_bytes,
            ),
        )

    def _experts(self, experts: Experts, tokens: Floats, group: Floats) -> Phase:
        sharding, engine, hidden = self.sharding, self.timing.engine, self.model.hidden_size
        parameters, dtype = expert_parameters(self.model), sharding.expert_dtype
        token_flops = 2 * experts.active * parameters
        token_bytes = experts.layers * 2 * hidden * ACTIVATION_BYTES
        group_bytes = experts_touched(experts, group) * (parameters * weight_bytes(dtype))
        group_bytes += group * (token_bytes * sharding.attention_tp)
        seconds = np.maximum(
            group * self.timing.compute_s(token_flops / sharding.tp, dtype),
            group_bytes * self.timing.memory_s(1 / sharding.tp),
        )
        if self.timing.profile:
            # Real tokens favour some experts: fewer are read, and the ranks' loads differ.
            touched = experts_touched(experts, group**engine.routing_exponent)
            skew = min(sharding.ep, 1 + engine.expert_skew * math.log2(sharding.ep))
            likely_s = self.timing.experts_s(
                dtype,
                experts.layers,
                rows=group * (experts.active * skew / sharding.ep),
                touched=busiest_ranks_experts(experts, touched, sharding.ep),
                hidden=hidden,
                width=experts.width * sharding.ep / sharding.tp,
            )
            seconds = np.maximum(seconds, likely_s)
        return Phase(tokens * token_flops, group_bytes * sharding.cp, seconds)

    def _recurrence(self, recurrent: Recurrent, tokens: Floats, rows: Floats) -> Phase:
        # The delta rule reads the state by the key, updates it, and reads it by the query.
        delta_rule = 3 * 2 * recurrent.state_values
        convolution = 2 * recurrent.conv_width * recurrent.conv_channels
        token_flops = recurrent.layers * (delta_rule + convolution)
        # No such kernel was timed, so it is taken to do as well as attention does.
        kernel, ranks = self.timing.kernel("prefill_attention"), self.sharding.attention_tp
        channels = recurrent.layers * 2 * recurrent.conv_channels
        token_s = self.timing.compute_s(token_flops / ranks) / kernel.compute
        token_s += kernel.activation_passes * self.timing.memory_s(
            channels * ACTIVATION_BYTES / ranks
        )
        seconds = rows * token_s + recurrent.layers * 2 * kernel.latency_s
        return Phase(tokens * token_flops, np.zeros_like(tokens), seconds)

    def _collectives(self, rows: Floats) -> dict[str, Phase]:
        sharding, model, gpu, tp = self.sharding, self.model, self.timing.gpu, self.sharding.tp
        kernel = self.timing.kernel(collectives.kernel_name(not sharding.attention_dp, tp))
        token_bytes = model.hidden_size * ACTIVATION_BYTES
        if not (sharding.attention_dp and model.experts):
            one_s = collectives.all_reduce_seconds(gpu, kernel, tp, rows * token_bytes)
            return {"all-reduce": seconds_only(2 * model.layers * one_s)}
        # A token goes once to each rank that holds a part of any of its experts, and comes back.
        expert_groups = sharding.ep * (1 - (1 - 1 / sharding.ep) ** model.experts.active)
        destinations = expert_groups * tp / sharding.ep
        one_s = collectives.exchange_seconds(gpu, kernel, tp, rows * (destinations * token_bytes))
        return {"all-to-all": seconds_only(2 * model.moe_layers * one_s)}
