"""The guided search against the exhaustive one, and what each searches."""

import pytest
from msgspec.structs import replace

import kvreplay
from kvreplay.search.plan import guided
from kvreplay.search.plan.exhaustive import ExhaustiveSearch
from planning.random_spaces import random_space, winner_by
from planning.small_traces import LLAMA, chat_rows


def passes(rows, options):
    [run] = kvreplay.run(rows, **options).summary.serving
    return run.slo_attainment >= options.get("attainment", 0.95) and not run.overloaded


def test_it_finds_the_exhaustive_cost_on_49_of_50_random_spaces_and_never_a_winner_that_fails():
    agreed, costs = 0, set()
    for seed in range(50):
        rows, options = random_space(seed)
        found, proved = (
            winner_by(k, rows, options) for k in (guided.GuidedSearch, ExhaustiveSearch)
        )
        assert found is None or passes(rows, found[1])
        agreed += (found and found[0]) == (proved and proved[0])
        costs.add(proved and proved[0])
    assert agreed >= 49
    assert len(costs) > 5, "the spaces are too alike to test the search"


def test_a_long_trace_is_screened_on_a_sample_and_the_winner_runs_on_all_of_it(monkeypatch):
    monkeypatch.setattr(guided, "_SAMPLED_FROM", 100)
    monkeypatch.setattr(guided, "_SAMPLE", 60)
    rows = chat_rows(0, 300)
    space = LLAMA | {"gpus": 8, "tp": [1, 2], "router": "kv-aware", "slo_ttft": "300ms"}
    plan = kvreplay.plan(rows, workers=1, **space).summary
    assert (plan.search.method, plan.winner.serving.completed) == ("guided", 300)
    assert plan.search.sampled > 0
    assert passes(rows, plan.winner.options)
    counts = plan.search
    assert counts.simulated + counts.stopped_early + counts.passed_over == counts.deployments


def searched(**options):
    fixed = {"gpu": "h100", "gpus": 4, "router": "kv-aware", "layout": ["colocated", "pd"]}
    return kvreplay.plan(chat_rows(0), workers=1, **fixed | options).summary


def test_experts_and_attention_are_searched_unless_they_are_given():
    free = searched(model="qwen3-30b-a3b", tp=2).searched
    assert (free["ep"], free["attention_dp"]) == ([1, 2], [False, True])
    given = searched(model="qwen3-30b-a3b", tp=2, ep=2, attention_dp=False).searched
    assert (given["ep"], given["attention_dp"]) == ([2], [False])
    dense = searched(model="llama-3.1-8b", tp=2).settings
    assert (dense["ep"], dense["attention_dp"], dense["kv_dtype"]) == (1, False, "bf16")


def test_a_narrower_kv_type_wins_where_the_pool_is_the_limit():
    small = {
        "model": "llama-3.1-8b",
        "tp": 1,
        "kv_pool": "1.5GB",
        "gpus": 12,
        "layout": "colocated",
    }
    wide, both = searched(**small), searched(kv_dtype=["bf16", "fp8"], **small)
    assert both.winner.options["kv_dtype"] == "fp8"
    assert "fp8 KV" in both.winner.name
    assert wide.winner is None or both.winner.gpus < wide.winner.gpus


@pytest.mark.parametrize("exhaustive", [False, True])
def test_each_pool_can_have_its_own_gpu_and_the_best_of_each_kind_is_shown(exhaustive):
    prices = {"h100": 3, "h20": 1}
    pools = {"gpu": ["h100", "h20"], "prefill_gpu": "h100", "decode_gpu": "h20", "gpus": 6}
    plan = searched(model="llama-3.1-8b", tp=1, price=prices, exhaustive=exhaustive, **pools)
    assert [each.gpu for each in plan.by_gpu] == ["h100", "h20", "h100 and h20"]
    assert plan.winner.price_per_hour == min(c.price_per_hour for c in plan.by_gpu if c.meets_slo)
    prefill, decode = plan.pd.serving.pools
    assert plan.pd.price_per_hour == 3 * prefill.gpus + decode.gpus
    [rerun] = kvreplay.run(chat_rows(0), **plan.pd.options).summary.serving
    assert replace(rerun, max_load_range=None) == plan.pd.serving


def test_the_answer_is_printed_before_it_is_checked_and_progress_goes_to_a_log(
    cli, tmp_path, monkeypatch
):
    def stop(*_):
        raise kvreplay.DataError("stopped")

    monkeypatch.setattr("kvreplay.search.plan.plan.sensitivity", stop)
    result = cli(
        "plan", "traces/w600.jsonl", "--gpus", 4, "--tp", 1, "--layout", "colocated", "--workers", 1
    )
    assert result.out.startswith("The smallest deployment")
    assert "Sizing the likeliest designs" in result.err


def test_a_plans_settings_keep_their_types_and_can_be_given_again():
    first = searched(model="qwen3-30b-a3b", tp=2)
    assert [type(first.settings[name]) for name in ("ep", "attention_dp", "kv_dtype")] == [
        int,
        bool,
        str,
    ]
    assert (
        kvreplay.plan(chat_rows(0), workers=1, **first.settings).summary.winner.gpus
        >= first.winner.gpus
    )
