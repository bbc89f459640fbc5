import json
import re
import runpy
from operator import gt, lt

import numpy as np
import pytest

import kvreplay


class Lru(kvreplay.EvictionPolicy):
    def rank(self, prefix):
        return prefix.last_used


class RadixLfu(kvreplay.EvictionPolicy):
    whole_nodes = True

    def rank(self, prefix):
        return prefix.uses


class ShortestJob(kvreplay.QueueOrder):
    def priority(self, request, cached_tokens):
        return request.input_tokens - cached_tokens


class Flat(kvreplay.CostModel):
    def seconds(self, step):
        return 0.1 if step.prefills else 0.01


def answering(base, method, answer):
    def reply(self, *arguments):
        if isinstance(answer, Exception):
            raise answer
        return answer

    return type("Faulty", (base,), {method: reply, "__module__": "mine"})


@pytest.mark.parametrize(
    ("option", "plugin", "built_in"),
    [
        ("cache", Lru, "lru"),
        ("cache", (RadixLfu(), "5GB"), "radix-lfu:5GB"),
        ("queue", ShortestJob, "shortest-job"),
    ],
)
def test_a_plugin_can_do_just_what_a_built_in_does(demo, option, plugin, built_in):
    options = {"layout": ["colocated", "3p1d"], "gpus": 4, "speedup": 6, "kv_pool": "8GB"}
    ours, theirs = (kvreplay.run(demo, **options, **{option: v}) for v in (plugin, built_in))
    assert ours.requests.equals(theirs.requests)
    assert all(ours.latencies[name].equals(frame) for name, frame in theirs.latencies.items())


def test_a_cost_plugin_times_both_the_requests_and_the_steps(demo):
    result = kvreplay.run(
        demo, cost=Flat, layout="colocated", concurrency=1, gpus=1, cache="infinite"
    )
    joined = result.requests.join(result.latencies["colocated"], on="request")
    np.testing.assert_allclose(joined["decode_s"], 0.01 * (joined["output_tokens"] - 1))
    np.testing.assert_allclose(joined["e2e_ms"], 1000 * (joined["prefill_s"] + joined["decode_s"]))
    assert "not been measured" in result.summary.verdict.accuracy


def test_a_step_too_long_for_the_clock_is_not_classified_under_a_cost_plugin(tmp_path):
    slow = tmp_path / "slow.toml"
    slow.write_text(
        'version = 1\nname = "slow"\nmemory_bytes = 285520809984\n'
        "bf16_flops_per_s = 4.2e7\nmemory_bytes_per_s = 6.3e4\n"
    )
    rows = [{"timestamp": 0, "input_length": 2, "output_length": 3}] * 8
    replicas = {"gpus": 4, "tp": 2, "ep": 2, "attention_dp": True, "layout": "1p1d"}
    with pytest.raises(kvreplay.DeploymentError, match="the limit is a day"):
        kvreplay.run(
            rows, time_unit="ms", model="gpt-oss-20b", cost=Flat, decode_gpu=str(slow), **replicas
        )


@pytest.mark.parametrize(
    ("option", "base", "method", "answers"),
    [
        ("cache", kvreplay.EvictionPolicy, "rank", [None, float("nan"), "1"]),
        ("router", kvreplay.Router, "route", [8, -1, 1.0, True, None, 2**70]),
        ("queue", kvreplay.QueueOrder, "priority", [None, (1, "2"), (), [1], float("nan")]),
        ("cost", kvreplay.CostModel, "seconds", [0, -1, float("inf")]),
    ],
)
def test_a_plugins_fault_names_it_and_the_request(demo, option, base, method, answers):
    for answer in [KeyError("oops"), *answers]:
        with pytest.raises(kvreplay.PluginError, match=r"mine\.Faulty .* at request \d+"):
            kvreplay.run(demo, layout="colocated", **{option: answering(base, method, answer)})


def test_a_router_cannot_change_what_it_is_shown(demo):
    class Vandal(kvreplay.Router):
        def route(self, request, replicas):
            replicas.requests[0] = 5

    with pytest.raises(kvreplay.PluginError, match="read-only"):
        kvreplay.run(demo, router=Vandal)


def test_the_wrong_kind_of_class_is_refused(demo):
    with pytest.raises(kvreplay.UsageError, match=r"is not a kvreplay\.Router"):
        kvreplay.run(demo, router=Lru)
    with pytest.raises(kvreplay.PluginError, match="cannot make an instance"):
        kvreplay.run(demo, router=kvreplay.Router)


def test_the_command_line_takes_dotted_names_and_entry_points(cli, root, tmp_path, monkeypatch):
    info = tmp_path / "mine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    entry = "soonest = examples.least_prefill:LeastPrefill"
    (info / "entry_points.txt").write_text(f"[kvreplay.plugins]\n{entry}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(root)

    def summary(router):
        return cli(
            "run", "traces/w600.jsonl", "--layout", "colocated", "--json", "--router", router
        )

    names = ("soonest", "examples.least_prefill.LeastPrefill")
    short, dotted = (json.loads(summary(name).out)["serving"][0] for name in names)
    assert short | {"router": names[1]} == dotted
    assert "cannot load the Router no.Such" in summary("no.Such").err


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("keep_long_prompts", "KeepLongPrompts:8GB: hit rate"),
        ("earliest_deadline", "EarliestDeadline: TTFT"),
        ("linear_cost", "TPOT p50"),
        ("own_simulator", "hit rate"),
    ],
)
def test_each_example_is_short_and_runs(root, monkeypatch, capsys, name, printed):
    path = root / "examples" / f"{name}.py"
    assert len(path.read_text().splitlines()) < 30
    monkeypatch.chdir(root)
    runpy.run_path(str(path), run_name="__main__")
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "compares"),
    [
        ("least_prefill", lt),
        ("two_choices", gt),
        ("router_queue", lt),
        ("early_rejection", gt),
        ("fair_queue", lt),
        ("keep_through_tool_call", gt),
        ("switch_roles", gt),
        ("budget_from_slo", lt),
        ("feedback_queues", lt),
        ("migrate_to_balance", lt),
        ("keep_or_swap", gt),
        ("prefetch_queued", lt),
        ("flops_per_byte", lt),
        ("least_served_task", lt),
        ("learning_router", lt),
    ],
)
def test_each_scheduler_and_its_baseline_give_the_documented_figures(
    root, monkeypatch, capsys, name, compares
):
    path = root / "examples" / f"{name}.py"
    assert len(path.read_text().splitlines()) < 50
    monkeypatch.chdir(root)
    monkeypatch.setattr("sys.argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    own, baseline = re.findall(r"([\d.,]+)(?:%| ms)", capsys.readouterr().out)
    assert compares(float(own.replace(",", "")), float(baseline.replace(",", "")))
    [row] = [line for line in (root / "docs/library.md").open() if f"| `{name}.py`" in line]
    assert re.findall(r"([\d.,]+)(?:%| ms) ", row)[-2:] == [own, baseline]
