"""With no options, the answer is one to act on."""

import re

import pytest

import kvreplay
from planning.tenths import requests_at, served

ONE_POOL = {"tp": 1, "layout": "colocated", "router": "kv-aware", "workers": 1}
LLAMA_70B = {"model": "llama-3.1-70b", "dtype": "fp8", "gpu": "h100", "workers": 1}


def test_the_verdict_is_by_the_load_that_a_layout_carries(demo):
    summary = kvreplay.run(demo, cache="lru:64GB", layout=["3p5d", "colocated"]).summary
    split, colocated = summary.serving
    assert split.slo_attainment > colocated.slo_attainment
    assert [split.max_load, colocated.max_load] == pytest.approx([4.0, 4.56], rel=0.03)
    assert summary.verdict.layout == "colocated"
    assert "about 4.6 times as large as the traffic needs" in summary.verdict.sentence
    assert colocated.max_load_range[0] < 4.56 < colocated.max_load_range[1]
    assert "it carries from" in summary.verdict.sentence


def test_the_best_split_is_among_the_contenders_and_colocated_wins_within_the_error(demo):
    summary = kvreplay.run(demo, cache="lru:64GB").summary
    found = {each.layout: each.max_load for each in summary.serving}
    alone = {
        name: kvreplay.run(demo, cache="lru:64GB", layout=name).summary.serving[0].max_load or 0
        for name in found
    }
    best = max(alone, key=alone.get)
    assert found[best] == pytest.approx(alone[best], rel=0.03)
    assert found[best] > found["colocated"]
    assert summary.verdict.sentence.startswith("Either will do, so take colocated, the simpler")


def test_a_long_traces_most_load_is_found_on_its_peak():
    # A step takes 0.1 s, and the peak has a request each 0.4 s, so it can go four times as fast.
    times = [*range(0, 10_000, 2), *(10_000 + 0.4 * n for n in range(4000))]
    serving = served(requests_at(times), gpus=1, slo_ttft="150ms", attainment=0.95, price="h100=1")
    assert 4 / 1.02 <= serving.max_load <= 4.01


@pytest.mark.parametrize("most_run_whole", [100_000, 0])
def test_the_most_load_holds_where_the_target_fails_before_the_peak(most_run_whole, monkeypatch):
    # The peak in tokens could go four times as fast, but 400 early requests come 0.15 s apart.
    monkeypatch.setattr("kvreplay.evaluate.contest._MOST_RUN_WHOLE", most_run_whole)
    times = [*(0.15 * n for n in range(400)), *range(1000, 21_000, 2)]
    rows = requests_at([*times, *(21_000 + 0.4 * n for n in range(4000))])
    rows[1] = rows[1] | {"timestamp": rows[0]["timestamp"] + 60}  # so that one waits already
    serving = served(rows, gpus=1, slo_ttft="150ms", attainment=0.95, price="h100=1")
    assert 1.5 / 1.02 <= serving.max_load <= 1.51


def test_azures_most_load_is_borne_by_the_whole_trace(shared):
    def colocated(**options):
        path = shared / "traces" / "azure"
        return kvreplay.run(path, layout="colocated", **options).summary.serving[0]

    for gpus in (6, 16):
        most = colocated(gpus=gpus).max_load
        held, broken = (colocated(gpus=gpus, speedup=most * k).judged_attainment for k in (1, 1.5))
        assert broken < 0.95 <= held


def test_a_closed_loops_layouts_are_ranked_by_the_price_of_a_token(demo):
    summary = kvreplay.run(demo, gpus=4, concurrency=8, price="h20=2").summary
    prices = {each.layout: each.price_per_million_tokens for each in summary.serving}
    first, *others = (each.layout for each in sorted(summary.serving, key=lambda e: e.rank))
    assert (first, others) == ("colocated", sorted(others, key=prices.get))
    assert "as run, a million tokens cost" in summary.verdict.sentence


