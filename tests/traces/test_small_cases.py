"""Each of these stands for a fault that has been reported against some trace tool."""

import tracemalloc

import pytest

import kvreplay
from kvreplay.errors import DataError
from kvreplay.library.reading import read_trace
from kvreplay.tables import streams
from traces.helpers import arrivals_s, hit_blocks, lines, row
from traces.samples import AZURE, subagent, turn, weka


def figures(path, **options):
    return kvreplay.run(path, layout="none", **options).to_dict()


def test_block_size_is_inferred(read):
    trace = read([row(40, [1, 2, 3]), row(40, [1, 2, 4])])
    assert (trace.block_size, hit_blocks(trace) * 16, trace.input_tokens.sum()) == (16, 32, 80)


@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_wrong_block_size_names_the_one_that_fits(read, skip_bad):
    with pytest.raises(DataError, match="fits --block-size 16"):
        read([row(40, [1, 2, 3]), row(40, [1, 2, 4])], block_size=512, skip_bad=skip_bad)


def test_too_many_ids_name_the_line_and_the_count(read):
    with pytest.raises(DataError, match="line 1: 300 tokens with 2 ids; expected 0 or 1"):
        read([row(300, [5, 6])], block_size=512)


@pytest.mark.parametrize(("partial_blocks", "tokens"), [(False, 0), (True, 3)])
def test_a_partial_block_never_counts_as_a_full_one(save, partial_blocks, tokens):
    summary = figures(save([row(3, [9])] * 2), block_size=16, partial_blocks=partial_blocks)
    assert summary["ceiling"]["hit_tokens"] == tokens


def test_a_block_is_its_whole_prefix(read):
    assert hit_blocks(read([row(9, [1, 2]), row(9, [3, 4]), row(9, [1, 4])], block_size=4)) == 1


def test_ids_keep_all_64_bits(read):
    ids = (7, 2**32 + 7, 2**64 - 1, 2**64 - 2, 7, -1, -2)
    assert hit_blocks(read([row(5, [one]) for one in ids], block_size=4)) == 1


def test_ids_may_leave_out_the_partial_block(read):
    trace = read([row(70, [1, 2]), row(100, [1, 2, 3])], block_size=32)
    assert (hit_blocks(trace) * 32, trace.input_tokens.sum()) == (64, 170)


def test_a_block_that_was_partial_is_not_hit(read):
    assert hit_blocks(read([row(12, [1, 2]), row(17, [1, 2])], block_size=8)) == 1


def test_bailian_rows_are_whole_prompts(read):
    parent = row(32, [1, 2], chat_id=1, parent_chat_id=-1)
    trace = read([parent, row(64, [1, 2, 3, 4], 1, chat_id=2, parent_chat_id=1)])
    assert (trace.input_tokens.tolist(), hit_blocks(trace) * 16) == ([32, 64], 32)


def test_new_token_rows_add_up(read):
    turns = [
        {"session_id": "a", "input_length": 100, "output_length": 20},
        {"session_id": "a", "input_length": 30, "output_length": 5, "delay": 1000},
    ]
    assert read(turns, prompts="new").input_tokens.tolist() == [100, 150]
    assert read(turns, prompts="whole").input_tokens.tolist() == [100, 30]
    with pytest.raises(DataError, match="--prompts whole or --prompts new"):
        read(turns)


@pytest.mark.parametrize(("scope", "tokens"), [("local", 0), ("global", 128)])
def test_weka_ids_have_a_scope(read, save, scope, tokens):
    conversation = weka([turn(0)], scope)
    assert hit_blocks(read([conversation] * 2)) * 64 == tokens
    assert hit_blocks(read_trace([save([conversation]), save([conversation])])) * 64 == tokens


def test_a_subagent_is_timed_from_its_entry(read):
    assert arrivals_s(read([weka([turn(0), subagent(10, [turn(0), turn(12)])])])) == [0, 10, 22]


def test_the_time_unit_follows_the_format_and_is_named(read):
    rows = [row(1000, [1, 2], 0), row(1000, [1, 2], 2500)]
    mooncake, bailian = read(rows), read([one | {"chat_id": i} for i, one in enumerate(rows)])
    assert (mooncake.duration_s, bailian.duration_s) == (2.5, 2500)
    assert read(rows, format="bailian").duration_s == 2500
    assert "milliseconds" in str(mooncake.notes)
    assert "in seconds" in str(bailian.notes)


def test_epoch_times_start_at_zero(read):
    trace = read([row(600, [1, 2], 1800000000000), row(600, [1, 2], 1800000000400)])
    assert arrivals_s(trace) == [0, 0.4]


def test_azure_dates_keep_their_fractions(read):
    assert arrivals_s(read(AZURE)) == [0, 0.004, 0.997]


def test_a_null_time_names_its_line(read):
    with pytest.raises(DataError, match="line 2: timestamp is missing or null"):
        read([row(600, [1, 2], time) for time in (0, None, 9)])


def test_an_empty_prompt_is_skipped_and_no_output_is_prefill_only(save):
    path = save("arrived_at,num_prefill_tokens,num_decode_tokens\n0,50,5\n1,0,0\n2,70,0\n")
    summary = kvreplay.run(path, layout="colocated").to_dict()
    assert (summary["trace"]["requests"], summary["trace"]["skipped"]) == (2, 1)
    assert summary["serving"][0]["completed"] == 2
    assert summary["ceiling"]["hit_rate"] is None
    assert any("empty prompt" in text and "line 3" in text for text in summary["warnings"])


def test_a_small_cache_holds_only_what_fits(save):
    summary = figures(save([row(17, [1, 2, 3, 4])] * 2), block_size=4, cache="lru:2blocks")
    assert summary["caches"][0]["hit_blocks"] <= 2


def test_copies_of_a_prompt_cost_only_their_rows(save, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_BYTES", 2**14)

    def peak_bytes(copies, ids):
        path = save(lines([row(4 * len(ids) + 1, ids)]) * copies)
        tracemalloc.start()
        trace = read_trace(path, block_size=4)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(trace.tree.start) == 1
        return peak

    assert peak_bytes(6000, [1, 2]) - peak_bytes(3000, [1, 2]) < 3000 * 150
