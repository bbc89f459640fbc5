"""Logs in the shapes that people have, from ../shared/cases, and their right values."""

import gzip
import shutil

import pytest

import kvreplay
from kvreplay import read_trace
from kvreplay.errors import DataError
from kvreplay.trace.tools.inspect import inspect_trace
from traces.helpers import contents, totals, unknown

PLAN = {"tp": 1, "layout": "colocated", "router": "kv-aware", "workers": 1}


@pytest.fixture
def cases(shared):
    return shared / "cases"


def ceiling(trace):
    return inspect_trace(trace)["ceiling"]["hit_tokens"]


@pytest.mark.parametrize(
    ("name", "right", "hit_tokens"),
    [
        ("blis_prefix_groups.csv", (16, 134_849, 527, 8.237), 106_496),
        ("anthropic_columns.csv", (7, 35_734, 1329, 87), ...),
        ("otel_input_without_cache.json", (5, 42_721, 1144, 43), ...),
        ("reasoning_outside_completion.jsonl", (7, 1408, 11_777, 105), ...),
        ("agentic_wait_for.jsonl", (4, 22_528, 207, 121.9), ...),
        ("codex_fork_alone.jsonl", (2, 22_703, 231, 10), ...),
        ("langfuse_export.jsonl", (8, 51_077, 1413, 122), ...),
        ("gemini_cli.json", (8, 78_144, 3236, 113), ...),
        ("bedrock_log.jsonl", (8, 91_952, 2359, 98), ...),
        ("agentic_v2.jsonl", (8, 4800, 461, 22.5), 3136),
        ("weka_short_ids.json", (5, 17_308, 1042, 52), 10_496),
        ("atif.json", (8, 74_060, 2148, 118), ...),
        ("aibrix_batches.jsonl", (16, 2527, 630, 13.113), ...),
        ("pi_session.jsonl", (6, 46_045, 1208, 46), ...),
        ("aiperf_payload.jsonl", (12, ..., 1876, 35.832), ...),
        ("otel_text_only.json", (6, ..., ..., 82), ...),
        ("swe_agent_history.traj", (6, ..., ..., ...), ...),
        ("message_list.traj.json", (5, ..., ..., ...), ...),
    ],
)
def test_a_format_gives_its_totals(cases, name, right, hit_tokens):
    trace = read_trace(cases / "formats" / name)
    pairs = zip((*totals(trace), ceiling(trace)), (*right, hit_tokens), strict=True)
    assert [(ours, value) for ours, value in pairs if value not in (..., ours)] == []


def test_the_other_formats(cases):
    billed = read_trace(cases / "formats/billing_header.jsonl")
    assert ceiling(billed) == pytest.approx(billed.observed_cached_tokens.sum(), rel=0.03)
    assert billed.observed_cached_tokens.sum() == 13_648
    assert read_trace(cases / "formats/claude_iterations.jsonl").input_tokens.max() == 9844
    named = {"timestamp": "launch_time", "input_length": "prompt_tokens", "ttft_ms": "ttft"}
    for column in ({}, named | {"output_length": "generation_tokens"}):
        log = read_trace(cases / "formats/ttft_in_seconds.csv", column=column)
        assert log.observed_ttft_ns.mean() / 1e6 == pytest.approx(167.5, abs=0.05)


@pytest.mark.parametrize("name", ["rows_twice.jsonl.gz", "rotated_parts", "logrotate_dir"])
def test_copies_and_parts_give_the_clean_trace(cases, name):
    clean = read_trace(cases / "defaults/clean.jsonl.gz")
    assert contents(read_trace(cases / "defaults" / name)) == contents(clean)


def test_a_file_beside_its_compressed_copy_counts_once(cases, tmp_path):
    packed = shutil.copy(cases / "defaults/clean.jsonl.gz", tmp_path / "t.jsonl.gz")
    (tmp_path / "t.jsonl").write_bytes(gzip.decompress(packed.read_bytes()))
    assert kvreplay.plan(tmp_path, **PLAN).summary.winner.gpus == 3  # 2 attain 94.4% at the peak


@pytest.mark.parametrize(
    ("name", "cause", "answer", "gpus"),
    [
        ("logged_at.jsonl.gz", "'logged_at' is not read", {"column": "timestamp=logged_at"}, 17),
        ("seconds_3days.jsonl.gz", "--time-unit s", {"time_unit": "s"}, 1),
        ("noout.jsonl.gz", "no output length", {"only_prefill": True}, 1),
    ],
)
def test_a_plan_is_refused_until_its_load_is_known(cases, name, cause, answer, gpus):
    with pytest.raises(DataError, match=cause):
        kvreplay.plan(cases / "defaults" / name, **PLAN)
    plan = kvreplay.plan(cases / "defaults" / name, **PLAN, **answer, gpus=32)
    assert plan.summary.winner.gpus == gpus


def test_the_other_readings(cases):
    def read(name, **options):
        return read_trace(cases / "defaults" / name, **options)

    assert unknown(read("../logs/guidellm_seconds.jsonl")) == ["implausible_pace"]
    durations = read("dur_seconds.jsonl.gz", column="duration=duration").observed_e2e_ns
    assert durations.mean() / 1e9 == pytest.approx(2.33, abs=0.15)
    assert round(read("excel_serial.csv").duration_s) == 522
    assert ceiling(read("cache_salt_ids.jsonl")) == ceiling(read("lora.jsonl")) == 0
    responses = read("responses_2100.jsonl.gz")
    assert round(ceiling(responses) / responses.input_tokens.sum(), 2) == 0.53
    assert read("litellm_n8.jsonl").output_tokens.tolist() == [100] * 8
    assert (
        totals(read("kubectl_ts.log"))
        == totals(read("docker-json.log"))
        == (40, 358_230, 7745, 33.905)
    )
