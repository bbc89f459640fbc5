import bz2
import gzip
import lzma
import pickle
import threading

import pytest
import zstandard

from kvreplay.errors import DataError, UsageError
from kvreplay.library.reading import read_trace
from kvreplay.tables import streams
from kvreplay.trace.read.containers import json_pages
from traces.helpers import contents, lines, row
from traces.samples import MOONCAKE, PRETTY, SAMPLES, parquet

CLEAN = lines(MOONCAKE)
GOOD = row(600, [1, 2])
BAD_LINES = {
    lines([GOOD])[:40] + "\n": "the JSON is cut off",
    '{"timestamp": 0,, }\n': "not valid JSON at ', }'",
    "[1, 2]\n": "expected a JSON object, found a list",
    "[" * 100_000 + "\n": "nested too deeply",
    lines([GOOD | {"input_length": -5}]): "input_length is -5; expected a whole number from 0",
    lines([GOOD | {"input_length": 10**12}]): "input_length is 1000000000000",
    lines([GOOD | {"input_length": 600.5}]): "input_length is 600.5",
    lines([GOOD | {"input_length": True}]): "input_length is True",
    lines([GOOD | {"output_length": None}]): "output_length is missing or null",
    lines([GOOD | {"output_length": "many"}]): "output_length is 'many'",
    lines([GOOD | {"timestamp": float("nan")}]): "timestamp is nan",
    lines([GOOD | {"timestamp": 1e300}]): "timestamp is 1e.300",
    lines([GOOD | {"timestamp": 10**15}]): "timestamp is past 146 years in ms",
    lines([GOOD | {"hash_ids": 5}]): "hash_ids is 5; expected a list",
    lines([GOOD | {"hash_ids": [1, None]}]): "one is null",
    lines([GOOD | {"hash_ids": [1, 2.5]}]): "one is 2.5",
    lines([GOOD | {"hash_ids": [1, 1e19]}]): "a float this large has lost some",
    lines([GOOD | {"hash_ids": [1, "1.23457E+18"]}]): "has been rounded",
    lines([GOOD | {"hash_ids": None}]): "600 tokens with 0 ids; expected 1 or 2 at block size 512",
    lines([GOOD | {"hash_ids": [1] * 9}]): "600 tokens with 9 ids",
    lines([GOOD | {"delay": -1}]): "delay is -1",
}


@pytest.mark.parametrize("bad", BAD_LINES, ids=BAD_LINES.values())
def test_a_bad_line_stops_the_read_or_is_counted(read, bad):
    text = lines(MOONCAKE[:2]) + bad + lines(MOONCAKE[2:])
    with pytest.raises(DataError, match=rf"trace0.jsonl, line 3: .*{BAD_LINES[bad]}.*--skip-bad"):
        read(text)
    trace = read(text, skip_bad=True)
    assert (contents(trace), trace.skipped) == (contents(read(CLEAN)), 1)
    assert "skipped 1 bad row" in trace.warnings[0]
    assert "line 3" in trace.warnings[0]


@pytest.mark.parametrize("first", [CLEAN[20:].split("\n")[0], CLEAN[:20], "# a comment"])
def test_a_bad_first_line_is_a_bad_row(read, first):
    with pytest.raises(DataError, match="line 1: "):
        read(f"{first}\n{CLEAN}")
    assert contents(read(f"{first}\n{CLEAN}", skip_bad=True)) == contents(read(CLEAN))


