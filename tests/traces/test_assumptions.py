"""Whatever the reader assumes or passes over, it says so."""

import json

import pyarrow.parquet as pq
import pytest

import kvreplay
from kvreplay.errors import DataError
from kvreplay.library.reading import read_trace
from traces.helpers import arrivals_s, hit_blocks, row
from traces.samples import SAMPLES

TWO = [row(40, [1, 2, 3]), row(40, [1, 2, 4], 2500)]


def renamed(old, new):
    return [{new if key == old else key: value for key, value in one.items()} for one in TWO]


def test_the_report_lists_assumptions_and_inspect_says_why(cli, save):
    path = save(TWO[::-1])
    report = cli("run", path, "--layout", "none").out
    assert "Assumed: times in milliseconds; block size 16; rows sorted by time\n" in report
    assert json.loads(cli("inspect", path, "--json").out)["notes"] == [
        "format mooncake: it has input_length",
        "times in milliseconds: as usual for mooncake's timestamp",
        "block size 16: the one power of two that fits",
        "rows sorted by time: they were not in order of arrival",
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_the_resolved_time_unit_reads_the_same(read, name):
    trace = read(SAMPLES[name])
    again = read(SAMPLES[name], time_unit=trace.time_unit)
    assert arrivals_s(again) == arrivals_s(trace)
    assert again.think_ns.tolist() == trace.think_ns.tolist()


@pytest.mark.parametrize(
    ("more", "unit"), [({}, "ms"), ({"chat_id": 1}, "s"), ({"chat_id": 1, "delay": 5}, None)]
)
def test_the_settings_name_the_time_unit(save, more, unit):
    summary = kvreplay.run(save([one | more for one in TWO]), layout="none").to_dict()
    assert summary["settings"]["time_unit"] == unit


@pytest.mark.parametrize(
    ("rows", "options", "warning"),
    [
        (renamed("timestamp", "arrival_time"), {}, "--column timestamp=arrival_time"),
        (renamed("timestamp", "ts"), {}, "--column timestamp=ts"),
        (
            [one | {"input": "a key"} for one in renamed("hash_ids", "x")],
            {},
            "what unit timestamp counts",
        ),
        (renamed("hash_ids", "other"), {"block_size": 32}, "--block-size is not used"),
        (renamed("timestamp", "delay"), {}, "delay is not used"),
        (
            [
                row(32, [1, 2], t, chat_id=chat, parent_chat_id=parent)
                for t, (chat, parent) in enumerate([(1, -1), (1, -1), (2, 1)])
            ],
            {},
            "the parent of 1 request is a chat_id that several rows have",
        ),
    ],
)
def test_a_likely_misreading_gets_a_warning(read, rows, options, warning):
    assert warning in str(read(rows, **options).warnings)


def test_other_columns_get_no_warning(read):
    assert read(renamed("hash_ids", "log_type")).warnings == ()


def test_the_child_of_a_skipped_request_follows_the_one_before(read):
    turns = [(130, [1, 2]), (0, []), (0, []), (130, [1, 2])]
    requests = [
        {"t": t, "in": tokens, "out": 1, "hash_ids": ids, "think_time": 2}
        for t, (tokens, ids) in enumerate(turns)
    ]
    weka = read([{"block_size": 64, "requests": requests}])
    assert (weka.previous_turn.tolist(), weka.think_ns.tolist()) == ([-1, 0], [-1, 2 * 10**9])
    rows = [row(*turn, t, chat_id=t, parent_chat_id=t - 1) for t, turn in enumerate(turns)]
    bailian = read(rows, block_size=64)
    assert (bailian.previous_turn.tolist(), bailian.conversation.tolist()) == ([-1, 0], [0, 0])


def test_separately_converted_files_never_share_ids(cli, save, tmp_path):
    originals = [save(TWO), save([row(40, [7, 8, 9]), row(40, [4, 5, 6], 10)])]
    converted = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for original, out in zip(originals, converted, strict=True):
        assert cli("convert", original, "--out", out).status == 0
    assert hit_blocks(read_trace(converted, shared_ids=False)) == 2
    for paths in (converted, [originals[0], converted[1]]):
        for shared_ids in (None, True):
            with pytest.raises(DataError, match=r"b\.parquet: .*Convert the originals together"):
                read_trace(paths, shared_ids=shared_ids)

    whole = pq.read_table(converted[0])
    for number, part in enumerate(converted):
        pq.write_table(whole.slice(number, 1), part)
    assert hit_blocks(read_trace(converted, shared_ids=True)) == 2


@pytest.mark.parametrize(("start", "shown"), [(None, "missing or null"), ("soon", "'soon'")])
def test_a_subagent_needs_a_start(read, start, shown):
    subagent = {"type": "subagent", "t": start, "requests": []}
    with pytest.raises(DataError, match=f"line 1: a sub-agent's t is {shown}; expected a number"):
        read([{"block_size": 64, "requests": [subagent]}])


@pytest.mark.parametrize("title", ["[2024] export", "[2024-05-31]", "[Export]"])
def test_a_title_in_brackets_is_not_json(read, title):
    trace = read(f"{title}\narrived_at,num_prefill_tokens,num_decode_tokens\n0,10,2\n0.5,10,2\n")
    assert arrivals_s(trace) == [0, 0.5]
