"""Whole requests cost what their steps cost, one by one."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, strategies as st

import kvreplay
from cost.builders import TINY, by_name, cost_of
from kvreplay.errors import UsageError

REAL = ["qwen3-30b-a3b", "deepseek-r1", "deepseek-v3.2", "gpt-oss-20b", "qwen3-next-80b-a3b"]
# Their seconds come from a table that merges kinds of attention, or rounds their entries.
FOLDED = [m for name, m in TINY.items() if name.startswith(("compressed", "sparse-", "reused"))]
models = st.sampled_from([*TINY.values(), *REAL])
kinds = st.sampled_from(["calibrated", "roofline", "simple"])
tps = st.sampled_from([1, 4])


def summed(operators):
    return np.array([operator[1:] for operator in operators]).sum(0)


@given(models, kinds, tps, st.integers(1, 5000), st.integers(0, 12), st.sampled_from([0, 3]))
def test_decode_is_the_sum_of_its_steps(model, kind, tp, prompt, output, drafted):
    cost = cost_of(model, kind=kind, tp=tp, draft_tokens=drafted)
    steps = [summed(cost.operators(1, cached)) for cached in range(prompt, prompt + output - 1)]
    assert np.array(cost.decode(prompt, output)) == pytest.approx(sum(steps, np.zeros(4)))


@given(models, kinds, tps, st.integers(1, 2), st.integers(2, 8000), st.integers(0, 9000))
def test_a_prefill_of_one_chunk_is_one_step(model, kind, tp, cp, new, cached):
    cost = cost_of(model, kind=kind, tp=tp, cp=cp)
    whole = np.array(cost.prefill(cached + new, cached))
    expected = summed(cost.operators(new, cached))
    is_checked = [True, True, model not in FOLDED, True]
    assert whole[is_checked] == pytest.approx(expected[is_checked], rel=1e-9)


@pytest.mark.parametrize("model", ["deepseek-v4-flash", "minimax-m3", "gemma-4-26b-a4b", "glm-5.2"])
@pytest.mark.parametrize("kind", ["calibrated", "roofline"])
@pytest.mark.parametrize("prompt", [100, 3000, 100_000])
def test_the_table_of_a_model_with_many_kinds_of_attention_is_within_a_percent(model, kind, prompt):
    options = {"model": model, "gpu": "b300", "tp": 8, "max_batch_tokens": 100_000}
    cost, request = cost_of(kind=kind, **options), {"input_length": [prompt], "output_length": [2]}
    trace = pl.DataFrame(request | {"timestamp": [0]})
    served = kvreplay.run(trace, cost=kind, layout="colocated", hit_rule="prefix", **options)
    row = served.latencies["colocated"].row(0, named=True)
    expected = [1000 * summed(cost.operators(*step))[2] for step in ((prompt, 0), (1, prompt))]
    assert [row["prefill_ms"], row["tpot_ms"]] == pytest.approx(expected, rel=0.01)


def test_a_long_prefill_pays_for_each_chunk():
    cost = cost_of("gpt-oss-20b", max_batch_tokens=1000)
    chunks = [
        by_name(cost.operators(n, cached)) for n, cached in [(1000, 50), (1000, 1050), (7, 2050)]
    ]
    head_s = chunks[0]["LM head"].seconds
    expected = sum(summed(chunk.values())[2] - head_s for chunk in chunks) + head_s
    assert cost.prefill(2057, 50).seconds == pytest.approx(expected)


def test_many_requests_cost_what_each_costs_alone():
    cost = cost_of("llama-4-scout", max_batch_tokens=512)
    random = np.random.default_rng(0)
    context = random.integers(1, 20_000, 40_000)
    cached = random.integers(0, context + 1)
    together = np.array(cost.prefill(context, cached))
    for index in random.integers(0, len(context), 50):
        alone = cost.prefill(context[index], cached[index])
        assert together[:, index] == pytest.approx(np.array(alone))
    assert cost.prefill([], []).seconds.shape == cost.decode([], []).flops.shape == (0,)


def test_speculation_spreads_a_wider_step_over_the_accepted_tokens():
    plain = cost_of("llama-3.1-8b", "h100").decode(1000, 2)
    cost = cost_of("llama-3.1-8b", "h100", draft_tokens=3, acceptance_rate=0.5)
    verify = [op for op in cost.operators(1, 1000) if op.name != "draft layer"]
    flops, _, seconds, _ = summed(verify)
    tokens_a_step = 1 + 0.5 + 0.25 + 0.125
    assert flops == pytest.approx(plain.flops * 4 / tokens_a_step)
    assert seconds == pytest.approx(plain.seconds / tokens_a_step, rel=0.01)


@given(models, tps, st.integers(1, 3000), st.integers(0, 9000), st.integers(1, 64))
def test_the_roofline_is_a_lower_bound(model, tp, new, cached, batch):
    least, likely = (
        summed(cost_of(model, kind=kind, tp=tp).operators(new, cached, batch))
        for kind in ("roofline", "calibrated")
    )
    assert likely[:2] == pytest.approx(least[:2])
    assert likely[2] > least[2]


def test_the_tables_excess_changes_sign_at_the_threshold():
    cost = cost_of(tp=1)
    excess = cost.table().excess

    def above_ridge(new, context=32_000):
        pairs = new * (context - new) + new * (new + 1) / 2
        attention = excess.full.pair * pairs + excess.full.read * context + excess.full.new * new
        return excess.tokens[new] + excess.sampled[1] + attention > 0

    threshold = cost.memory_bound_below(32_000)
    assert above_ridge(threshold)
    assert not above_ridge(threshold - 1)


def test_an_empty_step_is_refused():
    with pytest.raises(UsageError, match="at least 1 new token"):
        cost_of().operators(0, 10)


@pytest.mark.parametrize("kind", ["calibrated", "roofline", "simple"])
@pytest.mark.parametrize(
    "options",
    [
        {"model": "qwen3-30b-a3b", "tp": 2, "cp": 2},
        {"model": "deepseek-r1", "tp": 8, "ep": 8, "attention_dp": True},
        {"model": "deepseek-v3.2", "tp": 8},
        {"model": "gpt-oss-20b", "tp": 1, "draft_tokens": 2},
        {"model": "llama-4-scout", "tp": 4},
        {"model": "qwen3-next-80b-a3b", "tp": 2},
    ],
    ids=lambda options: options["model"],
)
def test_a_lone_request_is_simulated_in_the_time_of_its_phases(tmp_path, kind, options):
    prompt, output, options = 8100, 200, options | {"gpu": "h200", "max_batch_tokens": 2000}
    request = {"timestamp": 0, "input_length": prompt, "output_length": output}
    (tmp_path / "trace.jsonl").write_text(json.dumps(request))
    cost = cost_of(kind=kind, **options)
    result = kvreplay.run(
        tmp_path / "trace.jsonl",
        cost=kind,
        gpus=cost.deployment.gpus,
        layout="colocated",
        hit_rule="prefix",  # or a chunk with states would end on one of the engine's blocks
        **options,
    )
    served, table = result.to_dict()["serving"][0], cost.table()
    ttft_s = cost.prefill(prompt, 0).seconds + table.front_end_s + table.front_end_token_s * prompt
    assert served["ttft_ms"]["mean"] == pytest.approx(1e3 * ttft_s, rel=1e-9)
    tpot_s = cost.decode(prompt, output).seconds / (output - 1)
    assert served["tpot_ms"]["mean"] == pytest.approx(1e3 * tpot_s, rel=1e-4)  # whole picoseconds
