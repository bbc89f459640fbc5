import json
import shlex

import msgspec
import pytest
from msgspec import structs

import kvreplay
from kvreplay.cost.accuracy import Accuracy, Stretch
from kvreplay.cost.calibration import calibrated, shipped
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.words import formatting
from planning.small_traces import LLAMA, chat_file, chat_rows, write_rows

SMALL = LLAMA | {"gpus": 6, "tp": 1, "router": "kv-aware", "slo_ttft": "250ms", "workers": 1}
FLAGS = [
    "--model",
    "llama-3.1-8b",
    "--gpu",
    "h100",
    "--cost",
    "roofline",
    "--gpus",
    6,
    "--workers",
    1,
]


@pytest.fixture
def chat(tmp_path):
    return chat_file(tmp_path)


def plan(trace, **options):
    return kvreplay.plan(trace, **(SMALL | options)).summary


@pytest.mark.parametrize(
    "extra",
    [
        "",
        "--growth 1.5 --seed 3 --seeds 1 --speedup 0.7 --warmup 0.1 --router random --tp 1",
        "--layout conditional --conditional-tokens 900 --tp 1 --decode-tp 2 --overlap-transfer",
        "--tp 1 --kv-pool 30000tok --cache radix --tier host:64GB --queue shortest-job",
    ],
)
def test_the_printed_command_reproduces_the_winner(cli, tmp_path, extra):
    path = write_rows(tmp_path / "it's a trace.jsonl", chat_rows(0))
    flags = [*FLAGS, "--slo-ttft", "300ms", "--attainment", 0.9, *extra.split()]
    printed = cli("plan", path, *flags, "--out", tmp_path / "out")
    saved = json.loads((tmp_path / "out" / "summary.json").read_text())
    program, *arguments = shlex.split(printed.out.splitlines()[-1])
    [rerun] = json.loads(cli(*arguments, "--json").out)["serving"]
    assert (printed.status, program) == (0, "kvreplay")
    assert rerun | {"max_load_range": None} == saved["winner"]["serving"]
    assert rerun["slo_attainment"] >= 0.9
    assert not rerun["overloaded"]
    again = cli(*shlex.split(saved["command"])[1:], "--workers", 1, "--json")
    assert json.loads(again.out) == saved
    assert saved["winner"]["name"] in (tmp_path / "out" / "report.html").read_text()


def test_headroom_is_where_run_starts_to_fail(chat):
    winner = plan(chat, attainment=0.9, speedup=0.5).winner
    low, high = winner.headroom.holds_at, winner.headroom.breaks_at

    def meets(factor):
        [run] = kvreplay.run(chat, **winner.options | {"speedup": 0.5 * factor}).summary.serving
        return run.slo_attainment >= 0.9 and not run.overloaded

    assert 1 <= low < high <= 1.02 * low
    assert meets(low)
    assert not meets(high)
    assert sum(winner.limit.misses.values()) > 0.1


def test_a_trace_too_short_to_break_anything_has_no_breaking_point(chat):
    winner = plan(chat, slo_ttft="1h", slo_tpot="1h").winner
    assert (winner.gpus, winner.headroom.breaks_at, winner.limit.cause) == (1, None, None)


def test_price_per_million_tokens_by_hand(chat):
    winner, rows = plan(chat, price={"H100": 2.5}).winner, chat_rows(0)
    [most] = kvreplay.run(chat, **winner.options, speedup=winner.headroom.holds_at).summary.serving
    spent = winner.gpus * 2.5 * most.duration_s / 3600
    output = sum(row["output_length"] for row in rows)
    tokens = output + sum(row["input_length"] for row in rows)
    assert winner.price_per_hour == winner.gpus * 2.5
    assert winner.price_per_million_tokens == pytest.approx(spent / tokens * 1e6)
    assert winner.price_per_million_output_tokens == pytest.approx(spent / output * 1e6)
    assert plan(chat).winner.price_per_million_tokens is None


def test_growth_needs_more_gpus(chat):
    today, later = plan(chat, layout="colocated"), plan(chat, layout="colocated", growth=2, gpus=16)
    assert later.trace.requests == 2 * today.trace.requests
    assert later.winner.gpus > today.winner.gpus


def test_an_overloaded_deployment_does_not_win(tmp_path):
    trace = chat_file(tmp_path, requests=80, per_s=40)
    lax = {"slo_ttft": "1s", "slo_tpot": "1s"}
    [one] = kvreplay.run(trace, **LLAMA, **lax, gpus=1).summary.serving
    assert one.overloaded
    assert plan(trace, attainment=one.slo_attainment / 2, **lax).winner.gpus > 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layout": "colocated", "slo_tpot": "8ms", "slo_ttft": "1h", "gpus": 2}, "decode"),
        ({"layout": "colocated", "slo_tpot": "1h", "gpus": 1}, "queue"),
        ({"layout": "pd", "link": "100MB/s", "gpus": 3}, "transfer"),
        ({"slo_ttft": "10ms"}, "prompt_length"),
        ({"model": "llama-2-7b"}, "rejected"),
    ],
)
def test_the_limit_names_the_cause(chat, options, cause):
    summary = plan(chat, **options)
    closest = summary.colocated or summary.pd
    assert summary.winner is None
    assert closest.limit.cause == cause
    assert sum(closest.limit.misses.values()) == pytest.approx(1 - closest.slo_attainment)


