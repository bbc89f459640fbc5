"""Agents' sessions and gateways' logs, in the shapes that their owners write."""

import json

import pytest

from kvreplay.errors import DataError
from traces.helpers import arrivals_s, ceiling_tokens, contents, totals
from traces.samples import (
    SAMPLES,
    SECRET,
    agentic,
    at,
    atif,
    bedrock,
    chat,
    claude,
    codex,
    codex_count,
    gemini,
    langfuse,
    litellm,
    pi,
    span,
    step,
    turn,
    weka,
)


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("bedrock", (2, 503 + 600, 40, 9)),
        ("langfuse", (2, 100 + 156, 25, 7)),
        ("gemini-cli", (2, 700 + 900, 100, 10)),
        ("pi", (2, 300 + 400, 20, 7)),
        ("atif", (2, 460, 12, 20)),
        ("dynamo-agentic", (2, 2560, 8, 4.2)),
        ("blis", (3, 690 + 72 + 670, 18, 4)),
        ("aibrix", (2, 121, 16, 2.5)),
        ("multi-round-qa", (2, 1700, 100, 5.5)),
        ("usage", (2, 307 + 365, 24, 16)),
    ],
)
def test_the_totals_of_each_sample(read, name, right):
    assert totals(read(SAMPLES[name])) == right


def test_what_the_load_generators_observed(read):
    blis = read(SAMPLES["blis"])
    assert blis.observations() == {"ttft_ms": [90, None, 50], "e2e_ms": [700, 400, 500]}
    assert ceiling_tokens(blis) == 640
    rounds = read(SAMPLES["multi-round-qa"])
    assert rounds.observations() == {"ttft_ms": [250, 125], "e2e_ms": [2000, 1500]}
    assert rounds.think_ns.tolist() == [-1, 3_500_000_000]


def test_a_list_of_messages_is_the_same_in_each_wrapper(read):
    messages = json.loads(SAMPLES["messages"])
    for other in (SAMPLES["swe-agent"], json.dumps({"messages": messages})):
        assert contents(read(other)) == contents(read(SAMPLES["messages"]))


def test_a_trajectory_has_its_calls_counts_and_times(read):
    def said(role, second, tokens=None, **more):
        usage = tokens and {"usage": {"prompt_tokens": tokens, "completion_tokens": 5}}
        extra = {"timestamp": 1.8e9 + second, "response": usage}
        return {"role": role, "content": f"{second} {SECRET}", "extra": extra} | more

    messages = [said("user", 0), said("assistant", 0, is_demo=True), said("user", 1)]
    messages += [said("assistant", 4, 230), said("tool", 6), said("user", 9, 380), said("exit", 9)]
    trace = read([{"trajectory_format": "mini-swe-agent-1.1", "messages": messages}])
    assert totals(trace) == (2, 610, 10, 5)


def test_bedrock_has_older_counts_in_its_bodies_and_leaves_large_bodies_out(read):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 70, "output_tokens": 20}
    stream = [{"type": "message_start", "message": {"usage": usage}}]
    sent = {"inputTokenCount": 3, "inputBodyJson": {"messages": chat(SECRET)}}
    old = bedrock(0, 0, 0, 0, input=sent, output={"outputTokenCount": 20, "outputBodyJson": stream})
    failed = bedrock(5, 0, 0, 0, errorCode="ThrottlingException")
    trace = read([old, failed, bedrock(9, 500, 0, 0)])
    assert (trace.input_tokens.tolist(), trace.skipped) == ([73, 500], 1)
    assert trace.has_notice("prompts_in_part")


def test_langfuses_buckets_add_up_unless_its_total_says_that_they_overlap(read):
    apart = {"input": 60, "input_cache_read": 30, "input_audio": 10, "output": 5}
    apart |= {"output_reasoning_tokens": 45}
    overlapping = {"input": 100, "cache_read_input_tokens": 30, "output": 50, "total": 150}
    rows = [langfuse(0, apart), langfuse(4, overlapping), langfuse(4, overlapping)]
    assert totals(read([*rows, langfuse(8, {}, level="ERROR")])) == (2, 200, 100, 4)
    assert totals(read([{"trace": {}, "observations": rows}])) == (2, 200, 100, 4)


