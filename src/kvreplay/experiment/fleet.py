"""Several models' deployments on one set of nodes."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.deployment import Deployment
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.nodes import PoolShape, Spot, packed
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.scenario import Scenario

MOST_NODE_RAM_BYTES = 4 << 40  # where a GPU file does not say: a DGX B200's maximum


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
        checks_ram = len(models) > 1  # `Scenario.ram_fault` has checked a model that is alone
        shapes = [_shape(replica, count, checks_ram) for *_, replica, count in pools]
        self.spots: list[list[Spot]] = [[] for _ in models]  # by model; `pool` counts within it
        self.nodes: dict[int, Deployment] = {}  # by node, one replica that is on it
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


def _shape(replica: ReplicaModel, count: int, checks_ram: bool) -> PoolShape:
    deployment, gpu = replica.deployment, replica.deployment.gpu
    host_bytes = replica.host_bytes / deployment.nodes if checks_ram else 0.0
    ram_share = host_bytes / node_ram_bytes(gpu)
    return PoolShape(gpu, deployment.gpus, gpu.gpus_per_host, count, ram_share)


def node_ram_bytes(gpu: Gpu) -> float:
    return gpu.node_memory_bytes or MOST_NODE_RAM_BYTES


def spanned(spot: Spot, replica: Deployment) -> range:
    return spot.nodes(replica.gpus, replica.gpu.gpus_per_host)
