"""Files as people save them give the clean file's result."""

import bz2
import gzip
import io
import json
import lzma
import sys

import pyarrow as pa
import pytest
import zstandard

from kvreplay.errors import DataError, UsageError
from kvreplay.library.reading import read_trace
from kvreplay.tables import streams
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.pipeline import load_trace
from traces.helpers import contents, hit_blocks, lines, row
from traces.samples import AZURE, MOONCAKE, PRETTY, SAMPLES, parquet

CLEAN = lines(MOONCAKE)
VIDUR = SAMPLES["vidur"].decode()


def each_row(change):
    return lines(map(change, MOONCAKE))


def each_number(change):
    return each_row(
        lambda one: {
            k: list(map(change, v)) if k == "hash_ids" else change(v) for k, v in one.items()
        }
    )


def arrow(writer):
    table, file = pa.Table.from_pylist(MOONCAKE), io.BytesIO()
    with writer(file, table.schema) as opened:
        opened.write_table(table)
    return file.getvalue()


ANY_TEXT = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
    "lower case": str.lower,
    "upper case": str.upper,
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip members": lambda text: b"".join(gzip.compress(bytes([c])) for c in text.encode()),
    "zstd": lambda text: zstandard.compress(text.encode()),
    "zstd frames": lambda text: b"".join(map(zstandard.compress, text.encode().splitlines(True))),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}
AS_MOONCAKE = {
    "array": json.dumps(MOONCAKE),
    "pretty array": PRETTY,
    "pretty objects": "\n".join(json.dumps(one, indent=4) for one in MOONCAKE),
    "wrapped": json.dumps({"version": 1, "requests": MOONCAKE}),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "joined without a newline": CLEAN.replace("\n", "\ufeff", 1),
    "key order": each_row(lambda one: dict(reversed(one.items()))),
    "camel case": CLEAN.replace("_l", "L").replace("_i", "I"),
    "late other case": lines(MOONCAKE[:2]) + lines(MOONCAKE[2:]).upper(),
    "extra keys": each_row(
        lambda one: {"x": {"input_length": [float("nan"), "}"]}, "text": "é"} | one
    ),
    "stray byte": CLEAN.encode().replace(b"{", b'{"who": "\xe9", '),
    "strings": each_number(str),
    "floats": each_number(float),
    "ids as text": each_row(lambda one: one | {"hash_ids": " ".join(map(str, one["hash_ids"]))}),
    "parquet": parquet(MOONCAKE),
    "parquet of floats": parquet(list(map(json.loads, each_number(float).splitlines()))),
    "parquet of strings": parquet(list(map(json.loads, each_number(str).splitlines()))),
    "gzip of parquet": gzip.compress(parquet(MOONCAKE)),
    "arrow file": arrow(pa.ipc.new_file),
    "arrow stream": arrow(pa.ipc.new_stream),
}
AS_VIDUR = {
    "semicolons": VIDUR.replace(",", ";"),
    "decimal commas": VIDUR.replace(",", ";").replace(".", ","),
    "thousands": VIDUR.replace("4808", '"4,808"').replace("3180", "3 180"),
    "tabs": VIDUR.replace(",", "\t"),
    "spaces": VIDUR.replace(",", " , "),
    "title": "sep=,\nRequests, May\n,,\n" + VIDUR,
    "bracketed title": "[draft] requests\n" + VIDUR,
    "quotes": '"' + VIDUR.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "index column": "," + VIDUR.strip().replace("\n", "\n7,"),
    "trailing delimiter": VIDUR.replace("\n", ",\n"),
    "header again": VIDUR.replace("\n0.997", "\n" + VIDUR.split("\n")[0] + "\n0.997"),
    "quoted newline": "note," + VIDUR.strip().replace("\n", '\n"a\nb",'),
    "floats": VIDUR.replace("4808", "4808.0").replace("3180", "3.18e3"),
    "azure": AZURE,
}


@pytest.fixture(autouse=True, params=[streams.PIECE_BYTES, 7])
def piece_bytes(request, monkeypatch):
    """Tiny pieces put a boundary inside every kind of thing."""
    monkeypatch.setattr(streams, "PIECE_BYTES", request.param)