def test_gemini_writes_a_message_again_as_it_changes(read):
    called = {"toolCalls": [{"timestamp": at(5)}, {"timestamp": at(8)}]}
    log = [{"sessionId": "s", "projectHash": "h"}, gemini(0, "u0"), gemini(3, "g0")]
    log += [gemini(3, "g0", (700, 20, 0, 0)), gemini(3, "g0", (700, 20, 0, 0), **called)]
    log += [{"$set": {"lastUpdated": at(9)}}, gemini(11, "g1", (900, 5, 0, 0))]
    trace = read(log)
    assert (totals(trace), trace.think_ns.tolist()) == ((2, 1600, 25, 8), [-1, 5 * 10**9])


def test_a_fork_of_pi_counts_only_its_own_requests(read):
    header = {"type": "session", "id": "s", "timestamp": at(30), "cwd": "/", "parentSession": "p"}
    own = pi(44, (5, 300, 0, 9), timestamp=1_780_300_841_500)
    trace = read([header, pi(1), pi(4, (2, 0, 298, 9)), pi(40), own])
    assert (totals(trace), trace.observations()["e2e_ms"]) == ((1, 305, 9, 0), [2500])


def test_atif_has_subagents_and_copied_steps(read):
    inner = atif(step(5, 200, is_copied_context=True), step(6), step(8, 90))
    trace = read([atif(step(0), step(3, 200), subagent_trajectories=[inner])])
    assert (totals(trace), trace.conversation.tolist()) == ((2, 290, 12, 6), [0, 0])
    with pytest.raises(DataError, match="a step sums 3 calls"):
        read([atif(step(3, 200, llm_call_count=3))])


def test_an_agentic_request_follows_its_own_session_and_joins_the_others(read):
    rows = [agentic("a", 512, timestamp=0, session_id="main", prefix_reset=True)]
    rows += [agentic("sub", 1024, wait_for=["a"], session_id="other", delay=3000)]
    rows += [agentic("b", 1536, wait_for=["sub", "a"], session_id="main", tool_wait_ms=500)]
    trace = read(rows)
    assert (arrivals_s(trace), trace.previous_turn.tolist()) == ([0, 3, 3.5], [-1, 0, 0])
    assert trace.also_waits.by_request() == {2: [(1, 5 * 10**8, False)]}
    assert trace.think_ns.tolist() == [-1, 3 * 10**9, 5 * 10**8]
    with pytest.raises(DataError, match="line 2: it waits for 'sub', and no request has that id"):
        read([rows[0], rows[2]])


def test_version_2_of_the_agentic_trace_has_a_first_row(read):
    header = {"schema": "dynamo.agentic_mooncake", "version": 2, "block_size": 512}
    after = [{"request_id": "a", "trigger": "completion", "delay_ms": 2000}]
    rows = [agentic("b", 1024, play_id="p", not_before_ms=7000, dependencies=after)]
    rows += [agentic("a", 512, play_id="p", not_before_ms=0)]
    trace = read([header | {"hash_id_scope": "local"}, *rows])
    assert (arrivals_s(trace), trace.think_ns.tolist()) == ([0, 7], [-1, 2 * 10**9])


def test_aibrix_puts_a_sessions_history_before_its_prompt(read):
    asked = {"Prompt Length": 64, "Output Length": 16, "session_id": 0}
    rows = [{"timestamp": n, "requests": [asked | {"prompt": f"{n} {SECRET}"}]} for n in (0, 900)]
    trace = read(rows)
    assert (trace.input_tokens.tolist(), ceiling_tokens(trace)) == ([64, 144], 64)


def test_weka_ids_may_cover_only_a_prompts_start(read):
    trace = read(
        [weka([turn(0, 400, [1, 2]), turn(5, 500, [1, 2, 3]), turn(9, 256, [1, 2, 3, 4])])]
    )
    assert (ceiling_tokens(trace), trace.has_notice("prompts_in_part")) == (128 + 192, True)
    with pytest.raises(DataError, match="fits --block-size 512"):
        read([weka([turn(0, 2048, [1, 2, 3, 4])])])


def test_each_of_claudes_iterations_is_a_request(read):
    def usage(kind, cached, output):
        counts = {"input_tokens": 2, "cache_read_input_tokens": cached, "output_tokens": output}
        return counts | {"type": kind}

    reply = claude(5, "a", (4, 0, 1100, 30))
    steps = [usage("message", 500, 10), usage("advisor_message", 0, 7), usage("message", 600, 20)]
    reply["message"]["usage"]["iterations"] = steps
    trace = read([claude(0), reply, reply])
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([502, 602], [10, 20])


