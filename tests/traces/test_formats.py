import gc
import json

import pyarrow as pa
import pytest

from kvreplay.errors import DataError, UsageError
from kvreplay.library.reading import read_trace
from kvreplay.trace.read.formats.history import ResponseStore
from kvreplay.trace.read.formats.table import FORMATS
from kvreplay.trace.read.formats.unpacking import Unpacking
from traces.helpers import arrivals_s, contents, hit_blocks, row
from traces.samples import (
    EPOCH_MS,
    MOONCAKE,
    SAMPLES,
    baseten,
    dynamo,
    parquet,
    subagent,
    turn,
    weka,
)


def test_every_format_has_a_sample():
    assert set(FORMATS) - set(SAMPLES) == {"kvreplay", "kvreplay-jsonl", "custom"}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_format_is_detected_from_content(read, name):
    trace = read(SAMPLES[name])
    assert trace.format == name
    assert contents(read(SAMPLES[name], format=name.upper())) == contents(trace)


def test_the_wrong_format_is_refused(read):
    with pytest.raises(DataError, match=r"not those of azure: 'arrived_at'"):
        read(SAMPLES["vidur"], format="azure")


def test_a_bailian_conversation_is_the_tree_under_its_root(read):
    family = {1: -1, 2: -1, 3: 1, 4: 1, 5: 4, 6: 99, 7: 99}
    trace = read([row(32, [1, 2], i, chat_id=i, parent_chat_id=up) for i, up in family.items()])
    assert trace.conversation.tolist() == [0, 1, 0, 0, 0, 2, 2]
    assert trace.previous_turn.tolist() == [-1, -1, 0, 0, 3, -1, -1]


def test_mooncake_and_bailian_rows_do_not_mix(read):
    with pytest.raises(DataError, match="line 2: chat_id is missing"):
        read([row(32, [1, 2], chat_id=1), row(32, [1, 2], 2500)])
    with pytest.raises(DataError, match="chat_id"):
        read([row(32, [1, 2], 2500)] * 5000 + [row(32, [1, 2], chat_id=1)])


def test_weka_keeps_turns_and_think_times(read):
    agent = subagent(10, [turn(0, think_time=0), turn(3, think_time=2)])
    trace = read([weka([turn(0, think_time=0), agent, turn(20, think_time=4.5)])])
    assert trace.previous_turn.tolist() == [-1, 0, 1, 0]
    assert trace.think_ns.tolist() == [-1, -1, 2 * 10**9, 45 * 10**8]
    assert trace.conversation.tolist() == [0] * 4


def test_subagent_times_are_absolute_or_relative_for_a_whole_file(read):
    unclear = weka([turn(0), subagent(10, [turn(10), turn(22)])])
    assert arrivals_s(read([unclear])) == [0, 10, 22]
    both = read([unclear, weka([turn(0), subagent(10, [turn(0)])])])
    assert (both.arrival_ns[both.conversation == 0] / 1e9).tolist() == [0, 20, 32]


def test_a_bad_weka_request_is_named_by_its_number(read):
    with pytest.raises(DataError, match="line 1, request 2: in is -4"):
        read([weka([turn(0), turn(1, -4)])])


def test_dynamo_is_sorted_and_its_ids_are_global(read, save):
    trace = read(SAMPLES["dynamo"])
    assert (arrivals_s(trace), hit_blocks(trace), trace.skipped) == ([0, 0.9], 1, 0)
    assert trace.think_ns.tolist() == [-1, 800 * 10**6]
    parts = [save([dynamo(EPOCH_MS + i, 20, [2**64 - 1, i])]) for i in range(2)]
    assert hit_blocks(read_trace(parts)) == 1


def test_a_request_sent_during_a_reply_did_not_wait_for_it(read):
    trace = read([dynamo(EPOCH_MS + i, 20, [1, 2], total_ms=5000) for i in range(2)])
    assert (trace.conversation.tolist(), trace.previous_turn.tolist()) == ([0, 0], [-1, -1])


def test_aiperf_delays_follow_the_turn_before(read):
    trace = read(SAMPLES["aiperf"])
    assert (arrivals_s(trace), trace.think_ns.tolist()) == ([0, 0.5], [-1, 5 * 10**8])
    aliased = [
        {"created_time": 0, "session_id": "a", "input_tokens": 600, "output_tokens": 1},
        {"delay_ms": 500, "session_id": "a", "input_tokens": 1100, "output_tokens": 2},
    ]
    aliased[0]["hash_ids"], aliased[1]["hash_ids"] = [1, 2], [1, 3, 4]
    assert contents(read(aliased)) == contents(trace)


def test_new_token_turns_hit_the_prompt_before_them(read):
    turns = [row(100, list(range(i, i + 7)), i, 20, session_id=i % 2) for i in (0, 1, 10, 20)]
    trace = read(turns, prompts="new", block_size=16)
    assert trace.input_tokens.tolist() == [100, 100, 220, 340]
    assert hit_blocks(trace) == 100 // 16 + 220 // 16
    with pytest.raises(DataError, match="--prompts"):
        read(turns)


