"""What the pages of a run and of a curve say."""

import json
import os
import shutil

import numpy as np
import polars as pl
import pytest

import kvreplay
from kvreplay.report.files.folder import Saved
from kvreplay.report.html.page import write_report
from kvreplay.report.html.run_charts import run_charts
from kvreplay.words import formatting
from reports.folders import SMALL, SMALL_FLAGS, Page, chat_rows, in_shell, summary_in, write_trace

needs_bash = pytest.mark.skipif(shutil.which("bash") is None, reason="needs bash, which is absent")


def drawn(folder, title):
    """The rows of a figure's last layer."""
    sections = run_charts((saved := Saved(folder)).summary(), saved).values()
    figures = {figure.title: figure for charts in sections for figure in charts.figures}
    chart = figures[title].chart
    return pl.DataFrame((chart.layer[-1] if len(chart.layer) > 1 else chart).data["values"])


def test_a_runs_answer_comes_first(run_result, run_folder):
    page, verdict = Page(run_folder), run_result.summary.verdict
    lead = page.texts("header")[0]
    assert (
        lead.index("saves computing") < lead.index("compute-bound") < lead.index(verdict.sentence)
    )
    assert verdict.accuracy in page.text
    assert all(warning in page.texts("aside")[0] for warning in run_result.summary.warnings)
    assert "the first 6 requests are warm-up" in page.text
    for layout in run_result.summary.serving:
        rows = (row for row in page.texts("tr") if row.startswith(layout.layout))
        assert sum(formatting.latency(layout.ttft_ms.p99) in row for row in rows) == 1


def test_a_run_that_completes_nothing_still_shows_its_gpu_hours(cli, chat_trace, tmp_path):
    flags = ["--gpus", 1, "--layout", "colocated", "--fail", "3s:0", "--warmup", 0.8]
    cli("run", chat_trace, *flags, "--price", "h20=2", "--out", tmp_path)
    assert summary_in(tmp_path)["serving"][0]["completed"] == 0
    assert any("GPU-hours" in heading for heading in Page(tmp_path).texts("th"))


def test_a_curves_answer_comes_first(curve_folder):
    (point,) = (t["point"] for t in summary_in(curve_folder)["targets"] if t["share"] == 0.9)
    size = formatting.size(point["capacity_bytes"])
    assert Page(curve_folder).texts("h1") == [f"{size} of cache gets 90% of the possible hits."]


def test_the_distributions_pass_through_the_summarys_percentiles(run_result, run_folder):
    rows = drawn(run_folder, "Time to first token (TTFT)")
    for share, name in ((0.5, "p50"), (0.99, "p99")):
        expected = sorted(getattr(layout.ttft_ms, name) for layout in run_result.summary.serving)
        assert sorted(rows.filter(y=share)["x"]) == pytest.approx(expected)


def test_the_roofline_holds_each_measured_request_under_its_roof(run_result, run_folder):
    cells, roofline = drawn(run_folder, "Requests on the roofline"), run_result.summary.roofline
    phases = (roofline.prefill, roofline.decode)
    assert cells["count"].sum() == sum(each.compute_bound + each.memory_bound for each in phases)
    roof = roofline.peak_flops_per_s / 1e12 * np.minimum(1, cells["x"].to_numpy() / roofline.ridge)
    assert 0.2 < (cells["y"].to_numpy() / roof).max() <= 1


def test_requests_in_flight_obey_littles_law(run_result, run_folder):
    rows = drawn(run_folder, "Requests in flight")
    areas = [np.trapezoid(line["y"], line["x"]) for line in rows.partition_by("series")]
    totals = [frame["e2e_ms"].sum() / 1000 for frame in run_result.latencies.values()]
    assert len(areas) == 2
    assert all(any(area == pytest.approx(total) for total in totals) for area in areas)


def test_only_all_and_none_are_rounded_to_the_ends():
    shown = [
        formatting.share(fraction) for fraction in (0, 1e-6, 0.0002, 0.5, 0.9998, 0.99999, 1, None)
    ]
    assert shown == ["0.0%", "<0.01%", "0.02%", "50.0%", "99.98%", ">99.99%", "100.0%", "n/a"]


@needs_bash
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (
            "it's a $trace;`id`.jsonl",
            "run --gpus 1 --cache radix:1GB --cache infinite --partial-blocks --warmup 0.25 "
            "--speedup 1e3 --slo-ttft 0.5 --tier ssd:1TB:7GB/s --seed 3 --growth 1.5 --dtype fp8",
        ),
        ("-a\tb\n\x1b[31m\u202e'\\é.jsonl", "curve --cache lru --size 1GB --target 0.75 --tp 2"),
    ],
)
def test_the_command_on_the_page_gives_the_same_summary(
    cli, tmp_path, monkeypatch, no_charts, name, arguments
):
    monkeypatch.chdir(tmp_path)
    write_trace(tmp_path / name)
    assert cli(*arguments.split(), "--out", "out", "--", name).status == 0
    command, *_ = Page(tmp_path / "out").texts("code")
    program, kind, rest = command.split(" ", 2)
    assert json.loads(in_shell(f"{program} {kind} --json {rest}")) == summary_in(tmp_path / "out")


