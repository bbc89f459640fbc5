"""Figures from vLLM's and SGLang's own cache code, and from other tools, on the Mooncake traces."""

import random

import polars as pl
import pytest

import kvreplay

CAPACITIES = (1000, 1271, 10_000, 30_000)
ENGINES = {
    "conversation": {
        "lru": [12_988, 13_406, 62_001, 95_336],
        "radix": [12_933, 13_361, 61_568, 94_866],
    },
    "synthetic": {
        "lru": [10_366, 12_873, 52_950, 76_350],
        "radix": [10_210, 12_200, 52_840, 76_230],
    },
}
CEILINGS = {
    "conversation": [(105_592, 54_063_104), (105_710, 54_098_411)],
    "synthetic": [(77_740, 39_802_880), (77_953, 39_852_661)],
}


def replayed(trace, **options):
    return kvreplay.run(trace, layout="none", **options).to_dict()


def hit_blocks(trace, policy, capacities=CAPACITIES, **options):
    caches = [f"{policy}:{capacity}blocks" for capacity in capacities]
    return [cache["hit_blocks"] for cache in replayed(trace, cache=caches, **options)["caches"]]


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_the_engines_hits_are_reproduced(shared, tmp_path, name, container):
    path = shared / "traces" / "mooncake" / f"{name}_trace.jsonl"
    if container == "parquet":
        pl.read_ndjson(path).write_parquet(tmp_path / "trace.parquet")
        path = tmp_path / "trace.parquet"
    trace = kvreplay.read_trace(path)
    for policy, expected in ENGINES[name].items():
        assert hit_blocks(trace, policy) == expected
    for partial, expected in zip((False, True), CEILINGS[name], strict=True):
        summary = replayed(trace, cache="infinite", partial_blocks=partial)
        for hits in (summary["ceiling"], summary["caches"][0]):
            assert (hits["hit_blocks"], hits["hit_tokens"]) == expected
    model = "qwen3-coder-30b-a3b-ffn6144"
    simple = replayed(trace, cache="infinite", partial_blocks=True, cost="simple", model=model)
    assert simple["roofline"]["prefill"]["memory_bound"] == (127 if name == "conversation" else 744)


def test_sglangs_other_orders_are_reproduced(mooncake):
    assert hit_blocks(mooncake["conversation"], "radix-fifo", [10_000]) == [60_390]
    assert hit_blocks(mooncake["conversation"], "radix-lfu", [10_000]) == [38_126]


def test_the_publishers_way_gives_kvcache_simulators_rates(mooncake):
    caches = ["infinite", "lru:30000blocks", "lru:10000blocks"]
    summary = replayed(mooncake["conversation"], cache=caches, partial_blocks=True, warmup=0.5)
    assert [round(c["hit_rate"], 4) for c in summary["caches"]] == [0.3981, 0.3438, 0.2195]


@pytest.mark.parametrize(("name", "about"), [("conversation", 266), ("synthetic", 1370)])
def test_memory_bound_prefills_under_an_infinite_cache(mooncake, name, about):
    count = replayed(mooncake[name])["ceiling"]["memory_bound_prefills"]
    assert count == pytest.approx(about, rel=0.05)


@pytest.mark.parametrize("name", ENGINES)
def test_optimal_leads_every_other_policy(mooncake, name):
    best = hit_blocks(mooncake[name], "optimal")
    for policy in ("lru", "fifo", "lfu", "s3fifo", "radix", "radix-fifo", "radix-lfu"):
        others = hit_blocks(mooncake[name], policy)
        assert all(ours >= theirs for ours, theirs in zip(best, others, strict=True)), policy


@pytest.mark.parametrize("name", ENGINES)
def test_the_curve_equals_replay_at_random_capacities(mooncake, name):
    rng = random.Random(name)
    capacities = sorted({int(10 ** rng.uniform(0, 5.3)) for _ in range(70)})
    assert len(capacities) >= 50
    curve = kvreplay.curve(mooncake[name], size=[f"{c}blocks" for c in capacities]).to_dict()
    expected = hit_blocks(mooncake[name], "lru", capacities)
    assert [point["hit_blocks"] for point in curve["points"]] == expected


class PlainSteps(kvreplay.CostModel):
    def seconds(self, step):
        return 0.010 + 0.00002 * (step.decodes + sum(new for _, new in step.prefills))


@pytest.mark.parametrize(("pool_blocks", "preemptions"), [(5000, 0), (330, 0), (250, 24)])
def test_every_request_is_served_as_by_vllms_own_scheduler(shared, pool_blocks, preemptions):
    folder = shared / "cases" / "engine"
    vllm = pl.read_csv(folder / "chat_vllm.csv").filter(pool_blocks=pool_blocks).sort("request")
    limits = {
        "kv_pool": f"{pool_blocks}blocks",
        "max_num_batched_tokens": 2048,
        "max_num_seqs": 256,
    }
    result = kvreplay.run(
        folder / "chat.jsonl", cost=PlainSteps, gpus=1, layout="colocated", **limits
    )
    ours = result.latencies["colocated"]
    assert result.summary.serving[0].preemptions == preemptions
    assert ours["hit_tokens"].to_list() == vllm["hit_tokens"].to_list()
    for column in ("ttft_ms", "e2e_ms"):  # the file has two decimals
        assert ours[column].to_list() == pytest.approx(vllm[column].to_list(), abs=0.0051)
