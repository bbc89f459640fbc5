"""Each option reaches the simulator, on cases small enough to work out."""

import pytest

import kvreplay
from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.report.terminal.catalogue import model_summary
from planning.small_traces import write_rows

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "gpus": 1, "layout": "colocated"}
BLOCK, KV_BYTES = 512, 131_072
A, B, C = ([10 * n + block for block in range(4)] for n in range(3))


@pytest.fixture
def prompts(tmp_path):
    """Each is its blocks and one token more, and comes ten seconds after the last."""

    def write(*each):
        rows = [
            {
                "timestamp": 10_000 * n,
                "input_length": BLOCK * len(ids) + 1,
                "output_length": 2,
                "hash_ids": ids,
            }
            for n, ids in enumerate(each)
        ]
        return kvreplay.read_trace(write_rows(tmp_path / "t.jsonl", rows), block_size=BLOCK)

    return write


def served(trace, **options):
    [frame] = kvreplay.run(trace, **LLAMA | options).latencies.values()
    return frame


def hit_blocks(trace, **options):
    return (served(trace, **options)["hit_tokens"] // BLOCK).to_list()


def test_prefixes_expire_on_a_replica(prompts):
    assert hit_blocks(prompts(A, A, B, A), ttl="15s") == [0, 4, 0, 0]


def test_a_small_cache_limits_a_replicas_idle_prefixes(prompts):
    assert hit_blocks(prompts(A, A), cache="lru:3blocks") == [0, 3]


@pytest.mark.parametrize(("policy", "last"), [("lru", 4), ("fifo", 0)])
def test_a_replica_evicts_by_the_first_caches_policy(policy, last, prompts):
    assert hit_blocks(prompts(A, B, A, C, A), cache=f"{policy}:8blocks") == [0, 0, 4, 0, last]


@pytest.mark.parametrize(("flag", "last"), [("", 4), (":write-through", 0)])
def test_only_a_write_back_tier_adds_to_the_room(flag, last, prompts):
    options = {"cache": "lru:4blocks", "tier": f"ssd:8blocks:50GB/s{flag}"}
    assert hit_blocks(prompts(A, B, C, A), **options) == [0, 0, 0, last]


@pytest.mark.parametrize(("tp", "distinct_ranks"), [(1, 1), (4, 4), (16, 8)])
def test_each_rank_loads_its_share_from_host_memory(tp, distinct_ranks, prompts):
    long = list(range(100, 160))
    frame = served(prompts(long, long), tp=tp, gpus=tp, cache="lru:0blocks", tier="host:100GB")
    bytes_per_s = load_gpu("h100").pcie_bytes_per_s * distinct_ranks  # 8 KV heads
    assert frame["transfer_ms"][1] == pytest.approx(1000 * 60 * BLOCK * KV_BYTES / bytes_per_s)


def test_the_seed_moves_the_random_router(prompts):
    trace, options = prompts(*[A] * 12), {"gpus": 8, "router": "random"}
    first, again, other = (served(trace, **options, seed=s)["replica"].to_list() for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("most", "replica"), [(2048, 0), (2049, 1)])
def test_conditional_tokens_bounds_what_a_decode_replica_prefills(most, replica, prompts):
    options = {"gpus": 2, "layout": "1p1d-conditional", "conditional_tokens": most}
    assert served(prompts(A), **options)["replica"].to_list() == [replica]


@pytest.mark.parametrize("model", ["qwen3.5-35b-a3b", "gpt-oss-20b"])
def test_a_hybrid_models_state_or_window_is_sent_with_its_prompt(model, prompts):
    facts = model_summary(load_model(model))
    window = load_model(model).window[0]
    beside = facts["state_bytes_per_sequence"] + window * facts["window_kv_bytes_per_token"]
    token_bytes = facts["kv_bytes_per_token"]
    frame = served(prompts(A), model=model, gpu="h200", gpus=2, layout="1p1d", link="1GB/s")
    assert beside > 100 * token_bytes
    assert frame["transfer_ms"][0] * 1e6 == pytest.approx(
        2049 * token_bytes + beside, abs=token_bytes
    )


def test_think_time_shrinks_with_the_speed_up(tmp_path):
    turn = {"session_id": 1, "input_length": 100, "output_length": 2}
    path = write_rows(tmp_path / "t.jsonl", [turn | {"timestamp": 0}, turn | {"delay": 8000}])
    first, second = served(path, prompts="whole", follow_turns=True, speedup=4).to_dicts()
    assert second["sent_s"] == pytest.approx(first["e2e_ms"] / 1000 + 2)


def test_gpu_seconds_and_goodput_follow_from_the_requests(prompts):
    result = kvreplay.run(prompts(A, A), **LLAMA | {"tp": 2, "gpus": 2, "slo_ttft": "35ms"})
    [layout], frame = result.summary.serving, result.latencies["colocated"]
    [pool] = layout.pools
    assert frame["met_slo"].to_list() == [False, True]
    assert layout.goodput_rps == pytest.approx(1 / (10 + frame["e2e_ms"][1] / 1000))
    assert pool.compute_bound_gpu_s == pytest.approx(2 * frame["prefill_ms"][0] / 1000)
    rest_ms = frame["prefill_ms"][1] + 2 * frame["tpot_ms"].sum()  # a step runs ahead of each EOS
    assert pool.memory_bound_gpu_s == pytest.approx(2 * rest_ms / 1000, rel=1e-4)