def test_a_trace_given_from_python_has_a_stand_in(tmp_path, no_charts):
    kvreplay.save(kvreplay.run(pl.DataFrame(chat_rows()), **SMALL, layout="none"), tmp_path)
    page = Page(tmp_path)
    assert page.texts("code")[0].startswith("kvreplay run TRACE --model llama-3.1-8b")
    assert "with TRACE standing for the trace" in page.text


def test_names_from_users_stay_text(cli, run_folder, tmp_path):
    name = "<img src=x onerror=alert(1)>{{7*7}}&amp;\"'\x07\uffff" + os.fsdecode(b"\xff")
    tier = '</title></svg><script>alert("x")</script>'
    trace, out = write_trace(tmp_path / f"{name}.jsonl"), tmp_path / "out"
    options = ["--layout", "colocated", "--cache", "lru:100MB", "--tier", f"{tier}:1TB:70GB/s"]
    assert cli("run", trace, *SMALL_FLAGS, *options, "--out", out).status == 0
    page, plain = Page(out), Page(run_folder)
    assert "<img src=x onerror=alert(1)>{{7*7}}&amp;\"'\\x07" in page.texts("title")[0]
    assert any(tier in tip for tip in page.texts("title")[1:])
    assert page.tags <= plain.tags | {"aside"}
    assert page.attributes <= plain.attributes


ONE = {"timestamp": 0, "input_length": 700, "output_length": 1, "hash_ids": [1, 2]}
ODD_RUNS = {
    "No prefix is reused": ([ONE], {"block_size": 512}),
    "no block ids": ([{k: row[k] for k in list(row)[:3]} for row in chat_rows()], {}),
    "No layout completes a request": ([ONE | {"output_length": 10**7}] * 2, {"block_size": 512}),
    "a closed loop of 4 clients": (
        chat_rows(),
        {"concurrency": 4, "layout": ["colocated", "conditional"]},
    ),
    "The line has no time to live": (
        chat_rows(),
        {"layout": "none", "ttl": 1, "cache": ["infinite", "lru:0GB"]},
    ),
}


@pytest.mark.parametrize("phrase", ODD_RUNS)
def test_an_odd_run_has_a_page_with_no_broken_figure(tmp_path, phrase):
    rows, options = ODD_RUNS[phrase]
    result = kvreplay.run(write_trace(tmp_path / "t.jsonl", rows), **SMALL, **options)
    html = kvreplay.save(result, tmp_path).read_text(encoding="utf-8")
    assert phrase in html
    assert [word for word in ("NaN", "nan%", "None", "undefined", "Infinity") if word in html] == []


def test_a_curve_with_no_reuse_says_so(tmp_path):
    kvreplay.save(kvreplay.curve(pl.DataFrame([ONE]), block_size=512), tmp_path)
    assert Page(tmp_path).texts("h1") == ["No prefix is reused, so no cache helps."]


def test_a_million_requests_stay_under_5_mb(run_result, run_folder, tmp_path):
    """The small run's rows, repeated and scattered, stand in for a long simulation."""
    folder, generator = shutil.copytree(run_folder, tmp_path / "big"), np.random.default_rng(0)
    for name, copies in (("requests", 1), ("latencies", 3), ("curve", 0)):
        path = folder / f"{name}.parquet"
        frame, metadata = pl.read_parquet(path), pl.read_parquet_metadata(path)
        if copies:
            frame = frame[generator.integers(frame.height, size=copies * 10**6)]
            noise = pl.Series(generator.lognormal(0, 2, frame.height))
            frame = frame.with_columns(pl.col(pl.Float64).exclude("^.*_flops$") * noise)
            frame = frame.with_columns(pl.col("^.*_flops$") * noise.reverse())
        else:
            blocks = np.linspace(0, frame["capacity_bytes"][-1], 10**6)
            rates = np.interp(blocks, frame["capacity_bytes"], frame["hit_rate"])
            frame = pl.DataFrame({"capacity_bytes": blocks, "hit_rate": rates})
        del metadata["ARROW:schema"]
        frame.write_parquet(path, metadata=metadata, compression="uncompressed")
    assert write_report(folder).stat().st_size < 5_000_000
    assert len(Page(folder).texts("svg")) == len(Page(run_folder).texts("svg"))
