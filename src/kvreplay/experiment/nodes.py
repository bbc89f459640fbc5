"""Which nodes a layout's replicas are on. A node is a host: its GPUs share its RAM."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from kvreplay.cost.deployment import Deployment
from kvreplay.experiment.layouts import Layout


class Spot(NamedTuple):
    """Where a replica is. One that is larger than a node goes on from there."""

    pool: int
    node: int
    first_gpu: int

    def nodes(self, replica_gpus: int, node_gpus: int) -> range:
        return range(self.node, self.node - (-replica_gpus // node_gpus))


class PoolShape(NamedTuple):
    gpu: Hashable  # pools with the same one may share a node
    replica_gpus: int
    node_gpus: int
    replicas: int
    ram_share: float = 0.0  # of a node's, that a replica's host cache takes there


class _Node(NamedTuple):
    gpu: Hashable
    used_gpus: int
    used_ram: float

    def has_room(self, pool: PoolShape) -> bool:
        fits = self.used_gpus + pool.replica_gpus <= pool.node_gpus
        return self.gpu == pool.gpu and fits and self.used_ram + pool.ram_share <= 1


def packed(pools: Sequence[PoolShape]) -> list[Spot]:
    """Each replica's spot, by first fit with the largest replicas placed first."""
    order = sorted(range(len(pools)), key=lambda n: -pools[n].replica_gpus)
    kinds = list(dict.fromkeys(pools[n].gpu for n in order))
    placed: list[list[Spot]] = [[] for _ in pools]
    nodes: list[_Node] = []
    for pool in sorted(order, key=lambda n: kinds.index(pools[n].gpu)):
        kind, gpus, size, replicas, share = pools[pool]
        number = 0  # the nodes before it have no room for one of these
        for _ in range(replicas):
            while number < len(nodes) and not nodes[number].has_room(pools[pool]):
                number += 1
            if number == len(nodes):
                nodes += [_Node(kind, size, 0.0)] * ((gpus - 1) // size)
                nodes.append(_Node(kind, (gpus - 1) % size + 1, share))
                placed[pool].append(Spot(pool, number, 0))
            else:
                _, used, ram = nodes[number]
                nodes[number] = _Node(kind, used + gpus, ram + share)
                placed[pool].append(Spot(pool, number, used))
    return [spot for own in placed for spot in own]


class Nodes(NamedTuple):
    replica_gpus: tuple[int, ...]  # by pool
    node_gpus: tuple[int, ...]
    are_shared: bool  # the pools have one kind of GPU

    @classmethod
    def of(cls, pools: Sequence[Deployment]) -> "Nodes":
        sizes = tuple(each.gpus for each in pools), tuple(e.gpu.gpus_per_host for e in pools)
        return cls(*sizes, len({each.gpu for each in pools}) == 1)

    def spots(self, layout: Layout) -> list[Spot]:
        pools = zip(self.replica_gpus, self.node_gpus, layout.counts, strict=True)
        return packed(
            [PoolShape(0 if self.are_shared else n, *each) for n, each in enumerate(pools)]
        )

    def spanned(self, spot: Spot) -> range:
        return spot.nodes(self.replica_gpus[spot.pool], self.node_gpus[spot.pool])

    def sizes(self, layout: Layout) -> dict[int, int]:
        """The GPUs of each node that is in use."""
        return {n: self.node_gpus[s.pool] for s in self.spots(layout) for n in self.spanned(s)}

    def idle_gpus(self, layout: Layout) -> int:
        return sum(self.sizes(layout).values()) - layout.total(self.replica_gpus)

    def are_full(self, layout: Layout) -> bool:
        """Whether it leaves no GPU idle, for replicas that divide a node or are whole nodes."""
        pairs = list(zip(self.replica_gpus, self.node_gpus, strict=True))
        if any(max(pair) % min(pair) for pair in pairs):
            return False
        if self.are_shared:
            return layout.total(self.replica_gpus) % self.node_gpus[0] == 0
        return not any(
            n * gpus % size for n, (gpus, size) in zip(layout.counts, pairs, strict=True)
        )

    def lost_with(self, layout: Layout, pool: int, count: int) -> list[int]:
        """The replicas that fail with the `count` nodes that hold the most of this pool's."""
        spots = self.spots(layout)
        lost = {n for n, _ in Counter(s.node for s in spots if s.pool == pool).most_common(count)}
        return [replica for replica, spot in enumerate(spots) if spot.node in lost]
