"""A deployment's launch commands, and what in its plan they cannot express."""

import os
from collections.abc import Iterator

from kvreplay.engines.rules import engine_rules
from kvreplay.experiment.command import shell_line
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.launch import sglang, vllm
from kvreplay.launch.server import Server
from kvreplay.launch.summary import Launch, LaunchCommand
from kvreplay.serving.routing.options import CacheAwareOptions, parse_router, router_name
from kvreplay.words.formatting import counted, flag

# The two routers have a common ancestor, and the same policies.
_POLICIES = {"cache-aware": "cache_aware", "round-robin": "round_robin", "random": "random"}
_NEAREST_POLICY = {"least-loaded": "power_of_two"}


def launch(engine: str, scenario: Scenario, layout: Layout) -> Launch:
    flags, experiment = sglang if engine == "sglang" else vllm, scenario.experiment
    notes = list(_unsaid(engine, scenario, layout))
    model = _checkpoint(scenario, notes)
    pools = [(Server(role, each, engine, notes), n) for role, each, n in scenario.pools(layout)]
    commands = []
    for server, count in pools:
        deployment = server.replica.deployment
        hosts = server.host(0) if count == 1 else f"{server.host(0)} to {server.host(count - 1)}"
        purpose = f"{counted(count, f'{server.role} replica')} of {deployment.gpus} × "
        purpose += f"{deployment.gpu.name}, on {hosts}"
        for node in range(server.nodes):
            part = f": node {node} of {server.nodes}" if server.nodes > 1 else ""
            line = shell_line(flags.server_words(server, model, node))
            commands.append(LaunchCommand(role=server.role, purpose=purpose + part, line=line))
        if server.nodes > 1 and count > 1:
            notes.append("In each further replica, the nodes name their own first node's host.")
    if (
        len(pools) > 1
        or layout.prefill * pools[0][0].replica.deployment.sharding.attention_ranks > 1
    ):
        words = [*flags.router_words(pools), *_policy(experiment, layout, notes)]
        commands.append(LaunchCommand(role="router", purpose="The router", line=shell_line(words)))
    return Launch(
        release=f"{engine_rules(engine).release} and {flags.ROUTER_RELEASE}",
        commands=commands,
        not_expressed=list(dict.fromkeys(notes)),
    )


def _checkpoint(scenario: Scenario, notes: list[str]) -> str:
    deployment, given = scenario.first.deployment, scenario.first.deployment.options.model
    if deployment.dtype != deployment.checkpoint_dtype:
        notes.append(
            f"The weights are planned in {deployment.dtype}: serve a checkpoint of that type."
        )
    if os.path.basename(given) == "config.json":
        return os.path.dirname(os.path.abspath(given))
    if os.path.isdir(given) or ("/" in given and not os.path.exists(given)):
        return given if not given.startswith("-") else os.path.abspath(given)
    notes.append(f"{deployment.model.name} is only a name here: put the checkpoint's in its place.")
    return deployment.model.name.lstrip("-")


def _policy(experiment: Experiment, layout: Layout, notes: list[str]) -> Iterator[object]:
    name = router_name(str(experiment.router))
    policy = _POLICIES.get(name) or _NEAREST_POLICY.get(name, "cache_aware")
    yield from ("--policy", policy)
    if name not in _POLICIES:
        notes.append(
            f"These flags cannot set up {experiment.router} routing, and {policy} stands in for "
            "it. It may do worse: --router cache-aware plans for a policy that they can."
        )
    elif isinstance(options := parse_router(str(experiment.router))[1], CacheAwareOptions):
        for option in options.__struct_fields__:
            yield from (flag(option), getattr(options, option))
    if layout.decode:
        yield from ("--decode-policy", "power_of_two")
        notes.append("Decode goes to the less loaded of two replicas, and was simulated on all.")


def _unsaid(engine: str, scenario: Scenario, layout: Layout) -> Iterator[str]:
    """What the plan assumed and no flag can give."""
    experiment, hardware = scenario.experiment, scenario.first.deployment.options
    if (hardware.engine, experiment.engine.scheduler) != (engine, engine):
        yield f"The plan was not made with {engine}'s rules: give --engine {engine} alone."
    if layout.conditional:
        yield "The router has no conditional PD, so it will send every prompt to the prefill pool."
    for tier in experiment.tiers:
        if tier.name != "host" or tier.shared:
            yield f"The {tier.name} tier needs a KV connector of its own, such as LMCache."
    deployments = [replica.deployment for _, replica, _ in scenario.pools(layout)]
    if hardware.cp > 1:
        yield f"--cp {hardware.cp} is left out, as the engine splits a context otherwise."
    if any(each.kv_pool for each in deployments):
        yield "--kv-pool is what the engine reports, and no flag is given for it."
    if hardware.draft_tokens:
        yield "Speculative decoding takes the checkpoint's own draft layers."
    cache, replica = experiment.caches[0], scenario.pools(layout)[0][1]
    is_limited = cache.policy == "infinite" or (cache.size and "host" not in replica.stores())
    if is_limited:
        yield f"The engine caches in all its free memory, and cannot be held to {cache.spec}."
    if experiment.ttl_s:
        yield "The engine keeps a prefix until it needs the room, and has no --ttl."
    if experiment.target.classes:
        yield "Clients must send each request's priority, and the SLOs are theirs to watch."
