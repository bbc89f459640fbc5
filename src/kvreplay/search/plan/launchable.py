"""Which designs, and which routers for each, can be launched."""

from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.launch.abilities import STACKS
from kvreplay.search.plan.settings import SpaceSettings
from kvreplay.words.formatting import listed


def usable_routers(asked: SpaceSettings, scenario: Scenario, smallest: Layout) -> dict[int, str]:
    """For each router's number, why it is not searched; empty if it is.

    Without `--emit`, what the user listed is searched, and so is all where no stack would do.
    """
    if stack := asked.stack:
        faults = (STACKS[stack].fault(scenario, smallest, router) for router in asked.routers)
        return {n: fault and f"--emit {stack}: {fault}" for n, fault in enumerate(faults)}
    pools = [replica.deployment for replica in scenario.replicas(smallest).values()]
    runs = [
        asked.routers_were_listed
        or any(not each.routing_fault(pools, smallest, router) for each in STACKS.values())
        for router in asked.routers
    ]
    return {n: "no stack runs it" * (any(runs) and not own) for n, own in enumerate(runs)}


def stacks_of(scenario: Scenario, layout: Layout) -> tuple[list[str], str]:
    """The stacks that can launch the layout, and a sentence that names them or says why none."""
    experiment, ranks = scenario.experiment, scenario.first.deployment.sharding.attention_ranks
    router = experiment.router if layout.decode or layout.prefill * ranks > 1 else "least-loaded"
    faults = {name: stack.fault(scenario, layout, router) for name, stack in STACKS.items()}
    if names := [name for name, fault in faults.items() if not fault]:
        return names, f"{listed(names)} can launch it: add --emit {names[0]}"
    engine = experiment.engine.name
    pools = [replica.deployment for replica in scenario.replicas(layout).values()]
    nearest = min(
        STACKS.values(),
        key=lambda each: (
            bool(each.routing_fault(pools, layout, router)),
            engine not in each.engines,
        ),
    )
    return [], f"none can launch it. With {nearest.name}, {faults[nearest.name]}"
