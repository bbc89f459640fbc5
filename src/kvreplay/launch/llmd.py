"""Model servers, an InferencePool and its endpoint picker, for llm-d-router 0.10.0."""

from typing import Any

from kvreplay.launch import kubernetes
from kvreplay.launch.abilities import ENGINES
from kvreplay.launch.kubernetes import Resource, arguments, resource
from kvreplay.launch.server import Server
from kvreplay.serving.routing.options import LlmdOptions, ScorerOptions, parse_router

VERSION, POOL_API_VERSION = "0.10.0", "1.5.0"
GATEWAY = "llm-d-inference-gateway"
_IMAGES = {"vllm": "vllm/vllm-openai:v0.35.0", "sglang": "lmsysorg/sglang:v1.0.1"}
_POOL_GROUP = "inference.networking.k8s.io"
_PORT, _BEHIND_SIDECAR, _PICKER_PORT = 8000, 8200, 9002
_TOKENS_A_MS = 1  # any rate will do: the filter only divides by it, to compare with its penalty
_POD_IP = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


def resources(servers: list[Server], everyone: list[Server]) -> list[Resource]:
    """`everyone` has the other models' servers too."""
    name = kubernetes.slug(servers[0].deployment.model.name)
    picker = f"{name}-epp"
    pool = {
        "selector": {"matchLabels": {"app": name}},
        "targetPorts": [{"number": _PORT}],
        "endpointPickerRef": {"name": picker, "port": {"number": _PICKER_PORT}},
    }
    backend = {"group": _POOL_GROUP, "kind": "InferencePool", "name": name}
    rule: Resource = {"backendRefs": [backend], "timeouts": {"request": "0s"}}
    if len(everyone) > len(servers):
        rewrite = {"path": {"type": "ReplacePrefixMatch", "replacePrefixMatch": "/"}}
        rule["matches"] = [{"path": {"type": "PathPrefix", "value": f"/{name}"}}]
        rule["filters"] = [{"type": "URLRewrite", "urlRewrite": rewrite}]
    route = {"parentRefs": [{"name": GATEWAY}], "rules": [rule]}
    return [
        *kubernetes.shared_store(servers[0], name),
        *(_model_servers(each, everyone, name) for each in servers),
        resource(f"{_POOL_GROUP}/v1", "InferencePool", name, spec=pool),
        *_picker(picker, name, picker_config(servers)),
        resource("gateway.networking.k8s.io/v1", "HTTPRoute", name, spec=route),
    ]


def picker_config(servers: list[Server]) -> Resource:
    _, options = parse_router(str(servers[0].replica.experiment.router))
    plugins: dict[str, dict[str, Any]] = {"inflight-load-producer": {}}
    weights: dict[str, float | None] = {"active-request-scorer": None}
    if isinstance(options, LlmdOptions):
        plugins["approx-prefix-cache-producer"] = {}
        plugins["prefix-cache-affinity-filter"] = {
            "affinityThreshold": options.affinity,
            "maxTTFTPenaltyMs": options.penalty_tokens // _TOKENS_A_MS,
            "peakPrefillThroughput": 1000 * _TOKENS_A_MS,
        }
        weights = {"prefix-cache-affinity-filter": None, "token-load-scorer": None}
    elif isinstance(options, ScorerOptions):
        tokens = min(options.guess_tokens, servers[0].context_tokens)
        plugins["approx-prefix-cache-producer"] = {"maxPrefixTokensToMatch": tokens}
        weights = {
            "prefix-cache-scorer": options.prefix,
            "queue-scorer": options.queue,
            "kv-cache-utilization-scorer": options.kv,
            "no-hit-lru-scorer": options.cold,
        }
    profiles = {"default": weights}
    if len(servers) > 1:
        plugins["always-disagg-pd-decider"] = {}
        plugins["disagg-profile-handler"] = {"deciders": {"prefill": "always-disagg-pd-decider"}}
        profiles = {
            "prefill": {"prefill-filter": None} | weights,
            "decode": {"decode-filter": None, "active-request-scorer": None},
        }
    plugins |= {each: {} for own in profiles.values() for each in own if each not in plugins}
    return {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": [{"type": k} | ({"parameters": v} if v else {}) for k, v in plugins.items()],
        "schedulingProfiles": [
            {
                "name": profile,
                "plugins": [
                    {"pluginRef": each} | ({} if weight is None else {"weight": weight})
                    for each, weight in own.items()
                    if weight != 0
                ],
            }
            for profile, own in profiles.items()
        ],
    }


