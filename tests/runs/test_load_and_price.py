"""Throughput, windows, the load on the roofs, and prices."""

import random
import shlex

import numpy as np
import polars as pl
import pytest

import kvreplay
from kvreplay.plugins.facts import RequestFacts
from reports.folders import Page

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "layout": "colocated", "gpus": 1}


def rows_at(times_s, prompt=2000, output=20):
    return [
        {"timestamp": round(1000 * t), "input_length": prompt, "output_length": output}
        for t in times_s
    ]


def poisson(per_s, seconds, start_s=0):
    dice = random.Random(0)
    return sorted(start_s + dice.uniform(0, seconds) for _ in range(round(per_s * seconds)))


def serving(rows, **options):
    return kvreplay.run(rows, time_unit="ms", **LLAMA | options).summary.serving[0]


def test_throughput_and_the_worst_window_are_those_of_the_requests(demo):
    result = kvreplay.run(demo, layout="colocated", gpus=2, window="1min", warmup=0.1)
    layout, table = (
        result.summary.serving[0],
        result.latencies["colocated"].join(result.requests, on="request"),
    )
    table = table.filter(~pl.col("warmup"))
    gpu_s = 2 * layout.duration_s
    assert layout.output_tokens_per_s_per_gpu == pytest.approx(table["output_tokens"].sum() / gpu_s)
    assert layout.input_tokens_per_s_per_gpu == pytest.approx(table["input_tokens"].sum() / gpu_s)
    assert layout.tokens_per_s_per_user == pytest.approx(1000 / table["tpot_ms"].median())
    minute = ((pl.col("sent_s") - pl.col("sent_s").min()) // 60).alias("minute")
    worst = table.group_by(minute).agg(pl.col("met_slo").mean())["met_slo"].min()
    assert layout.worst_window_attainment == pytest.approx(worst)
    assert worst < layout.slo_attainment


def test_the_roofs_are_the_requests_own_flops_and_bytes_when_each_runs_alone():
    result = kvreplay.run(rows_at([0, 20, 40], 3000, 500), **LLAMA | {"cost": "roofline"})
    [pool], requests = result.summary.serving[0].pools, result.requests
    seconds = result.summary.serving[0].duration_s
    flops, moved = (
        (requests[f"prefill_{n}"] + requests[f"decode_{n}"]).sum() for n in ("flops", "bytes")
    )
    peak = result.summary.roofline.peak_flops_per_s
    assert pool.load.compute_roof == pytest.approx(flops / peak / seconds, rel=1e-6)
    assert pool.load.bandwidth_roof == pytest.approx(
        moved / (peak / result.summary.roofline.ridge) / seconds, rel=1e-6
    )
    assert pool.load.busy == pytest.approx(pool.busy)
    assert pool.load.decode_batch == pytest.approx(1, abs=0.05)
    assert pool.load.kv_used == pytest.approx(3250 / 16 / pool.stores[0].capacity_blocks, rel=0.01)


def test_the_load_tells_apart_fleets_that_are_equally_busy():
    rows = rows_at(poisson(10, 60), output=400)
    few, many = (serving(rows, gpus=n, router="round-robin").pools[0].peak_load for n in (2, 6))
    assert min(few.busy, many.busy) > 0.9
    assert few.compute_roof > 2.5 * many.compute_roof
    assert few.decode_batch > 2.5 * many.decode_batch


def test_a_peak_is_overload_though_idle_days_follow_and_the_report_gives_the_plan():
    rows = rows_at([*poisson(20, 100), *range(3600, 400_000, 150)], 8000)
    summary = kvreplay.run(
        rows, time_unit="ms", **LLAMA | {"gpus": 2, "layout": ["colocated", "pd"]}
    ).summary
    assert all(layout.overloaded and layout.busy < 0.1 for layout in summary.serving)
    assert summary.verdict.sentence.startswith("These GPUs cannot carry the trace")
    words = shlex.split(summary.verdict.plan_command)
    assert (words[1], "--layout" in words) == ("plan", False)
    needed = 2 / summary.serving[0].max_load
    assert 2 * needed <= int(words[words.index("--gpus") + 1]) <= 2 * needed + 2


@pytest.mark.parametrize("at_s", [200, 500])
def test_an_outage_whose_backlog_clears_is_not_overload(at_s):
    layout = serving(rows_at(np.arange(1200) / 2), fail=f"{at_s}:0:30")
    assert (layout.overloaded, layout.slo_attainment < 0.96) == (False, True)


def test_a_token_is_priced_at_the_load_that_the_slo_allows_whatever_idles_around_it():
    busy = poisson(2, 3000)
    priced = {"price": {"H100": 2.5}, "slo_ttft": "300ms"}
    layout, with_idle_day = (serving(rows_at(t), **priced) for t in (busy, [*busy, 86_400]))
    faster = serving(rows_at(busy), slo_ttft="300ms", speedup=layout.priced_at_speedup)
    assert (layout.price_per_hour, faster.worst_window_attainment >= 0.95) == (2.5, True)
    tokens_per_s = faster.input_tokens_per_s_per_gpu + faster.output_tokens_per_s_per_gpu
    assert layout.price_per_million_tokens == pytest.approx(
        2.5 / 3600 / tokens_per_s * 1e6, rel=0.05
    )
    assert layout.price_per_million_output_tokens == pytest.approx(
        101 * layout.price_per_million_tokens
    )
    assert with_idle_day.price_per_million_tokens == pytest.approx(
        layout.price_per_million_tokens, rel=0.01
    )
    assert (
        serving(rows_at(busy[:50]), price="h100=1", slo_ttft="1ms").price_per_million_tokens is None
    )


def test_a_fleet_that_changes_is_priced_by_its_gpu_hours():
    layout = serving(rows_at(range(100)), gpus=2, fail="50:1", price="h100=2")
    assert layout.price_per_hour == pytest.approx(2 * layout.gpu_hours / (layout.duration_s / 3600))
    assert layout.price_per_million_tokens == pytest.approx(
        2 * layout.gpu_hours / (100 * 2020) * 1e6
    )


@pytest.mark.parametrize(
    ("tier", "hourly"), [("ssd:4TB:7GB/s", 2 * 3 + 2 * 2), ("ssd:4TB:7GB/s:shared", 2 * 3 + 2)]
)
def test_a_tier_is_priced_by_the_tb(tier, hourly):
    layout = serving(rows_at([0]), gpus=2, tier=tier, price=["h100=3", "ssd=0.5/TB"])
    assert layout.price_per_hour == hourly


@pytest.mark.parametrize(("mode", "blocks"), [("write-through", 12), ("write-back", 4)])
def test_a_tier_counts_the_bytes_that_it_did_not_hold(mode, blocks):
    prompts = [[1, 2, 3, 4], [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]
    rows = [
        row | {"hash_ids": ids}
        for row, ids in zip(rows_at(range(4), 2048, 1), prompts, strict=True)
    ]
    layout = serving(rows, block_size=512, cache="lru:8blocks", tier=f"ssd:1TB:7GB/s:{mode}")
    assert layout.written_bytes_by_tier == {"ssd": blocks * 512 * 131_072}


@pytest.mark.parametrize(
    ("price", "words"),
    [("h200=1", "h100 has none"), ("h100=1/TB", "by the hour"), ("h100", "NAME=PRICE")],
)
def test_a_price_that_cannot_be_used_is_refused(price, words):
    with pytest.raises(kvreplay.UsageError, match=words):
        kvreplay.run("absent.jsonl", price=price, **LLAMA)


def test_a_sweep_over_load_names_the_most_that_meets_the_slo(tmp_path):
    study = {"traces": [rows_at(poisson(2, 100))], "grid": {"speedup": [1, 2, 4, 16]}}
    sweep = kvreplay.sweep(study | {"options": LLAMA | {"price": "h100=2"}}, workers=1)
    assert sweep.summary.best_point == 2
    assert "speedup = 4" in sweep.summary.sentence
    assert sweep.table["price_per_hour"].to_list() == [2] * 4
    assert sweep.table["output_tokens_per_s_per_gpu"].is_sorted()


def test_the_terminal_has_the_sections_of_the_page_in_their_order(cli, tmp_path):
    out = cli(
        "run", "traces/w600.jsonl", "--layout", "colocated", "--details", "--out", tmp_path
    ).out
    assert out.startswith("With colocated, caching saves")
    page, charts_only = Page(tmp_path), ["Before you rely on this", "How does the load move?"]
    titles = [title for title in page.texts("h2")[:-1] if title not in charts_only]
    assert [line for line in out.splitlines() if line.endswith("?")] == titles
    assert len(titles) == 7
    for title in titles:
        assert out.partition(f"{title}\n")[2].splitlines()[0] in page.text


def test_a_curve_gives_each_ttl_what_run_hits_and_what_each_block_stays_for(demo):
    trace, ttls = demo, [5, 60, 3600]
    found = kvreplay.curve(trace, ttl=["1h", "5s", 60]).summary
    block_gb = found.points[0].capacity_bytes / found.points[0].capacity_blocks / 1e9
    uses = {}
    for time_ns, ids in zip(trace.arrival_ns.tolist(), full_blocks(trace), strict=True):
        for block in ids:
            uses.setdefault(block, []).append(time_ns / 1e9)
    for ttl, each in zip(ttls, found.ttls, strict=True):
        replayed = kvreplay.run(trace, cache="infinite", ttl=ttl, layout="none").summary.caches[0]
        block_s = sum(np.minimum(np.diff([*t, trace.duration_s]), ttl).sum() for t in uses.values())
        assert (each.ttl_s, each.hit_rate) == (ttl, replayed.hit_rate)
        assert each.gb_hours == pytest.approx(block_s * block_gb / 3600, rel=1e-6)
        assert each.mean_resident_gb == pytest.approx(each.gb_hours * 3600 / trace.duration_s)
    assert found.ttls[-1].peak_resident_gb == pytest.approx(len(uses) * block_gb, rel=1e-6)


def full_blocks(trace):
    facts = RequestFacts(trace.prompts(), trace.conversation, {})
    return map(facts.block_ids, range(len(trace)))


def test_output_tokens_are_priced_where_they_are_made():
    rows = rows_at(poisson(1, 1500), 8000, 1) + rows_at(poisson(1, 1500, 1500), 200, 800)
    layout = serving(rows, price="h100=1")
    output_per_s = 800 * layout.priced_at_speedup
    assert layout.price_per_million_output_tokens == pytest.approx(
        1e6 / 3600 / output_per_s, rel=0.3
    )


def test_a_price_that_rests_on_few_requests_says_so():
    warnings = kvreplay.run(rows_at(range(30)), price="h100=1", **LLAMA).summary.warnings
    assert any("a peak of only 30 requests" in each for each in warnings)


def test_a_few_long_prompts_in_a_quiet_window_are_not_overload():
    rows = rows_at(range(3000)) + rows_at([3400] * 5, 120_000) + rows_at(range(4000, 4100))
    assert not serving(rows).overloaded


def test_the_plan_command_has_only_the_prices_that_a_plan_takes():
    summary = kvreplay.run(
        rows_at(poisson(50, 20), 8000), price=["h20=1", "h100=2"], **LLAMA
    ).summary
    assert summary.verdict.plan_command.endswith("--price h100=2")
