import json
import random
from itertools import pairwise

import pytest

from kvreplay.record import hashing
from record.wire import answer, chat, hits, shared_tokens, words

SYSTEM = words("s", 800)


@pytest.mark.parametrize("bytes_per_token", [0.7, 2.5, 4, 9])
def test_a_next_turn_shares_every_whole_block_of_the_one_before(record, bytes_per_token):
    draw, turns, exchanges, length = random.Random(1), [], [], 0
    for turn in range(12):
        added = [words(f"t{turn}", draw.randint(1, 300)) for _ in range(2 if turn else 1)]
        turns += added
        length += round(len("".join(added)) / bytes_per_token * draw.uniform(0.7, 1.3)) + 8
        exchanges.append((chat(*turns), answer(length)))
    lines = record(*exchanges)
    for before, after in pairwise(lines):
        assert shared_tokens(before, after) == before["input_length"] // 16 * 16
        assert len(set(after["hash_ids"])) == -(-after["input_length"] // 16)


def test_the_file_is_a_trace_with_the_reuse_that_was_sent(record, out, cli):
    first = words("a", 500)
    lines = record((chat(first), answer(1000)), (chat(first, "Fine.", "And?"), answer(1600)))
    assert max(len(str(each)) for line in lines for each in line["hash_ids"]) <= 18
    converted = cli("convert", out, "--out", "-")
    ids = [json.loads(line)["hash_ids"] for line in converted.out.splitlines()]
    assert [len(each) for each in ids] == [63, 100]
    assert len(set(ids[0]) & set(ids[1])) == 62
    assert cli("run", out, "--cache", "lru:1GB", "--layout", "none").status == 0


def test_a_repeated_prompt_has_the_same_ids_and_one_with_another_end_has_not(record):
    text = words("a", 1000)
    first, again, other = record(*[(chat(text + end), answer(500)) for end in "xxy"])
    assert first["hash_ids"] == again["hash_ids"]
    assert 480 <= shared_tokens(first, other) <= 496


def test_a_system_prompt_is_shared_in_proportion_to_its_text(record):
    lines = record(*[(chat(words(seed, 800), system=SYSTEM), answer(3000)) for seed in "ab"])
    assert shared_tokens(*lines) == pytest.approx(1500, abs=16)


def test_a_prompt_shorter_than_the_guess_for_its_text_still_fits_its_length(record):
    lines = record(
        (chat("a", system=SYSTEM), answer(3000)), (chat("b", system=SYSTEM), answer(100))
    )
    assert len(set(lines[1]["hash_ids"])) == 7
    assert shared_tokens(*lines) == 96


@pytest.mark.parametrize("token_ids", [None, list(range(900))])
@pytest.mark.parametrize("name", ["model", "cache_salt", "lora_path", "extra_key"])
def test_models_salts_and_adapters_share_nothing(record, name, token_ids):
    reply = answer(900, prompt_token_ids=token_ids)
    one, other, again = record(*[(chat(SYSTEM, **{name: value}), reply) for value in "aba"])
    assert shared_tokens(one, other) == 0
    assert one["hash_ids"] == again["hash_ids"]


def test_pictures_differ_though_their_token_ids_do_not(record):
    def asks(url, question):
        picture = {"type": "image_url", "image_url": {"url": url}}
        request = chat([picture, {"type": "text", "text": question}], system="s" * 1600)
        return request, answer(2420, prompt_token_ids=[7] * 2420)

    cat, dog, cat_again = record(asks("cat", "What?"), asks("dog", "What?"), asks("cat", "Where?"))
    assert shared_tokens(cat, dog) == 400
    assert shared_tokens(cat, cat_again) == 2416


def test_token_ids_give_exact_blocks_in_all_recorders_with_one_key(record, tmp_path):
    (tmp_path / "key").write_text("k" * 32)
    for tokens in (range(100), [*range(70), *range(500, 530)]):
        reply = answer(100, prompt_token_ids=list(tokens))
        lines = record((chat("a"), reply), options={"key_file": tmp_path / "key"})
    assert (lines[0]["ids_from"], shared_tokens(*lines)) == ("tokens", 64)


def test_the_same_tokens_after_another_prefix_have_other_ids(record):
    replies = [answer(48, prompt_token_ids=[first] + [9] * 47) for first in (1, 2)]
    assert shared_tokens(*record(*[(chat("a"), reply) for reply in replies])) == 0


def responded(name, length):
    usage = {"input_tokens": length, "output_tokens": 9}
    return {"id": name, "status": "completed", "output": [], "usage": usage}


def test_a_response_that_continues_a_stored_one_shares_its_prompt(record):
    def turn(text, previous, name, length):
        return {"input": text, "previous_response_id": previous}, responded(name, length)

    first, second, third, stranger = record(
        turn(SYSTEM, None, "r1", 1000),
        turn("Go on", "r1", "r2", 1500),
        turn("Go on", "r2", "r3", 1700),
        turn("Go on", "unseen", "r4", 1700),
        path="/v1/responses",
    )
    assert [shared_tokens(third, each) for each in (first, second, stranger)] == [992, 1488, 0]


def test_tool_results_in_a_responses_input_are_part_of_the_prompt(record):
    inputs = [[{"type": "function_call_output", "output": words(seed, 400)}] for seed in "ab"]
    lines = record(*[({"input": i}, responded("r", 500)) for i in inputs], path="/v1/responses")
    assert shared_tokens(*lines) == 0


def test_old_text_that_the_recorder_forgot_is_still_shared(record, monkeypatch, out):
    monkeypatch.setattr(hashing, "_REMEMBERED_CHUNKS", 40)
    a, b = (words(seed, 800) for seed in "ab")
    record((chat(a), answer(1000)), (chat(b), answer(1000)), (chat(a, "No.", b), answer(3000)))
    assert hits(out) == [0, 0, 992]
