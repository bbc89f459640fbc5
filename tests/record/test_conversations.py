"""What the reader makes of a recording. Each call of `record` is a recorder of its own."""

import json
import time

import pytest

import kvreplay
from record.wire import CHAT, answer, chat, hits, words

ASKED, SYSTEM = words("a", 400), words("s", 600)
SCHEMA = {"type": "object"}
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"n": 1}'}}
# One prompt, which has a tool's call and its result, and a reply with so many prompt tokens.
IN_EACH_API = {
    CHAT: (
        {
            "tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
            "messages": [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": ASKED},
                {"role": "assistant", "content": "Yes.", "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c1", "content": "One."},
            ],
        },
        answer(719, prompt_token_ids=list(range(719))),
    ),
    "/v1/messages": (
        {
            "tools": [{"name": "read", "input_schema": SCHEMA}],
            "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
            "messages": [
                {"role": "user", "content": ASKED},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "text", "text": "Yes."},
                        {"type": "tool_use", "id": "t9", "name": "read", "input": {"n": 1}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "content": "One."}]},
            ],
        },
        {"type": "message", "content": [], "usage": {"input_tokens": 719, "output_tokens": 5}},
    ),
    "/v1/responses": (
        {
            "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}],
            "instructions": SYSTEM,
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": ASKED}]},
                {"role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
                {"type": "function_call", "name": "read", "arguments": '{"n":1}'},
                {"type": "function_call_output", "output": "One."},
            ],
        },
        {"status": "completed", "output": [], "usage": {"input_tokens": 719, "output_tokens": 5}},
    ),
}


@pytest.fixture
def in_turn(record):
    def run(*exchanges):
        for each in exchanges:
            time.sleep(0.003)
            record(each)

    return run


def with_ids(prompt, reply, **message):
    choice = {"index": 0, "message": {"content": "Fine."} | message, "finish_reason": "stop"}
    choices = [choice | {"token_ids": reply}]
    return answer(len(prompt), len(reply), prompt_token_ids=prompt, choices=choices)


@pytest.mark.parametrize("first", IN_EACH_API)
def test_one_prompt_has_the_same_blocks_through_every_api(in_turn, out, first):
    paths = [first, *IN_EACH_API]
    in_turn(*((*IN_EACH_API[path], path) for path in paths))
    assert hits(out) == [0, 704, 704, 704]


def test_text_is_shared_across_restarts_and_a_next_turn_hits_the_reply(in_turn, out):
    in_turn(
        (chat(ASKED, system=SYSTEM), answer(1000, 100)),
        (chat(ASKED, "Fine.", "And?", system=SYSTEM), answer(1200)),
        (chat(ASKED, "Edited.", "And?", system=SYSTEM), answer(1300)),
        (chat(words("b", 400), system=SYSTEM), answer(2000)),
    )
    first, turn, edited, other = hits(out)
    assert (first, turn, edited) == (0, 1099 // 16 * 16, 992)
    assert other == pytest.approx(1000 * len(SYSTEM) / len(SYSTEM + ASKED), abs=16)
    trace = kvreplay.read_trace(out)
    assert trace.previous_turn.tolist() == [-1, 0, 0, -1]
    assert (trace.think_ns[1:3] > 0).all()


def test_token_ids_show_how_much_of_a_reply_is_repeated_and_who_waits_for_a_tool(in_turn, out):
    prompt, reply = list(range(100)), list(range(500, 560))
    second = chat("a")["messages"] + [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "One."},
    ]
    in_turn(
        (chat("a"), with_ids(prompt, reply, content=None, tool_calls=[CALL])),
        ({"model": "m", "messages": second}, with_ids([*prompt, *reply[:30], *[7] * 50], [1, 2])),
    )
    assert hits(out) == [0, 128]
    trace = kvreplay.read_trace(out)
    assert (trace.from_person.tolist(), trace.waits_for_tool.tolist()) == ([1, 0], [1, 0])


def test_a_reply_after_reasoning_is_not_hit_and_a_retry_is_no_next_turn(in_turn, out):
    thought = answer(1000, 100)
    thought["choices"][0]["message"]["reasoning_content"] = "Hmm."
    turn = chat(ASKED, "Fine.", "And?"), answer(1200)
    in_turn((chat(ASKED), thought), turn, turn)
    assert hits(out) == [0, 992, 1184]
    assert kvreplay.read_trace(out).previous_turn.tolist() == [-1, 0, 0]


