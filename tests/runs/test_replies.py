"""Replies that later prompts repeat: found in the trace, or assumed."""

import random

import pytest
from hypothesis import given, settings, strategies as st

import kvreplay
from caches.twin_cache import twin_replay
from kvreplay.errors import UsageError
from kvreplay.library.convert import convert
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.tools.inspect import inspect_trace
from kvreplay.trace.tools.options import ConvertOptions
from planning.small_traces import write_rows

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "gpus": 2}
REPLAY = LLAMA | {"layout": "none"}


def token_rows(turns):
    return [
        {"arrival_time_ns": n * 60 * 10**9, "input_tok_ids": prompt, "output_tok_ids": reply}
        for n, (prompt, reply) in enumerate(turns)
    ]


@pytest.fixture
def chat(tmp_path):
    """Prompts of 32, 384 and 736 tokens. Each repeats the last, and its reply of 320."""
    turns = [(list(range(n)), list(range(n, n + 320))) for n in (32, 384, 736)]
    return write_rows(tmp_path / "chat.jsonl", token_rows(turns))


def hits(trace, **options):
    return kvreplay.run(trace, **REPLAY | options).requests["cached_tokens"].to_list()


def test_a_reply_is_hit_up_to_its_last_token_but_one(chat):
    # 32 + 319 tokens are 21 full blocks of 16, and 384 + 319 are 43.
    assert hits(chat) == [0, 336, 688]
    assert kvreplay.curve(chat, model="llama-3.1-8b").summary.ceiling.hit_tokens == 1024
    assert inspect_trace(kvreplay.read_trace(chat))["ceiling"]["hit_tokens"] == 1024
    assert hits(chat, partial_blocks=True) == [0, 32, 384]


def test_under_pd_the_reply_is_on_a_replica_that_does_not_prefill(chat):
    together, split = kvreplay.run(chat, **LLAMA, layout=["colocated", "1p1d"]).summary.serving
    assert (together.hit_tokens, split.hit_tokens) == (1024, 416)
    assert (split.lost_tokens.routing, split.lost_tokens.capacity) == (608, 0)


def test_a_plan_counts_on_the_hits_of_replies(tmp_path):
    """Without them, the second prompt's 8,000 tokens would miss the SLO on any number of GPUs."""
    turns = [(list(range(32)), list(range(32, 8032))), (list(range(8040)), [1, 2])]
    rows = token_rows(turns)
    rows[1]["arrival_time_ns"] *= 10
    trace = write_rows(tmp_path / "t.jsonl", rows)
    plan = kvreplay.plan(trace, **LLAMA, slo_ttft="100ms", attainment=1, workers=1)
    assert plan.summary.winner.gpus == 1


def test_copies_and_converted_files_keep_their_replies(chat, tmp_path):
    assert sum(hits(chat, growth=3)) == 3 * 1024

    def converted(name, **options):
        out = str(tmp_path / name)
        return out, convert([str(chat)], out, TraceOptions(), ConvertOptions(**options), {}).trace

    assert hits(converted("whole.parquet")[0]) == [0, 336, 688]
    assert hits(converted("coarse.parquet", regroup=64)[0]) == [0, 320, 640]
    assert hits(converted("late.parquet", start="30s")[0]) == [0, 688]
    assert hits(converted("early.parquet", end="90s")[0]) == [0, 336]
    assert hits(converted("rows.jsonl")[0]) == [0, 336, 688]


def chat_log(reply, logged=None, **message):
    first = [{"role": "user", "content": "q" * 400}]
    second = [
        *first,
        {"role": "assistant", "content": reply},
        {"role": "user", "content": "r" * 99},
    ]
    answer = {"role": "assistant", "content": "a" * 2000} | message
    rows = [
        {"timestamp": n, "messages": messages, "choices": [{"message": answer}]}
        for n, messages in enumerate([first, second])
    ]
    for row, (prompt, output) in zip(rows, logged or [], strict=False):
        row["usage"] = {"prompt_tokens": prompt, "completion_tokens": output}
    return rows


