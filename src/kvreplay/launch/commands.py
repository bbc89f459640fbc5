"""Shell commands: each engine's own server, behind vllm-router 0.1.17 or sglang-router 0.3.2."""

from collections.abc import Iterator
from typing import NamedTuple

from kvreplay.cost.deployment import Deployment
from kvreplay.experiment.command import shell_line
from kvreplay.experiment.fleet import spanned
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.nodes import Spot
from kvreplay.launch import sglang, vllm
from kvreplay.launch.server import Server
from kvreplay.launch.summary import LaunchCommand
from kvreplay.serving.routing.options import CacheAwareOptions, parse_router
from kvreplay.words.formatting import flag

ROUTER_RELEASES = {"vllm": "vllm-router 0.1.17", "sglang": "sglang-router 0.3.2"}
ROUTER_PORT, _METRICS_PORT, _LOOPBACK = 30000, 29000, "127.0.0.1"
# A replica's ports go up from these by its first GPU.
_PORT, _NIXL_PORT, _BOOTSTRAP_PORT, _NODES_PORT = 8000, 5600, 8998, 5000
_SGLANG_PORTS = 20  # with attention ranks, a server takes several that follow from its own
# With these, cache_aware picks the least loaded: no match is enough, or any difference is too much.
_LEAST_LOADED = {
    "vllm": CacheAwareOptions(cache_threshold=1.0),
    "sglang": CacheAwareOptions(
        cache_threshold=1.0, balance_abs_threshold=0, balance_rel_threshold=1.0
    ),
}


class PlacedServer(NamedTuple):
    """A replica, where it runs."""

    server: Server
    number: int
    hosts: list[str]
    first_gpu: int

    @property
    def port(self) -> int:
        return _port(self.server.deployment, self.first_gpu)

    @property
    def url(self) -> str:
        return f"http://{self.hosts[0]}:{self.port}"


def commands(
    servers: list[Server], layout: Layout, spots: list[Spot], is_one_host: bool, model: int = 0
) -> list[LaunchCommand]:
    """Start each server and the router. `model` numbers it in a fleet, and offsets its ports."""
    workers = []
    for number, spot in enumerate(spots):
        nodes = spanned(spot, servers[spot.pool].deployment)
        hosts = [_host(node, is_one_host) for node in nodes]
        workers.append(PlacedServer(servers[spot.pool], number, hosts, spot.first_gpu))
    has_router = _has_router(layout, servers[0].deployment)
    found = [_command(each, n, has_router) for each in workers for n in range(len(each.hosts))]
    if has_router:
        words = _router_words(workers, str(servers[0].replica.experiment.router), model)
        found.append(LaunchCommand(role="router", purpose="The router", line=shell_line(words)))
    return found


def front_url(
    first: Deployment, layout: Layout, spot: Spot, is_one_host: bool, model: int = 0
) -> str:
    """Where the clients of those commands send. `spot` is the first replica's."""
    if _has_router(layout, first):
        return f"http://{_LOOPBACK}:{ROUTER_PORT + model}"
    return f"http://{_host(spot.node, is_one_host)}:{_port(first, spot.first_gpu)}"


def _host(node: int, is_one_host: bool) -> str:
    return _LOOPBACK if is_one_host else f"node-{node}"


def _port(deployment: Deployment, first_gpu: int) -> int:
    return _PORT + first_gpu * (_SGLANG_PORTS if deployment.options.engine == "sglang" else 1)


def _has_router(layout: Layout, first: Deployment) -> bool:
    return sum(layout.counts) > 1 or first.sharding.attention_ranks > 1


