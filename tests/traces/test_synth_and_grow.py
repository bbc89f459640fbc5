import json

import msgspec
import numpy as np
import pytest

from kvreplay.errors import UsageError
from kvreplay.library.reading import read_trace
from kvreplay.trace.tools.grow import grow
from kvreplay.trace.tools.inspect import inspect_trace
from kvreplay.trace.tools.options import WORKLOAD_NAMES
from kvreplay.trace.tools.synth import WORKLOADS
from kvreplay.trace.tools.write import TraceRow
from traces.helpers import check_invariants, contents, hit_blocks, row
from traces.samples import SAMPLES


@pytest.fixture(scope="module")
def w600(root):
    return read_trace(root / "traces" / "w600.jsonl")


def ceiling(trace):
    return hit_blocks(trace) * trace.block_size / trace.input_tokens.sum()


def test_w600_is_what_synth_writes(cli, root, tmp_path):
    assert cli("synth", "--out", tmp_path / "w600.jsonl").status == 0
    assert (tmp_path / "w600.jsonl").read_bytes() == (root / "traces" / "w600.jsonl").read_bytes()


def test_w600_is_as_its_readme_says(w600):
    summary = inspect_trace(w600)
    assert (w600.format, w600.block_size, w600.warnings) == ("bailian", 512, ())
    assert (summary["conversations"]["count"], summary["suspicious"]) == (270, [])
    assert len(w600) == pytest.approx(1200, rel=0.05)
    assert ceiling(w600) == pytest.approx(0.8, abs=0.02)
    assert w600.arrival_ns[w600.previous_turn < 0].max() < 600e9


@pytest.mark.parametrize("workload", WORKLOAD_NAMES)
def test_each_workload_is_seeded_and_obeys_its_options(cli, read, workload):
    options = [
        "--workload",
        workload,
        "--conversations",
        40,
        "--block-size",
        64,
        "--duration",
        "1min",
    ]
    options += ["--prefixes", 1, "--prefix-tokens", 700]
    text = cli("synth", *options).out
    assert text == cli("synth", *options).out != cli("synth", *options, "--seed", 1).out
    assert msgspec.json.Decoder(TraceRow).decode_lines(text)[0].type == f"synthetic-{workload}"
    trace = read(text)
    assert (trace.block_size, trace.conversation.max() + 1) == (64, 40)
    # All hit the prefix but the first, and each later turn hits the whole turn before it.
    before = trace.previous_turn[trace.previous_turn >= 0]
    assert hit_blocks(trace) == 39 * (700 // 64) + (trace.input_tokens[before] // 64).sum()
    assert tuple(WORKLOADS) == WORKLOAD_NAMES


def test_copies_share_only_the_system_prompts(w600):
    grown = grow(w600, 3, seed=0)
    check_invariants(grown)
    assert (len(grown), grown.conversation.max() + 1) == (3 * len(w600), 3 * 270)
    assert grown.duration_s == w600.duration_s
    prefix_blocks = WORKLOADS["agentic"].prefixes * (WORKLOADS["agentic"].prefix_tokens // 512)
    assert hit_blocks(grown) == 3 * hit_blocks(w600) + 2 * prefix_blocks
    assert (np.diff(grown.arrival_ns) == 0).sum() < 20


def test_copies_keep_the_gaps_between_turns(w600):
    def gaps(trace):
        later = trace.previous_turn >= 0
        return (trace.arrival_ns - trace.arrival_ns[trace.previous_turn])[later].tolist()

    assert sorted(gaps(grow(w600, 2, seed=0))) == sorted(2 * gaps(w600))


@pytest.mark.parametrize(("factor", "conversations"), [(0.5, 135), (1, 270), (1.1, 297)])
def test_a_fraction_is_met_with_whole_conversations(w600, factor, conversations):
    grown = grow(w600, factor, seed=1)
    assert grown.conversation.max() + 1 == conversations
    assert contents(grow(w600, factor, seed=1)) == contents(grown)


def test_unnamed_conversations_are_not_taken_for_shared_prefixes(read):
    rows = [
        row(4 * turn + 9, [0, *range(100 * user, 100 * user + turn + 1), -turn], 50 * turn + user)
        for user in range(1, 21)
        for turn in range(30)
    ]
    trace = read(rows, block_size=4)
    assert hit_blocks(grow(trace, 2, seed=0)) == 2 * hit_blocks(trace) + 1


@pytest.mark.parametrize("name", ["conversation", "synthetic"])
def test_mooncake_keeps_its_ceiling(shared, name):
    trace = read_trace(shared / "traces" / "mooncake" / f"{name}_trace.jsonl")
    assert ceiling(grow(trace, 2.5, seed=0)) == pytest.approx(ceiling(trace), abs=0.01)


def test_a_trace_without_ids_grows_and_a_bad_factor_is_refused(read):
    trace = read(SAMPLES["azure"])
    check_invariants(grow(trace, 4, seed=0))
    assert len(grow(trace, 4, seed=0)) == 12
    for factor in (0, -1, 1e-3, 1e12, float("nan")):
        with pytest.raises(UsageError, match="--growth"):
            grow(trace, factor, seed=0)


def test_a_request_keeps_its_source_row_through_skipping_sorting_and_growth(tmp_path):
    rows = [(30, 11), (10, 0), (20, 13), (0, 14)]
    lines = (json.dumps({"timestamp": t, "input_length": n, "output_length": 1}) for t, n in rows)
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    trace = read_trace([path, path], copies="keep")
    assert trace.source_row.tolist() == [3, 7, 2, 6, 0, 4]
    grown = grow(trace, 2.5)
    assert [rows[row % 4][1] for row in grown.source_row] == grown.input_tokens.tolist()


def test_the_table_of_request_columns_names_every_array_of_a_trace(root):
    trace = read_trace(root / "traces" / "w600.jsonl")
    arrays = {name for name, value in vars(trace).items() if isinstance(value, np.ndarray)}
    assert set(trace.columns()) == arrays