@pytest.mark.parametrize("clean", [CLEAN, AZURE, PRETTY.decode()], ids=["jsonl", "csv", "json"])
@pytest.mark.parametrize("change", ANY_TEXT)
def test_any_text_file(read, clean, change):
    assert contents(read(ANY_TEXT[change](clean))) == contents(read(clean))


@pytest.mark.parametrize("name", AS_MOONCAKE)
def test_rows_of_mooncake(read, name):
    assert contents(read(AS_MOONCAKE[name])) == contents(read(CLEAN))


@pytest.mark.parametrize("name", AS_VIDUR)
def test_rows_of_csv(read, name):
    assert contents(read(AS_VIDUR[name])) == contents(read(VIDUR))


@pytest.mark.parametrize("content", [CLEAN.encode(), gzip.compress(PRETTY), parquet(MOONCAKE)])
def test_standard_input(read, monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert contents(read_trace("-")) == contents(read(CLEAN))


def test_a_type_may_change_late_in_a_long_array(read, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_BYTES", 2**14)
    rows = [row(600, [i % 7, i], i) for i in range(5000)]
    changed = [*rows[:-1], row(600.0, ["1", 4999.0], "4999")]
    assert contents(read(changed)) == contents(read(json.dumps(changed))) == contents(read(rows))


def test_the_user_is_asked_whether_small_files_share_their_ids(save, tmp_path):
    paths = [save([row(1025, [1, 2])], f"day/{day}.jsonl") for day in (1, 2)]
    save("not a trace", "day/README.md")
    for source in (paths, tmp_path / "day", str(tmp_path / "d*" / "*.jsonl")):
        with pytest.raises(DataError, match=r"--shared-ids if .* --no-shared-ids"):
            read_trace(source)
        assert hit_blocks(read_trace(source, shared_ids=False)) == 0
        assert hit_blocks(read_trace(source, shared_ids=True)) == 2


def test_a_file_passed_over_in_a_directory_is_named(save, tmp_path):
    for name in ("a.jsonl", "LICENSE", ".hidden"):
        save(CLEAN, f"logs/{name}")
    save("Ask the platform team, first.", "logs/notes.txt")
    assert read_trace(tmp_path / "logs").warnings == (
        "skipped 1 file in no format of trace: notes.txt",
    )


def test_a_directory_of_parquet_parts_is_one_trace(save, read, tmp_path):
    for number, one in zip((1, 2, 10, 11), MOONCAKE, strict=True):
        save(parquet([one | {"timestamp": 0}]), f"parts/part-{number}.parquet")
    save("", "parts/_SUCCESS")
    expected = read([one | {"timestamp": 0} for one in MOONCAKE])
    assert contents(read_trace(tmp_path / "parts")) == contents(expected)


def test_files_that_cannot_be_one_trace_are_refused(save):
    with pytest.raises(DataError, match="it has no block ids, but"):
        read_trace([save(CLEAN), save(VIDUR)], skip_bad=True)
    with pytest.raises(DataError, match="fits --block-size 16"):
        read_trace([save(CLEAN), save(SAMPLES["bailian"])], skip_bad=True)


def test_a_trace_is_taken_as_it_is(read):
    trace = read(CLEAN)
    assert read_trace(trace) is read_trace(trace, block_size=512, seed=3) is trace
    with pytest.raises(UsageError, match="--time-unit cannot change a trace"):
        read_trace(trace, time_unit="s")


def test_progress_rises_to_one(save):
    reports = []
    load_trace(
        [save(CLEAN), save(parquet(MOONCAKE))], TraceOptions(), lambda _, done: reports.append(done)
    )
    assert (sorted(reports), reports[-1]) == (reports, 1)


def test_a_block_size_beside_the_wrapped_rows_is_used(tmp_path):
    path = tmp_path / "wrapped.json"
    path.write_text(json.dumps({"block_size": 48, "data": [row(100, [1, 2, 3])]}))
    assert read_trace(path).block_size == 48
