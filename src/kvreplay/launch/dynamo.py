"""A DynamoGraphDeployment, for the operator of Dynamo 1.6.1."""

from collections.abc import Iterator

from kvreplay.launch import kubernetes
from kvreplay.launch.abilities import ENGINES
from kvreplay.launch.kubernetes import Resource, arguments
from kvreplay.launch.server import Server, as_json
from kvreplay.serving.routing.options import KvAwareOptions, parse_router

VERSION = "1.6.1"
BUNDLED = {"vllm": "vLLM 0.31.0", "sglang": "SGLang 0.5.21"}
_KV_FLAGS = {
    "prefill_load_scale": "--router-prefill-load-scale",
    "overlap_credit": "--router-kv-overlap-score-credit",
    "host_weight": "--router-host-cache-hit-weight",
    "disk_weight": "--router-disk-cache-hit-weight",
}
_EVENTS = {"publisher": "zmq", "topic": "kv-events", "endpoint": "tcp://*:20080"}


def resources(servers: list[Server], everyone: list[Server]) -> list[Resource]:
    engine, name = servers[0].engine, kubernetes.slug(servers[0].deployment.model.name)
    router, options = parse_router(str(servers[0].replica.experiment.router))
    words: list[object] = ["--router-mode", "kv" if router == "kv-aware" else router]
    if is_kv := isinstance(options, KvAwareOptions):
        words += (word for own, flag in _KV_FLAGS.items() for word in (flag, getattr(options, own)))

    def container(module: str, words: list[object]) -> Resource:
        return {
            "name": "main",
            "image": f"nvcr.io/nvidia/ai-dynamo/{engine}-runtime:{VERSION}",
            "command": ["python3", "-m", f"dynamo.{module}"],
            "args": arguments(words),
        }

    front = {"containers": [container("frontend", words) | {"envFrom": kubernetes.TOKEN_FROM}]}
    components = [
        {"name": "frontend", "type": "frontend", "replicas": 1, "podTemplate": {"spec": front}}
    ]
    for server in servers:
        role = "worker" if server.role == "colocated" else server.role
        nodes = server.deployment.nodes
        own = container(engine, list(_worker_words(server, is_kv)))
        components.append(
            {
                "name": role,
                "type": role,
                "replicas": server.replicas,
                **({"multinode": {"nodeCount": nodes}} if nodes > 1 else {}),
                "sharedMemorySize": f"{kubernetes.memory_gib(server)}Gi",
                "podTemplate": {"spec": kubernetes.engine_pod(server, everyone, name, own)},
            }
        )
    spec = {"backendFramework": engine, "components": components}
    graph = kubernetes.resource("nvidia.com/v1beta1", "DynamoGraphDeployment", name, spec=spec)
    return [*kubernetes.shared_store(servers[0], name), graph]


def _worker_words(server: Server, publishes: bool) -> Iterator[object]:
    is_vllm, is_split = server.engine == "vllm", server.role != "colocated"
    yield from ("--model" if is_vllm else "--model-path", server.checkpoint.name)
    yield from ENGINES[server.engine].flags(server)
    if is_split and is_vllm:
        yield from ("--disaggregation-mode", server.role)
    elif is_split:  # a pod's own addresses, on which its peer finds it
        yield from ("--disaggregation-transfer-backend", "nixl", "--host", "0.0.0.0")
    if publishes and server.role != "decode":
        enabled = {"enable_kv_cache_events": True} if is_vllm else {}
        yield from ("--kv-events-config", as_json(**_EVENTS, **enabled))
    if parser := server.checkpoint.tool_parsers.get("dynamo"):
        yield from ("--dyn-tool-call-parser", parser)
