"""What attention costs for each query-key pair and each token of KV."""

from typing import NamedTuple

from kvreplay.cost.sharding import Sharding


class AttentionShape(NamedTuple):
    """The layers of one kind together. FLOPs and bytes count one copy."""

    name: str
    layers: int
    prefill_pair_flops: float
    decode_pair_flops: float
    expand_flops: float  # for each cached token that a prefill chunk reads
    token_bytes: float
    compute_ranks: int  # the tensor-parallel ranks that split the FLOPs
    latent: bool


def attention_shapes(sharding: Sharding) -> tuple[AttentionShape, AttentionShape]:
    """The layers that see the whole context, and those that see a part of it."""
    model = sharding.model
    if indexer := model.indexer:
        layers = model.attention_layers
        score_flops = layers * 2 * indexer.heads * indexer.head_dim
        key_bytes = model.indexer_bytes_per_token
        scorer = AttentionShape("indexer", layers, score_flops, score_flops, 0, key_bytes, 1, True)
        sparse = _shape(sharding, "sparse attention", layers)
        # Each query picks its own keys, so they are never expanded, even in prefill.
        return scorer, sparse._replace(prefill_pair_flops=sparse.decode_pair_flops, expand_flops=0)
    local = "chunked attention" if model.window and model.window.chunked else "window attention"
    return (
        _shape(sharding, "attention", model.full_layers),
        _shape(sharding, local, model.window_layers),
    )


def _shape(sharding: Sharding, name: str, layers: int) -> AttentionShape:
    model = sharding.model
    pair_flops = 2 * model.heads * (model.head_dim + model.value_dim)
    decode_pair_flops, expand_flops = pair_flops, 0
    if latent := model.latent:
        # Prefill expands the latents to keys and values. Decode attends to the latents themselves.
        expanded = model.heads * (model.head_dim - latent.rope_dim + latent.value_dim)
        expand_flops = 2 * latent.kv_rank * expanded
        decode_pair_flops = 2 * model.heads * (2 * latent.kv_rank + latent.rope_dim)
    return AttentionShape(
        name=name,
        layers=layers,
        prefill_pair_flops=layers * pair_flops,
        decode_pair_flops=layers * decode_pair_flops,
        expand_flops=layers * expand_flops,
        token_bytes=layers * sharding.layer_kv_bytes,
        compute_ranks=sharding.attention_tp,
        latent=latent is not None,
    )
