import json

import numpy as np
import polars as pl
import pytest

import kvreplay


@pytest.mark.parametrize("options", [{}, {"partial_blocks": True, "warmup": 0.3}])
def test_the_corners_and_the_targets_agree_with_replay(demo, options):
    curve = kvreplay.curve(demo, target=[0.01, 0.6, 0.9, 1.0], **options)

    def replayed(capacities):
        caches = [f"lru:{capacity}blocks" for capacity in capacities]
        summary = kvreplay.run(demo, cache=caches, layout="none", **options).to_dict()
        return [cache["hit_tokens"] for cache in summary["caches"]]

    capacities = [0, 1, 2, *range(7, 1500, 61)]
    corners = curve.corners
    between = np.interp(capacities, corners["capacity_blocks"], corners["hit_tokens"])
    assert between.round().tolist() == replayed(capacities)
    for target in curve.to_dict()["targets"]:
        blocks = target["point"]["capacity_blocks"]
        short, enough = replayed([blocks - 1, blocks])
        assert short < target["share"] * curve.summary.ceiling.hit_tokens <= enough


def test_time_saved_is_the_difference_in_prefill_seconds(demo):
    def prefill_s(cache):
        return kvreplay.run(demo, cache=cache, layout="none", tp=2).requests["prefill_s"].sum()

    point = kvreplay.curve(demo, size="8GB", tp=2).summary.points[0]
    assert point.saved_gpu_s == pytest.approx(2 * (prefill_s("lru:0GB") - prefill_s("lru:8GB")))


def test_other_policies_run_at_their_size_or_at_every_size(cli, demo_path):
    flags = [
        "--size",
        "10blocks",
        "--size",
        "20blocks",
        "--cache",
        "fifo",
        "--cache",
        "lfu:5blocks",
    ]
    caches = json.loads(cli("curve", demo_path, *flags, "--json").out)["caches"]
    assert [(c["policy"], c["capacity_blocks"]) for c in caches] == [
        ("fifo", 10),
        ("fifo", 20),
        ("lfu", 5),
    ]
    assert "90% of the ceiling takes" in cli("curve", demo_path).out


def test_a_trace_without_reuse_or_without_ids():
    rows = {"timestamp": [0, 1], "input_length": [600, 600], "output_length": [1, 1]}
    unshared = pl.DataFrame(rows | {"hash_ids": [[1, 2], [3, 4]]})
    assert kvreplay.curve(unshared).summary.targets[0].point.capacity_blocks == 0
    with pytest.raises(kvreplay.DataError, match="no block ids"):
        kvreplay.curve(pl.DataFrame(rows))


def test_no_ttl_is_named_where_none_was_given(cli, demo_path):
    assert "--ttl" not in cli("curve", demo_path).out
