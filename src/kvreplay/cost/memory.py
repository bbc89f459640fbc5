"""The HBM that an engine leaves for its KV pool on one GPU.

The engines measure what they set aside, on the GPU. Here it is estimated from the model's shape.
"""

from typing import NamedTuple

from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.layers import Dense, LatentAttention
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.timing import ACTIVATION_BYTES
from kvreplay.cost.weights import expert_inputs
from kvreplay.engines.rules import FreeMemoryRule, MemoryRule, StaticMemoryRule

_MIB = 2**20
_GIB = 2**30

# These five were chosen with the engines' logged pools in view; docs/cost-model.md has the errors.
_CONTEXT_BYTES = 1 * _GIB  # the driver's own, and the CUDA context
_COMMUNICATION_BYTES = 1.5 * _GIB  # NCCL's and the all-reduce's buffers, with several GPUs
_WORKSPACE_BYTES = 0.75 * _GIB  # kernels' code and scratch space
_GRAPH_LAYER_BYTES = 12 * _MIB  # a layer's part of all the CUDA graphs
_LOGIT_BYTES = 18  # in 16 bits, and four FP32 copies while sampling

_HIDDEN_VECTORS = 4  # alive at once: the residual, its norm, and a block's input and output
_LATENT_CHUNK_TOKENS = 65536  # of cached context that vLLM 0.35.0 expands at once

# Logged pools differ from the estimate by up to about `estimated_bytes`, and at most this.
_WORST_MISS_BYTES = 4 * _GIB


class StepSize(NamedTuple):
    """A replica's largest step."""

    tokens: int
    seqs: int
    seqs_were_given: bool


class GpuMemory(NamedTuple):
    """How one GPU's HBM is spent."""

    utilization: float | None  # None where the engine takes a share of what is free instead
    estimated_bytes: float  # what a step is taken to need; for SGLang, what it holds at the start
    room_bytes: float  # for the weights and the pool
    pool_bytes: float  # negative if the engine cannot start

    @property
    def is_tight(self) -> bool:
        """Whether `estimated_bytes` exceeds the pool, or its likely error a quarter of it."""
        miss_bytes = min(self.estimated_bytes, _WORST_MISS_BYTES)
        return self.pool_bytes < max(4 * miss_bytes, self.estimated_bytes)


def gpu_memory(
    rule: MemoryRule, gpu: Gpu, sharding: Sharding, step: StepSize, utilization: float | None
) -> GpuMemory:
    """`utilization` is a share of the HBM, or None for the engine's default."""
    hbm, weights = gpu.memory_bytes, sharding.rank_weight_bytes
    at_start = _CONTEXT_BYTES + (_COMMUNICATION_BYTES if sharding.gpus > 1 else 0)

    if isinstance(rule, StaticMemoryRule):
        # The share is of what was free before the weights loaded. Steps run in the rest.
        share = utilization or _static_share(rule, gpu, sharding, step)
        room = share * (hbm - at_start)
        return GpuMemory(share, at_start, room, room - weights)

    activations = peak_activation_bytes(sharding, step)
    layers = sharding.model.depth * max(sharding.stage_shares)
    running = _WORKSPACE_BYTES + layers * _GRAPH_LAYER_BYTES + activations
    if isinstance(rule, FreeMemoryRule):
        # A share of the HBM that was asked for takes the place of the share of what is free.
        of_hbm, of_free = (utilization, 1.0) if utilization else (1.0, rule.share_of_free)
        room = of_hbm * hbm - at_start - running
        return GpuMemory(utilization, running, room, of_free * (room - weights))

    # What was taken at the start is not charged to the share, but the GPU must still hold it.
    share = utilization or rule.utilization
    margin = max(rule.least_margin_gib * _GIB, rule.margin_of_activations * activations)
    room = min(share * hbm, hbm - at_start - margin) - running
    return GpuMemory(share, running, room, room - weights)


def peak_activation_bytes(sharding: Sharding, step: StepSize) -> float:
    """One rank's peak in its largest step: in a layer, or later, in sampling."""
    model, ranks = sharding.model, sharding.attention_ranks
    tokens = step.tokens / ranks
    sampled = min(step.seqs / ranks, tokens)

    block_values = [0.0]
    for part in model.feed_forwards:
        if isinstance(part, Dense):  # gate, up, and their product
            block_values.append(tokens * 3 * part.width / sharding.attention_tp)
        else:
            # Data-parallel ranks are sent only their own experts' tokens.
            rows = step.tokens * part.active / (sharding.ep if sharding.attention_dp else 1)
            width, inputs = part.width * sharding.ep / sharding.tp, expert_inputs(model, part)
            block_values.append(rows * (max(2 * width, inputs) + max(width, inputs)))
    for kind in model.attention:
        if isinstance(kind, LatentAttention):
            values = (kind.head_dim - kind.rope_dim + kind.value_dim) * kind.heads
            block_values.append(_LATENT_CHUNK_TOKENS * values / sharding.attention_tp)

    hidden_values = tokens * _HIDDEN_VECTORS * model.hidden_size
    layer_bytes = ACTIVATION_BYTES * (hidden_values + max(block_values))
    return max(layer_bytes, sampled * model.vocab_size * _LOGIT_BYTES)


def decode_graph_seqs(rule: StaticMemoryRule, gpu: Gpu, sharding: Sharding, step: StepSize) -> int:
    """SGLang's largest CUDA graph for decodes."""
    if step.seqs_were_given:
        return max(1, step.seqs // sharding.attention_ranks)
    graphs = next(each for each in rule.graphs if gpu.memory_bytes / _GIB >= each.from_gib)
    return graphs.wide_tp_seqs if sharding.gpus >= rule.wide_tp else graphs.seqs


def _static_share(rule: StaticMemoryRule, gpu: Gpu, sharding: Sharding, step: StepSize) -> float:
    """SGLang's default `--mem-fraction-static`."""
    hbm_gib, ranks = gpu.memory_bytes / _GIB, sharding.attention_ranks
    graph_seqs = decode_graph_seqs(rule, gpu, sharding, step)
    reserved_mib = rule.base_mib + rule.gpu_mib * sharding.gpus
    reserved_mib += rule.token_mib * max(step.tokens, rule.least_tokens)
    reserved_mib += rule.graph_seq_mib * graph_seqs
    if sharding.model.has_latent_attention:
        reserved_mib += rule.latent_prefill_graphs_mib
    else:
        reserved_mib += rule.prefill_graphs_mib + rule.prefill_graphs_token_mib * step.tokens
    if ranks > 1:
        is_large = graph_seqs > rule.large_graph_seqs
        seq_mib = rule.large_rank_seq_mib if is_large else rule.rank_seq_mib
        reserved_mib += seq_mib * graph_seqs * ranks
    if hbm_gib > rule.floor_above_gib:
        reserved_mib = max(reserved_mib, rule.floor_mib)

    share = max(0.0, round(1 - reserved_mib * _MIB / gpu.memory_bytes, 3))
    return round(share * rule.amd_scale, 5) if gpu.family == "cdna" else share
