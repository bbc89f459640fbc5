"""`convert --for`, and the steps with which a plan ends."""

import json
import shlex

import pytest

import kvreplay
from kvreplay.experiment.layouts import Layout
from kvreplay.search.plan.proof import smallest_unit

DEPLOYMENT = {"model": "llama-3.1-8b", "gpu": "h100"}


def turn(session, timestamp, ids, tail=5):
    row = {"session_id": session, "timestamp": timestamp, "e2e_ms": 400, "output_length": 20}
    return row | {"input_length": 16 * len(ids) + tail, "block_size": 16, "hash_ids": list(ids)}


# The last turn of b is asked again with another end, so the one before it is needed whole.
ROWS = [
    turn("a", 0, range(10)),
    turn("b", 100, [0, 1, 50, 51]),
    turn("a", 1400, range(15)),
    turn("b", 2000, [0, 1, *range(50, 60)]),
    turn("a", 3800, range(20)),
    turn("b", 5000, [0, 1, *range(50, 57), 90]),
]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "turns.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return path


def exported(cli, source, *options):
    outcome = cli("convert", source, "--out", "sent.jsonl", *options)
    assert outcome.status == 0, outcome.err
    rows = list(map(json.loads, source.with_name("sent.jsonl").read_text().splitlines()))
    return rows, shlex.split(outcome.out), outcome.err


def test_aiperf_gets_turns_as_new_tokens_after_their_think_times(cli, source):
    rows, command, err = exported(cli, source, "--for", "aiperf", "--model", "llama-3.1-8b")
    assert [row["session_id"] for row in rows] == ["s0", "s1", "s0", "s2", "s0", "s3"]
    assert [row["input_length"] for row in rows] == [165, 69, 60, 197, 60, 165]
    assert [row.get("delay") for row in rows] == [None, None, 1000, None, 2000, None]
    assert [row.get("timestamp") for row in rows] == [0, 100, None, 2000, None, 5000]
    assert all(len(row["hash_ids"]) == -(-row["input_length"] // 16) for row in rows)
    assert {"chat", "--model=meta-llama/Llama-3.1-8B-Instruct"} <= set(command)
    assert "sends 2 turns by the clock" in err
    again = kvreplay.run("sent.jsonl", layout="none").requests.sort("input_tokens", "cached_tokens")
    assert again["input_tokens"].to_list() == [69, 165, 165, 197, 245, 325]
    assert again["cached_tokens"].to_list() == [32, 0, 144, 64, 176, 256]


def test_vllm_gets_whole_prompts_by_the_clock_of_the_planned_load(cli, source):
    load = {"growth": 3, "speedup": 2}
    rows, command, _ = exported(cli, source, "--for", "vllm", "--growth", 3, "--speedup", 2)
    planned, sent = (
        kvreplay.run(source, layout="none", **load),
        kvreplay.run("sent.jsonl", layout="none"),
    )
    for column in ("input_tokens", "output_tokens", "cached_tokens"):
        assert sent.requests[column].to_list() == planned.requests[column].to_list()
    assert sent.summary.trace.duration_s == pytest.approx(
        planned.summary.trace.duration_s / 2, abs=1e-3
    )
    assert command[command.index("--num-prompts") + 1] == str(len(rows)) == "18"


def test_sessions_are_exported_for_their_duration(cli, source):
    rows, _, _ = exported(cli, source, "--for", "vllm", "--sessions", 3, "--duration", "60s")
    assert (
        355 < rows[-1]["timestamp"] / 1e3 < 370
    )  # after the caches' fill, and five minutes of run-up


def test_a_generator_takes_only_plain_jsonl(cli, source):
    assert "plain .jsonl" in cli("convert", source, "--for", "aiperf", "--out", "a.parquet").err


def test_aiperfs_turns_are_joined_by_their_sessions_at_the_times_and_lengths_that_they_had(
    cli, source
):
    exported(cli, source, "--for", "aiperf")
    sent = [("s0", 0, 0, 165), ("s1", 0, 100, 69), ("s2", 0, 2000, 197), ("s0", 1, 2500, 255)]
    sent += [("s3", 0, 5000, 165), ("s0", 2, 6000, 345)]

    def record(number, session, place, start_ms, tokens):
        values = {"usage_prompt_tokens": tokens, "usage_completion_tokens": 20}
        values |= {"time_to_first_token": 30 + number, "request_latency": 400}
        about = {"session_num": number, "conversation_id": session, "turn_index": place}
        metrics = {name: {"value": value, "unit": "ms"} for name, value in values.items()}
        return {"metadata": about | {"request_start_ns": start_ms * 10**6}, "metrics": metrics}

    lines = [json.dumps(record(number, *each)) for number, each in enumerate(sent)]
    source.with_name("results.jsonl").write_text("\n".join(reversed(lines)))
    rows = kvreplay.compare("results.jsonl", sent="sent.jsonl", gpus=1, **DEPLOYMENT).requests
    assert rows["observed_ttft_ms"].to_list() == [30, 31, 32, 33, 34, 35]
    assert rows["arrival_s"].to_list() == [0, 0.1, 2, 2.5, 5, 6]
    assert rows["input_tokens"].to_list() == [165, 69, 197, 255, 165, 345]
    assert rows["predicted_cached_tokens"].to_list() == [0, 32, 64, 176, 144, 272]


@pytest.mark.parametrize(
    ("layout", "unit", "share"),
    [((8,), (1, 0), 1 / 8), ((6, 2), (3, 1), 1 / 2), ((3, 7), (1, 2), 2 / 7)],
)
def test_a_unit_is_no_busier_than_the_plans_replicas(layout, unit, share):
    assert smallest_unit(Layout(*layout)) == (Layout(*unit), pytest.approx(share))


def test_a_plan_ends_with_its_proof(cli, source):
    options = {"growth": 200, "seeds": 1, "layout": "colocated", "tp": 1, "max_seqs": 8}
    plan = kvreplay.plan(source, **options, **DEPLOYMENT).summary
    start, export, send, fit, again = (shlex.split(step.line) for step in plan.proof.steps)
    assert plan.winner.gpus > 1
    assert start[start.index("--max-num-seqs") + 1] == fit[fit.index("--max-seqs") + 1] == "8"
    assert cli(*export[1:]).out.split()[:-1] == send[:-1]
    requests = len(kvreplay.read_trace("proof.jsonl"))
    assert requests == pytest.approx(1200 / plan.winner.gpus, abs=3)
    assert fit[fit.index("--gpus") + 1] == "1"
    assert again == [*shlex.split(plan.command), "--cost", fit[-1]]
    (alone,) = kvreplay.run("proof.jsonl", gpus=1, tp=1, max_seqs=8, **DEPLOYMENT).summary.serving
    assert plan.proof.tpot_ms[0] < alone.tpot_ms.mean < plan.proof.tpot_ms[1]
    assert plan.proof.ttft_ms[0] < alone.ttft_ms.mean < plan.proof.ttft_ms[1]


def test_the_last_step_plans_on_the_gpu_that_was_measured(cli, source):
    given = {"gpu": ["h100", "a100"], "price": {"h100": 3, "a100": 2}, "follow_turns": False}
    plan = kvreplay.plan(source, model="llama-3.1-8b", gpus=2, **given).summary
    _, export, send, _, again = (shlex.split(step.line) for step in plan.proof.steps)
    assert cli(*export[1:]).out.split()[:-1] == send[:-1]
    assert ("completions" in send, "h100" in " ".join(again)) == (True, False)
    assert cli(*again[1:-2]).status == 0
