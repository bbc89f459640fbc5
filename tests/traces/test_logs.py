"""The logs of servers, gateways, benchmarks and coding agents."""

import json

import pytest

from kvreplay.errors import DataError
from kvreplay.library.reading import read_trace
from traces.helpers import arrivals_s, hit_blocks, lines, row
from traces.samples import (
    SAMPLES,
    aiperf_record,
    claude,
    codex,
    codex_count,
    litellm,
    sglang_facts,
    span,
)


def lengths(trace):
    return list(zip(trace.input_tokens.tolist(), trace.output_tokens.tolist(), strict=True))


def warns(trace, words):
    return any(words in warning for warning in trace.warnings)


def finished(second, request, tokens, **facts):
    out = {"meta_info": sglang_facts(second, tokens, **facts)}
    return {"event": "request.finished", "rid": "r", "obj": request, "out": out}


def test_sglangs_log_has_dated_lines_and_two_events_a_request(read):
    request = {"input_ids": list(range(40))}
    events = [
        {"event": "request.received", "rid": "r", "obj": request},
        finished(0, request, 40, first_token_latency=0.125, cached_tokens=0, dp_rank=1),
        finished(1, {"input_ids": [0]}, 1, id="HEALTH_CHECK_1"),
        finished(2, request, 40, cached_tokens=32, dp_rank=0),
        finished(3, request | {"lora_path": "a"}, 40),
        finished(4, request | {"extra_key": "a"}, 40),
    ]
    trace = read("".join(f"[2026-06-01 08:00:00] {json.dumps(one)}\n" for one in events))
    assert (arrivals_s(trace), hit_blocks(trace), trace.skipped) == ([0, 2, 3, 4], 2, 1)
    assert trace.observations() == {
        "ttft_ms": [125, None, None, None],
        "e2e_ms": [500] * 4,
        "cached_tokens": [0, 32, None, None],
        "replica": ["1", "0", None, None],
    }


def test_sglang_without_metrics_is_timed_back_from_its_end(read):
    events = [
        finished(0, {}, 40, request_received_ts=None, e2e_latency=e2e)
        | {"timestamp": f"2026-06-01T08:00:{end}"}
        for end, e2e in ((10, 1), (20, 8))
    ]
    trace = read(events)
    assert (arrivals_s(trace), trace.block_size) == ([0, 3], None)


def test_what_sglang_cut_from_a_prompt_is_not_shared(read):
    cut = {"input_ids": [*range(1024), "...", *range(1024)]}
    trace = read([finished(0, cut, 5000), finished(1, cut, 5000)])
    assert (lengths(trace), hit_blocks(trace)) == ([(5000, 2)] * 2, 64)
    assert warns(trace, "not logged whole")


def test_a_claude_code_reply_in_parts_is_one_request_and_a_copy_is_none(save):
    history = [claude(0), claude(4, "a", (2, 98, 0, 1)), claude(5), claude(6, "a", (2, 98, 0, 30))]
    helper = {"isSidechain": True, "agentId": "x"}
    later = [
        claude(7, **helper),
        claude(8, "b", (500, 0, 0, 3), **helper),
        claude(20),
        claude(21, "c", (2, 50, 98, 7)),
    ]
    copy = [line | {"sessionId": "resumed"} for line in history]
    trace = read_trace([save(history + later), save(copy), save([{"type": "x", "leafUuid": "u"}])])
    assert (arrivals_s(trace), lengths(trace)) == ([0, 7, 20], [(100, 30), (500, 3), (150, 7)])
    assert (trace.previous_turn.tolist(), trace.think_ns[2]) == ([-1, 0, 0], 12 * 10**9)
    assert trace.also_waits.by_request() == {2: [(1, 12 * 10**9, False)]}
    assert trace.observations() == {"e2e_ms": [6000, 1000, 1000], "cached_tokens": [0, 0, 98]}


