"""The values that `--emit` puts in each engine's flags, in that engine's units."""

import json
import re
import shlex

import pytest

from kvreplay.errors import DeploymentError, UsageError
from planning.launch_cases import launch_of, launch_with

ONE = {"model": "llama-3.1-8b", "gpu": "h100", "layout": "colocated", "router": "cache-aware"}


def flags(command):
    """And the names of its environment."""
    words = shlex.split(command.line)
    pairs = zip(words, [*words[1:], ""], strict=True)
    names = dict(word.split("=", 1) for word in words if re.match("[A-Z_]+=", word))
    return names | {word: after for word, after in pairs if word.startswith("--")}


def first(stack, **options):
    return flags(launch_with(stack, **ONE | options).commands[0])


def values(found, *names):
    return [found[name] for name in names]


@pytest.mark.parametrize(("tp", "gb"), [(1, "240"), (2, "120"), (4, "60")])
def test_sglangs_host_cache_is_in_gb_for_each_gpu(tp, gb):
    assert first("sglang", tier="host:240GB", tp=tp, gpus=tp)["--hicache-size"] == gb


@pytest.mark.parametrize(("attention_dp", "gib"), [(False, "96"), (True, "48")])
def test_vllms_host_cache_is_in_gib_for_each_data_parallel_rank(attention_dp, gib):
    replica = {"model": "qwen3-30b-a3b", "tp": 2, "ep": 2, "attention_dp": attention_dp}
    assert first("vllm", tier="host:96GiB", gpus=2, **replica)["--kv-offloading-size"] == gib


def test_a_host_tier_of_mla_takes_the_memory_that_is_priced():
    found = first("vllm", model="deepseek-v3", gpu="h200", tp=8, tier="host:1TB")
    assert float(found["--kv-offloading-size"]) == pytest.approx(1e12 / 2**30, abs=0.01)


def test_pd_with_a_host_tier_keeps_both_connectors():
    found = flags(launch_of("vllm", "wide decode").commands[1])
    config = json.loads(found["--kv-transfer-config"])
    nixl, offloading = config["kv_connector_extra_config"]["connectors"]
    assert (config["kv_connector"], nixl["kv_role"]) == ("MultiConnector", "kv_producer")
    assert offloading["kv_connector_extra_config"]["cpu_bytes_to_use"] == pytest.approx(1e12, 1e-4)
    assert "--kv-offloading-size" not in found
    assert values(found, "--host", "VLLM_NIXL_SIDE_CHANNEL_HOST") == ["node-3", "node-3"]


def test_sglang_verifies_one_token_more_than_it_drafts():
    found = first("sglang", gpus=1, draft_tokens=3)
    assert values(found, "--speculative-num-steps", "--speculative-num-draft-tokens") == ["3", "4"]


@pytest.mark.parametrize(("longest", "tokens"), [(0, "28800"), (30_000, "30000"), (10**6, "32000")])
def test_the_context_is_one_that_the_pool_surely_holds(longest, tokens):
    assert (
        first("vllm", gpus=1, kv_pool="32000tokens", longest=longest)["--max-model-len"] == tokens
    )


@pytest.mark.parametrize("size", ["32000tokens", "2000blocks"])
def test_a_given_kv_pool_is_stated(size):
    pool = {"tp": 2, "gpus": 2, "kv_pool": size}
    assert int(first("vllm", **pool)["--kv-cache-memory-bytes"]) == 32_000 * 131_072 // 2
    assert first("sglang", **pool)["--max-total-tokens"] == "32000"


def test_a_context_beyond_the_models_is_allowed():
    assert "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in first("vllm", gpus=1)
    found = first("vllm", gpus=1, max_model_len=200_000)
    assert values(found, "--max-model-len", "VLLM_ALLOW_LONG_MAX_MODEL_LEN") == ["200000", "1"]


