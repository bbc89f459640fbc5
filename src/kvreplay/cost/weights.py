"""A model's weight matrices: the one list behind parameter counts, memory and GEMM costs."""

from typing import Literal, NamedTuple

from kvreplay.cost.catalogue.model import Model


class Matrix(NamedTuple):
    """One GEMM's weights in each of `layers` layers. Routed experts are counted apart."""

    name: str
    layers: int
    inputs: int
    outputs: int
    # What tensor parallelism divides among the ranks.
    split: Literal["inputs", "outputs", "nothing"]
    # Of `outputs`, those that belong to KV heads, which cannot be split finer than one a rank.
    kv_outputs: int = 0
    # Hidden-size vectors moved a token: a block reads the residual stream, and writes it once.
    residual_passes: int = 0
    quantized: bool = True

    @property
    def parameters(self) -> int:
        return self.layers * self.inputs * self.outputs


def layer_matrices(model: Model) -> list[Matrix]:
    """What every token is multiplied by."""
    matrices = [*_attention(model), *_recurrent(model)]
    matrices += _gated_block("dense FFN", model.dense_layers, model.hidden_size, model.ffn_width, 1)
    if experts := model.experts:
        hidden = model.hidden_size
        matrices += [
            Matrix("router", experts.layers, hidden, experts.count, "nothing", quantized=False),
            *_gated_block("shared experts", experts.layers, hidden, experts.shared_width, 0),
        ]
    return [matrix for matrix in matrices if matrix.parameters]


def lm_head(model: Model) -> Matrix:
    return Matrix("LM head", 1, model.hidden_size, model.vocab_size, "outputs", quantized=False)


def expert_parameters(model: Model) -> int:
    """Of one routed expert in every MoE layer: gate, up and down."""
    return model.moe_layers * 3 * model.hidden_size * model.experts.width if model.experts else 0


def embedding_parameters(model: Model) -> int:
    return 0 if model.tied_embeddings else model.hidden_size * model.vocab_size


def total_parameters(model: Model) -> int:
    """Without norms and biases, which are under 0.1%."""
    return _parameters(model, model.experts.count if model.experts else 0)


def active_parameters(model: Model) -> int:
    return _parameters(model, model.experts.active if model.experts else 0)


def _parameters(model: Model, experts: int) -> int:
    matrices = sum(matrix.parameters for matrix in [*layer_matrices(model), lm_head(model)])
    return matrices + embedding_parameters(model) + experts * expert_parameters(model)


def _gated_block(name: str, layers: int, hidden: int, width: int, passes: int) -> list[Matrix]:
    return [
        Matrix(f"{name} up", layers, hidden, 2 * width, "outputs", residual_passes=passes),
        Matrix(f"{name} down", layers, width, hidden, "inputs", residual_passes=passes),
    ]


def _attention(model: Model) -> list[Matrix]:
    layers, hidden = model.attention_layers, model.hidden_size
    queries = model.heads * model.head_dim * (2 if model.gated_attention else 1)
    values = model.heads * model.value_dim
    output = Matrix("output projection", layers, values, hidden, "inputs", residual_passes=1)
    latent, kv = model.latent, model.kv_values
    if latent is None:
        qkv = Matrix("QKV projection", layers, hidden, queries + kv, "outputs", kv, 1)
        return [qkv, output]
    query_inputs = latent.query_rank or hidden
    keys = model.heads * (model.head_dim - latent.rope_dim)
    matrices = [
        Matrix("latent down", layers, hidden, latent.query_rank + kv, "nothing", residual_passes=1),
        Matrix("query up", layers, query_inputs, queries, "outputs"),
        Matrix("KV up", layers, latent.kv_rank, keys + values, "outputs"),
    ]
    if indexer := model.indexer:
        index_queries = indexer.heads * indexer.head_dim
        matrices += [
            Matrix("indexer queries", layers, query_inputs, index_queries, "nothing"),
            Matrix("indexer keys", layers, hidden, indexer.head_dim + indexer.heads, "nothing"),
        ]
    return [*matrices, output]


def _recurrent(model: Model) -> list[Matrix]:
    if (recurrent := model.recurrent) is None:
        return []
    layers, hidden = recurrent.layers, model.hidden_size
    values = recurrent.value_heads * recurrent.value_dim
    gates = values + 2 * recurrent.value_heads  # the output gate, and each head's decay and rate
    outputs = recurrent.conv_channels + gates
    return [
        Matrix("linear attention in", layers, hidden, outputs, "outputs", residual_passes=1),
        Matrix("linear attention out", layers, values, hidden, "inputs", residual_passes=1),
    ]
