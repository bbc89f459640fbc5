"""`--router`: its options, the advice about it, and what `plan` tries."""

import random
import re

import pytest

import kvreplay
from planning.small_traces import chat_file, write_rows

QWEN = {"model": "qwen3-32b", "gpu": "h100", "tp": 2, "warmup": 0.3, "layout": "colocated"}


@pytest.fixture(scope="module")
def hot_prefixes(tmp_path_factory):
    """20 requests a second on 150 prefixes of 6,144 tokens, more than one replica can hold."""
    generator, rows, now_ms = random.Random(1), [], 0.0
    for number in range(2500):
        now_ms += generator.expovariate(0.02)
        first, own = 12 * generator.randrange(150), 10**6 + 3 * number
        ids = [*range(first, first + 12), *range(own, own + 3)]
        lengths = {"input_length": 7344, "output_length": generator.randint(150, 449)}
        rows.append({"timestamp": round(now_ms), **lengths, "hash_ids": ids})
    return kvreplay.read_trace(write_rows(tmp_path_factory.mktemp("hot") / "hot.jsonl", rows))


def test_a_hot_prefix_does_not_repel_its_own_traffic(hot_prefixes):
    [layout] = kvreplay.run(hot_prefixes, **QWEN, gpus=16).summary.serving
    assert not layout.overloaded
    assert layout.hit_rate > 0.6
    assert layout.slo_attainment > 0.9


def test_a_plan_tries_the_stacks_routers_that_look_at_the_caches(hot_prefixes):
    plan = kvreplay.plan(hot_prefixes, **QWEN, workers=1).summary
    assert {"kv-aware", "cache-aware", "llm-d"} <= set(plan.settings["router"])
    assert plan.winner.gpus <= 16


@pytest.mark.parametrize("most_requests", [20_000, 1500])
def test_a_run_names_a_router_that_loses_fewer_hits(hot_prefixes, most_requests, monkeypatch):
    monkeypatch.setattr("kvreplay.evaluate.advice._MOST_REQUESTS", most_requests)
    blind = kvreplay.run(hot_prefixes, **QWEN, gpus=16, router="round-robin").summary
    said = [blind.verdict.sentence, *blind.warnings]
    [advice] = (each for each in said if "--router " in each)
    named = advice.partition("--router ")[2].split()[0]
    better = kvreplay.run(hot_prefixes, **QWEN, gpus=16, router=named).summary
    assert better.serving[0].slo_attainment > blind.serving[0].slo_attainment
    assert not any("does better" in warning for warning in better.warnings)
    if most_requests > len(hot_prefixes):
        assert advice.startswith("The router overloads these GPUs")
        assert f"{better.serving[0].slo_attainment:.1%} do" in advice
        assert blind.verdict.plan_command is None
    else:
        assert "on the first 1,500 requests" in advice


def test_router_advice_is_measured_after_the_warm_up_of_sessions(demo, monkeypatch):
    options = {"sessions": 100, "duration": "30s", "gpus": 16, "layout": "colocated"}
    options |= {"attainment": 0.3}  # which it meets, so the advice is a warning with hit rates

    def rates(summary):
        [advice] = (warning for warning in summary.warnings if "does better" in warning)
        return advice, [float(each) for each in re.findall(r"([\d.]+)%", advice)[1:3]]

    whole = kvreplay.run(demo, **options, router="round-robin").summary
    # Fewer than the warm-up has, and all but one of those that follow it.
    most_requests = whole.trace.measured_requests - 1
    monkeypatch.setattr("kvreplay.evaluate.advice._MOST_REQUESTS", most_requests)
    advice, cut_rates = rates(kvreplay.run(demo, **options, router="round-robin").summary)
    assert f"on the first {most_requests:,} requests" in advice
    assert cut_rates == pytest.approx(rates(whole)[1], abs=0.5)


@pytest.mark.parametrize("router", ["sticky", "sticky:", " Sticky : ,"])
def test_sticky_infers_conversations_from_shared_prefixes(tmp_path, router):
    # 20 conversations of 3 turns behind one system prompt, with nothing that names them.
    rows = [
        {
            "timestamp": 30 * (20 * turn + talk),
            "input_length": 512 * (turn + 2),
            "output_length": 40 + talk,
            "hash_ids": [0, *(100 * (talk + 1) + block for block in range(turn + 1))],
        }
        for turn in range(3)
        for talk in range(20)
    ]
    result = kvreplay.run(write_rows(tmp_path / "t.jsonl", rows), router=router, layout="colocated")
    places = result.latencies["colocated"]["replica"].to_list()
    assert places[:20] == places[20:40] == places[40:]
    assert len(set(places)) == 8
    assert any("sticky infers 20 from" in warning for warning in result.summary.warnings)


def test_sticky_says_when_it_has_nothing_to_stick_to(tmp_path):
    rows = [{"timestamp": n, "input_length": 9, "output_length": 2} for n in range(3)]
    summary = kvreplay.run(write_rows(tmp_path / "t.jsonl", rows), router="sticky").summary
    assert any("the same as least-loaded" in warning for warning in summary.warnings)


def test_options_are_read_as_people_type_them(tmp_path):
    trace = chat_file(tmp_path)
    typed, clean, default = (
        kvreplay.run(trace, gpus=3, layout="colocated", router=router)
        for router in ("KV-Aware: Overlap-Credit = 0 ,", "kv-aware:overlap_credit=0", "kv-aware")
    )
    assert typed.latencies["colocated"].equals(clean.latencies["colocated"])
    assert clean.summary.serving[0].hit_rate < default.summary.serving[0].hit_rate
    assert "--router kv-aware:overlap_credit=0" in clean.command


@pytest.mark.parametrize(
    ("router", "message"),
    [
        ("llm-d:prefx=2", "unknown option of --router llm-d 'prefx'. Did you mean 'prefix'"),
        ("llm-d:prefix", "expected KEY=VALUE"),
        ("llm-d:prefix=much", "expected prefix to be a number from 0 to 1,000,000, got 'much'"),
        ("llm-d:prefix=nan", "expected prefix to be a number"),
        ("llm-d:kv=1,kv=2", "kv is given twice"),
        ("llm-d:guess_tokens=1.5", "a whole number"),
        ("kv-aware:host_weight=2", "from 0 to 1,"),
        ("lmetric:weight=2", "lmetric has no options"),
        ("llmd:prefix=2", "Did you mean 'llm-d'"),
    ],
)
def test_a_bad_router_is_refused_before_the_trace_is_read(router, message):
    with pytest.raises(kvreplay.UsageError, match=message):
        kvreplay.run("absent.jsonl", router=router)
