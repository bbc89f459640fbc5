"""Several files as one history, rows that are there twice, and what never shares a prefix."""

import gzip
import json

import pyarrow.parquet as pq
import pytest

from kvreplay import read_trace
from kvreplay.errors import DataError
from traces.helpers import arrivals_s, ceiling_tokens, contents, lines, row, totals, unknown
from traces.samples import EPOCH_MS, SECRET, at, turn, weka


def history(count=60, start=EPOCH_MS):
    """A system prompt of two blocks, and then blocks that are numbered as they come."""
    rows, first = [], 2
    for n in range(count):
        ids = [0, 1, *range(first, first := first + 1 + n % 3)]
        rows.append(row(512 * len(ids) - n - 1, ids, start + 1000 * n, 10 + n))
    return rows


def test_rotated_logs_are_read_whole_whatever_their_names(read, save, tmp_path):
    rows = history()
    names = ["app.log.10.gz", "app.log.2.gz", "app.log.1", "app.log-20260601", "app.log", "current"]
    for number, name in enumerate(names):
        text = lines(rows[10 * number : 10 * number + 10]).encode()
        save(gzip.compress(text) if name.endswith("gz") else text, f"logs/{name}")
    save(b"\x7fELF\0\0", "logs/core")
    trace = read_trace(tmp_path / "logs")
    assert contents(trace) == contents(read(rows))
    assert trace.warnings == ("skipped 1 file in no format of trace: core",)


