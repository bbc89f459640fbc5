"""Logs of Chat Completions, Responses and Messages calls, and whole conversations."""

import json

import pytest

from traces.helpers import arrivals_s, hit_blocks
from traces.samples import SECRET, chat


def stream(*events):
    return (
        "".join(f"event: x\r\ndata: {json.dumps(one)}\r\n\r\n" for one in events) + "data: [DONE]"
    )


ANTHROPIC = {"input_tokens": 4, "cache_creation_input_tokens": 12, "cache_read_input_tokens": 64}
RESPONSES = {"input_tokens": 80, "input_tokens_details": {"cached_tokens": 64}, "output_tokens": 9}
CHAT = {"prompt_tokens": 80, "prompt_tokens_details": {"cached_tokens": 64}, "completion_tokens": 9}
BODIES = [
    {"usage": ANTHROPIC | {"output_tokens": 9}},
    stream(
        {"type": "message_start", "message": {"usage": ANTHROPIC | {"output_tokens": 1}}},
        {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": 9}},
    ),
    {"usage": RESPONSES},
    stream({"response": {"usage": None}}, {"delta": "hi"}, {"response": {"usage": RESPONSES}}),
    stream({"choices": [{"delta": {"content": "hi"}}]}, {"choices": [], "usage": CHAT}),
    [{"choices": [{"delta": {"content": "hi"}}]}, {"usage": CHAT}],
]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("prompt", [{"messages": chat(SECRET)}, {"input": SECRET}])
def test_usage_is_read_from_each_api_streamed_or_not(read, prompt, body):
    failed = {"request": {"body": prompt}, "response": {"status_code": 429}}
    trace = read([{"request": {"body": prompt}, "response": {"body": body}}, failed])
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([80], [9])
    assert (trace.observations(), trace.skipped) == ({"cached_tokens": [64]}, 1)


def test_a_table_may_have_a_column_for_each_path(read):
    header = "prompt,n,usage.input_tokens,usage.cache_read_input_tokens,usage.output_tokens\n"
    trace = read(header + f"{SECRET},2,16,64,9\n")
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([80, 80], [5, 4])


def test_a_response_goes_on_from_the_one_that_it_names(read):
    output = [{"type": "message", "role": "assistant", "content": [{"text": "yes"}]}]
    first = {"request": {"input": SECRET}, "response": {"id": "a", "output": output}}
    second = {"request": {"input": "and?", "previous_response_id": "a"}, "response": {}}
    trace = read([first, second])
    assert trace.input_tokens[1] > trace.input_tokens[0]
    assert hit_blocks(trace) == trace.input_tokens[0] // 16
    assert any("previous_response_id" in warning for warning in read([second]).warnings)


@pytest.mark.parametrize("field", ["model", "cache_salt", "lora"])
def test_models_salts_and_adapters_share_no_prefix(read, field):
    trace = read([{"messages": chat(SECRET), field: name} for name in ("a", "b", None, "a")])
    assert hit_blocks(trace) == (trace.input_tokens[0] - 1) // 16


def test_choices_are_sequences_that_run_side_by_side(read):
    request = {"timestamp": 0, "session_id": "s", "messages": chat(SECRET), "n": 3}
    trace = read([request | {"usage": {"completion_tokens": 100}}])
    assert (trace.output_tokens.tolist(), trace.previous_turn.max()) == ([34, 33, 33], -1)
    assert hit_blocks(trace) == 2 * (trace.input_tokens[0] // 16)


def test_a_picture_has_the_tokens_that_the_text_does_not_explain(read):
    def asked(url, question):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"text": question * 160}]
        messages = [{"role": "system", "content": "s" * 640}, {"role": "user", "content": content}]
        return {"messages": messages, "usage": {"prompt_tokens": 1210}}

    assert hit_blocks(read([asked("a", "x"), asked("b", "x")])) == 160 // 16
    assert hit_blocks(read([asked("a", "x"), asked("a", "y")])) == (1210 - 41) // 16


def test_a_row_that_ends_with_the_assistant_is_a_conversation(read):
    messages = chat(SECRET, "a" * 40, "and?", "b" * 80)
    trace = read([{"timestamp": at, "messages": messages} for at in (1.8e9, 1.8e9 + 60)])
    assert (arrivals_s(trace), trace.output_tokens.tolist()) == ([0, 1, 60, 61], [10, 20] * 2)
    assert trace.previous_turn.tolist() == [-1, 0, -1, 2]


@pytest.mark.parametrize("more", [{"max_tokens": 9}, {"usage": {"completion_tokens": 9}}])
def test_a_request_may_begin_the_assistants_reply(read, more):
    assert len(read([{"messages": chat(SECRET, "a", "and?", "Sure,")} | more])) == 1
