"""The flags of SGLang 1.0.1, and of sglang-router 0.3.2."""

from collections.abc import Iterator

from kvreplay.launch.server import Server

ROUTER_RELEASE = "sglang-router 0.3.2"
_BOOTSTRAP_PORT, _NODES_PORT = 8998, 5000
_KV_TYPES = {"bf16": "bfloat16", "fp8": "fp8_e4m3", "nvfp4": "nvfp4"}
_EVICTION = {"radix": "lru", "lru": "lru", "radix-lfu": "lfu", "lfu": "lfu"}
_QUEUES = {"fcfs": "fcfs", "longest-prefix": "lpm"}


def server_words(server: Server, model: str, node: int) -> Iterator[object]:
    deployment, interval = server.replica.deployment, server.replica.experiment.recv_interval
    yield from ("sglang", "serve", "--model-path", model)
    yield from server.common_flags(_KV_TYPES, "--mem-fraction-static")
    yield from _parallelism(server)
    if server.nodes > 1:
        yield from ("--nnodes", server.nodes, "--node-rank", node)
        yield from ("--dist-init-addr", f"{server.host(0)}:{_NODES_PORT}")
    if server.sets_limit("max_batch_tokens"):
        yield from ("--chunked-prefill-size", deployment.max_batch_tokens)
    if server.sets_limit("max_seqs"):
        yield from ("--max-running-requests", deployment.max_seqs)
    if length := deployment.options.max_model_len:
        yield from ("--context-length", length)
    if interval > 1:
        yield from ("--scheduler-recv-interval", interval)
    yield from _policies(server)
    if drafts := deployment.options.draft_tokens:
        yield from ("--speculative-algorithm", "EAGLE", "--speculative-num-steps", drafts)
        yield from ("--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", drafts + 1)
    if server.role != "colocated":
        yield from ("--disaggregation-mode", server.role)
    if server.role == "prefill":
        yield from ("--disaggregation-bootstrap-port", _BOOTSTRAP_PORT)


def _parallelism(server: Server) -> Iterator[object]:
    sharding, options = server.replica.deployment.sharding, server.replica.deployment.options
    yield from ("--tp-size", sharding.tp)
    if sharding.attention_dp:
        yield from ("--attn-dp-size", sharding.tp)
    if sharding.ep > 1:
        yield from ("--ep-size", sharding.ep)
    if sharding.attention_dp and sharding.ep == sharding.tp > 1:
        yield from ("--moe-a2a-backend", "deepep")
    if sharding.is_wide or sharding.redundant_experts:
        yield from ("--enable-eplb", "--ep-num-redundant-experts", server.redundant_experts)
    if sharding.is_wide and not options.no_ep_overlap:
        yield "--enable-two-batch-overlap"


def _policies(server: Server) -> Iterator[object]:
    replica, experiment = server.replica, server.replica.experiment
    policy, queue = str(experiment.caches[0].policy), str(experiment.queue)
    if policy in _EVICTION:
        yield from ("--radix-eviction-policy", _EVICTION[policy])
    else:
        server.notes.append(f"SGLang does not evict by {policy}.")
    if queue in _QUEUES:
        yield from ("--schedule-policy", _QUEUES[queue])
    else:
        server.notes.append(f"SGLang's flags have no queue that is {queue} as simulated.")
    if server.has_priorities:
        yield from ("--enable-priority-scheduling", "--schedule-low-priority-values-first")
        yield "--disable-priority-preemption"
    if server.host_bytes and server.role != "decode":  # a decode server keeps no prefixes
        gpu_gb = max(1, round(server.host_bytes / replica.deployment.gpus / 1e9))
        mode = "write_through" if replica.stores()["host"].write_through else "write_back"
        yield from ("--enable-hierarchical-cache", "--hicache-size", gpu_gb)
        yield from ("--hicache-write-policy", mode)


def router_words(pools: list[tuple[Server, int]]) -> Iterator[object]:
    """The router's command, without `--policy`."""
    yield from ("python", "-m", "sglang_router.launch_router")
    if len(pools) == 1:
        yield from ("--worker-urls", *map(pools[0][0].url, range(pools[0][1])))
    else:
        (prefill, prefills), (decode, decodes) = pools
        yield "--pd-disaggregation"
        for number in range(prefills):
            yield from ("--prefill", prefill.url(number), _BOOTSTRAP_PORT)
        for number in range(decodes):
            yield from ("--decode", decode.url(number))
    if any(server.replica.deployment.sharding.attention_dp for server, _ in pools):
        yield "--dp-aware"