def test_codex_counts_a_request_once_and_times_it_by_its_input(save):
    def item(second, kind, **more):
        return codex(second, "response_item", type=kind, **more)

    history = [
        item(1, "message", role="user"),
        item(3, "function_call"),
        item(4, "function_call_output"),
        item(5, "function_call"),
        item(8, "function_call_output"),
        codex_count(8, 100, 100),
        codex_count(9, 100, 100),
        item(10, "message", role="assistant"),
        codex_count(10, 150, 250),
    ]
    fork = [codex(50, "session_meta", id="b", forked_from_id="a")]
    fork += [codex_count(50, 100, 100), codex_count(50, 150, 250)]
    trace = read_trace([save(fork), save([codex(0, "session_meta", id="a"), *history])])
    assert (arrivals_s(trace), lengths(trace)) == ([0, 7], [(100, 9), (150, 9)])
    assert trace.observations() == {"e2e_ms": [4000, 2000], "cached_tokens": [50, 75]}


def test_aiperfs_failures_are_counted_and_its_sessions_kept(read):
    failed = aiperf_record(1, "b", 100, error={"code": 500})
    trace = read([aiperf_record(0, "a", 100), failed, aiperf_record(3, "a", 150)])
    assert (trace.skipped, trace.think_ns.tolist()) == (1, [-1, 2 * 10**9])
    assert trace.observations()["ttft_ms"] == [38.5, 38.5]
    assert warns(trace, "skipped 1 request that failed")


def test_otlp_spans_as_vllm_writes_them(read):
    def otlp(second, tokens):
        values = {
            "usage.prompt_tokens": {"intValue": str(tokens)},
            "usage.completion_tokens": {"intValue": "7"},
            "latency.time_to_first_token": {"doubleValue": 0.25},
        }
        start = (1_800_000_000 + second) * 10**9
        times = {"startTimeUnixNano": str(start), "endTimeUnixNano": str(start + 10**9)}
        return times | {
            "attributes": [{"key": f"gen_ai.{k}", "value": v} for k, v in values.items()]
        }

    spans = [otlp(0, 40), {"name": "GET /health"}, otlp(3, 50)]
    trace = read([{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}])
    assert (arrivals_s(trace), lengths(trace)) == ([0, 3], [(40, 7), (50, 7)])
    assert trace.observations() == {"ttft_ms": [250, 250], "e2e_ms": [1000, 1000]}


def test_an_agents_span_is_not_a_request_and_messages_may_have_parts(read):
    def chat_span(second, operation):
        messages = [{"role": "user", "parts": [{"type": "text", "content": "word " * 50}]}]
        counts = {"usage.input_tokens": 66, "usage.output_tokens": 1}
        return span(
            second, counts | {"operation.name": operation, "input.messages": json.dumps(messages)}
        )

    trace = read(
        [{"spans": [chat_span(0, "invoke_agent"), chat_span(1, "chat"), chat_span(2, "chat")]}]
    )
    assert (len(trace), hit_blocks(trace)) == (2, 4)


def test_litellm_has_a_ttft_only_when_streamed_and_skips_what_no_model_served(read):
    usage = json.dumps({"usage_object": {"prompt_tokens_details": {"cached_tokens": 64}}})
    trace = read(
        [
            litellm(0, 100, completionStartTime=1.8e9 + 0.25, metadata=usage),
            litellm(1, 100, completionStartTime=1.8e9 + 3),
            litellm(2, 100, cache_hit="True"),
            litellm(3, 100, status="failure"),
            litellm(4, 100, call_type="aembedding"),
        ]
    )
    assert (trace.skipped, trace.block_size) == (3, None)
    assert trace.observations() == {
        "ttft_ms": [250, None],
        "e2e_ms": [2000] * 2,
        "cached_tokens": [64, None],
    }


def test_spans_of_other_operations_are_counted(read):
    operations = ("chat", "embeddings", "rerank")
    trace = read([span(0, {"operation.name": one, "usage.input_tokens": 9}) for one in operations])
    assert (len(trace), trace.skipped, warns(trace, "--only-prefill")) == (1, 2, True)