def _deployment(name: str, replicas: int, labels: dict[str, str], pod: Resource) -> Resource:
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    return resource("apps/v1", "Deployment", name, spec=spec)


def _model_servers(server: Server, servers: list[Server], name: str) -> Resource:
    engine, port = server.engine, _BEHIND_SIDECAR if server.role == "decode" else _PORT
    flags, is_vllm = ENGINES[engine], engine == "vllm"
    # The gateway, the sidecar and the probe come to different addresses of the pod.
    words = [server.checkpoint.name, "--host", "0.0.0.0", "--port", port]
    pulls = is_vllm and server.role != "colocated"
    container = {
        "name": engine,
        "image": _IMAGES[engine],
        "command": ["vllm", "serve"] if is_vllm else ["sglang", "serve", "--model-path"],
        "args": arguments([*words, *flags.flags(server), *flags.api_flags(server)]),
        "env": [{"name": "VLLM_NIXL_SIDE_CHANNEL_HOST", **_POD_IP}] * pulls,
        "readinessProbe": {"httpGet": {"path": "/health", "port": port}, "timeoutSeconds": 5},
    }
    pod = kubernetes.engine_pod(server, servers, name, container)
    shared = {"medium": "Memory", "sizeLimit": f"{kubernetes.memory_gib(server)}Gi"}
    kubernetes.mount(pod, "shm", "/dev/shm", {"emptyDir": shared})
    if server.role == "decode":
        ports = f"--port={_PORT}", f"--model-server-port={port}"
        sidecar = {
            "name": "routing-sidecar",
            "image": f"ghcr.io/llm-d/llm-d-router-disagg-sidecar:v{VERSION}",
            "args": [
                *ports,
                f"--kv-connector={'nixlv2' if is_vllm else 'sglang'}",
                "--secure-proxy=false",
            ],
            "restartPolicy": "Always",
        }
        pod["initContainers"] = [sidecar]
    role = "decode" if server.role == "colocated" else server.role
    labels = {"app": name, "llm-d.ai/role": role, "llm-d.ai/engine-type": engine}
    return _deployment(f"{name}-{server.role}", server.replicas, labels, pod)


def _picker(name: str, pool: str, config: Resource) -> list[Resource]:
    """The endpoint picker. It has one replica, as each counts only the load that it has sent."""
    words = ["--pool-name", pool, "--grpc-port", _PICKER_PORT]
    container = {
        "name": "epp",
        "image": f"ghcr.io/llm-d/llm-d-router-endpoint-picker:v{VERSION}",
        "args": arguments([*words, "--config-file", "/etc/epp/config.yaml"]),
        "env": [
            {"name": "NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}
        ],
    }
    pod = {"serviceAccountName": name, "containers": [container]}
    kubernetes.mount(pod, "config", "/etc/epp", {"configMap": {"name": name}})
    objectives = ["inferenceobjectives", "inferencemodelrewrites"]
    read = {"": ["pods"], _POOL_GROUP: ["inferencepools"], "llm-d.ai": objectives}
    rules = [
        {"apiGroups": [group], "resources": kinds, "verbs": ["get", "watch", "list"]}
        for group, kinds in read.items()
    ]
    access = "rbac.authorization.k8s.io"
    binding = {
        "subjects": [{"kind": "ServiceAccount", "name": name}],
        "roleRef": {"apiGroup": access, "kind": "Role", "name": name},
    }
    service = {"selector": {"app": name}, "ports": [{"port": _PICKER_PORT, "appProtocol": "http2"}]}
    return [
        resource("v1", "ConfigMap", name, data={"config.yaml": kubernetes.as_yaml(config)}),
        resource("v1", "ServiceAccount", name),
        resource(f"{access}/v1", "Role", name, rules=rules),
        resource(f"{access}/v1", "RoleBinding", name, **binding),
        _deployment(name, 1, {"app": name}, pod),
        resource("v1", "Service", name, spec=service),
    ]
