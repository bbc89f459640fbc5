"""A deployment's commands or manifest, for one stack."""

from collections.abc import Iterator

from kvreplay.cost.deployment import Deployment
from kvreplay.errors import DeploymentError
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.launch import dynamo, kubernetes, llmd
from kvreplay.launch.abilities import ENGINES, STACKS
from kvreplay.launch.checkpoint import Checkpoint, checkpoint_of
from kvreplay.launch.commands import ROUTER_RELEASES, commands
from kvreplay.launch.server import STORE_FOLDER, Server, servers
from kvreplay.launch.summary import Launch
from kvreplay.words.formatting import format_bytes


def checkpoint_for(stack: str, deployment: Deployment, given: str | None) -> Checkpoint:
    checkpoint = checkpoint_of(deployment, given)
    if stack not in ENGINES:
        kubernetes.check_checkpoint(checkpoint)
    return checkpoint


def launch(
    stack: str, scenario: Scenario, layout: Layout, checkpoint: str | None = None, longest: int = 0
) -> Launch:
    """`longest` is the most tokens that a request has, with its reply."""
    if fault := STACKS[stack].fault(scenario, layout, scenario.experiment.router):
        raise DeploymentError(f"--emit {stack}: {fault}")
    weights = checkpoint_for(stack, scenario.first.deployment, checkpoint)
    pools = servers(scenario, layout, weights, longest)
    engine, needs = scenario.experiment.engine, list(_needs(stack, pools, layout))
    if stack in ENGINES:
        release = f"{engine.release} and {ROUTER_RELEASES[stack]}"
        return Launch(release=release, commands=commands(pools, layout), needs=needs)
    if stack == "dynamo":
        release = f"Dynamo {dynamo.VERSION}, whose image has {dynamo.BUNDLED[engine.name]}"
        resources = dynamo.resources(pools)
    else:
        pool_api = f"Gateway API Inference Extension {llmd.POOL_API_VERSION}"
        release = f"{engine.release}, llm-d-router {llmd.VERSION} and {pool_api}"
        resources = llmd.resources(pools)
    manifest = kubernetes.manifest(release, resources)
    return Launch(release=release, commands=[], manifest=manifest, needs=needs)


def _needs(stack: str, pools: list[Server], layout: Layout) -> Iterator[str]:
    """What the user must provide."""
    first, experiment = pools[0], pools[0].replica.experiment
    if stack in ENGINES and (count := len(experiment.nodes(layout).sizes(layout))) > 1:
        yield f"The names node-0 to node-{count - 1} must resolve to the hosts' own addresses."
        yield "For clients on other hosts, give the router's --host its host's IP address."
    if stack == "llm-d":
        yield f"The namespace needs a Gateway named {llmd.GATEWAY}."
    if stack not in ENGINES and len({each.deployment.gpu for each in pools}) > 1:
        yield f"Nodes need the label {kubernetes.GPU_LABEL}, as the pods' nodeSelector has it."
    if stack not in ENGINES and (layout.decode or first.deployment.nodes > 1):
        yield "Pods need your cluster's RDMA resource, for the network's planned rate."
    if store := first.store:
        kind = "that all the nodes share" if store.shared else "for each replica"
        yield f"{STORE_FOLDER} needs {format_bytes(first.store_bytes)} {kind}, at the tier's rate."
    if first.has_priorities:
        yield "Clients must send each request's priority."
    if first.deployment.options.draft_tokens:
        yield "The checkpoint must have its own draft layers."
    if stack == "vllm" and str(experiment.router).startswith("cache-aware"):
        yield "Clients must use chat or completions: the router gives /v1/messages no affinity."