@pytest.mark.parametrize("bad", [GOOD | {"input_length": -1}, GOOD | {"hash_ids": [1] * 9}])
def test_a_late_bad_line_is_named(read, bad):
    with pytest.raises(DataError, match="line 30003: "):
        read("\n" + lines([GOOD]) * 30_000 + "\r\n" + lines([bad]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no requests: it is empty"),
        (" \n\n", "no requests: it is empty"),
        ("[]", "no requests"),
        ("arrived_at,num_prefill_tokens,num_decode_tokens\n", "no requests"),
        ('{"a": 1, "b": 2}\n', "line 1: these fields fit no known format: 'a', 'b'.*--column"),
        ("when,size\n1,2\n", "fit no known format: 'when', 'size'"),
        (
            '{"input_length": 1, "osl": 5}\n',
            "line 1: 'osl' is not read.*--column output_length=osl",
        ),
        (SAMPLES["vidur"] + b"1.5,20\n", "line 5: found 2 fields; the header has 3"),
        (SAMPLES["vidur"] + b'"1.5,20,1\n2,3,4\n', "line 5: a quote is not closed"),
        ("timestamp;input_length;output_length\n2;4.000;1", "line 2: .*decimals or thousands"),
        ('timestamp,input_length,output_length\n"1,500",4,1', "line 2: .*decimals or thousands"),
        ("input_length,output_length,Input_Length\n1,2,3\n", "'input_length' more than once"),
        (lines([GOOD | {"Input_Length": 700}]), "line 1: input_length and Input_Length differ"),
        (PRETTY[:-40], r"line \d+: the JSON is cut off"),
        (PRETTY[:-2], "no closing ]"),
        (PRETTY.replace(b"600", b"6oo"), "line 14: not valid JSON"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip data is cut off"),
        (gzip.compress(CLEAN.encode())[:-8] + bytes(8), "gzip data is damaged"),
        (zstandard.compress(CLEAN.encode())[:-3], "zstd data is cut off"),
        (CLEAN.encode("utf-16")[:-1], "UTF-16 text is damaged or cut off"),
        (parquet(MOONCAKE)[:-20], "Parquet file is damaged or cut off"),
        (parquet([GOOD, GOOD | {"input_length": None}]), "row 2: input_length is missing"),
        (parquet([GOOD, GOOD | {"hash_ids": [1, None]}]), "row 2: .*one is null"),
        (pickle.dumps(MOONCAKE), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (bytes(range(256)), "binary data"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_clear_message(cli, save, content, message):
    path = save(content)
    with pytest.raises(DataError, match=message):
        read_trace(path)
    status, out, err = cli("inspect", path)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"error: {path}")


@pytest.mark.parametrize("copies", [1, 3000])
def test_the_rows_before_a_cut_can_be_kept(read, copies):
    cut = gzip.compress(CLEAN.encode() * copies + b'{"timest')[:-8]
    with pytest.raises(DataError, match=f"line {4 * copies + 1}: the gzip data is cut off"):
        read(cut)
    trace = read(cut, skip_bad=True, copies="keep")
    assert (len(trace), trace.skipped) == (4 * copies, 1)


def test_nothing_but_bad_rows_is_an_error(read):
    with pytest.raises(DataError, match="no requests: skipped 2 bad rows"):
        read([GOOD | {"input_length": -1}] * 2, skip_bad=True)


@pytest.mark.parametrize("start", [b"", b'{"a": "', b'[{"a": "', b"[", CLEAN.encode(), b"a,b\n"])
@pytest.mark.parametrize("filler", [b" ", b"\n"])
def test_an_endless_record_is_refused_at_the_limit(read, monkeypatch, start, filler):
    for module in (streams, json_pages):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 2**20)
    # 16 GiB once unpacked, of which little may be looked at.
    bomb = zstandard.compress(start) + zstandard.compress(filler * 2**22) * 2**12
    with pytest.raises(DataError, match=r"the limit of|the JSON is cut off"):
        read(bomb, skip_bad=True)


def test_a_prompt_of_millions_of_tokens_is_read(read):
    assert read([row(2_000_000, list(range(125_000)))]).block_size == 16


def test_sources_that_are_not_there(tmp_path):
    for source, message in (("x.jsonl", "no such file"), ("*.jsonl", "no match"), ("", "holds no")):
        with pytest.raises(DataError, match=message):
            read_trace(tmp_path / source)
    for source in ([], None, 5, MOONCAKE[0], [5]):
        with pytest.raises(UsageError):
            read_trace(source)


@pytest.mark.parametrize(
    "options",
    [{"format": "moon"}, {"time_unit": "day"}, {"block_size": 0}, {"rate": 0}, {"blocksize": 4}],
)
def test_bad_options_are_usage_errors(read, options):
    with pytest.raises(UsageError):
        read(CLEAN, **options)


PACKERS = {"gzip": gzip, "zstd": zstandard, "bzip2": bz2, "xz": lzma}


@pytest.mark.parametrize("kind", PACKERS)
def test_no_compressed_frame_is_lost_silently(read, kind):
    frame = PACKERS[kind].compress(CLEAN.encode())
    assert len(read(frame + bytes(8) + frame + bytes(512), copies="keep")) == 8
    for second, cause in ((frame[:20], "cut off"), (b"x" + frame[1:], "damaged")):
        with pytest.raises(DataError, match=f"line 5: the {kind} data is {cause}"):
            read(frame + second)
        trace = read(frame + second, skip_bad=True)
        assert (len(trace), trace.skipped) == (4, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_row_that_a_cut_has_shortened_is_not_read(read, encoding):
    text = "arrived_at,num_prefill_tokens,num_decode_tokens\n" + "0,5,100\n" * 40_000 + "0,5,1"
    trace = read(gzip.compress(text.encode(encoding))[:-8], skip_bad=True)
    assert trace.output_tokens.tolist() == [100] * 40_000


def test_too_many_lines_above_the_header_names_the_limit(read):
    assert len(read(b"a title\n" * 100 + SAMPLES["vidur"])) == 3
    with pytest.raises(DataError, match="at most 100 lines may be above the header"):
        read(b"a title\n" * 101 + SAMPLES["vidur"])


NESTED = [{"n": {"in": 9, "out": 1}, "meta": {"started": 60 * minute}} for minute in range(3)]
PATHS = {"input_length": "n.in", "output_length": "n.out", "timestamp": "meta.started"}


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("content", [NESTED, parquet(NESTED)], ids=["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("field", "path", "nearest"),
    [
        ("timestamp", "meta.start", "meta.started"),
        ("timestamp", "mata.started", "meta.started"),
        ("input_length", "n.inn", "n.in"),
        ("session_id", "meta.started.id", "meta.started"),
    ],
)
def test_an_unknown_column_is_named_with_the_nearest(read, content, skip_bad, field, path, nearest):
    assert read(content, column=PATHS, time_unit="s").duration_s == 120
    with pytest.raises(DataError, match=f"{field}={path}: no such column.*mean '{nearest}'"):
        read(content, column=PATHS | {field: path}, skip_bad=skip_bad)


def test_a_column_path_may_first_appear_in_a_late_row(read):
    late = NESTED[0] | {"meta": {"started": 0, "user": "ann"}}
    trace = read(NESTED * 3000 + [late] * 2, column=PATHS | {"session_id": "meta.user"})
    assert trace.conversation.max() == 9000


def test_a_refused_parquet_file_leaves_no_thread_behind(read):
    before = threading.active_count()
    with pytest.raises(DataError, match="input_length is -5") as refusal:
        read(parquet([row(-5, [1])]))
    assert (threading.active_count(), refusal.type) == (before, DataError)