def test_a_stored_response_is_continued_after_a_restart(in_turn, out):
    def turn(text, previous, name, length):
        usage = {"input_tokens": length, "output_tokens": 40}
        reply = {"id": name, "status": "completed", "output": [], "usage": usage}
        return {"input": text, "previous_response_id": previous}, reply, "/v1/responses"

    in_turn(turn(SYSTEM, None, "r1", 1000), turn("Go on", "r1", "r2", 1500))
    assert hits(out) == [0, 1039 // 16 * 16]
    assert kvreplay.read_trace(out).previous_turn.tolist() == [-1, 0]


def test_completions_follow_the_reply_whose_tokens_they_have(in_turn, out):
    def turn(prompt):
        choices = [{"index": 0, "text": "x", "token_ids": [9] * 40, "finish_reason": "stop"}]
        return {"prompt": prompt}, answer(len(prompt), 40, choices=choices), "/v1/completions"

    in_turn(turn([1] * 100), turn([1] * 100 + [9] * 40 + [2] * 20))
    assert (hits(out), kvreplay.read_trace(out).previous_turn.tolist()) == ([0, 128], [-1, 0])


@pytest.mark.parametrize(("cached", "expected"), [(128, 128), (96, 96)])
def test_version_1_has_replies_where_its_cached_tokens_show_them(out, cached, expected):
    line = {"kvreplay_record": 1, "block_size": 16, "output_length": 40, "ids_from": "tokens"}
    rows = [
        line
        | {"timestamp": 10**12 + 900 * n, "input_length": 16 * blocks, "e2e_ms": 500}
        | {"cached_tokens": n * cached, "hash_ids": list(range(blocks))}
        for n, blocks in enumerate((6, 12))
    ]
    out.write_text("\n".join(map(json.dumps, rows)))
    assert hits(out) == [0, expected]
    assert kvreplay.read_trace(out).think_ns.tolist() == [-1, 4 * 10**8 if cached > 96 else -1]


def test_a_line_that_is_there_twice_counts_once_and_equal_choices_do_not(record, out):
    choices = [{"index": n, "message": {"content": "x"}, "finish_reason": "stop"} for n in (0, 1)]
    record((chat("a", n=2), answer(90, 10, choices=choices)))
    out.write_text(out.read_text() * 2)
    assert len(kvreplay.read_trace(out)) == 2


def test_compare_finds_the_hit_of_a_reply_that_it_simulates_too_slowly(in_turn, out):
    first = chat(ASKED), answer(1000, 100, 0)
    in_turn(first, (chat(ASKED, "Fine.", "And?"), answer(1200, 5, 1088)))
    rows = kvreplay.compare(out, model="llama-3.1-8b", gpu="h100", gpus=1).requests
    assert rows["predicted_cached_tokens"].to_list() == [0, 1088]


def test_the_estimate_for_a_cancelled_request_does_not_spoil_later_hits(record, in_turn, out):
    record((chat(ASKED, stream=True), []), leaves=True)
    in_turn((chat(ASKED), answer(1560, 100)), (chat(ASKED, "Fine.", "And?"), answer(1700)))
    assert hits(out)[-1] == 1648


def test_a_turn_follows_the_last_of_equal_requests_to_have_ended(in_turn, out):
    in_turn(*[(chat(ASKED), answer(1000))] * 2, (chat(ASKED, "Fine.", "And?"), answer(1700)))
    first, second, third = map(json.loads, out.read_text().splitlines())
    out.write_text("\n".join(map(json.dumps, (first, second | {"e2e_ms": 60_000}, third))))
    assert kvreplay.read_trace(out).previous_turn.tolist() == [-1, -1, 0]


@pytest.mark.parametrize(
    ("output", "instructions", "hit"),
    [
        ([{"type": "custom_tool_call", "name": "patch", "input": "x"}], None, 1584),
        ([{"type": "reasoning"}], None, 992),
        ([], "Be brief.", 0),
    ],
)
def test_a_stored_reply_is_hit_unless_it_reasoned_or_the_instructions_change(
    in_turn, out, output, instructions, hit
):
    def reply(length):
        usage = {"input_tokens": length, "output_tokens": 600}
        return {"id": f"r{length}", "status": "completed", "output": output, "usage": usage}

    later = {"input": "Go on", "previous_response_id": "r1000", "instructions": instructions}
    in_turn(({"input": ASKED}, reply(1000), "/v1/responses"), (later, reply(1700), "/v1/responses"))
    assert (hits(out)[1], kvreplay.read_trace(out).previous_turn.tolist()) == (hit, [-1, 0])


def test_a_refusal_within_a_stream_caused_no_work(record):
    (line,) = record((chat(ASKED), [{"error": {"code": 400}}]))
    assert (line["status"], line["input_length"]) == ("400", 0)
