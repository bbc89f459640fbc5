import json

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st

import kvreplay
from kvreplay.cache.replay import ceiling_blocks
from kvreplay.errors import DataError
from kvreplay.library.reading import read_trace
from kvreplay.trace.tools.convert import regroup
from traces.helpers import check_invariants, contents, hit_blocks, naive_ceiling
from traces.samples import SAMPLES
from traces.test_tree import SIZE, prompts, trace_of


@pytest.fixture
def convert(cli, tmp_path):
    def run(source, name, *options):
        outcome = cli("convert", source, "--out", tmp_path / name, *options)
        assert outcome.status == 0, outcome.err
        return tmp_path / name

    return run


@pytest.fixture
def w600(root):
    return root / "traces" / "w600.jsonl"


def results(path):
    summary = kvreplay.run(path, layout="colocated", cache="lru:40blocks").to_dict()
    return [summary[key] for key in ("ceiling", "caches", "roofline", "serving")]


@pytest.mark.parametrize("name", SAMPLES)
def test_parquet_runs_as_the_original_does(convert, save, name):
    source = save(SAMPLES[name])
    converted = convert(source, "out.parquet")
    assert contents(read_trace(converted)) == contents(read_trace(source))
    assert read_trace(converted).warnings == read_trace(source).warnings
    assert results(converted) == results(source)
    table = pq.read_table(converted)
    assert "secret" not in str(table.to_pylist()) + str(table.schema.metadata)


@pytest.mark.parametrize("name", ["mooncake/syn*", "weka/*_02*", "dynamo", "lmcache", "azure"])
def test_public_traces_survive_parquet(convert, shared, name):
    source = shared / "traces" / name
    assert contents(read_trace(convert(source, "out.parquet"))) == contents(read_trace(source))


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "jsonl.zst"])
def test_jsonl_keeps_everything_in_rows_that_are_mooncakes_too(convert, save, name, suffix):
    source = save(SAMPLES[name])
    original = read_trace(source, rate=1 if read_trace(source).unknowns else None)
    answers = ["--only-prefill", *(["--rate", "1"] if read_trace(source).unknowns else [])]
    converted = read_trace(convert(source, f"out.{suffix}", *answers))
    assert contents(converted) == contents(original)
    as_others_do = read_trace(convert(source, f"too.{suffix}", *answers), format="mooncake")
    assert contents(as_others_do)["tree"] == contents(original)["tree"]


def test_our_parquet_has_a_version_and_a_newer_one_is_refused(convert, w600, tmp_path):
    table = pq.read_table(convert(w600, "out.parquet"))
    facts = json.loads(table.schema.metadata[b"kvreplay"])
    assert (facts["version"], facts["block_size"]) == (4, 512)
    assert contents(read_trace(pl.read_parquet(tmp_path / "out.parquet"))) == contents(
        read_trace(w600)
    )
    newer = table.replace_schema_metadata({"kvreplay": json.dumps(facts | {"version": 5})})
    pq.write_table(newer, tmp_path / "newer.parquet")
    with pytest.raises(DataError, match=r"version 5 .* upgrade"):
        read_trace(tmp_path / "newer.parquet")


def test_converted_files_in_one_directory_keep_their_own_ids(convert, w600, tmp_path):
    convert(w600, "both/a.parquet"), convert(w600, "both/b.parquet")
    both = read_trace(tmp_path / "both", copies="keep", shared_ids=False)
    assert hit_blocks(both) == 2 * hit_blocks(read_trace(w600))


def test_a_window_keeps_the_requests_in_it(convert, w600):
    whole = read_trace(w600)
    part = read_trace(convert(w600, "out.parquet", "--start", "1min", "--end", "120s"))
    check_invariants(part)
    inside = (whole.arrival_ns >= 60e9) & (whole.arrival_ns < 120e9)
    assert part.input_tokens.tolist() == whole.input_tokens[inside].tolist()


def test_a_sample_is_of_whole_conversations(convert, w600):
    def conversations(trace):
        groups = range(trace.conversation.max() + 1)
        return {tuple(trace.input_tokens[trace.conversation == group]) for group in groups}

    sample = read_trace(convert(w600, "out.parquet", "--sample", 0.2))
    assert sample.conversation.max() + 1 == 54
    assert conversations(sample) <= conversations(read_trace(w600))


@settings(max_examples=50)
@given(prompts(), st.sampled_from([1, 2, 3]))
def test_regrouped_blocks_hit_as_tuples_of_ids_do(made, per_block):
    size = SIZE * per_block
    grouped = [
        (tokens, [tuple(ids[at : at + per_block]) for at in range(0, len(ids), per_block)])
        for tokens, ids in made
    ]
    trace = regroup(trace_of(made), size)
    check_invariants(trace)
    assert ceiling_blocks(trace.prompts(False)).tolist() == naive_ceiling(grouped, size, False)
    assert np.array_equal(trace.input_tokens, [tokens for tokens, _ in made])


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--regroup", 768], 2, "a multiple of the trace's block size, 512"),
        (["--start", "2h"], 1, "no request arrives"),
        (["--start", 5, "--end", 5], 2, "--end must be later"),
        (["--sample", 1e-9], 1, "leaves nothing"),
    ],
)
def test_a_failure_leaves_the_old_output(cli, w600, save, tmp_path, options, status, message):
    old = save("old", "out.jsonl")
    outcome = cli("convert", w600, "--out", old, *options)
    assert (outcome.status, old.read_text(), list(tmp_path.iterdir())) == (status, "old", [old])
    assert message in outcome.err


def test_an_input_is_never_replaced(cli, save, tmp_path):
    source = save(SAMPLES["mooncake"], "in/trace.jsonl")
    (tmp_path / "link.jsonl").symlink_to(source)
    for given_as in (source, source.parent):
        for out in (source, tmp_path / "link.jsonl"):
            outcome = cli("convert", given_as, "--out", out)
            assert (outcome.status, "is also an input" in outcome.err) == (2, True)
    assert source.read_bytes() == SAMPLES["mooncake"]


@pytest.mark.parametrize(
    ("rows", "answer"),
    [
        ([{"input_length": 9, "output_length": 1}] * 3, {"rate": 5}),
        (
            [{"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [1]}],
            {"block_size": 512},
        ),
    ],
)
def test_a_stored_warning_goes_once_an_option_answers_it(cli, save, tmp_path, rows, answer):
    out = tmp_path / "out.parquet"
    assert "changes nothing" in cli("convert", save(rows), "--prompts", "new", "--out", out).err
    (warning,) = read_trace(out).warnings
    assert f"--{next(iter(answer))}".replace("_", "-") in warning
    assert read_trace(out, **answer).warnings == ()
    assert "convert it again" in read_trace(out, time_unit="us").warnings[-1]