def test_a_stated_block_size_is_checked(read):
    assert read(SAMPLES["baseten"]).block_size == 32
    with pytest.raises(DataError, match="its block size is 32, but --block-size says 16"):
        read(SAMPLES["baseten"], block_size=16)
    with pytest.raises(DataError, match="row 2: 500 tokens with 1 id; expected 15 or 16"):
        read(parquet([baseten(0, 70, [1, 2]), baseten(1, 500, [1])]))
    with pytest.raises(DataError, match="row 2: block_size is 64; expected 32"):
        read(parquet([baseten(0, 70, [1, 2]), baseten(1, 70, [1]) | {"block_size": 64}]))


def test_several_block_sizes_fall_back_on_the_usual_one_or_stop(read):
    trace = read([row(300, [1])])
    assert trace.block_size == 512
    assert "all fit; using 512" in trace.warnings[0]
    with pytest.raises(DataError, match="block sizes 8, 16 all fit; choose with --block-size"):
        read([row(17, [1, 2])])


def test_a_block_size_that_is_no_power_of_two_must_be_given(read):
    rows = [row(48 * 60, list(range(60)))]
    with pytest.raises(DataError, match="no power of two fits as the block size, but only 48"):
        read(rows)
    assert read(rows, block_size=48).block_size == 48


def test_burstgpt_columns_come_in_any_order_and_failures_are_counted(read):
    trace = read("Model,Response tokens,Timestamp,Request tokens\na,18,5,472\na,0,6,0\nb,1,45,9\n")
    assert (arrivals_s(trace), trace.input_tokens.tolist(), trace.skipped) == ([0, 40], [472, 9], 1)
    assert "2 models" in trace.warnings[1]


@pytest.mark.parametrize("container", ["json", "csv", "parquet"])
def test_columns_can_have_any_names(read, container):
    rows = [
        dict(zip(("at_ms", "n", "input_length", "blocks"), r.values(), strict=True))
        for r in MOONCAKE
    ]
    csv = "at_ms,n,input_length,blocks\n" + "".join(
        '{},{},{},"{}"\n'.format(*one.values()) for one in rows
    )
    content = {"json": rows, "csv": csv, "parquet": parquet(rows)}[container]
    columns = ["timestamp=at_ms", "input_length=n", "output_length=input_length", "hash_ids=blocks"]
    trace = read(content, column=columns)
    assert (contents(trace), trace.warnings) == (contents(read(MOONCAKE)), ())


def test_a_column_can_be_inside_an_object(read):
    log = [{"timestamp": "2024-01-01T00:00:00Z", "usage": {"in": 9, "out": 2}}]
    trace = read(log, column={"input_length": "usage.in", "output_length": "usage.out"})
    assert (trace.format, trace.input_tokens[0], trace.output_tokens[0]) == ("custom", 9, 2)


def test_a_column_that_is_not_there_is_an_error(read):
    with pytest.raises(
        DataError, match="--column hash_ids=blocks: no such column among 'timestamp'"
    ):
        read(MOONCAKE, column="hash_ids=blocks")
    with pytest.raises(UsageError, match="Did you mean 'input_length'"):
        read(MOONCAKE, column="input_len=n")


def test_numbers_are_not_taken_for_text(read):
    with pytest.raises(DataError, match="try --column input_length=input"):
        read("timestamp,input,output\n0,4808,10\n")


def test_string_ids_and_unsigned_columns_equal_their_numbers(read):
    ids = [[2**64 - 1, 5], [2**64 - 1, 6], [5, 5]]
    expected = contents(read([row(1025, one) for one in ids]))
    for spell in (str, hex):
        assert contents(read([row(1025, list(map(spell, one))) for one in ids])) == expected
    table = pa.Table.from_pylist([row(1025, [])] * 3).drop_columns("hash_ids")
    table = table.append_column("hash_ids", pa.array(ids, pa.list_(pa.uint64())))
    assert contents(read_trace(table)) == expected


def test_nested_formats_are_read_from_parquet_too(read):
    conversations = [weka([turn(0), turn(4, 200, [1, 2, 3])])] * 2
    assert contents(read(parquet(conversations))) == contents(read(conversations))


def test_a_weka_conversation_may_be_pretty_printed(read):
    conversation = weka([turn(0), turn(4, 200, [1, 2, 3])])
    assert contents(read(json.dumps(conversation, indent=1))) == contents(read([conversation]))


def test_a_weka_conversation_is_freed_without_the_collector():
    while gc.collect():  # freeing what earlier tests left can leave more
        pass
    conversation = {"block_size": 64, "requests": [{"t": 0, "in": 64, "hash_ids": [1]}]}
    FORMATS["weka"].unpack(conversation, Unpacking(0, print, frozenset(), ResponseStore()))
    assert gc.collect() == 0
