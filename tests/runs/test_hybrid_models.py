"""Models with window or recurrent layers, from the options to the report."""

import subprocess
import sys

import polars as pl
import pytest

import kvreplay
from kvreplay.cache.checkpoints import Pages
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.resolve import Draft
from kvreplay.experiment.scenario import Scenario
from kvreplay.serving.replica.footprint import Footprint
from planning.small_traces import write_rows

QWEN = {"model": "qwen3.5-35b-a3b", "gpu": "h200", "tp": 1, "gpus": 2}
GPT_OSS = QWEN | {"model": "gpt-oss-120b"}


def scenario(block_size=64, **options):
    return Scenario(Draft.of(options).deployed(), block_size)


@pytest.fixture
def sharing(tmp_path):
    """Four prompts of 2,560 tokens, of which the first 2,304 are the same."""
    rows = [
        {"timestamp": n * 5000, "input_length": 2560, "output_length": 2}
        | {"hash_ids": [*range(36), *range(100 * n + 100, 100 * n + 104)]}
        for n in range(4)
    ]
    return kvreplay.read_trace(write_rows(tmp_path / "t.jsonl", rows), block_size=64)


def test_qwens_pages_are_vllms():
    hybrid = scenario(**QWEN).first.hybrid
    assert (hybrid.block_size, hybrid.state_pages) == (1088, 3)
    pages = Pages(hybrid)
    assert round((pages.blocks(1500) + pages.in_decode(1000, 1500)) * 22_282_240 / 1e6) == 178


def test_sglang_splits_the_pool_by_its_ratios():
    window, state = (scenario(**each, engine="sglang").first.hybrid for each in (GPT_OSS, QWEN))
    assert (window.full_pool, window.own_pool) == pytest.approx((1 / 1.8, 0.8 / 1.8))
    assert (state.full_pool, state.block_size) == (pytest.approx(1 / 1.9), 64)


@pytest.mark.parametrize(("engine", "is_sglang"), [("vllm", False), ("sglang", True)])
def test_both_write_through_to_the_host_and_sglangs_decoders_have_no_cache(engine, is_sglang):
    spec = scenario(**QWEN, engine=engine, tier="host:1TB").spec(Layout(1, 1))
    assert spec.pools[0].tiers[0].write_through
    assert (spec.pools[0].caches_prefixes, spec.pools[1].caches_prefixes) == (True, not is_sglang)
    assert spec.policy == ("radix" if is_sglang else "lru")


@pytest.mark.parametrize(("options", "hit"), [(GPT_OSS, 2304), (QWEN, 2176)])
def test_replay_the_curve_and_the_simulator_follow_one_rule(sharing, options, hit):
    result = kvreplay.run(sharing, **options | {"gpus": 1})
    [served], [cache] = result.summary.serving, result.summary.caches
    expected = 2 * hit if options is GPT_OSS else 3 * hit  # Qwen's last block ends in the prefix
    assert served.hit_tokens == cache.hit_tokens == expected
    assert served.lost_tokens.hit_rule == 3 * 2304 - expected
    assert cache.prefix_hit_rate == 3 * 2304 / 10240
    assert any("--hit-rule prefix" in warning for warning in result.summary.warnings)
    curve = kvreplay.curve(sharing, model=options["model"]).summary
    assert (curve.replayed, curve.ceiling.hit_tokens) == (True, expected)


def test_the_prefix_rule_hits_any_prefix_and_says_that_engines_do_not(sharing):
    summary = kvreplay.run(sharing, **GPT_OSS | {"gpus": 1}, hit_rule="prefix").summary
    assert summary.serving[0].hit_tokens == summary.caches[0].hit_tokens == 3 * 2304
    assert any("so it hits less" in warning for warning in summary.warnings)


def test_a_prefix_shorter_than_the_engines_block_never_hits(shared):
    options = {"model": shared / "configs" / "Qwen3.5-4B", "gpus": 1}
    summary = kvreplay.run(shared / "cases" / "engine" / "hybrid_prefix.jsonl", **options).summary
    assert summary.caches[0].hit_rate == summary.serving[0].hit_rate == 0


def hit_tokens(trace, model, gigabytes):
    caches = [f"lru:{size}GB" for size in gigabytes]
    summary = kvreplay.run(
        trace, model=model, tp=1, gpu="h200", layout="none", cache=caches
    ).summary
    return [cache.hit_tokens for cache in summary.caches]


def test_the_conversation_trace_hits_as_in_vllm(mooncake):
    trace = mooncake["conversation"]
    assert hit_tokens(trace, "gpt-oss-120b", (64, 256, 1024)) == pytest.approx(
        [9_793_024, 34_184_704, 50_641_920], rel=0.01
    )
    # From vLLM's rate to its rate once the trace's partial blocks are repaired.
    bands = [(0.052, 0.061), (0.205, 0.234), (0.280, 0.313)]
    found = hit_tokens(trace, "qwen3.5-35b-a3b", (64, 256, 1024))
    for tokens, (low, high) in zip(found, bands, strict=True):
        assert low * 0.99 <= tokens / trace.input_tokens.sum() <= high * 1.01


def test_agent_traffic_hits_as_in_vllm(shared, tmp_path):
    with (tmp_path / "weka.jsonl").open("w") as file:
        subprocess.run([sys.executable, shared / "cases/make.py", "weka"], stdout=file, check=True)
    trace = kvreplay.read_trace(file.name, block_size=64)
    found = hit_tokens(trace, "gpt-oss-120b", (40, 128))
    found += hit_tokens(trace, "qwen3.5-35b-a3b", (24, 64))
    assert found == pytest.approx([74_277_376, 82_309_120, 75_093_760, 82_135_296], rel=0.01)


def test_the_saved_curve_has_no_time_to_live(sharing, tmp_path):
    result = kvreplay.run(sharing, **GPT_OSS, layout="none", ttl="1s")
    kvreplay.save(result, tmp_path / "out")
    assert result.summary.caches[0].hit_tokens == 0
    assert pl.read_parquet(tmp_path / "out" / "curve.parquet")["hit_tokens"].max() == 2 * 2304


@pytest.mark.parametrize("options", [GPT_OSS, QWEN])
def test_sglangs_logged_pool_is_that_of_full_attention(options):
    spec = scenario(**options, engine="sglang", kv_pool="64000tok").spec(Layout(1))
    assert Footprint(spec.pools[0], 64, decodes=True).capacity_blocks == 1000


def test_the_default_tp_holds_a_full_context_in_sglangs_pool_for_full_attention():
    made = scenario(model="gpt-oss-120b", gpu="h100", engine="sglang")
    assert Footprint(made.spec(Layout(1)).pools[0], 64, decodes=True).fits(131_071, 1)


def test_a_plan_says_what_the_rule_costs_and_judges_an_idle_replica_by_it(sharing):
    options = GPT_OSS | {"layout": "colocated", "workers": 1, "attainment": 0.7}
    ttft_ms = kvreplay.run(sharing, **GPT_OSS).latencies["colocated"]["ttft_ms"]
    slo = f"{(ttft_ms.min() + ttft_ms.max()) / 2}ms"
    result = kvreplay.run(sharing, **GPT_OSS, layout="colocated", slo_ttft=slo)
    assert result.summary.verdict.idle_slo_misses == 0.5
    warnings = kvreplay.plan(sharing, **options, slo_ttft=slo).summary.warnings
    assert any("Endless room hits 45.0%, and with --hit-rule prefix 67.5%" in w for w in warnings)
