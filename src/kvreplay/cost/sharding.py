"""How a replica's GPUs share a model: what each rank holds, and what is held more than once."""

from dataclasses import dataclass

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.dtypes import Dtype, kv_bytes, scaled_fp8_bytes, weight_bytes
from kvreplay.cost.weights import (
    Matrix,
    embedding_parameters,
    expert_parameters,
    layer_matrices,
    lm_head,
)


@dataclass(frozen=True)
class Sharding:
    """`cp` groups of `tp` GPUs. Each group has all the weights and a share of every context."""

    model: Model
    tp: int
    ep: int
    cp: int
    attention_dp: bool
    dense_dtype: Dtype
    expert_dtype: Dtype
    kv_dtype: Dtype
    scaled_latent: bool = False  # the FP8 latent has scales, and its rotary part stays in 16 bits

    @property
    def gpus(self) -> int:
        return self.tp * self.cp

    @property
    def attention_tp(self) -> int:
        """The ranks that split all but the routed experts."""
        return 1 if self.attention_dp else self.tp

    @property
    def attention_ranks(self) -> int:
        """The ranks that each run their own sequences."""
        return self.tp if self.attention_dp else 1

    @property
    def kv_ranks(self) -> int:
        """The ranks that split a token's KV. A head, or MLA's latent, is never split."""
        return 1 if self.model.latent else min(self.attention_tp, self.model.kv_heads)

    @property
    def kv_copies(self) -> int:
        return self.attention_tp // self.kv_ranks

    @property
    def layer_kv_bytes(self) -> float:
        """One copy of one token in one layer."""
        if self.scaled_latent and (latent := self.model.latent):
            return scaled_fp8_bytes(latent.kv_rank) + latent.rope_dim * kv_bytes("bf16")
        return self.model.kv_values * kv_bytes(self.kv_dtype)

    @property
    def kv_bytes_per_token(self) -> float:
        """One copy of a token in the pool. With only window layers, the pool holds those."""
        model = self.model
        key_bytes = scaled_fp8_bytes(model.indexer.head_dim) if model.indexer else 0
        return (model.full_layers or model.window_layers) * (self.layer_kv_bytes + key_bytes)

    def busiest(self, sequences: Floats) -> Floats:
        """The most that one data-parallel rank has of so many sequences."""
        return sequences if self.attention_ranks == 1 else -(-sequences // self.attention_ranks)

    def dtype_of(self, matrix: Matrix) -> Dtype:
        return self.dense_dtype if matrix.quantized else "bf16"

    def rank_shape(self, matrix: Matrix) -> tuple[float, float]:
        """The inputs and outputs of one rank's part."""
        if matrix.split == "inputs":
            return matrix.inputs / self.attention_tp, matrix.outputs
        if matrix.split == "outputs":
            by_head = (matrix.outputs - matrix.kv_outputs) / self.attention_tp
            return matrix.inputs, by_head + matrix.kv_outputs / self.kv_ranks
        return matrix.inputs, matrix.outputs

    def rank_bytes(self, matrix: Matrix) -> float:
        inputs, outputs = self.rank_shape(matrix)
        return matrix.layers * inputs * outputs * weight_bytes(self.dtype_of(matrix))

    @property
    def rank_weight_bytes(self) -> float:
        model = self.model
        matrices = sum(map(self.rank_bytes, [*layer_matrices(model), lm_head(model)]))
        embedding = embedding_parameters(model) * weight_bytes("bf16") / self.attention_tp
        experts = model.experts.count * expert_parameters(model) if model.experts else 0
        return matrices + embedding + experts * weight_bytes(self.expert_dtype) / self.tp

    def fault(self) -> str | None:
        """Why an engine would refuse to split the model this way, if it would."""
        model, ranks = self.model, self.attention_tp
        if model.experts is None and (self.ep > 1 or self.attention_dp):
            flag = "--attention-dp" if self.attention_dp else "--ep"
            return f"{flag} is for models with experts, and {model.name} has none"
        if model.experts and self.ep > model.experts.count:
            return f"--ep {self.ep} exceeds the {model.experts.count} experts of {model.name}"
        if model.heads % ranks:
            return f"--tp {ranks} does not divide the {model.heads} heads of {model.name}"
        if not model.latent and model.kv_heads % ranks and ranks % model.kv_heads:
            return (
                f"--tp {ranks} is neither a divisor nor a multiple of the {model.kv_heads} "
                f"KV heads of {model.name}"
            )
        if model.recurrent and model.recurrent.key_heads % ranks:
            return (
                f"--tp {ranks} does not divide the {model.recurrent.key_heads} linear-attention "
                f"heads of {model.name}"
            )
        return None
