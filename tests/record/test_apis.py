import gzip
import json

import brotli
import pytest
import zstandard

import kvreplay
from kvreplay.record.exchange import Exchange
from kvreplay.record.hashing import BlockHasher
from kvreplay.record.lines import LineMaker
from kvreplay.record.options import RecordOptions
from kvreplay.record.recording import Recording
from kvreplay.record.worker import digest
from record.wire import CHAT, answer, chat, delta, event, exchange, shared_tokens, usage, words

TEXT = {"choices": [{"index": 0, "text": "Hi", "finish_reason": "length"}]}
RESPONSE = {
    "status": "completed",
    "output": [],
    "usage": {
        "input_tokens": 90,
        "output_tokens": 7,
        "input_tokens_details": {"cached_tokens": 64},
    },
}
MESSAGE_USAGE = {
    "input_tokens": 6,
    "cache_read_input_tokens": 64,
    "cache_creation_input_tokens": 20,
    "output_tokens": 7,
}
USAGE = {"usage": usage(90, 7, 64)}
# The path, a request, a whole response, and a stream whose first token comes between two pauses.
APIS = [
    (
        CHAT,
        chat("Hello"),
        answer(90, 7, 64),
        [delta(""), 0.05, delta("Hi"), 0.05, delta("", "stop"), USAGE, b"data: [DONE]\n\n"],
    ),
    ("/v1/completions", {"prompt": "Hello"}, TEXT | USAGE, [0.05, TEXT, 0.05, USAGE]),
    (
        "/v1/responses",
        {"input": "Hello"},
        RESPONSE,
        [
            {"type": "response.created", "response": {"status": "in_progress"}},
            0.05,
            {"type": "response.output_text.delta", "delta": "Hi"},
            0.05,
            {"type": "response.completed", "response": RESPONSE},
        ],
    ),
    (
        "/v1/messages",
        chat("Hello"),
        {"type": "message", "content": [], "usage": MESSAGE_USAGE},
        [
            {"type": "message_start", "message": {"usage": MESSAGE_USAGE | {"output_tokens": 1}}},
            0.05,
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hi"}},
            0.05,
            {"type": "message_delta", "usage": {"input_tokens": 6, "output_tokens": 7}},
            {"type": "message_stop"},
        ],
    ),
]


def counts(line):
    return line["input_length"], line["output_length"], line.get("cached_tokens")


@pytest.mark.parametrize(("path", "asked", "whole", "stream"), APIS, ids=[api[0] for api in APIS])
def test_each_api_gives_its_counts_and_only_a_stream_a_ttft(record, path, asked, whole, stream):
    plain, streamed = record((asked, whole), (asked, stream), path=path, options={"replica": "a"})
    assert counts(plain) == counts(streamed) == (90, 7, 64)
    assert plain["hash_ids"] == streamed["hash_ids"]
    assert (plain["replica"], "ttft_ms" in plain) == ("a", False)
    assert 49 <= streamed["ttft_ms"] <= streamed["e2e_ms"] - 49


@pytest.mark.parametrize(("path", "asked", "whole", "stream"), APIS, ids=[api[0] for api in APIS])
def test_a_stream_that_stops_early_is_written_with_its_status(record, path, asked, whole, stream):
    record((asked, [] if "completions" in path else stream[:3]), path=path, leaves=True)
    cancelled, broken = record((asked, [{"error": {"code": 500}}]), path=path)
    assert (cancelled["status"], broken["status"]) == ("cancelled", "broken")
    assert (cancelled["output_length"], broken["output_length"]) == ("completions" not in path, 0)


def test_unfinished_requests_are_replayed_as_far_as_they_got_and_refused_ones_are_not(record, out):
    begun = [delta("") | {"prompt_token_ids": [1] * 90}, *[delta("a", token_ids=[2])] * 3]
    record((chat("a"), begun), leaves=True)
    lines = record((chat("b"), answer(90), CHAT, 429), (chat("c"), [delta("Hi", "abort"), USAGE]))
    assert [line["status"] for line in lines] == ["cancelled", "429", "broken"]
    trace = kvreplay.read_trace(out)
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([90, 90], [3, 7])
    assert trace.observed_cached_tokens.tolist() == [-1, 64]
    assert {"1 cancelled", "1 broken"} <= set(trace.notes)
    assert "skipped 1 request that failed" in trace.warnings


def test_a_cancelled_whole_reply_ran_at_the_pace_of_the_others():
    maker = LineMaker(BlockHasher(b"k" * 32, 16), None)

    def line(request, **fields):
        sent = Exchange("chat", 0, "", [json.dumps(request).encode()], **fields)
        return json.loads(digest(sent, maker).lines)

    body = json.dumps(answer(90, 50)).encode()
    line(chat("a"), status=200, response_parts=[(1000.0, body)], response_ended=True)
    left = [line(chat("b", max_tokens=n), client_left=True, ended_ms=600.0) for n in (None, 12)]
    assert [(each["output_length"], each["lengths_estimated"]) for each in left] == [
        (30, True),
        (12, True),
    ]


