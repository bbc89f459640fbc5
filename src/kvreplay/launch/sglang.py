"""The flags of SGLang 1.0.1 that are the same under every stack."""

from collections.abc import Iterator

from kvreplay.cost.memory import decode_graph_seqs
from kvreplay.engines.rules import StaticMemoryRule
from kvreplay.launch.server import STORE_FOLDER, Server

KV_TYPES = {"bf16": "bfloat16", "fp8": "fp8_e4m3", "nvfp4": "nvfp4"}
EVICTION = {"radix": "lru", "lru": "lru", "radix-lfu": "lfu", "lfu": "lfu"}
FOLDER_NAME = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"
QUEUES = {"fcfs": "fcfs", "longest-prefix": "lpm"}


def flags(server: Server) -> Iterator[object]:
    deployment, interval = server.deployment, server.replica.experiment.recv_interval
    rule, sharding = deployment.engine.memory, deployment.sharding
    assert isinstance(rule, StaticMemoryRule)
    yield from ["--trust-remote-code"] * server.checkpoint.has_own_code
    yield from ["--quantization", "fp8"] * server.checkpoint.quantizes
    yield from _parallelism(server)
    yield from ("--kv-cache-dtype", KV_TYPES[sharding.kv_dtype])
    yield from ("--mem-fraction-static", deployment.memory.utilization)
    if deployment.kv_pool:
        tokens = server.replica.pool_tokens * deployment.full_attention_share
        yield from ("--max-total-tokens", int(tokens) // sharding.attention_ranks)
    yield from ("--context-length", server.context_tokens)
    yield from ("--chunked-prefill-size", deployment.max_batch_tokens)
    yield from ("--max-running-requests", deployment.max_seqs)
    # Or that limit would also size the graphs, for which the share of memory has no room.
    graph_seqs = decode_graph_seqs(rule, deployment.gpu, sharding, deployment.step)
    yield from ("--cuda-graph-max-bs-decode", graph_seqs)
    yield from ["--scheduler-recv-interval", interval] * (interval > 1)
    yield from _policies(server)
    if drafts := deployment.options.draft_tokens:
        yield from ("--speculative-algorithm", "EAGLE", "--speculative-num-steps", drafts)
        yield from ("--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", drafts + 1)
    yield from ["--disaggregation-mode", server.role] * (server.role != "colocated")


def api_flags(server: Server) -> Iterator[object]:
    """The flags of SGLang's own HTTP server."""
    yield from ("--enable-metrics", "--enable-cache-report")
    if parser := server.checkpoint.tool_parsers.get("sglang"):
        yield from ("--tool-call-parser", parser)


def environment(server: Server) -> dict[str, str]:
    names = {}
    if server.passes_models_context:
        names["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    if server.store:
        # Each rank that writes holds its own files to this size. Of MLA's copies, one is written.
        sharding = server.deployment.sharding
        writers = sharding.attention_ranks if sharding.model.has_latent_attention else sharding.gpus
        writers *= server.replicas if server.store.shared else 1
        names[FOLDER_NAME] = STORE_FOLDER
        names["SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE"] = str(server.store_bytes // writers)
    return names


def _parallelism(server: Server) -> Iterator[object]:
    sharding, options = server.deployment.sharding, server.deployment.options
    yield from ("--tp-size", sharding.tp)
    yield from ["--attn-dp-size", sharding.tp] * sharding.attention_dp
    yield from ["--ep-size", sharding.ep] * (sharding.ep > 1)
    if sharding.attention_dp and sharding.ep == sharding.tp > 1:
        yield from ("--moe-a2a-backend", "deepep")
    if sharding.is_wide or sharding.redundant_experts:
        yield from ("--enable-eplb", "--ep-num-redundant-experts", server.redundant_experts)
    if sharding.is_wide and not options.no_ep_overlap:
        yield "--enable-two-batch-overlap"


def _policies(server: Server) -> Iterator[object]:
    replica, experiment = server.replica, server.replica.experiment
    yield from ("--radix-eviction-policy", EVICTION[str(experiment.caches[0].policy)])
    yield from ("--schedule-policy", QUEUES[str(experiment.queue)])
    if server.has_priorities:
        yield from ("--enable-priority-scheduling", "--schedule-low-priority-values-first")
        yield from ("--disable-priority-preemption", "--retraction-policy", "priority")
    if server.host_bytes:
        gpu_gb = max(1, round(server.host_bytes / server.deployment.gpus / 1e9))
        mode = "write_through" if replica.stores()["host"].write_through else "write_back"
        yield from ("--enable-hierarchical-cache", "--hicache-size", gpu_gb)
        yield from ("--hicache-write-policy", mode)
    yield from ["--hicache-storage-backend", "file"] * bool(server.store)