def test_files_that_each_number_their_own_blocks_share_nothing(save):
    other = [
        row(512 * n, list(range(n * (n - 1) // 2, n * (n + 1) // 2)), EPOCH_MS + n)
        for n in range(1, 15)
    ]
    trace = read_trace([save(history()), save(other)])
    assert (ceiling_tokens(trace), unknown(trace)) == (59 * 1024, [])
    assert "each file has its own ids" in trace.notes


def test_hashes_mean_the_same_in_every_file(save):
    files = [save([row(1100, ["9f2c", "77ab", name], EPOCH_MS)]) for name in ("01", "02")]
    assert ceiling_tokens(read_trace(files)) == 1024


def test_sessions_run_on_from_file_to_file_unless_each_counts_its_own(save):
    def files(*names):
        turns = [{"timestamp": at(n), "input_tokens": 160 * n, "output_tokens": 1} for n in (1, 2)]
        return [save([each | {"session_id": name} for name in names]) for each in turns]

    assert ceiling_tokens(read_trace(files("f3a", "c71"), prompts="whole")) == 320
    with pytest.raises(DataError, match="--no-shared-ids"):
        read_trace(files(0, 1))


def test_clocks_of_their_own_are_one_only_where_they_follow_each_other(save):
    def files(*times):
        lengths = ({"input_length": 9 + n, "output_length": 1} for n in range(9))
        return [save([next(lengths) | {"timestamp": t} for t in each]) for each in times]

    following = read_trace(files((7000, 9000), (0, 4000)))
    assert (arrivals_s(following), unknown(following)) == ([0, 4, 7, 9], [])
    restarted = files((0, 4000), (1000, 2000))
    for shared_ids in (None, True):
        assert unknown(read_trace(restarted, shared_ids=shared_ids)) == ["clocks_unknown"]
    for merge, seconds in (("overlay", [0, 1, 2, 4]), ("append", [0, 4, 8, 9])):
        trace = read_trace(restarted, merge=merge)
        assert (arrivals_s(trace), unknown(trace)) == (seconds, [])


def test_converted_parts_keep_their_order_and_show_no_date(cli, save, tmp_path, monkeypatch):
    rows = history()
    outs = [tmp_path / f"{name}.parquet" for name in "cab"]
    for number, out in enumerate(outs):
        assert cli("convert", save(rows[20 * number :][:20]), "--out", out).status == 0
    trace = read_trace(sorted(outs), shared_ids=False)
    assert (arrivals_s(trace), unknown(trace)) == (list(range(60)), [])

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    monkeypatch.setenv("HOME", str(tmp_path / "another user"))
    cli("convert", save(rows[:20]), "--out", theirs := tmp_path / "theirs.parquet")
    starts = [
        json.loads(pq.read_metadata(p).metadata[b"kvreplay"])["start_ns"] for p in (outs[0], theirs)
    ]
    assert len({*starts, EPOCH_MS * 10**6}) == 3
    assert unknown(read_trace([theirs, outs[1]], shared_ids=False)) == ["clocks_unknown"]


def test_windows_of_one_trace_keep_their_places(cli, save, tmp_path):
    whole = save(history(start=0))
    for name, window in (("a", ("--start", "40s")), ("b", ("--end", "10s"))):
        cli("convert", whole, *window, "--out", tmp_path / "parts" / f"{name}.parquet")
    parts = read_trace(tmp_path / "parts", shared_ids=False)
    assert arrivals_s(parts) == [*range(10), *range(40, 60)]


@pytest.mark.parametrize(
    "again", [slice(None), slice(20, 35), slice(7, 8)], ids=["all", "an overlap", "one"]
)
def test_rows_that_were_logged_twice_count_once(read, again):
    rows = history()
    trace = read(rows + rows[again])
    assert (contents(trace), trace.skipped) == (contents(read(rows)), len(rows[again]))
    assert len(read(rows + rows[again], copies="keep")) == 60 + len(rows[again])


@pytest.mark.parametrize("rows", [history(start=0) * 2, history() * 3], ids=["made up", "thrice"])
def test_copies_that_may_be_meant_are_asked_about(read, rows):
    with pytest.raises(DataError, match=f"{len(rows) - 60} of {len(rows)} requests are copies"):
        read(rows)
    assert len(read(rows, copies="drop")) == 60


@pytest.mark.parametrize(
    "rows",
    [
        [row(1100, [0, 1, 2], EPOCH_MS + 1000 * (n // 2), 128) for n in range(60)],
        [each | {"output_length": 128} for each in history() for _ in (0, 1)],
        [each | {"output_length": each["output_length"] + n} for each in history() for n in (0, 7)],
        [each | {"request_id": f"{each['timestamp']} {n}"} for each in history() for n in (0, 1)],
        [each | {"call_uuid": f"{each['timestamp']} {n}"} for each in history() for n in (0, 1)],
        [each | {"e2e_ms": 900 + n} for each in history() for n in (0, 1)],
    ],
    ids=[
        "one prompt",
        "a fixed output",
        "two samples",
        "two ids",
        "ids of another name",
        "two latencies",
    ],
)
def test_a_benchmark_that_repeats_a_prompt_is_no_copy(read, rows):
    assert len(read(rows)) == len(rows)


def test_a_log_that_is_joined_to_itself_counts_once_even_with_a_fixed_output(read):
    assert len(read([each | {"output_length": 128} for each in history()] * 2)) == 60


@pytest.mark.parametrize("name", ["request_id", "chat_id"])
def test_exports_that_overlap_count_each_named_request_once(save, name):
    lengths = ({"input_length": 99 + n, "output_length": 8} for n in range(10))
    rows = [each | {name: n, "timestamp": at(n)} for n, each in enumerate(lengths)]
    later = [each | {"ttft_ms": 70} for each in rows[3:]]
    assert len(read_trace([save(rows[:7]), save(later)])) == 10


@pytest.mark.parametrize("name", ["hash_ids", "session_id", "replica"])
def test_files_of_the_same_lengths_are_no_copies_if_anything_else_differs(save, name):
    def file(word):
        values = ([f"{word}{n}", "x"] if name == "hash_ids" else f"{word}{n}" for n in range(5))
        return save([{"input_length": 1024, "output_length": 8, name: v} for v in values])

    assert len(read_trace([file("a"), file("b")])) == 10


def test_one_id_on_several_rows_is_asked_about(read):
    chunks = [
        {"id": name, "timestamp": at(start + n), "prompt_tokens": 50, "completion_tokens": 10 * n}
        for name, start in (("a", 0), ("b", 20))
        for n in (1, 2, 3)
    ]
    with pytest.raises(DataError, match="4 of 6 rows have the id and the prompt of another"):
        read(chunks)
    assert totals(read(chunks, copies="drop")) == (2, 100, 60, 20)
    assert len(read(chunks, copies="keep")) == 6


def test_a_request_id_shows_a_copy_for_sure(read):
    assert len(read([row(1100, [0, 1, 2], request_id="r")] * 3)) == 1


def test_a_file_that_is_there_twice_counts_once(save, tmp_path):
    text = lines(history(start=0))
    first, _ = save(text, "logs/t.jsonl"), save(gzip.compress(text.encode()), "logs/t.jsonl.gz")
    for source in (tmp_path / "logs", [first, first]):
        assert totals(read_trace(source)) == totals(read_trace(first))
        assert "a copy of" in read_trace(source).warnings[0]
    alike = [save([weka([turn(0), turn(5), turn(9)]) | {"id": name}]) for name in "ab"]
    assert len(read_trace(alike)) == 6


@pytest.mark.parametrize("name", ["cache_salt", "lora", "adapter", "extra_key"])
@pytest.mark.parametrize(
    "prompt",
    [
        {"input_length": 33, "hash_ids": [1, 2, 3], "block_size": 16},
        {"input_ids": list(range(33))},
        {"prompt": SECRET[:132]},
    ],
    ids=["ids", "tokens", "text"],
)
def test_salts_and_adapters_share_no_prefix(read, name, prompt):
    rows = [prompt | {"output_length": 1, name: value} for value in ("a", "b", None, "a", "")]
    assert ceiling_tokens(read(rows)) == 2 * 32


def test_a_turn_under_another_salt_does_not_extend_the_one_before(read):
    turns = zip((160, 320, 480), "aab", strict=True)
    rows = [{"input_length": n, "output_length": 1, "session_id": 1, "lora": s} for n, s in turns]
    assert ceiling_tokens(read(rows, prompts="whole")) == 160


def test_a_response_is_found_however_long_ago_and_in_whichever_file(save, tmp_path):
    def call(number, text, previous=None):
        request = {"input": text, "previous_response_id": previous}
        return {
            "timestamp": EPOCH_MS + number,
            "request": request,
            "response": {"id": f"r{number}"},
        }

    save([call(0, SECRET), *(call(n, str(n)) for n in range(1, 2500))], "logs/api.jsonl.1")
    save([call(2500, "and then?", "r0")], "logs/api.jsonl")
    assert ceiling_tokens(read_trace(tmp_path / "logs")) == 64  # of the first prompt's 74 tokens
