"""Files that earlier versions wrote. Users keep theirs, so never write these again."""

from pathlib import Path

from kvreplay.library.reading import read_trace
from traces.helpers import blocks_of, check_invariants, hit_blocks

FROZEN = Path(__file__).parent / "frozen"


def test_version_1_parquet_opens_whole():
    trace = read_trace(FROZEN / "version1.parquet")
    check_invariants(trace)
    assert (trace.format, trace.block_size, trace.skipped) == ("kvreplay", 16, 0)
    assert trace.arrival_ns.tolist() == [0, 250_500_000, 1_500_000_000, 4_000_000_000]
    assert trace.input_tokens.tolist() == [40, 33, 64, 50]
    assert trace.output_tokens.tolist() == [7, 0, 9, 1]
    assert trace.conversation.tolist() == [0, 1, 0, 1]
    assert trace.previous_turn.tolist() == [-1, -1, 0, 1]
    assert trace.think_ns.tolist() == [-1, -1, 1_500_000_000, -1]
    numbers = {}
    prompts = [
        [numbers.setdefault(block, len(numbers)) for block in blocks_of(trace, request)]
        for request in range(len(trace))
    ]
    assert prompts == [[0, 1, 2], [0, 3], [0, 1, 4, 5], [0, 3, 6, 7]]
    assert hit_blocks(trace) == 5
    assert (trace.warnings, "turns timed by their delays" in trace.notes) == ((), True)
