import json
import shlex
from itertools import pairwise, product

import pytest

import kvreplay
from planning.small_traces import LLAMA, chat_rows, write_rows

ROWS = chat_rows(0, 64, output_tokens=(20, 200))
SPACE = LLAMA | {"gpus": 4, "workers": 1}


def figures(each):
    return each.output_tokens_per_s_per_gpu, each.tokens_per_s_per_user


def test_the_colocated_line_is_the_pareto_set_of_every_run():
    loads = [1, 2, 4, 8, 16]
    found = kvreplay.frontier(ROWS, layout="colocated", **SPACE).summary.points
    runs = [
        figures(
            kvreplay.run(
                ROWS, **LLAMA, gpus=4, tp=tp, concurrency=n, layout="colocated"
            ).summary.serving[0]
        )
        for tp, n in product([1, 2, 4], loads)
    ]
    best = {a for a in runs if not any(b != a and b[0] >= a[0] and b[1] >= a[1] for b in runs)}
    assert [figures(point) for point in found] == sorted(best, reverse=True)
    assert len(found) > 2


def test_each_gpu_and_family_has_a_line_and_each_points_command_reproduces_it(cli, tmp_path):
    trace = write_rows(tmp_path / "it's.jsonl", ROWS)
    flags = "--model llama-3.1-8b --gpu h100 --gpu h20 --gpus 4"
    flags += " --price h100=3 --price h20=1 --workers 1"
    printed = cli(
        "frontier",
        trace,
        *flags.split(),
        "--concurrency",
        2,
        "--concurrency",
        16,
        "--out",
        tmp_path / "out",
    )
    saved = json.loads((tmp_path / "out" / "summary.json").read_text())
    lines = {(point["gpu"], point["family"]) for point in saved["points"]}
    assert lines == set(product(["h100", "h20"], ["colocated", "pd"]))
    for point in saved["points"]:
        assert point["command"] in printed.out
        [run] = json.loads(cli(*shlex.split(point["command"])[1:], "--json").out)["serving"]
        for key in (
            "output_tokens_per_s_per_gpu",
            "tokens_per_s_per_user",
            "price_per_million_tokens",
        ):
            assert run[key] == pytest.approx(point[key], rel=1e-12)
    again = cli(*shlex.split(saved["command"])[1:], "--workers", 1, "--json")
    assert json.loads(again.out) == saved
    assert "Throughput against speed" in (tmp_path / "out" / "report.html").read_text()


def test_sessions_are_the_load_if_they_are_given(root):
    trace = kvreplay.read_trace(root / "traces" / "w600.jsonl")
    options = {"sessions": 40, "duration": "2min", "tp": 1, "layout": "colocated"}
    summary = kvreplay.frontier(trace, **SPACE, **options).summary
    assert summary.load == "sessions"
    assert all(a.load > b.load for a, b in pairwise(summary.points))
    point = summary.points[0]
    assert figures(kvreplay.run(trace, **point.options).summary.serving[0]) == figures(point)


def test_a_long_trace_is_screened_but_each_point_is_of_the_whole(monkeypatch):
    monkeypatch.setattr("kvreplay.search.frontier.sweep._LEAST_REQUESTS", 10)
    for point in kvreplay.frontier(ROWS, concurrency=[1, 2], **SPACE).summary.points:
        assert figures(kvreplay.run(ROWS, **point.options).summary.serving[0]) == figures(point)


def test_a_starved_prefill_pool_does_not_pass_for_speed():
    for point in kvreplay.frontier(ROWS, layout="pd", concurrency=[2, 32], **SPACE).summary.points:
        assert kvreplay.run(ROWS, **point.options).summary.serving[0].latency_shares.queue <= 1 / 3


def test_a_point_meets_the_slo_only_if_each_class_does():
    rows = [row | {"tier": "vip" if n == 9 else "free"} for n, row in enumerate(ROWS)]
    classes = {"class_by": "tier", "class_": "vip:ttft=1ms", "concurrency": 1, "tp": 1}
    points = kvreplay.frontier(rows, **SPACE, **classes).summary.points
    assert {(point.slo_attainment > 0.95, point.meets_slo) for point in points} == {(True, False)}
    grid = {"speedup": [0.1, 0.2]}
    options = LLAMA | classes | {"concurrency": None, "layout": "colocated"}
    study = {"traces": [rows], "options": {k: v for k, v in options.items() if v}, "grid": grid}
    assert kvreplay.sweep(study, workers=1).summary.sentence.startswith("At no load")
