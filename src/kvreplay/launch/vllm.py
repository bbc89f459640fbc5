"""The flags of vLLM 0.35.0, and of vllm-router 0.1.17."""

import json
from collections.abc import Iterator

from kvreplay.launch.server import Server

ROUTER_RELEASE = "vllm-router 0.1.17"
_KV_TYPES = {"bf16": "bfloat16", "fp16": "float16", "fp8": "fp8", "nvfp4": "nvfp4"}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def server_words(server: Server, model: str, node: int) -> Iterator[object]:
    deployment, experiment = server.replica.deployment, server.replica.experiment
    yield from ("vllm", "serve", model)
    yield from server.common_flags(_KV_TYPES, "--gpu-memory-utilization")
    yield from _parallelism(server)
    if server.nodes > 1:
        yield from ("--nnodes", server.nodes, "--node-rank", node, "--master-addr", server.host(0))
        yield from ["--headless"] if node else []
    if server.sets_limit("max_batch_tokens"):
        yield from ("--max-num-batched-tokens", deployment.rank_batch_tokens)
    if server.sets_limit("max_seqs"):
        yield from ("--max-num-seqs", deployment.rank_seqs)
    if length := deployment.options.max_model_len:
        yield from ("--max-model-len", length)
    yield "--enable-prefix-caching"
    if server.host_bytes:
        rank_gib = server.host_bytes / deployment.sharding.attention_ranks / 2**30
        yield from ("--kv-offloading-size", round(rank_gib, 1))
    if server.has_priorities:
        yield from ("--scheduling-policy", "priority")
    if drafts := deployment.options.draft_tokens:
        yield from ("--speculative-config", _json(method="mtp", num_speculative_tokens=drafts))
    if role := _KV_ROLES.get(server.role):
        yield from ("--kv-transfer-config", _json(kv_connector="NixlConnector", kv_role=role))
        server.notes.append(
            "NIXL needs VLLM_NIXL_SIDE_CHANNEL_HOST set to each host's own address."
        )
    if experiment.caches[0].policy != "lru":
        server.notes.append(f"vLLM evicts by LRU, and not by {experiment.caches[0].policy}.")
    if experiment.queue != "fcfs":
        server.notes.append(f"vLLM has no {experiment.queue} queue.")


def _parallelism(server: Server) -> Iterator[object]:
    sharding, options = server.replica.deployment.sharding, server.replica.deployment.options
    yield from ("--tensor-parallel-size", sharding.attention_tp)
    if sharding.attention_dp:
        yield from ("--data-parallel-size", sharding.tp)
    if sharding.ep > 1:
        yield "--enable-expert-parallel"
    if 1 < sharding.ep < sharding.tp:
        server.notes.append(
            f"vLLM spreads experts over all {sharding.tp} GPUs or none, so EP {sharding.ep} "
            f"becomes {sharding.tp}."
        )
    if sharding.is_wide or sharding.redundant_experts:
        spare = _json(num_redundant_experts=server.redundant_experts)
        yield from ("--enable-eplb", "--eplb-config", spare)
    if sharding.is_wide:
        mode = "high_throughput" if server.role == "prefill" else "low_latency"
        yield from ("--all2all-backend", f"deepep_{mode}")
        yield from [] if options.no_ep_overlap else ["--enable-dbo"]


def router_words(pools: list[tuple[Server, int]]) -> Iterator[object]:
    """The router's command, without `--policy`."""
    yield "vllm-router"
    if len(pools) == 1:
        yield from ("--worker-urls", *map(pools[0][0].url, range(pools[0][1])))
    else:
        yield "--vllm-pd-disaggregation"
        for server, count in pools:
            yield from (word for n in range(count) for word in (f"--{server.role}", server.url(n)))
    ranks = {server.replica.deployment.sharding.attention_ranks for server, _ in pools}
    if len(ranks) == 1 and max(ranks) > 1:
        yield from ("--intra-node-data-parallel-size", max(ranks))
    elif max(ranks) > 1:
        pools[0][0].notes.append(
            "The pools differ in their ranks, so the router picks a replica and vLLM picks the "
            "rank, without regard to its cache."
        )


def _json(**fields: object) -> str:
    return json.dumps(fields, separators=(",", ":"))
