import polars as pl
import pytest

from kvreplay.cache.replay import ceiling_blocks
from kvreplay.library.reading import read_trace
from traces.helpers import check_invariants, contents, hit_blocks

CONVERSATION = "mooncake/conversation_trace.jsonl"
SYNTHETIC = "mooncake/synthetic_trace.jsonl"


@pytest.mark.parametrize(
    ("name", "requests", "size", "tokens", "hits", "hit_tokens", "partial"),
    [
        (CONVERSATION, 12_031, 512, 144_793_823, 105_592, 54_063_104, (105_710, 54_098_411)),
        (SYNTHETIC, 3_993, 512, 61_194_628, 77_740, 39_802_880, (77_953, 39_852_661)),
        ("weka", 1_094, 64, 88_574_081, 1_297_828, 83_060_992, (1_297_828, 83_060_992)),
        ("dynamo", 17, 16, 66_520, 2_980, 47_680, (2_980, 47_680)),
    ],
)
def test_ceilings(shared, name, requests, size, tokens, hits, hit_tokens, partial):
    trace = read_trace(shared / "traces" / name)
    check_invariants(trace)
    assert (len(trace), trace.block_size, trace.input_tokens.sum()) == (requests, size, tokens)
    assert (hit_blocks(trace), hit_blocks(trace) * size) == (hits, hit_tokens)
    blocks = ceiling_blocks(trace.prompts(True))
    assert (blocks.sum(), (blocks * size).clip(max=trace.input_tokens).sum()) == partial


def test_azure_and_vidur_are_the_same_requests(shared):
    azure, vidur = (read_trace(shared / "traces" / name) for name in ("azure", "vidur"))
    assert contents(azure) == contents(vidur)
    assert (len(azure), round(azure.duration_s, 3), azure.block_size) == (8_819, 3435.948, None)
    assert (azure.input_tokens.mean().round(1), azure.output_tokens.mean().round(1)) == (
        2047.8,
        27.9,
    )


@pytest.mark.parametrize("name", [CONVERSATION, SYNTHETIC])
def test_parquet_and_tables_equal_jsonl(shared, tmp_path, name):
    path = shared / "traces" / name
    frame = pl.read_ndjson(path)
    frame.write_parquet(tmp_path / "trace.parquet", row_group_size=1000)
    expected = contents(read_trace(path))
    for source in (tmp_path / "trace.parquet", frame, frame.lazy(), frame.to_arrow()):
        assert contents(read_trace(source)) == expected


def test_only_the_coarse_clock_is_spread(shared):
    for name, is_coarse in ((CONVERSATION, True), (SYNTHETIC, False)):
        read, kept = (read_trace(shared / "traces" / name, spread_ties=s) for s in (None, False))
        assert read.warnings == ()
        assert (read.arrival_ns != kept.arrival_ns).any() == is_coarse


def test_lmcache_sessions_extend_their_own_text(shared):
    trace = read_trace(shared / "traces" / "lmcache")
    assert (len(trace), trace.conversation.max() + 1) == (14, 2)
    assert hit_blocks(trace) * 16 > 0.7 * trace.input_tokens.sum()
