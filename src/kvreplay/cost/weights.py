"""A model's weight matrices: the one list behind parameter counts, memory and GEMM costs."""

from collections import Counter
from functools import lru_cache
from typing import Literal, NamedTuple

from kvreplay.cost.catalogue.layers import (
    AnyAttention,
    Attention,
    CompressedAttention,
    DeltaNet,
    Dense,
    Experts,
    FeedForward,
    Kda,
    LatentAttention,
    Mamba,
    Mamba2,
    Mixer,
)
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.dtypes import Dtype

SHARED_EXPERTS = "shared experts"


class Matrix(NamedTuple):
    """One GEMM's weights in each of `layers` layers. Routed experts are counted apart."""

    name: str
    inputs: int
    outputs: int
    # What tensor parallelism divides among the ranks.
    split: Literal["inputs", "outputs", "nothing"]
    dtype: Dtype = "bf16"
    # Hidden-size vectors moved a token: a block reads the residual stream, and writes it once.
    residual_passes: int = 0
    # Of `outputs`, those that belong to KV heads, which cannot be split finer than one a rank.
    kv_outputs: int = 0
    kv_heads: int = 1
    layers: int = 1

    @property
    def parameters(self) -> int:
        return self.layers * self.inputs * self.outputs


@lru_cache(maxsize=64)
def layer_matrices(model: Model) -> tuple[Matrix, ...]:
    """What every token is multiplied by."""
    hidden, layers = model.hidden_size, Counter[Matrix]()
    parts = [(_mixer(kind, hidden), n) for kind, n in model.mixers.items()]
    parts += [(_feed_forward(kind, hidden), n) for kind, n in model.feed_forwards.items()]
    parts += [
        ([Matrix("other projections", kind.inputs, kind.outputs, "nothing")], n)
        for kind, n in model.projections.items()
    ]
    for matrices, count in parts:
        for matrix in matrices:
            layers[matrix] += count
    return tuple(matrix._replace(layers=n) for matrix, n in layers.items() if matrix.parameters)


def lm_head(model: Model) -> Matrix:
    return Matrix("LM head", model.hidden_size, model.vocab_size, "outputs", model.head_dtype)


def expert_inputs(model: Model, experts: Experts) -> int:
    """The size of what a routed expert takes and gives."""
    return experts.latent or model.hidden_size


def expert_parameters(model: Model, experts: Experts) -> int:
    """Of one routed expert in one layer."""
    return (3 if experts.gated else 2) * expert_inputs(model, experts) * experts.width


def embedding_parameters(model: Model) -> int:
    return 0 if model.tied_embeddings else model.hidden_size * model.vocab_size


def total_parameters(model: Model) -> int:
    """Without norms and biases, which are under 0.1%, and without MTP layers."""
    routed = (n * e.count * expert_parameters(model, e) for e, n in model.experts.items())
    return _unrouted_parameters(model) + sum(routed) + model.lookup_parameters


def active_parameters(model: Model) -> int:
    routed = (n * e.active * expert_parameters(model, e) for e, n in model.experts.items())
    return _unrouted_parameters(model) + sum(routed)


def _unrouted_parameters(model: Model) -> int:
    matrices = sum(matrix.parameters for matrix in [*layer_matrices(model), lm_head(model)])
    return matrices + embedding_parameters(model)


def _feed_forward(part: FeedForward, hidden: int) -> list[Matrix]:
    def block(name: str, width: int, dtype: Dtype, passes: int) -> list[Matrix]:
        return [
            Matrix(
                f"{name} up", hidden, (2 if part.gated else 1) * width, "outputs", dtype, passes
            ),
            Matrix(f"{name} down", width, hidden, "inputs", dtype, passes),
        ]

    if isinstance(part, Dense):
        return block("dense FFN", part.width, part.dtype, 1)
    shared = part.shared_dtype or part.dtype
    return [
        Matrix("router", hidden, part.count, "nothing"),
        *block(SHARED_EXPERTS, part.shared_width, shared, 0),
        Matrix("experts' latent down", hidden, part.latent, "nothing", shared),
        Matrix("experts' latent up", part.latent, hidden, "nothing", shared),
    ]


def _mixer(mixer: Mixer, hidden: int) -> list[Matrix]:
    if isinstance(mixer, Attention):
        return _attention(mixer, hidden)
    if isinstance(mixer, LatentAttention):
        return _latent_attention(mixer, hidden)
    if isinstance(mixer, CompressedAttention):
        return _compressed_attention(mixer, hidden)
    return _recurrent(mixer, hidden)