def test_it_says_how_many_prompts_are_too_long_for_any_cluster(cli, tmp_path):
    rows = [
        {"timestamp": 10_000 * n, "input_length": 100_000 if n < 7 else 100, "output_length": 2}
        for n in range(100)
    ]
    result = cli("plan", write_rows(tmp_path / "t.jsonl", rows), *FLAGS, "--tp", 1)
    assert result.status == 0
    assert "7.0% of prompts exceed the TTFT limit" in result.out
    assert "kvreplay run" not in result.out
    assert "(0 simulated to the end, 0 stopped early, " in result.out


def test_it_names_the_closest_when_gpus_run_out(chat):
    assert "The closest is 2 × h100" in plan(chat, gpus=2, attainment=1, speedup=0.5).sentence
    summary = plan(chat, gpus=1, speedup=5)
    assert "None attains even 50% without a growing queue; 1 × h100, colocated" in summary.sentence
    assert "larger --gpus" in summary.sentence
    assert any("PD needs two replicas" in warning for warning in summary.warnings)


def test_the_frontier_shows_what_fewer_gpus_attain(chat):
    first, *_ = plan(chat, speedup=3, gpus=12, layout="colocated").frontier
    [run] = kvreplay.run(chat, **first.options).summary.serving
    assert (first.gpus, first.overloaded, first.meets_slo) == (2, True, False)
    assert (first.slo_attainment, first.overloaded) == (run.slo_attainment, run.overloaded)


def test_a_near_miss_does_not_read_as_the_target():
    shown = [formatting.share(each, 0.95) for each in (0.9496, 0.95, 0.951, 0.9996, 0.0004, 0, 1)]
    assert shown == ["94.96%", "95.0%", "95.1%", "99.96%", "0.04%", "0.0%", "100.0%"]
    assert [formatting.price(each) for each in (1234.5, 7.8, 4e-5)] == [
        "1,234.50",
        "7.80",
        "0.0000400",
    ]


def test_a_choice_survives_a_tiny_error_and_not_a_large_one(chat, monkeypatch):
    monkeypatch.setattr(Accuracy, "stretch", lambda *_: Stretch(1 - 1e-6, 1 + 1e-6))
    summary = plan(chat)
    assert [case.survives for case in summary.sensitivity] == [True, True]
    assert summary.gpus_range == [summary.winner.gpus] * 2

    monkeypatch.setattr(Accuracy, "stretch", lambda *_: Stretch(1 / 1.5, 2))
    summary = plan(chat, gpus=16, layout="colocated", slo_ttft="800ms", speedup=3)
    slower, faster = summary.sensitivity
    assert (slower.meets_slo, slower.survives) == (False, False)
    assert (faster.meets_slo, faster.survives) == (True, False)
    assert faster.cheapest.gpus < summary.winner.gpus < slower.cheapest.gpus
    assert (slower.prefill_factor, faster.prefill_factor) == (2, 1 / 1.5)
    assert slower.cheapest.name in summary.robustness
    assert summary.gpus_range == [faster.cheapest.gpus, slower.cheapest.gpus]


@pytest.mark.parametrize(("layout", "factors"), [("colocated", (2, 2)), ("pd", (4, 4))])
def test_a_split_winner_is_tested_against_the_error_under_pd(chat, tmp_path, layout, factors):
    profile = calibrated(load_gpu("h100"))
    errors = structs.replace(
        shipped().errors["roofline"], stretch=(1, 2), pd_stretch=(1, 4), reuse=None
    )
    file = tmp_path / "profile.json"
    file.write_bytes(msgspec.json.encode(structs.replace(profile, errors=errors)))
    slower, _ = plan(
        chat, cost=file, layout=layout, gpus=2, slo_ttft="1h", slo_tpot="1h"
    ).sensitivity
    assert (slower.prefill_factor, slower.decode_factor) == pytest.approx(factors)


class FlatCost(kvreplay.CostModel):
    def seconds(self, step):
        return 0.001


class LastReplica(kvreplay.Router):
    def route(self, request, replicas):
        return len(replicas) - 1


def test_a_plug_in_cost_is_not_bounded_by_the_roofline(chat):
    summary = plan(chat, cost=FlatCost, router=[LastReplica], slo_ttft="10ms", slo_tpot="2ms")
    assert summary.winner.gpus == 1
    assert summary.sensitivity == []
    assert "not tested" in summary.robustness


def test_by_default_each_tp_that_holds_the_weights_is_tried(chat):
    summary = plan(chat, model="llama-3.1-70b", tp=None, gpus=8, layout="colocated")
    assert summary.settings["tp"] == [2, 4, 8]


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--attainment 95", 2, "--attainment"),
        ("--layout 3p5d", 2, "colocated, conditional, pd"),
        ("--price 2.5", 2, "NAME=PRICE"),
        ("--price h100=nan", 2, "above 0"),
        ("--price h200=1", 2, "Did you mean 'h100'"),
        ("--price h100=1 --price h100=2", 2, "twice"),
        ("--gpu h200 --price h100=1", 2, "h200 has none"),
        ("--kv-pool 10GB", 2, "give that --tp"),
        ("--cache optimal", 2, "replay only"),
        ("--router kv-awar", 2, "Did you mean"),
        ("--dask tcp://127.0.0.1:1", 2, "give one"),
        ("--tp 8", 1, "--gpus is 6"),
        ("--tp 4 --layout pd", 1, "two replicas"),
        ("--model deepseek-v3", 1, "--gpus is 6"),
    ],
)
def test_bad_options_are_refused_before_the_trace_is_read(cli, flags, status, words):
    result = cli("plan", "absent.jsonl", *FLAGS, *flags.split())
    assert result.status == status
    assert words in result.err