@pytest.mark.parametrize(
    ("rows", "hit"),
    [
        # The first prompt is 410 bytes, so 103 tokens, and its reply 500.
        (chat_log("a" * 2000), 592),
        (chat_log("b" * 2000), 96),
        (chat_log("a" * 2000, reasoning_content="hmm"), 96),
        (chat_log("a" * 2000, logged=[(200, 1000), (1260, 9)]), 1184),
        (chat_log("a" * 2000, logged=[(103, 9000), (640, 9)]), 96),
    ],
)
def test_a_chats_reply_is_hit_if_the_next_turn_has_all_that_was_generated(rows, hit, tmp_path):
    assert hits(write_rows(tmp_path / "log.jsonl", rows)) == [0, hit]


@pytest.mark.parametrize("length", range(56, 72))
def test_text_is_continued_wherever_the_prompt_ends(length, tmp_path):
    prompt, reply = "p" * length, "a" * 400
    rows = [{"input": prompt, "output": reply}, {"input": prompt + reply + "q" * 99, "output": "x"}]
    rows = [row | {"timestamp": 1.7e15 + n} for n, row in enumerate(rows)]
    assert hits(write_rows(tmp_path / "log.jsonl", rows)) == [0, 112]


def test_a_next_turn_is_assumed_to_repeat_the_reply_if_it_could(tmp_path):
    rows = [
        (40, 30, [1, 2, 3]),
        (40, 30, [11, 12, 13]),
        (90, 5, [1, 2, 4, 5, 6, 7]),  # hits 69 // 16 blocks
        (60, 5, [11, 12, 14, 15]),  # too short to hold the reply
        (200, 5, [1, *range(20, 32)]),  # leaves an earlier prompt before its end
    ]
    names = ("input_length", "output_length", "hash_ids")
    rows = [dict(zip(names, row, strict=True), timestamp=n) for n, row in enumerate(rows)]
    trace = write_rows(tmp_path / "t.jsonl", rows)
    assert hits(trace) == [0, 0, 32, 32, 16]
    assert hits(trace, reuse_replies=True) == [0, 0, 64, 32, 16]
    with pytest.raises(UsageError, match="prompts alone"):
        hits(trace, reuse_replies=True, partial_blocks=True)


def test_what_the_trace_shows_is_not_overruled(chat):
    [warning] = kvreplay.run(chat, **REPLAY, reuse_replies=True).summary.warnings
    assert "--reuse-replies is not used" in warning


@pytest.mark.parametrize(
    ("path", "gain"), [("mooncake/conversation_trace.jsonl", 0.0087), ("weka", 0.0039)]
)
def test_assumed_replies_add_what_was_worked_out_for_public_traces(path, gain, shared):
    trace = kvreplay.read_trace(shared / "traces" / path)
    without, assumed = (
        kvreplay.run(trace, **REPLAY, reuse_replies=flag).summary.ceiling.hit_rate
        for flag in (False, True)
    )
    assert assumed - without == pytest.approx(gain, abs=5e-5)


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), capacity=st.integers(1, 60))
def test_replay_and_the_curve_equal_a_cache_of_every_token(seed, capacity, tmp_path_factory):
    rng, turns, size = random.Random(seed), [([0, 1], [2, 3, 4]), ([0, 1, 2, 3, 4, 5], [6])], 2
    for row in range(25):
        prompt, reply = rng.choice(turns)
        history = (prompt + reply)[: rng.choice([99, 99, rng.randrange(20)])][:24]
        fresh = [1000 * (row + 1) + n for n in range(20)]
        turns.append((history + fresh[: rng.randint(1, 4)], fresh[10 : rng.randint(11, 18)]))
    rows = []
    for prompt, reply in turns:
        tokens = [*prompt, *reply[:-1]]
        ids = [tuple(tokens[n : n + size]) for n in range(0, len(tokens) - size + 1, size)]
        rows.append((ids, (len(prompt) - 1) // size, -(-len(tokens) // size)))
    expected = [size * hit for hit in twin_replay(rows, "lru", capacity)]
    path = write_rows(tmp_path_factory.mktemp("replies") / "t.jsonl", token_rows(turns))
    trace, room = kvreplay.read_trace(path, block_size=size), f"{capacity}blocks"
    assert hits(trace, cache=f"lru:{room}") == expected
    assert kvreplay.curve(trace, size=room).summary.points[0].hit_tokens == sum(expected)