def _attention(mixer: Attention, hidden: int) -> list[Matrix]:
    kv_dim = mixer.head_dim + (0 if mixer.keys_are_values else mixer.value_dim)
    kv = 0 if mixer.reuses_kv else mixer.kv_heads * kv_dim
    outputs = mixer.heads * mixer.head_dim + gate_outputs(mixer) + kv
    return [
        Matrix("QKV projection", hidden, outputs, "outputs", mixer.dtype, 1, kv, mixer.kv_heads),
        *_indexer(mixer, hidden, hidden),
        _output("output projection", mixer, mixer.heads * mixer.value_dim, hidden),
    ]


def _latent_attention(mixer: LatentAttention, hidden: int) -> list[Matrix]:
    dtype, query_inputs = mixer.dtype, mixer.query_rank or hidden
    compressed = mixer.query_rank + mixer.kv_rank + mixer.rope_dim
    expanded = mixer.heads * (mixer.head_dim - mixer.rope_dim + mixer.value_dim)
    return [
        Matrix("latent down", hidden, compressed, "nothing", dtype, 1),
        Matrix("query up", query_inputs, mixer.heads * mixer.head_dim, "outputs", dtype),
        Matrix("KV up", mixer.kv_rank, expanded, "outputs", dtype),
        Matrix("output gate", hidden, gate_outputs(mixer), "outputs", dtype),
        *_indexer(mixer, query_inputs, hidden),
        _output("output projection", mixer, mixer.heads * mixer.value_dim, hidden),
    ]


def _compressed_attention(mixer: CompressedAttention, hidden: int) -> list[Matrix]:
    dtype, values = mixer.dtype, mixer.heads * mixer.head_dim
    grouped = mixer.output_groups * mixer.output_rank
    pooled = (4 if mixer.overlaps else 2) if mixer.ratio else 0  # vectors: values and their weights
    return [
        Matrix("latent down", hidden, mixer.query_rank + mixer.head_dim, "nothing", dtype, 1),
        Matrix("query up", mixer.query_rank, values, "outputs", dtype),
        Matrix("compressor", hidden, pooled * mixer.head_dim, "nothing"),
        *_indexer(mixer, mixer.query_rank, hidden, pooled),
        Matrix("output groups", values // mixer.output_groups, grouped, "outputs", dtype),
        _output("output projection", mixer, grouped, hidden),
    ]


def _indexer(mixer: AnyAttention, query_inputs: int, hidden: int, vectors: int = 1) -> list[Matrix]:
    indexer = mixer.indexer
    if indexer is None or indexer.reuses_choice:
        return []
    queries = indexer.heads * indexer.head_dim
    keys = vectors * indexer.head_dim + (indexer.heads if indexer.weighs_heads else 0)
    return [
        Matrix("indexer queries", query_inputs, queries, "nothing", mixer.dtype),
        Matrix("indexer keys", hidden, keys, "nothing", mixer.dtype),
    ]


def _recurrent(mixer: DeltaNet | Kda | Mamba | Mamba2, hidden: int) -> list[Matrix]:
    """Besides the convolution's inputs, each projects an output gate, and its decays and rates."""
    dtype, inner = mixer.dtype, []
    if isinstance(mixer, DeltaNet):
        name, values = "linear attention", mixer.value_heads * mixer.value_dim
        gates = values + 2 * mixer.value_heads
    elif isinstance(mixer, Kda):
        name, values = "linear attention", mixer.heads * mixer.head_dim
        gates = (values if mixer.full_rank_gate else mixer.head_dim) + mixer.head_dim + mixer.heads
        low_rank = Matrix(f"{name} gates", mixer.head_dim, values, "outputs", dtype)
        inner = [low_rank] * (1 if mixer.full_rank_gate else 2)
    elif isinstance(mixer, Mamba2):
        name, values = "Mamba", mixer.heads * mixer.head_dim
        gates = values + mixer.heads
    else:
        name, values, gates = "Mamba", mixer.width, mixer.width
        inner = [
            Matrix(
                f"{name} gates", values, mixer.step_rank + 2 * mixer.state_size, "inputs", dtype
            ),
            Matrix(f"{name} gates", mixer.step_rank, values, "outputs", dtype),
        ]
    return [
        Matrix(f"{name} in", hidden, mixer.conv_channels + gates, "outputs", dtype, 1),
        *inner,
        _output(f"{name} out", mixer, values, hidden),
    ]


def gate_outputs(mixer: Attention | LatentAttention) -> int:
    return mixer.heads * {"none": 0, "head": 1, "value": mixer.value_dim}[mixer.gate]


def _output(name: str, mixer: Mixer, values: int, hidden: int) -> Matrix:
    return Matrix(name, values, hidden, "inputs", mixer.dtype, 1)