def test_claudes_placeholder_of_a_count_gives_way_to_its_text(read):
    def parts(name, *outputs):
        for output in outputs:
            line = claude(5, name, (2, 98, 0, output))
            line["message"]["content"] = [{"type": "text", "text": "x" * 798}]
            yield line

    trace = read([claude(0), *parts("a", 3, 3), *parts("b", 3, 350)])
    assert trace.output_tokens.tolist() == [400, 350]


def test_a_subagents_progress_counts_once(read):
    own = claude(7, "b", (2, 98, 0, 7), isSidechain=True, agentId="x")
    progress = {"type": "progress", "sessionId": "s"}
    progress["data"] = {"type": "agent_progress", "agentId": "x", "message": own}
    main = [claude(0), claude(5, "a", (2, 50, 0, 7)), progress]
    assert totals(read(main))[:2] == totals(read([*main, own]))[:2] == (2, 152)


def test_a_codex_fork_alone_counts_only_its_own_requests(read):
    copied = [codex(9, "session_meta", id="parent"), codex_count(9, 100, 100)]
    own = [codex(12, "response_item", role="user"), codex_count(15, 150, 250)]
    meta = codex(9, "session_meta", id="child", forked_from_id="parent", cli_version="1")
    assert totals(read([meta, *copied, *own])) == (1, 150, 9, 0)
    meta["payload"]["subagent_history_start_ordinal"] = 2
    numbered = [line | {"ordinal": n} for n, line in enumerate([meta, *copied, *own])]
    assert totals(read(numbered))[:2] == (2, 250)


def test_a_codex_compaction_is_a_request_and_a_mirrored_count_is_not(read):
    def record(second, tokens):
        return codex(
            second, "token_usage_record", usage={"input_tokens": tokens, "output_tokens": 9}
        )

    log = [codex_count(5, 100, 100), record(5, 100), record(9, 120)]
    log += [record(14, 40), codex_count(14, 40, 140)]
    assert read(log).input_tokens.tolist() == [100, 120, 40]


def test_litellm_has_choices_sessions_and_calls_that_generate_nothing(read):
    choices = litellm(0, 100, completion_tokens=80, model_parameters={"n": 8})
    assert read([choices]).output_tokens.tolist() == [10] * 8
    calls = [litellm(n, 100 + n, session_id="", trace_id="t") for n in (0, 5)]
    trace = read([*calls, litellm(9, 50, call_type="aget_responses")])
    assert (trace.previous_turn.tolist(), trace.skipped) == ([-1, 0], 1)


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.operation.name": "acompletion", "gen_ai.usage.prompt_tokens": 90}
        | {"gen_ai.usage.completion_tokens": 7, "gen_ai.prompt.0.content": SECRET},
        {"openinference.span.kind": "LLM", "llm.token_count.prompt": 90}
        | {"llm.token_count.completion": 7, "llm.input_messages.0.message.content": SECRET},
        {"ai.operationId": "ai.streamText.doStream", "ai.usage.inputTokens": 90}
        | {"ai.usage.outputTokens": 7, "ai.prompt.messages": json.dumps(chat(SECRET))},
    ],
    ids=["LiteLLM", "OpenInference", "Vercel"],
)
def test_other_instrumentations_of_spans(read, attributes):
    trace = read([span(n, {}) | {"attributes": attributes} for n in (0, 4)])
    assert (totals(trace), ceiling_tokens(trace)) == ((2, 180, 14, 4), 80)


def test_a_request_that_two_spans_trace_counts_once(read):
    def traced(second, name, parent, output):
        counts = {"usage.input_tokens": 50 + second, "usage.output_tokens": output}
        return span(second, counts) | {"trace_id": "t", "span_id": name, "parent_span_id": parent}

    client, server = traced(0, "a", None, 5), traced(1, "b", "a", 5)
    assert read([server, client]).input_tokens.tolist() == [50]
    assert read([server, traced(1, "c", "a", 4), traced(0, "a", None, 9)]).output_tokens.sum() == 9
    assert len(read([client, traced(3, "b", "a", 5)])) == 2  # it only follows the first
    assert len(read([client, traced(3, "b", None, 5) | {"status": {"code": 2}}])) == 1
