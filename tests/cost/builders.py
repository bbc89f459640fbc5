"""Small models of every kind, and costs built from options."""

from msgspec.structs import replace

from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.cost.catalogue.model import Experts, Indexer, Latent, Model, Recurrent, Window
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy_on
from kvreplay.cost.options import HardwareOptions

DENSE = Model(
    name="tiny",
    layers=3,
    hidden_size=12,
    heads=8,
    kv_heads=2,
    head_dim=6,
    ffn_width=20,
    vocab_size=50,
    max_context_tokens=4096,
)
LATENT = replace(DENSE, kv_heads=1, latent=Latent(kv_rank=5, rope_dim=2, value_dim=3, query_rank=7))
EXPERTS = Experts(layers=2, count=8, active=2, width=5, shared_width=10)
TINY = {
    "gqa": DENSE,
    "mha": replace(DENSE, kv_heads=8),
    "moe": replace(DENSE, experts=EXPERTS),
    "window": replace(DENSE, window=Window(layers=2, tokens=5)),
    "chunked": replace(DENSE, window=Window(layers=2, tokens=5, chunked=True)),
    "mla": replace(LATENT, experts=EXPERTS),
    "mla-plain-queries": replace(LATENT, latent=replace(LATENT.latent, query_rank=0)),
    "sparse": replace(LATENT, indexer=Indexer(heads=2, head_dim=4, top_k=5)),
    "hybrid": replace(
        DENSE,
        gated_attention=True,
        recurrent=Recurrent(layers=2, key_heads=8, key_dim=3, value_heads=16, value_dim=2),
    ),
}


def deployment_of(model="qwen3-coder-30b-a3b", gpu="h20", **options):
    model = load_model(model) if isinstance(model, str) else model
    gpu = load_gpu(gpu) if isinstance(gpu, str) else gpu
    return deploy_on(model, gpu, HardwareOptions.take(options))


def cost_of(model="qwen3-coder-30b-a3b", gpu="h20", kind="roofline", **options):
    return Cost(deployment_of(model, gpu, **options), kind)


def by_name(operators):
    return {operator.name: operator for operator in operators}
