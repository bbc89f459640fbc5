"""The flags of vLLM 0.35.0 that are the same under every stack."""

from collections.abc import Iterator

from kvreplay.cost.deployment import Deployment
from kvreplay.launch.server import Server, as_json

KV_TYPES = {"bf16": "bfloat16", "fp16": "float16", "fp8": "fp8", "nvfp4": "nvfp4"}
EVICTION, QUEUES = {"lru": "lru"}, {"fcfs": "fcfs"}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def flags(server: Server) -> Iterator[object]:
    deployment = server.deployment
    yield from ["--trust-remote-code"] * server.checkpoint.has_own_code
    yield from ["--quantization", "fp8"] * server.checkpoint.quantizes
    yield from _parallelism(server)
    yield from ("--kv-cache-dtype", KV_TYPES[deployment.sharding.kv_dtype])
    yield from ("--gpu-memory-utilization", _share(deployment))
    if deployment.kv_pool:
        copies = deployment.sharding.kv_copies / deployment.sharding.pool_gpus
        gpu_bytes = server.replica.pool_tokens * deployment.kv_bytes_per_token * copies
        yield from ("--kv-cache-memory-bytes", round(gpu_bytes))
    yield from ("--max-model-len", server.context_tokens)
    yield from ("--max-num-batched-tokens", deployment.rank_batch_tokens)
    yield from ("--max-num-seqs", min(deployment.rank_seqs, deployment.rank_batch_tokens))
    yield "--enable-prefix-caching"
    yield from ["--scheduling-policy", "priority"] * server.has_priorities
    if drafts := deployment.options.draft_tokens:
        yield from ("--speculative-config", as_json(method="mtp", num_speculative_tokens=drafts))
    yield from _connectors(server)


def api_flags(server: Server) -> Iterator[object]:
    """The flags of vLLM's own HTTP server."""
    yield "--enable-prompt-tokens-details"
    if parser := server.checkpoint.tool_parsers.get("vllm"):
        yield from ("--enable-auto-tool-choice", "--tool-call-parser", parser)


def environment(server: Server) -> dict[str, str]:
    return {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"} if server.passes_models_context else {}


def _share(deployment: Deployment) -> float:
    """--gpu-memory-utilization, resolved. Without the extensible KV cache its default is 0.92."""
    memory = deployment.memory
    taken = (memory.room_bytes + memory.estimated_bytes) / deployment.gpu.memory_bytes
    return deployment.options.gpu_memory_utilization or round(taken, 4)


def _connectors(server: Server) -> Iterator[object]:
    """`--kv-offloading-size` would replace the connector of PD."""
    rank_bytes = round(server.host_bytes / server.deployment.sharding.attention_ranks)
    if not (role := _KV_ROLES.get(server.role)):
        yield from ["--kv-offloading-size", round(rank_bytes / 2**30, 3)] * (rank_bytes > 0)
        return
    config: dict[str, object] = {"kv_connector": "NixlConnector", "kv_role": role}
    if rank_bytes:
        offloading = _connector("OffloadingConnector", cpu_bytes_to_use=rank_bytes)
        config = _connector("MultiConnector", connectors=[config, offloading])
    yield from ("--kv-transfer-config", as_json(**config))


def _connector(name: str, **extra: object) -> dict[str, object]:
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def _parallelism(server: Server) -> Iterator[object]:
    sharding, options = server.deployment.sharding, server.deployment.options
    yield from ("--tensor-parallel-size", sharding.attention_tp)
    yield from ["--pipeline-parallel-size", sharding.pp] * (sharding.pp > 1)
    yield from ["--data-parallel-size", sharding.tp] * sharding.attention_dp
    yield from ["--enable-expert-parallel"] * (sharding.ep > 1)
    if sharding.is_wide or sharding.redundant_experts:
        spare = as_json(num_redundant_experts=server.redundant_experts)
        yield from ("--enable-eplb", "--eplb-config", spare)
    if sharding.is_wide:
        mode = "high_throughput" if server.role == "prefill" else "low_latency"
        yield from ("--all2all-backend", f"deepep_{mode}")
        yield from [] if options.no_ep_overlap else ["--enable-dbo"]