def test_the_servers_timings_give_a_whole_reply_its_ttft(record):
    metrics = {"generation_time_ms": 1e-3, "queue_time_ms": 2.5}
    (line,) = record((chat("a"), answer(90, metrics=metrics)))
    assert line["ttft_ms"] == pytest.approx(line["e2e_ms"] - 1e-3, abs=2e-3)
    assert line["queue_ms"] == 2.5


def test_a_client_that_leaves_after_the_last_event_has_not_cancelled(record):
    (line,) = record((chat("a"), [delta("Hi", "stop"), USAGE]), leaves=True)
    assert counts(line) == (90, 7, 64)


def test_events_may_be_split_anywhere(record):
    stream = (event(delta("é", "stop")) + event(USAGE)).replace(b"\n", b"\r\n")
    (line,) = record((chat("a"), [bytes([byte]) for byte in stream]))
    assert counts(line) == (90, 7, 64)


@pytest.mark.parametrize(
    ("name", "compress"),
    [(b"gzip", gzip.compress), (b"br", brotli.compress), (b"zstd", zstandard.compress)],
)
def test_compressed_responses_are_read(record, name, compress):
    body = compress(json.dumps(answer(90, 7)).encode())
    (line,) = record((chat("a"), body), headers=[(b"content-encoding", name)])
    assert counts(line) == (90, 7, None)


def test_several_choices_are_a_line_each_and_share_the_output_count(record):
    choices = [
        {"index": index, "message": {"content": "x" * 400}, "finish_reason": "stop"}
        for index in range(3)
    ]
    lines = record((chat("a", n=3), answer(90, 300, 64, choices=choices)))
    assert list(map(counts, lines)) == [(90, 100, None)] * 3
    assert lines[0]["hash_ids"] == lines[2]["hash_ids"]
    assert lines[0]["lengths_estimated"]


def test_a_batch_of_prompts_keeps_each_prompt_with_its_choices(record):
    choices = [
        {"index": index, "token_ids": [1] * (index + 1), "finish_reason": "stop"}
        for index in range(4)
    ]
    request = {"prompt": [[1] * 20, [2] * 50], "n": 2}
    lines = record((request, answer(70, 10, choices=choices)), path="/v1/completions")
    assert [counts(line)[:2] for line in lines] == [(20, 1), (20, 2), (50, 3), (50, 4)]
    assert not any("lengths_estimated" in line for line in lines)


def test_lengths_that_the_server_did_not_give_are_marked_and_reported(record, capsys):
    (line,) = record((chat("x" * 390), [delta("y" * 80, "stop")]))
    assert (counts(line), line["lengths_estimated"]) == ((100, 20, None), True)
    assert "warning: 1 request with estimated lengths" in capsys.readouterr().err


def test_an_estimated_turn_is_longer_than_the_counted_one_before_it(record):
    turns = ["x" * 390, "Hi", "y" * 390]
    _, later = record((chat(turns[0]), answer(250)), (chat(*turns), [delta("Hi", "stop")]))
    assert later["input_length"] == 250 + 5 + 100


def test_there_is_no_ttft_after_hidden_reasoning(record):
    hidden = usage(90, 700) | {"completion_tokens_details": {"reasoning_tokens": 690}}
    (line,) = record((chat("a"), [delta("Hi", "stop"), {"usage": hidden}]))
    assert (line["output_length"], "ttft_ms" in line) == (700, False)


def test_claude_codes_billing_block_does_not_break_the_prefix(record):
    reply = {"type": "message", "usage": {"input_tokens": 320, "output_tokens": 1}}
    systems = [[{"type": "text", "text": f"x-anthropic-billing-header: {n}"}] for n in (1, 2)]
    requests = [chat(words("a", 200)) | {"system": system} for system in systems]
    assert shared_tokens(*record(*[(r, reply) for r in requests], path="/v1/messages")) == 320


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({"ask_usage": False, "ask_token_ids": False}, {}),
        ({"ask_token_ids": False}, {"stream_options": {"own": 1, "include_usage": True}}),
        ({"ask_usage": False}, {"return_token_ids": True}),
    ],
)
def test_the_server_is_not_asked_what_is_turned_off(out, options, added):
    recording = Recording(RecordOptions(out=str(out), **options))
    request = chat("a", stream=True, stream_options={"own": 1})
    assert json.loads(exchange(recording, request, answer(9))[0]) == request | added
    assert exchange(recording, b"{not json", answer(9))[0] == b"{not json"
    recording.close()
