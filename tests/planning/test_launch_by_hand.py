"""The numbers that `--emit` puts in each engine's flags, in that engine's units."""

import shlex

import pytest

from planning.tenths import planned, requests_at


def server_flag(summary, flag):
    words = shlex.split(summary.launch.commands[0].line)
    return words[words.index(flag) + 1]


def plan_that_needs_host_memory(size, **options):
    """A prompt of several steps comes twice, and HBM keeps too little of it for a timely hit."""
    rows = requests_at([0, 10], prompt=1024, hash_ids=list(range(64)))
    caches = {"block_size": 16, "cache": "lru:8blocks", "tier": f"host:{size}"}
    summary = planned(rows, attainment=0.5, router="kv-aware", **caches, **options)
    assert summary.winner.name.endswith("host tier")
    return summary


@pytest.mark.parametrize(("tp", "gb"), [(1, "240"), (2, "120"), (4, "60")])
def test_sglangs_host_cache_is_in_gb_for_each_gpu(tp, gb):
    summary = plan_that_needs_host_memory("240GB", emit="sglang", tp=tp, gpus=tp)
    assert server_flag(summary, "--hicache-size") == gb


@pytest.mark.parametrize(("attention_dp", "gib"), [(False, "96"), (True, "48")])
def test_vllms_host_cache_is_in_gib_for_each_data_parallel_rank(attention_dp, gib):
    replica = {"model": "qwen3-30b-a3b", "tp": 2, "ep": 2, "attention_dp": attention_dp}
    summary = plan_that_needs_host_memory("96GiB", emit="vllm", gpus=2, max_seqs=2, **replica)
    assert server_flag(summary, "--kv-offloading-size") == gib


def test_sglang_verifies_one_token_more_than_it_drafts():
    summary = planned(requests_at([0]), emit="sglang", gpus=1, draft_tokens=3)
    assert server_flag(summary, "--speculative-num-steps") == "3"
    assert server_flag(summary, "--speculative-num-draft-tokens") == "4"