def test_on_one_host_each_replica_has_its_own_gpus_and_ports_on_loopback():
    *servers, router = launch_with(
        "vllm", **ONE | {"layout": "1p2d", "tp": 2, "decode_tp": 1}
    ).commands
    names = "CUDA_VISIBLE_DEVICES", "--port", "VLLM_NIXL_SIDE_CHANNEL_PORT", "--host"
    assert [values(flags(each), *names) for each in servers] == [
        ["0,1", "8000", "5600", "127.0.0.1"],
        ["2", "8002", "5602", "127.0.0.1"],
        ["3", "8003", "5603", "127.0.0.1"],
    ]
    assert "--prefill http://127.0.0.1:8000 --decode http://127.0.0.1:8002 --decode" in router.line
    assert values(flags(router), "--host", "--prometheus-host") == ["127.0.0.1"] * 2
    assert "vllm serve meta-llama/Llama-3.1-8B-Instruct " in servers[0].line
    assert flags(servers[0])["--tool-call-parser"] == "llama3_json"
    assert "--enable-scale-out" in flags(servers[0])


def test_each_pool_gets_its_own_parallelism_and_each_node_a_command():
    prefill, _, *decode, router = map(flags, launch_of("vllm", "wide decode").commands)
    assert values(prefill, "--tensor-parallel-size", "--max-num-batched-tokens") == ["8", "8192"]
    assert [values(each, "--node-rank", "--master-addr") for each in decode] == [
        ["0", "node-0"],
        ["1", "node-0"],
    ]
    sizes = "--tensor-parallel-size", "--data-parallel-size", "--max-num-seqs"
    assert values(decode[0], *sizes) == ["1", "16", "32"]
    assert values(router, "--policy", "--decode-policy", "--cache-threshold") == [
        "round_robin",
        "cache_aware",
        "1",
    ]
    own = flags(launch_of("sglang", "wide decode").commands[2])
    sizes = "--tp-size", "--attn-dp-size", "--max-running-requests", "--load-balance-method"
    assert values(own, *sizes) == ["16", "16", "512", "total_requests"]
    assert flags(launch_of("vllm", "own").commands[0])["--pipeline-parallel-size"] == "2"


def test_sglangs_priorities_and_store():
    found = flags(launch_of("sglang", "ranks").commands[0])
    assert values(found, "--retraction-policy", "--mem-fraction-static", "--quantization") == [
        "priority",
        "0.85",
        "fp8",
    ]
    *servers, _ = launch_of("sglang", "own").commands
    found, replicas = flags(servers[0]), len(servers) // int(flags(servers[0]).get("--nnodes", 1))
    assert int(found["SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE"]) == pytest.approx(
        8e12 / replicas, 1e-5
    )


RANKS = {"model": "qwen3-30b-a3b", "tp": 2, "ep": 2, "attention_dp": True}


@pytest.mark.parametrize(
    ("stack", "options", "cause"),
    [
        ("vllm", {"model": "qwen3-30b-a3b", "tp": 4, "ep": 2}, "spreads experts over all"),
        ("vllm", {"layout": "1p1d-conditional"}, "conditional PD"),
        ("vllm", {"router": "kv-aware"}, "and not kv-aware"),
        ("vllm", {"layout": "1p1d", "pp": 2}, "cannot decode in a pipeline"),
        ("vllm", {"tp": 4, "pp": 3, "gpus": 12}, "must fill them"),
        ("vllm", {"kv_pool": "9000tokens", "max_model_len": 9001}, "holds 8,992 tokens"),
        ("vllm", {"ttl": "5min"}, "no --ttl"),
        ("vllm", {"cache": "lru:1GB"}, "cannot be held to --cache lru:1GB"),
        ("vllm", {"cache": "lfu"}, "does not evict by lfu"),
        ("vllm", {"queue": "shortest-job"}, "no shortest-job queue"),
        ("vllm", {"tier": ["host:100GB", "ssd:1TB:7GB/s"]}, "never evicts"),
        ("vllm", {"engine": "sglang"}, "it runs vllm, and not sglang"),
        ("sglang", {"layout": "2p2d"}, "under PD it routes by least-loaded"),
        ("sglang", RANKS, "cannot pick the attention ranks"),
        ("sglang", {"tier": "ssd:1TB:7GB/s"}, "own host memory"),
        ("llm-d", RANKS | {"router": "llm-d"}, "one attention rank"),
    ],
)
def test_what_a_stack_cannot_run_is_refused(stack, options, cause):
    with pytest.raises(DeploymentError, match=cause):
        launch_with(stack, **ONE | options)


def test_other_weights_need_their_checkpoint():
    with pytest.raises(UsageError, match="does not have int4 weights"):
        first("vllm", dtype="int4")
    launch = launch_with("vllm", "me/awq", **ONE, dtype="int4")
    assert " serve me/awq " in launch.commands[0].line
