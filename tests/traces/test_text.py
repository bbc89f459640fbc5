import json

import pytest

from kvreplay.cache.replay import ceiling_blocks
from kvreplay.errors import DataError
from kvreplay.library.reading import read_trace
from traces.helpers import arrivals_s, contents, hit_blocks
from traces.samples import SAMPLES, SECRET, chat

TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": {"a": 1, "b": 2}}}]


@pytest.fixture
def word_tokenizer(save):
    """A token a word, and set to cut texts short, as some published tokenizers are."""
    pytest.importorskip("tokenizers")
    vocabulary = {word: index for index, word in enumerate(["?", "a", "b", "c"])}
    definition = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 3,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    return save(json.dumps(definition), "tokenizer.json")


@pytest.mark.parametrize("name", ["input_tok_ids", "prompt_token_ids", "input_ids"])
def test_token_ids_become_chained_blocks(read, name):
    prompts = [[1, 2, 3, 4, 5], [9, 9, 3, 4, 5], [1, 2, 3, 4, 6]]
    rows = [
        {"arrival_time_ns": i * 500, name: tokens, "output_tok_ids": [7, 7]}
        for i, tokens in enumerate(prompts)
    ]
    trace = read(rows, block_size=2)
    assert ceiling_blocks(trace.prompts(False)).tolist() == [0, 0, 2]
    assert (trace.arrival_ns.tolist(), trace.output_tokens.tolist()) == ([0, 500, 1000], [2] * 3)


def test_a_length_must_agree_with_the_token_ids(read):
    with pytest.raises(DataError, match="line 1: input_toks is 9, but there are 2 token ids"):
        read([{"input_tok_ids": [1, 2], "input_toks": 9, "output_toks": 1}])


def test_text_without_a_tokenizer_is_a_labelled_estimate(read):
    trace = read(SAMPLES["lmcache"])
    assert trace.input_tokens.tolist() == [len(SECRET) // 4, len(SECRET) // 2]
    assert (hit_blocks(trace), arrivals_s(trace)) == (len(SECRET) // 64, [0, 1e-6])
    assert "estimated" in trace.warnings[0]


def test_ids_that_we_hash_are_shared_between_files(save):
    paths = [save([{"timestamp": 0, "input": SECRET, "output": ""}]) for _ in range(2)]
    assert hit_blocks(read_trace(paths)) == len(SECRET) // 64


def test_a_tokenizer_counts_the_whole_text(read, word_tokenizer):
    rows = [
        {"timestamp": 0, "input": text, "output": "a b"} for text in ("a b c a b", "a b c a c b")
    ]
    trace = read(rows, tokenizer=word_tokenizer, block_size=2)
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([5, 6], [2, 2])
    assert (hit_blocks(trace), trace.warnings) == (2, ())


def test_a_missing_tokenizer_is_named(read, tmp_path):
    pytest.importorskip("tokenizers")
    with pytest.raises(DataError, match=r"--tokenizer .*none.json: cannot load"):
        read(SAMPLES["lmcache"], tokenizer=tmp_path / "none.json")


@pytest.mark.parametrize("tokenized", [False, True])
def test_a_longer_conversation_extends_the_shorter_one(read, word_tokenizer, tokenized):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "name": "ls"}]}
    marked = {"type": "text", "text": "a b c " * 30, "cache_control": {"type": "ephemeral"}}
    reordered = [{"function": {"parameters": {"b": 2, "a": 1}, "name": "ls"}, "type": "function"}]
    rows = [
        {"timestamp": 0, "messages": chat([marked]), "tools": TOOLS},
        {"timestamp": 1, "messages": [*chat("a b c " * 30), call], "tools": reordered},
        {"timestamp": 2, "messages": chat("a b c " * 30)},
    ]
    trace = read(rows, block_size=2, tokenizer=word_tokenizer if tokenized else None)
    first, longer, without_tools = ceiling_blocks(trace.prompts(False))
    assert first == 0
    assert longer >= (trace.input_tokens[0] - 1) // 2
    assert without_tools <= 1


def test_max_tokens_is_not_an_output_length(read):
    trace = read(SAMPLES["openai"])
    assert trace.output_tokens.tolist() == [0, 0]
    assert "max_tokens is only a cap" in str(trace.warnings)
    asked = read(SAMPLES["openai"], column="output_length=body.max_tokens")
    assert asked.output_tokens.tolist() == [900, 900]


def test_a_logged_reply_gives_the_output_length(read):
    reply = {"choices": [{"message": {"role": "assistant", "content": "x" * 40}}]}
    assert read([{"request": {"messages": chat("hi")}, "response": reply}]).output_tokens[0] == 10


def test_logged_lengths_are_kept_and_the_text_says_what_is_shared(read):
    def logged(second, messages, tokens):
        usage = {"prompt_tokens": tokens, "completion_tokens": 7}
        return {"created": 1_800_000_000 + second, "messages": messages, "usage": usage}

    history = ["x" * 6400, "y" * 100, "z" * 3000]
    rows = [
        logged(0, chat(history[0]), 1000),
        logged(1, chat(*history), 2600),
        logged(2, chat(*history), 2600),
        logged(3, chat("x" * 3200 + "w" * 500), 700),
    ]
    trace = read(rows)
    assert trace.input_tokens.tolist() == [1000, 2600, 2600, 700]
    assert trace.output_tokens.tolist() == [7] * 4
    assert (ceiling_blocks(trace.prompts(False)) * 16).tolist() == [0, 992, 2592, 496]
    assert contents(read(rows[::-1])) == contents(trace)


def test_redacted_text_does_not_make_prompts_equal(read):
    redacted = {"timestamp": 0, "prompt": "<redacted>", "input_length": 5000, "output_length": 1}
    trace = read([redacted] * 3)
    assert (trace.input_tokens.tolist(), hit_blocks(trace)) == ([5000] * 3, 0)
    assert "redacted?" in str(trace.warnings)
