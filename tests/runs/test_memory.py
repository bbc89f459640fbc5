"""What spares memory changes no result, and what cannot fit is refused."""

import json

import numpy as np
import polars as pl
import pytest

import kvreplay
from kvreplay.evaluate.windows import busiest
from kvreplay.serving.columns import WINDOW, InputColumn, OutputColumn
from kvreplay.trace import room
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read import reader
from kvreplay.trace.read.pipeline import load_trace
from kvreplay.trace.read.rows import join
from kvreplay.trace.tools import sessions

BLOCK = 2**20


def longest_requests():
    """Near the limit on tokens, so that any product of two counts passes 32 bits."""
    return [
        {"timestamp": 90_000 * n, "session_id": n % 7, "block_size": BLOCK}
        | {"input_length": BLOCK * (60 + n // 7) + 5, "output_length": 2 * 10**6 + n}
        | {"hash_ids": [0, *(1000 * (n % 7) + b for b in range(1, 60 + n // 7))]}
        for n in range(210)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"growth": 2.5, "reuse_replies": True},
        {"sessions": 5, "duration": "3h"},
        {"model": "qwen3.5-35b-a3b", "ttl": "5min", "max_think": "1min"},
    ],
)
def test_narrow_columns_give_what_wide_ones_do(options):
    narrow = load_trace(longest_requests(), TraceOptions(prompts="whole", time_unit="ms"))
    assert narrow.input_tokens.dtype == narrow.chain.dtype == np.int32
    options |= {"cache": "lru:30TB", "layout": "none"}
    ours, wide = (kvreplay.run(each, **options) for each in (narrow, narrow.in_64_bits()))
    assert ours.summary == wide.summary
    assert ours.summary.ceiling.hit_tokens > 2**31
    assert ours.requests.equals(wide.requests)
    assert pl.Int32 not in ours.requests.dtypes


def test_a_users_arithmetic_on_a_trace_does_not_overflow(root):
    path = root / "traces/w600.jsonl"
    for trace in (kvreplay.read_trace(path), kvreplay.run(path, layout="none").trace):
        assert (trace.input_tokens * 98_304).sum() == 13_776_879 * 98_304


def test_a_column_widens_when_a_later_page_needs_it():
    pages = [{"input": np.array([1, 2])}, {"input": np.array([2**40]), "delay": np.array([7])}]
    rows = join(pages)
    assert (rows["input"].tolist(), rows["delay"].tolist()) == ([1, 2, 2**40], [-(2**63)] * 2 + [7])


def test_a_window_gives_any_row():
    dice = np.random.default_rng(0)
    values = dice.integers(0, 2**31, 3 * WINDOW + 5).astype(np.int32)
    column = InputColumn(values, True)
    rows = [*range(len(values)), *dice.integers(0, len(values), 200).tolist()]
    assert [column.at(row) for row in rows] == values[rows].tolist()


def test_an_output_column_is_a_list_of_its_usual_value():
    dice, column, plain = np.random.default_rng(1), OutputColumn(50, 0), [0] * 60
    assert column.array(60).tolist() == plain
    for row, value in dice.integers(0, [55, 3], (200, 2)).tolist():
        column.add(row, value)
        plain[row] += value
    assert column.array(60).tolist() == plain


def test_the_busiest_stretch_is_found_across_pieces():
    dice = np.random.default_rng(2)
    times, amounts = np.sort(dice.integers(0, 10**5, 40_000)), dice.integers(0, 9, 40_000)
    firsts = np.searchsorted(times, times - 50)
    sums = [amounts[first : last + 1].sum() for last, first in enumerate(firsts)]
    last = int(np.argmax(sums))
    assert busiest(times, amounts, 50) == (firsts[last], last + 1)


def test_a_run_that_saves_nothing_has_the_same_summary(cli, root):
    path, options = root / "traces/w600.jsonl", {"layout": "2p2d", "gpus": 4}
    printed = json.loads(cli("run", path, "--layout", "2p2d", "--gpus", 4, "--json").out)
    assert printed["serving"] == kvreplay.run(path, **options).to_dict()["serving"]


@pytest.mark.parametrize(
    ("memory", "options", "words"),
    [
        (50_000, {}, "the trace has about 1,216 requests, which take at least 91.2 kB"),
        (150_000, {}, "8 layouts would each serve about 1,216 requests"),
        (10**6, {"growth": 3}, "--growth 3 gives about 3,648 requests"),
        (10**6, {"sessions": 900}, "--sessions and --duration give about"),
    ],
)
def test_what_cannot_fit_is_refused(monkeypatch, root, memory, options, words):
    monkeypatch.setattr(room, "memory_bytes", lambda: memory)
    with pytest.raises(kvreplay.DataError, match=words):
        kvreplay.run(root / "traces/w600.jsonl", **options)


def test_a_large_file_is_refused_by_its_start(monkeypatch, tmp_path):
    line = '{"timestamp": 1, "input_length": 100, "output_length": 1}\n'
    (path := tmp_path / "long.jsonl").write_text(line * 100_000 + "not a row\n")
    monkeypatch.setattr(room, "memory_bytes", lambda: 60_000 * room.TO_READ)
    monkeypatch.setattr(reader, "_FAIR_SAMPLE", 20_000)
    with pytest.raises(kvreplay.DataError, match="the trace has about") as refusal:
        kvreplay.read_trace(path)
    estimate = int(str(refusal.value).split()[4].replace(",", ""))
    assert 80_000 < estimate < 125_000


def test_very_many_sessions_are_refused_from_a_sample(monkeypatch, root):
    drawn, usual = [], sessions._Conversations.drawn
    monkeypatch.setattr(room, "memory_bytes", lambda: 10**9)
    monkeypatch.setattr(
        sessions._Conversations,
        "drawn",
        lambda own, users, *rest: drawn.append(users) or usual(own, users, *rest),
    )
    with pytest.raises(kvreplay.DataError, match="--sessions and --duration give about"):
        kvreplay.run(root / "traces/w600.jsonl", sessions=200_000)
    assert drawn == [4000]
