"""Several models' deployments on one set of nodes."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kvreplay.cost.deployment import Deployment
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.nodes import PoolShape, Spot, packed
from kvreplay.experiment.scenario import Scenario

MOST_NODE_RAM_BYTES = 4 << 40  # where a GPU file does not say: the most of a DGX B200


class Deployed(NamedTuple):
    scenario: Scenario
    layout: Layout


class Packing:
    def __init__(self, models: Sequence[Deployed]) -> None:
        pools = [
            (number, place, replica, count)
            for number, (scenario, layout) in enumerate(models)
            for place, (_, replica, count) in enumerate(scenario.pools(layout))
        ]
        shapes = [
            PoolShape(
                own.gpu,
                own.gpus,
                own.gpu.gpus_per_host,
                count,
                # One model's own nodes have been checked for their RAM.
                (len(models) > 1)
                * replica.host_bytes
                / own.nodes
                / (own.gpu.node_memory_bytes or MOST_NODE_RAM_BYTES),
            )
            for *_, replica, count in pools
            for own in [replica.deployment]
        ]
        self.spots: list[list[Spot]] = [[] for _ in models]  # with each model's numbers of pools
        self.nodes: dict[int, Deployment] = {}  # a replica that is on each
        self.gpus: Counter[str] = Counter()  # in use, by their name
        for spot in packed(shapes):
            number, place, replica, _ = pools[spot.pool]
            own = replica.deployment
            self.spots[number].append(spot._replace(pool=place))
            self.nodes |= dict.fromkeys(spanned(spot, own), own)
            self.gpus[own.gpu.name] += own.gpus

    @property
    def idle_gpus(self) -> Counter[str]:
        bought: Counter[str] = Counter()
        for each in self.nodes.values():
            bought[each.gpu.name] += each.gpu.gpus_per_host
        return bought - self.gpus


def spanned(spot: Spot, replica: Deployment) -> range:
    return spot.nodes(replica.gpus, replica.gpu.gpus_per_host)
