"""Operator counts equal those of code that really runs, however the work is split."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace

from cost.builders import EXPERTS, GQA, TINY, by_name, cost_of
from cost.tiny_transformer import TinyTransformer, ring_attention, softmax
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.cost.experts import experts_touched
from kvreplay.cost.weights import embedding_parameters, total_parameters

# Which weights or keys a prefill reads here depends on the data; the cost model gives an estimate.
BY_CHANCE = {"routed experts", "sparse attention"}


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize(("cached", "new"), [(0, 13), (7, 9), (3, 2), (4, 1), (10, 1), (11, 1)])
def test_each_operator_matches_a_transformer_that_counts(kind, cached, new):
    transformer = TinyTransformer(TINY[kind])
    if cached:
        transformer.step(cached)
    assert np.isfinite(transformer.step(new)).all()
    counted = cost_of(TINY[kind], tp=1).operators(new, cached)

    assert {op.name: op.flops for op in counted if op.flops} == +transformer.flops
    skipped = BY_CHANCE if new > 1 else set()
    expected = {name: n for name, n in transformer.bytes.items() if n and name not in skipped}
    moved = {op.name: op.bytes for op in counted if op.bytes and op.name not in skipped}
    assert moved == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("kind", TINY)
def test_parameters_are_the_weights_that_a_transformer_makes(kind):
    transformer = TinyTransformer(TINY[kind])
    transformer.step(100)
    made = sum(weight.size for weight in transformer.weights.values())
    assert total_parameters(TINY[kind]) == made + embedding_parameters(TINY[kind])


@pytest.mark.parametrize("tokens", [1, 2, 5, 20])
def test_experts_touched_is_the_mean_of_random_routing(tokens):
    picks = np.random.default_rng(0).random((5000, tokens, EXPERTS.count)).argsort(-1)
    touched = (picks < EXPERTS.active).any(1).sum(1).mean()
    assert experts_touched(EXPERTS, np.array(float(tokens))) == pytest.approx(touched, rel=0.01)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize(("cached", "new"), [(0, 8), (12, 8)])
def test_context_parallel_prefill_matches_a_ring_that_counts(ranks, cached, new):
    model = TINY["mha"]
    shape = (cached + new, GQA.heads, GQA.head_dim)
    queries, keys, values = np.random.default_rng(0).normal(size=(3, *shape))
    output, flops, read, sent = ring_attention(queries[cached:], keys, values, ranks)
    last = softmax(np.einsum("hd,khd->hk", queries[-1], keys))
    assert output[-1] == pytest.approx(np.einsum("hk,khd->hd", last, values))

    slow_link = replace(load_gpu("h20"), link_bytes_per_s=1.0)
    attention = by_name(cost_of(model, slow_link, tp=1, cp=ranks).operators(new, cached))[
        "attention"
    ]
    written = 2 * 2 * keys[cached:].size
    assert (attention.flops, attention.bytes) == (flops, read + written)
    assert attention.seconds == pytest.approx(sent / ranks, abs=1e-6)


@st.composite
def splits(draw):
    model = draw(st.sampled_from(list(TINY.values())))
    tp = draw(st.sampled_from([1, 2, 4, 8]))
    data_parallel = bool(model.experts) and draw(st.booleans())
    return model, {
        "tp": tp,
        "ep": draw(st.sampled_from([n for n in (1, 2, 8) if n <= tp])) if model.experts else 1,
        "cp": 1 if data_parallel else draw(st.integers(1, 4)),
        "attention_dp": data_parallel,
    }


@given(splits(), st.integers(1, 300), st.integers(0, 300), st.integers(1, 9))
def test_splitting_conserves_flops_and_never_beats_the_roofs(split, new, cached, batch):
    model, options = split
    whole = by_name(cost_of(model, tp=1).operators(new, cached, batch))
    cost = cost_of(model, **options)
    parts = by_name(cost.operators(new, cached, batch))
    gpu, gpus = cost.deployment.gpu, cost.deployment.gpus
    for name, operator in whole.items():
        assert parts[name].flops == pytest.approx(operator.flops)
        assert parts[name].bytes >= operator.bytes * (1 - 1e-9)
    assert sum(p.flops for p in parts.values()) == pytest.approx(
        sum(w.flops for w in whole.values())
    )
    for part in parts.values():
        least = max(part.flops / gpu.bf16_flops_per_s, part.bytes / gpu.memory_bytes_per_s) / gpus
        assert part.seconds >= least * (1 - 1e-9), part


def test_kv_is_read_on_every_rank_that_holds_a_copy():
    def kv_bytes(model, **options):
        return by_name(cost_of(model, **options).operators(1, 999))["attention"].bytes

    assert kv_bytes("qwen3-30b-a3b", tp=4) == 98_304_000
    assert kv_bytes("qwen3-30b-a3b", tp=8) == 2 * 98_304_000
    assert kv_bytes("qwen3-30b-a3b", tp=4, cp=2) == 98_304_000
    assert kv_bytes("deepseek-r1", tp=8) == 8 * 70_272_000
    assert kv_bytes("deepseek-r1", tp=8, ep=8, attention_dp=True) == 70_272_000


def test_collectives_send_what_a_ring_and_an_all_to_all_send():
    tokens, hidden_bytes, link = 4096, 2 * 2048, 450e9
    ring = by_name(cost_of(tp=4).operators(tokens, 0))["all-reduce"]
    assert ring.seconds == pytest.approx(2 * 48 * 2 * 3 / 4 * tokens * hidden_bytes / link)

    spread = by_name(cost_of(tp=4, ep=4, attention_dp=True).operators(tokens // 4, 0, 4))
    picks = np.random.default_rng(0).random((20000, 128)).argsort(1)[:, :8] // 32
    remote_ranks = np.mean([(picks == rank).any(1) for rank in (1, 2, 3)]) * 3
    sent = 2 * 48 * tokens / 4 * remote_ranks * hidden_bytes
    assert spread["all-to-all"].seconds == pytest.approx(sent / link, rel=0.02)
    assert "all-reduce" not in spread


def test_leaving_the_node_slows_an_all_reduce():
    def seconds(gpu):
        return by_name(cost_of("llama-3.1-405b", gpu, tp=16).operators(4096, 0))[
            "all-reduce"
        ].seconds

    assert seconds("b200") > 1.5 * seconds("gb200")


def test_context_parallel_decode_splits_the_kv_and_pays_to_merge():
    alone = by_name(cost_of(tp=1).operators(1, 100_000))
    split = by_name(cost_of(tp=1, cp=4).operators(1, 100_000))
    assert split["attention"].seconds == pytest.approx(alone["attention"].seconds / 4)
    assert split["QKV projection"].seconds == alone["QKV projection"].seconds
    assert split["context merge"].seconds == pytest.approx(48 * 3 * 32 * 129 * 4 / 450e9)
