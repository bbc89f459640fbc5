"""How a replica's weights and KV lie across its GPUs."""

from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.layers import Attention, Experts, Layer, Projection
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.dtypes import Dtype, weight_bytes
from kvreplay.cost.kv import KvLayout, KvStream, kv_streams
from kvreplay.cost.weights import (
    Matrix,
    embedding_parameters,
    expert_parameters,
    layer_matrices,
    lm_head,
)
from kvreplay.words.formatting import flag

WIDEST_PLAIN_EP = 8


@dataclass(frozen=True)
class Sharding:
    """`cp` groups of `tp` ranks. Each group holds all the weights and a part of every context.

    With `pp`, each of so many stages has such ranks, for a run of the layers.
    """

    model: Model
    tp: int
    ep: int
    cp: int
    attention_dp: bool
    kv: KvLayout
    redundant_experts: int = 0
    drafts: bool = False  # it also holds a draft layer, for speculative decoding
    pp: int = 1

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pp

    @property
    def stage_gpus(self) -> int:
        return self.tp * self.cp

    @cached_property
    def stage_shares(self) -> tuple[float, ...]:
        """Each stage's share of the layers. vLLM gives the rest to the stages before the last."""
        each, left = divmod(self.model.layers, self.pp)
        counts = (each + (self.pp - 1 - left <= stage < self.pp - 1) for stage in range(self.pp))
        return tuple(count / self.model.layers for count in counts)

    @property
    def pool_gpus(self) -> float:
        """The GPUs whose room the pool fills. The stage with the most layers runs out first."""
        return self.stage_gpus / max(self.stage_shares)

    @property
    def attention_tp(self) -> int:
        """The ranks that split all but the routed experts."""
        return 1 if self.attention_dp else self.tp

    @property
    def attention_ranks(self) -> int:
        """The ranks that each run their own sequences."""
        return self.tp if self.attention_dp else 1

    @property
    def is_wide(self) -> bool:
        """Whether the experts are served as by the stacks made for many ranks."""
        return self.attention_dp and self.ep > WIDEST_PLAIN_EP

    @property
    def kv_dtype(self) -> Dtype:
        return self.kv.dtype

    @cached_property
    def draft_model(self) -> Model:
        """One layer like the model's own, as MTP and EAGLE have. It shares the LM head."""
        model, hidden = self.model, self.model.hidden_size
        attention = model.main_attention
        if isinstance(attention, Attention):
            attention = replace(attention, reuses_kv=False)
        layer = Layer(
            mixers=(attention,),
            feed_forward=model.main_feed_forward,
            projections=(Projection(inputs=2 * hidden, outputs=hidden),),
        )
        return replace(model, stack=(layer,))

    def kv_ranks(self, kv_heads: int) -> int:
        """The ranks that split a token's KV. A head, or a latent, is never split."""
        return min(self.attention_tp, kv_heads)

    @cached_property
    def kv_bytes_per_token(self) -> float:
        """One copy of a token in the pool. With only window layers, the pool holds those."""
        return sum(stream.token_bytes for stream in self._kept("context") or self._kept("window"))

    @cached_property
    def rank_token_bytes(self) -> float:
        """One rank's part of `kv_bytes_per_token`."""
        return self._rank_bytes(self._kept("context") or self._kept("window"))

    @property
    def rank_window_token_bytes(self) -> float:
        """One rank's part of a token in the window layers, if the pool holds other layers."""
        return self._rank_bytes(self._kept("window")) if self._kept("context") else 0.0

    @property
    def kv_copies(self) -> float:
        return self.attention_tp * self.rank_token_bytes / self.kv_bytes_per_token

    @property
    def context_layers(self) -> int:
        """The layers that keep the KV of the whole context."""
        return sum(each.layers for each in self._kept("context") if each.kind != "indexer")

    def busiest(self, sequences: Floats) -> Floats:
        """The most that one data-parallel rank has of so many sequences."""
        return sequences if self.attention_ranks == 1 else -(-sequences // self.attention_ranks)

    def expert_slots(self, experts: Experts) -> int:
        """Wide EP fills every rank's slots, with copies of the busiest experts."""
        slots = experts.count + self.redundant_experts
        return slots + (-slots % self.ep if self.is_wide else 0)

    def rank_shape(self, matrix: Matrix) -> tuple[float, float]:
        """The inputs and outputs of one rank's part."""
        if matrix.split == "inputs":
            return matrix.inputs / self.attention_tp, matrix.outputs
        if matrix.split == "outputs":
            by_head = (matrix.outputs - matrix.kv_outputs) / self.attention_tp
            return matrix.inputs, by_head + matrix.kv_outputs / self.kv_ranks(matrix.kv_heads)
        return matrix.inputs, matrix.outputs

    def rank_bytes(self, matrix: Matrix) -> float:
        inputs, outputs = self.rank_shape(matrix)
        return matrix.layers * inputs * outputs * weight_bytes(matrix.dtype)

    @cached_property
    def rank_weight_bytes(self) -> float:
        """The weights on one GPU; in a pipeline, on one of the heaviest stage."""
        model = self._held_model
        matrices = sum(map(self.rank_bytes, [*layer_matrices(model), lm_head(model)]))
        lookups = 0 if model.lookups_on_host else model.lookup_parameters
        encoder = model.vision.parameters if model.vision else 0  # it is split as the tables are
        tables = (embedding_parameters(model) + lookups + encoder) * weight_bytes("bf16")
        experts = sum(
            layers * self.expert_slots(e) * expert_parameters(model, e) * weight_bytes(e.dtype)
            for e, layers in model.experts.items()
        )
        if self.pp == 1:
            return matrices + tables / self.attention_tp + experts / self.tp
        head = self.rank_bytes(lm_head(model))
        ends = (max(tables / self.attention_tp, head), *[0.0] * (self.pp - 2), head)
        layers = matrices - head + experts / self.tp
        return max(layers * share + end for share, end in zip(self.stage_shares, ends, strict=True))

    def fault(self, pool: str = "") -> str | None:
        """Why an engine would refuse to split the model this way, in the flags of that PD pool."""
        model, ranks = self.model, self.attention_tp
        tp, ep = f"{flag('tp', pool)} {ranks}", flag("ep", pool)
        for option, is_given in (
            (flag("attention_dp", pool), self.attention_dp),
            (ep, self.ep > 1),
            ("--redundant-experts", self.redundant_experts > 0),
        ):
            if is_given and not model.experts:
                return f"{option} is for models with experts, and {model.name} has none"
        if self.pp > model.layers:
            return f"{flag('pp', pool)} {self.pp} exceeds the {model.layers} layers of {model.name}"
        for experts in model.experts:
            if self.ep > self.expert_slots(experts):
                return f"{ep} {self.ep} exceeds the {experts.count} experts of {model.name}"
        for attention in model.attention:
            if attention.heads % ranks:
                return f"{tp} does not divide the {attention.heads} heads of {model.name}"
            kv_heads = attention.kv_heads if isinstance(attention, Attention) else 1
            if kv_heads % ranks and ranks % kv_heads:
                return (
                    f"{tp} is neither a divisor nor a multiple of the {kv_heads} "
                    f"KV heads of {model.name}"
                )
        for recurrent in model.recurrent:
            if recurrent.split_heads % ranks:
                return (
                    f"{tp} does not divide the {recurrent.split_heads} linear-attention "
                    f"heads of {model.name}"
                )
        return None

    @cached_property
    def _held_model(self) -> Model:
        if not self.drafts:
            return self.model
        return replace(self.model, stack=self.model.stack + self.draft_model.stack)

    def _kept(self, where: str) -> list[KvStream]:
        return [each for each in kv_streams(self._held_model, self.kv) if each.kept == where]

    def _rank_bytes(self, streams: list[KvStream]) -> float:
        return sum(stream.token_bytes / self.kv_ranks(stream.kv_heads) for stream in streams)