def test_a_router_that_meets_the_target_is_named_before_more_gpus(demo):
    sentence = kvreplay.run(demo, speedup=3, router="round-robin").summary.verdict.sentence
    assert sentence.startswith("The router misses the target, and not the GPUs")
    assert "times the GPUs" not in sentence


def test_a_target_that_idle_replicas_miss_is_said_to_be_out_of_reach(demo):
    verdict = kvreplay.run(demo, slo_ttft="200ms").summary.verdict
    assert verdict.sentence.startswith("No layout meets the target.")
    assert f"{verdict.idle_slo_misses:.1%} of requests miss the SLO even on" in verdict.sentence


def test_the_gpus_are_blamed_where_no_router_comes_near_the_target(demo):
    asked = {"gpus": 4, "layout": "colocated", "speedup": 5, "router": "round-robin"}
    verdict = kvreplay.run(demo, **asked).summary.verdict
    assert verdict.sentence.startswith("These GPUs cannot carry the trace")
    assert verdict.plan_command.startswith("kvreplay plan")


def test_a_token_is_priced_as_run_and_at_full_load():
    # 100 requests of 101 tokens take 69.4 s, at 0.001 a second. Without gaps they take 10 s.
    rows = requests_at(0.7 * n for n in range(100))
    serving = served(rows, gpus=1, slo_ttft="150ms", attainment=0.95, price="h100=3.6")
    assert serving.cost == pytest.approx(0.0694)
    assert serving.price_per_million_tokens_as_run == pytest.approx(0.0694 / 10_100 * 1e6)
    assert serving.price_per_million_tokens == pytest.approx(0.01 / 10_100 * 1e6, rel=0.02)


def test_a_report_with_prices_leads_with_what_the_run_costs(cli, demo_path):
    out = cli("run", demo_path, "--layout", "colocated", "--price", "h20=1").out
    assert out.startswith("With colocated, the run costs 1.5")  # 8 GPUs for 0.19 hours


def test_a_frontier_leads_with_a_point_that_meets_the_slo(demo):
    summary = kvreplay.frontier(demo, gpus=2, **ONE_POOL).summary
    assert {point.meets_slo for point in summary.points} == {True, False}
    assert summary.sentence.startswith("The most throughput with 95% in the SLO is")


def test_a_plan_refuses_one_kv_pool_for_several_gpus(demo):
    with pytest.raises(kvreplay.UsageError, match="--kv-pool is that of one kind of GPU"):
        kvreplay.plan(demo, gpu=["h20", "h100"], kv_pool="5GB", **ONE_POOL)


def test_a_plan_carries_a_burst(shared):
    path = shared / "cases" / "defaults" / "burst.jsonl.gz"
    assert kvreplay.plan(path, **ONE_POOL).summary.winner.gpus == 10
    assert kvreplay.plan(path, **ONE_POOL, window="none").summary.winner.gpus == 1


def test_a_plan_carries_the_peak_of_azures_trace(shared):
    winner = kvreplay.plan(shared / "traces" / "azure", **LLAMA_70B).summary.winner
    assert (winner.gpus, winner.serving.worst_window_attainment >= 0.95) == (15, True)


def test_a_plan_buys_no_gpus_for_the_ticks_of_a_clock(shared):
    [path] = (shared / "traces" / "mooncake").glob("conversation*")
    asked = {"slo_ttft": "5s", "gpus": 128, "layout": "colocated", "router": "cache-aware"}
    assert kvreplay.plan(path, **LLAMA_70B, **asked, window="none").summary.winner.gpus == 32


def test_the_router_is_blamed_for_an_overload_that_another_ends(shared):
    asked = {"model": "kimi-k2.5", "gpu": "b200", "gpus": 128, "sessions": 500, "slo_ttft": "10s"}
    layouts = ["colocated", "19p13d"]
    result = kvreplay.run(shared / "traces" / "weka", **asked, tier="host:1TB", layout=layouts)
    verdict = result.summary.verdict
    assert verdict.sentence.startswith("The router overloads these GPUs: with kv-aware,")
    assert float(re.search(r"([\d.]+)% do", verdict.sentence)[1]) > 85
    assert verdict.plan_command is None