def test_a_duration_is_in_the_unit_that_its_dates_show(read):
    trace = read([litellm(0, 100, startTime=1_800_000_000_000, endTime=1_800_000_002_500)])
    assert trace.observations() == {"e2e_ms": [2500]}


def test_a_codex_count_without_its_input_is_a_bad_row(read):
    broken = codex_count(9, 150, 250)
    broken["payload"]["info"]["last_token_usage"]["input_tokens"] = None
    with pytest.raises(DataError, match="line 2"):
        read([codex_count(5, 100, 100), broken])


def test_the_smaller_formats(read):
    hashes = read(SAMPLES["lmcache-hashes"])
    assert (hashes.block_size, hit_blocks(hashes), lengths(hashes)) == (256, 1, [(600, 0)] * 2)
    assert warns(hashes, "--only-prefill")
    agents = read(SAMPLES["llmservingsim"])
    assert agents.think_ns.tolist() == [-1, 50 * 10**6] * 2
    rag = read(SAMPLES["ragpulse"])
    assert (rag.duration_s, rag.block_size, warns(rag, "hit rate is unknown")) == (40, None, True)
    flat = read([{"input_toks": 70, "output_toks": 6, "arrival_time_ns": n} for n in (0, 10**9)])
    assert (flat.duration_s, lengths(flat)) == (1, [(70, 6)] * 2)
    burst = (
        "Timestamp,Session ID,Elapsed time,Request tokens,Response tokens\n0,a,4,9,1\n10,a,1,20,1\n"
    )
    assert read(burst).think_ns.tolist() == [-1, 6 * 10**9]


def turns(*tokens):
    return lines(
        {"timestamp": 1000 * i, "session_id": "a", "input_length": n, "output_length": 1}
        for i, n in enumerate(tokens)
    )


def test_without_prompts_a_longer_turn_extends_the_last_and_a_compacted_one_does_not(read):
    trace = read(turns(100, 200, 70, 90), prompts="whole", block_size=32)
    assert (trace.block_size, hit_blocks(trace)) == (32, 3 + 0 + 2)
    assert "turns extend the one before" in trace.notes
    assert any("2 of 3 later turns" in why for why in trace.explanations)
    assert warns(trace, "hits are assumed")


def test_many_growing_turns_are_whole_prompts_and_a_few_may_not_be(read):
    assert read(turns(*range(100, 2200, 100))).input_tokens[-1] == 2100
    with pytest.raises(DataError, match="--prompts whole"):
        read(turns(100, 200))


def test_nothing_is_assumed_without_conversations(read):
    assert read([row(100, None, 0), row(200, None, 5)]).block_size is None


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("cases/logs/anthropic_proxy.jsonl", (4, 7800, 800, 180)),
        ("cases/logs/n_choices.jsonl", (24, 1536, 2400, 60)),
        ("cases/logs/litellm_standard.jsonl", (4, 800, 240, 0.75)),
        ("cases/logs/litellm_spend.jsonl", (4, 4006, 400, 46.5)),
        ("cases/logs/sglang_request_log.jsonl", (4, 448, 20, 3)),
        ("cases/logs/claude_code_session.jsonl", (3, 63_000, 900, 60)),
        ("cases/logs/codex_session.jsonl", (3, 28_500, 300, 120)),
        ("cases/logs/responses_api.jsonl", (3, 684, 150, 40)),
        ("traces/aiperf/profile_export.jsonl", (10, 1000, 2000, 15.13)),
        ("traces/otel/prefix_sharing_example.json", (7, 1065, 280, 12)),
    ],
)
def test_shared_logs(shared, name, figures):
    trace = read_trace(shared / name)
    totals = (trace.input_tokens.sum(), trace.output_tokens.sum())
    assert (len(trace), *totals, round(trace.duration_s, 2)) == figures
