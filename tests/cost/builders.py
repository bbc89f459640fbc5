"""Small models of every kind, and costs built from options."""

from msgspec.structs import replace

from kvreplay.cost.catalogue.layers import (
    Attention,
    CompressedAttention,
    DeltaNet,
    Dense,
    Experts,
    Indexer,
    Kda,
    LatentAttention,
    Layer,
    Mamba,
    Mamba2,
    Projection,
)
from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.cost.catalogue.model import Model, stacked
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy_on
from kvreplay.cost.options import HardwareOptions

GQA = Attention(heads=8, kv_heads=2, head_dim=6)
MLA = LatentAttention(heads=8, head_dim=6, kv_rank=5, rope_dim=2, value_dim=3, query_rank=7)
COMPRESSED = CompressedAttention(
    heads=8, head_dim=6, rope_dim=2, query_rank=7, output_groups=2, output_rank=5, window=3
)
INDEXER = Indexer(heads=2, head_dim=4, top_k=5, key_dtype="bf16")
PLAIN_INDEXER = replace(INDEXER, weighs_heads=False)
MAMBA2 = Mamba2(heads=8, head_dim=3, state_size=5, groups=2)
FFN = Dense(width=20)
EXPERTS = Experts(count=8, active=2, width=5, shared_width=10)


def tiny(*layers):
    """A layer is a `Layer`, or a mixer, which then has the usual feed-forward block."""
    stack = (each if isinstance(each, Layer) else layer(each) for each in layers)
    return Model(
        name="tiny", hidden_size=12, vocab_size=50, max_context_tokens=4096, stack=stacked(stack)
    )


def layer(*mixers, feed_forward=FFN, **others):
    return Layer(mixers=mixers, feed_forward=feed_forward, **others)


DENSE = tiny(GQA, GQA, GQA)
TINY = {
    "gqa": DENSE,
    "mha": tiny(replace(GQA, kv_heads=8)),
    "moe": tiny(GQA, layer(GQA, feed_forward=EXPERTS, count=2)),
    "latent-moe": tiny(layer(GQA, feed_forward=replace(EXPERTS, latent=4, gated=False))),
    "window": tiny(layer(replace(GQA, window=5), count=2), GQA),
    "chunked": tiny(layer(replace(GQA, window=5, chunked=True), count=2), GQA),
    "unlike-layers": tiny(
        replace(GQA, window=5, kv_heads=4, value_dim=4, gate="head"),
        replace(GQA, kv_heads=1, head_dim=8, value_dim=8, keys_are_values=True),
    ),
    "reused-kv": tiny(GQA, replace(GQA, reuses_kv=True)),
    "mla": tiny(MLA, layer(MLA, feed_forward=EXPERTS, count=2)),
    "mla-plain-queries": tiny(replace(MLA, query_rank=0, gate="value")),
    "sparse": tiny(replace(MLA, indexer=INDEXER)),
    "sparse-reused": tiny(
        replace(MLA, indexer=INDEXER), replace(MLA, indexer=replace(INDEXER, reuses_choice=True))
    ),
    "sparse-gqa": tiny(GQA, replace(GQA, indexer=PLAIN_INDEXER)),
    "sparse-pooled": tiny(replace(GQA, indexer=replace(PLAIN_INDEXER, ratio=2))),
    "sparse-without-rope": tiny(replace(MLA, rope_dim=0, indexer=replace(INDEXER, ratio=2))),
    "compressed": tiny(COMPRESSED, replace(COMPRESSED, ratio=4)),
    "sparse-compressed": tiny(
        replace(COMPRESSED, ratio=2, overlaps=True, indexer=replace(INDEXER, ratio=2, top_k=4))
    ),
    "deltanet": tiny(
        replace(GQA, gate="value"),
        layer(DeltaNet(key_heads=8, key_dim=3, value_heads=16, value_dim=2), count=2),
    ),
    "kda": tiny(MLA, Kda(heads=8, head_dim=3), Kda(heads=8, head_dim=3, full_rank_gate=True)),
    "mamba": tiny(GQA, Mamba(width=24, state_size=5, step_rank=2)),
    "one-part-each": tiny(
        layer(GQA, feed_forward=None),
        layer(MAMBA2, feed_forward=None),
        layer(feed_forward=replace(FFN, gated=False)),
    ),
    "side-by-side": tiny(layer(GQA, MAMBA2, projections=(Projection(inputs=40, outputs=3),))),
}


def deployment_of(model="qwen3-coder-30b-a3b", gpu="h20", **options):
    model = load_model(model) if isinstance(model, str) else model
    gpu = load_gpu(gpu) if isinstance(gpu, str) else gpu
    return deploy_on(model, gpu, HardwareOptions.take(options))


def warnings_of(deployment):
    return tuple(map(str, deployment.notices()))


def cost_of(model="qwen3-coder-30b-a3b", gpu="h20", kind="roofline", **options):
    return Cost(deployment_of(model, gpu, **options), kind)


def by_name(operators):
    return {operator.name: operator for operator in operators}