def _command(worker: PlacedServer, node: int, has_router: bool) -> LaunchCommand:
    server, deployment, host = worker.server, worker.server.deployment, worker.hosts[node]
    size = deployment.gpu.gpus_per_host
    gpus = range(worker.first_gpu, worker.first_gpu + min(size, deployment.gpus - node * size))
    visible = "HIP_VISIBLE_DEVICES" if deployment.gpu.family == "cdna" else "CUDA_VISIBLE_DEVICES"
    names = {visible: ",".join(map(str, gpus))}
    if server.engine == "sglang":
        names |= sglang.environment(server)
        if server.store and not server.store.shared:
            names[sglang.FOLDER_NAME] += f"/replica-{worker.number}"
        words = list(_sglang_words(worker, node))
    else:
        names |= vllm.environment(server)
        words = list(_vllm_words(worker, node, has_router))
    if server.engine == "vllm" and server.role != "colocated":
        names["VLLM_NIXL_SIDE_CHANNEL_HOST"] = host
        names["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(_NIXL_PORT + worker.first_gpu)
    part = f", part {node + 1} of {len(worker.hosts)}" * (len(worker.hosts) > 1)
    purpose = f"Replica {worker.number} ({server.role}){part}: {len(gpus)} × {deployment.gpu.name}"
    line = shell_line(["env", *(f"{name}={value}" for name, value in names.items()), *words])
    purpose += "" if host == _LOOPBACK else f", on {host}"
    return LaunchCommand(role=server.role, purpose=purpose, line=line)


def _vllm_words(worker: PlacedServer, node: int, has_router: bool) -> Iterator[object]:
    server = worker.server
    yield from ("vllm", "serve", server.checkpoint.name)
    yield from ["--headless"] if node else ["--host", worker.hosts[0], "--port", worker.port]
    yield from vllm.flags(server)
    if len(worker.hosts) > 1:
        yield from ("--nnodes", len(worker.hosts), "--node-rank", node)
        yield from ("--master-addr", worker.hosts[0])
        if server.deployment.sharding.attention_dp:
            yield from ("--data-parallel-address", worker.hosts[0])
    yield from vllm.api_flags(server)
    yield from ["--enable-scale-out"] * has_router  # for /render, by which the router tokenizes


def _sglang_words(worker: PlacedServer, node: int) -> Iterator[object]:
    server = worker.server
    yield from ("sglang", "serve", "--model-path", server.checkpoint.name)
    yield from ("--host", worker.hosts[node], "--port", worker.port)
    yield from sglang.flags(server)
    if len(worker.hosts) > 1:
        yield from ("--nnodes", len(worker.hosts), "--node-rank", node)
        yield from ("--dist-init-addr", f"{worker.hosts[0]}:{_NODES_PORT}")
    if server.deployment.sharding.attention_dp:  # the router picks only the replica
        in_turn = server.role != "decode" and server.replica.experiment.router == "round-robin"
        yield from ("--load-balance-method", "round_robin" if in_turn else "total_requests")
    if server.role == "prefill":
        yield from ("--disaggregation-bootstrap-port", _BOOTSTRAP_PORT + worker.first_gpu)
    yield from sglang.api_flags(server)


def _router_words(workers: list[PlacedServer], router: str, model: int) -> Iterator[object]:
    engine, is_split = workers[0].server.engine, workers[0].server.role != "colocated"
    yield from (
        ["vllm-router"] if engine == "vllm" else ["python", "-m", "sglang_router.launch_router"]
    )
    yield from ("--host", _LOOPBACK, "--port", ROUTER_PORT + model, "--prometheus-host", _LOOPBACK)
    yield from ["--prometheus-port", _METRICS_PORT + model] * (model > 0)
    if is_split:
        yield "--vllm-pd-disaggregation" if engine == "vllm" else "--pd-disaggregation"
    for number, worker in enumerate(workers):
        role = worker.server.role
        yield from [f"--{role}"] if is_split else ["--worker-urls"] * (number == 0)
        yield worker.url
        yield from [_BOOTSTRAP_PORT + worker.first_gpu] * ((engine, role) == ("sglang", "prefill"))
    ranks = {each.server.deployment.sharding.attention_ranks for each in workers}
    if engine == "vllm" and len(ranks) == 1 and max(ranks) > 1:
        yield from ("--intra-node-data-parallel-size", max(ranks))
    name, options = parse_router(router)
    is_blind = name in ("round-robin", "random")
    yield from ("--policy", name.replace("-", "_") if is_blind else "cache_aware")
    yield from ["--decode-policy", "cache_aware"] * (is_split and is_blind)
    if is_split or not is_blind:
        options = options if name == "cache-aware" else _LEAST_LOADED[engine]
        for option in options.__struct_fields__:
            yield from (flag(option), getattr(options, option))
