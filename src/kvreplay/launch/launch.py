"""The commands or the manifest of one model's deployment, or of a fleet's, for one stack."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from kvreplay.cost.deployment import Deployment
from kvreplay.errors import DeploymentError
from kvreplay.experiment.fleet import Deployed, Packing
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.launch import dynamo, kubernetes, llmd
from kvreplay.launch.abilities import ENGINES, STACKS
from kvreplay.launch.checkpoint import Checkpoint, checkpoint_of
from kvreplay.launch.commands import ROUTER_RELEASES, commands, front_url
from kvreplay.launch.server import STORE_FOLDER, Server, servers
from kvreplay.launch.summary import Launch
from kvreplay.words.formatting import format_bytes


def checkpoint_for(stack: str, deployment: Deployment, given: str | None) -> Checkpoint:
    checkpoint = checkpoint_of(deployment, given)
    if stack not in ENGINES:
        kubernetes.check_checkpoint(checkpoint)
    return checkpoint


class ToLaunch(NamedTuple):
    scenario: Scenario
    layout: Layout
    checkpoint: str | None = None
    longest: int = 0  # the most tokens that a request has, with its reply


def launch(
    stack: str, scenario: Scenario, layout: Layout, checkpoint: str | None = None, longest: int = 0
) -> Launch:
    return launch_all(stack, {"": ToLaunch(scenario, layout, checkpoint, longest)})


def launch_all(stack: str, models: Mapping[str, ToLaunch]) -> Launch:
    """Launch several models, given by name, on nodes that they share."""
    pools = [_servers(stack, each) for each in models.values()]
    layouts = [each.layout for each in models.values()]
    packing = Packing([Deployed(*each[:2]) for each in models.values()])
    everyone, nodes = list(chain(*pools)), len(packing.nodes)
    needs = [
        need
        for pair in zip(pools, layouts, strict=True)
        for need in _needs(stack, *pair, everyone, nodes)
    ]
    needs = list(dict.fromkeys(needs))
    engines = {each.engine: each.replica.experiment.engine.release for each in everyone}
    if stack not in ENGINES:
        return _manifest(stack, pools, engines, needs)
    found = []
    for number, (name, own, spots) in enumerate(zip(models, pools, packing.spots, strict=True)):
        for each in commands(own, layouts[number], spots, nodes == 1, number):
            found.append(replace(each, purpose=f"{name}: {each.purpose}") if name else each)
        if name:
            url = front_url(own[0].deployment, layouts[number], spots[0], nodes == 1, number)
            needs.append(f"Send the requests for {name} to {url}, as {own[0].checkpoint.name}.")
    release = f"{engines[stack]} and {ROUTER_RELEASES[stack]}"
    return Launch(release=release, commands=found, needs=needs)


def _servers(stack: str, model: ToLaunch) -> list[Server]:
    scenario, layout, checkpoint, longest = model
    if fault := STACKS[stack].fault(scenario, layout, scenario.experiment.router):
        raise DeploymentError(f"--emit {stack}: {fault}")
    weights = checkpoint_for(stack, scenario.first.deployment, checkpoint)
    return servers(scenario, layout, weights, longest)


def _manifest(
    stack: str, pools: list[list[Server]], engines: Mapping[str, str], needs: list[str]
) -> Launch:
    everyone = list(chain(*pools))
    names = [kubernetes.slug(own[0].deployment.model.name) for own in pools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise DeploymentError(
            f"--emit {stack}: two models would be named {twice[0]}; rename one in its file"
        )
    if stack == "dynamo":
        bundled = " and ".join(dynamo.BUNDLED[engine] for engine in engines)
        release = f"Dynamo {dynamo.VERSION}, whose image has {bundled}"
        resources = [each for own in pools for each in dynamo.resources(own, everyone)]
    else:
        pool_api = f"Gateway API Inference Extension {llmd.POOL_API_VERSION}"
        release = f"{', '.join(engines.values())}, llm-d-router {llmd.VERSION} and {pool_api}"
        resources = [each for own in pools for each in llmd.resources(own, everyone)]
        if len(pools) > 1:
            needs = [*needs, f"Each model has its own path at the Gateway: /{', /'.join(names)}."]
    manifest = kubernetes.manifest(release, resources)
    return Launch(release=release, commands=[], manifest=manifest, needs=needs)


def _needs(
    stack: str, pools: list[Server], layout: Layout, everyone: list[Server], nodes: int
) -> Iterator[str]:
    """What the user must provide."""
    first, experiment = pools[0], pools[0].replica.experiment
    if stack in ENGINES and nodes > 1:
        yield f"The names node-0 to node-{nodes - 1} must resolve to the hosts' own addresses."
        yield "For clients on other hosts, give the router's --host its host's IP address."
    if stack == "llm-d":
        yield f"The namespace needs a Gateway named {llmd.GATEWAY}."
    if stack not in ENGINES and len({each.deployment.gpu for each in everyone}) > 1:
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
