"""A step's operators, counted from the model's real shapes and timed on the busiest rank."""

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.attention import AttentionCosts
from kvreplay.cost.catalogue.layers import DeltaNet, Kda, Recurrent
from kvreplay.cost.collectives import kernel_name
from kvreplay.cost.experts import ExpertCosts, all_touched
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.timing import ACTIVATION_BYTES, KernelTimes
from kvreplay.cost.weights import SHARED_EXPERTS, Matrix, layer_matrices, lm_head
from kvreplay.cost.work import Parts, Phase, bytes_only, seconds_only, total_of

# A scan runs along its sequence, one head to a block of threads, so fewer than this state's 16
# heads take as long.
_LEAST_SCANNED_VALUES = 16 * 128 * 128
# The share of a perfect overlap that a decode achieves, from SGLang's published step on 72 H100s.
_DECODE_OVERLAP = 0.54


class OperatorSteps(AttentionCosts):
    """The `Steps` of every cost but the simple one. Without a profile, it is the roofline."""

    def __init__(self, sharding: Sharding, timing: KernelTimes, overlaps: bool) -> None:
        """`overlaps` says whether data-parallel ranks may compute while they exchange tokens."""
        super().__init__(sharding, timing)
        kinds = self.model.experts
        self.experts = [ExpertCosts(e, layers, sharding, timing) for e, layers in kinds.items()]
        self.overlaps = overlaps
        self.runs_in_halves = overlaps and sharding.is_wide
        self.steady_tokens = sharding.cp * max(map(all_touched, kinds), default=1)

    def own_tokens(self, tokens: Floats, busiest: Floats, decoding: bool) -> Parts:
        model, engine = self.model, self.timing.engine
        group, rows = self._of_group(tokens, decoding), self._of_group(busiest, decoding)
        parts = self._gemms(tokens, group, rows)
        parts += [
            self._recurrence(kind, n, tokens, rows, decoding) for kind, n in model.recurrent.items()
        ]
        parts += [self._mixing(*each, group, rows) for each in model.hyper_connections.items()]
        if self.sharding.tp > 1:
            parts.append(self._collective(rows, parts, decoding))
        if self.sharding.pp > 1:
            parts.append(("pipeline sends", seconds_only(self._sends_s(rows))))
        if self.timing.profile:
            norm_bytes = model.depth * engine.norm_passes * model.hidden_size * ACTIVATION_BYTES
            small_s = rows * self.timing.memory_s(norm_bytes) + model.depth * engine.layer_s
            parts.append(("norms and small kernels", seconds_only(small_s)))
            if not decoding:
                parts += self.prefill_overhead(rows)
        return parts

    def pooled_tokens(self, tokens: Floats, decoding: bool) -> Parts:
        parts = self._routed(tokens, self._of_group(tokens, decoding))
        if self.timing.profile:
            step_s = np.full_like(tokens, self.timing.engine.step_s)
            parts.append(("scheduling", seconds_only(step_s)))
        return parts

    def overlapped_s(self, busiest: Floats, decoding: bool) -> Floats:
        if not self.runs_in_halves:
            return np.zeros_like(busiest)
        return self._exchange_s(busiest, decoding)

    def sampled(self, sequences: Floats, each: int) -> Parts:
        sharding, tokens = self.sharding, sequences * each
        busiest = sharding.busiest(sequences)
        parts = [("LM head", self._gemm(lm_head(self.model), tokens, tokens, busiest * each))]
        if moved := 2 * self.model.state_bytes:  # read and written back
            state_s = self.timing.memory_s(moved / sharding.attention_tp)
            seconds = busiest * (state_s / self.timing.kernel("state_update").bandwidth)
            state = bytes_only(sequences * (moved * sharding.cp), seconds)
            parts.append(("recurrent state", state))
        if self.timing.profile:
            parts.append(("sampling", seconds_only(busiest * self.timing.engine.sequence_s)))
        return parts

    def _of_group(self, tokens: Floats, decoding: bool) -> Floats:
        """Context-parallel groups split a prefill's tokens, and all repeat a decode's."""
        cp = self.sharding.cp
        return tokens if decoding or cp == 1 else np.maximum(tokens / cp, 1)

    def _gemms(self, tokens: Floats, group: Floats, rows: Floats) -> Parts:
        return [(m.name, self._gemm(m, tokens, group, rows)) for m in layer_matrices(self.model)]

    def _routed(self, tokens: Floats, group: Floats) -> Parts:
        return [("routed experts", each.compute(tokens, group)) for each in self.experts]

    def _gemm(self, matrix: Matrix, tokens: Floats, group: Floats, rows: Floats) -> Phase:
        sharding, flops = self.sharding, tokens * (2 * matrix.parameters)
        residual = matrix.layers * matrix.residual_passes * self.model.hidden_size
        token_bytes, weights = residual * ACTIVATION_BYTES, sharding.rank_bytes(matrix)
        activation_bytes = group * (token_bytes * sharding.attention_tp * sharding.cp)
        moved = sharding.stage_gpus * weights + activation_bytes
        shape, least_bytes = sharding.rank_shape(matrix), weights + rows * token_bytes
        seconds = self.timing.gemm_s(matrix.dtype, matrix.layers, rows, *shape, least_bytes)
        return Phase(flops, moved, seconds, flops * self.timing.bf16_share(matrix.dtype))

    def _recurrence(
        self, kind: Recurrent, layers: int, tokens: Floats, rows: Floats, decoding: bool
    ) -> tuple[str, Phase]:
        # A token updates the state and reads it by query. The delta rule also reads it by key.
        has_delta_rule = isinstance(kind, DeltaNet | Kda)
        name, products = ("linear attention", 3) if has_delta_rule else ("Mamba", 2)
        convolution = 2 * kind.conv_width * kind.conv_channels
        token_flops = layers * (products * 2 * kind.state_values + convolution)
        # Mamba's scan has no timings, and is taken to do as well as Gated DeltaNet's.
        scan = self.timing.kernel("kda_scan" if isinstance(kind, Kda) else "delta_scan")
        kernel = self.timing.kernel("state_update") if decoding else scan
        ranks = self.sharding.attention_tp
        share = 1 / ranks
        if self.timing.profile and not decoding:
            share = max(share, _LEAST_SCANNED_VALUES / kind.state_values)
        token_bytes = layers * 2 * kind.conv_channels * ACTIVATION_BYTES
        token_s = self.timing.compute_s(token_flops * share) / kernel.compute
        token_s += kernel.activation_passes * self.timing.memory_s(token_bytes / ranks)
        flops, seconds = tokens * token_flops, rows * token_s + layers * kernel.latency_s
        return name, Phase(flops, np.zeros_like(tokens), seconds, flops)

    def _mixing(self, streams: int, calls: int, group: Floats, rows: Floats) -> tuple[str, Phase]:
        """Every rank reads the residual streams and writes them back, around each block."""
        kernel, sharding = self.timing.kernel("hyper_connections"), self.sharding
        moved = calls * 2 * streams * self.model.hidden_size * ACTIVATION_BYTES
        seconds = calls * kernel.latency_s + rows * (self.timing.memory_s(moved) / kernel.bandwidth)
        ranks = sharding.attention_tp * sharding.cp
        return "hyper-connections", bytes_only(group * (moved * ranks), seconds)

    def _collective(self, rows: Floats, beside: Parts, decoding: bool) -> tuple[str, Phase]:
        sharding, model = self.sharding, self.model
        if not sharding.attention_dp:
            links = self.timing.links(kernel_name(reduces=True, ranks=sharding.tp))
            one_s = links.all_reduce_s(sharding.tp, rows * (model.hidden_size * ACTIVATION_BYTES))
            return "all-reduce", seconds_only(2 * model.depth * one_s)
        seconds = self._exchange_s(rows, decoding)
        if self.overlaps:  # in vLLM 0.35.0 and SGLang 1.0.1, at any EP
            shared = [part for part in beside if part[0].startswith(SHARED_EXPERTS)]
            seconds = np.maximum(0, seconds - total_of(shared, rows).seconds)
        if self.runs_in_halves:
            hidden = _DECODE_OVERLAP if decoding and self.timing.profile else 1.0
            seconds = seconds - hidden * np.maximum(0, seconds - self._halving_s(rows))
        return "all-to-all", seconds_only(seconds)

    def _sends_s(self, rows: Floats) -> Floats:
        """Each rank sends its part of the hidden state and the residual to the next stage."""
        sharding, links = self.sharding, self.timing.links(kernel_name(reduces=False, ranks=2))
        row_bytes = 2 * self.model.hidden_size * ACTIVATION_BYTES / sharding.tp
        return (sharding.pp - 1) * (links.latency_s + rows * links.ring_s(row_bytes, sharding.gpus))

    def _exchange_s(self, rows: Floats, decoding: bool) -> Floats:
        return sum((each.exchange_s(rows, decoding) for each in self.experts), np.zeros_like(rows))

    def _halving_s(self, rows: Floats) -> Floats:
        """What it adds to run a batch in halves, so that one computes while the other is sent."""

        def seconds(rows: Floats) -> Floats:
            tokens = rows * self.sharding.tp
            parts = self._gemms(tokens, tokens, rows) + self._routed(tokens, tokens)
            return total_of(parts, rows).seconds

        if self.timing.profile is None:
            return np.zeros_like(rows)
        return np.maximum(0, 2 * seconds(np.maximum(rows / 2, 1)) - seconds(rows))
