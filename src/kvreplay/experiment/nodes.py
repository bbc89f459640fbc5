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


class PoolShape(NamedTuple):
    gpu: Hashable  # pools with the same one may share a node
    replica_gpus: int
    node_gpus: int
    replicas: int
    ram_share: float = 0.0  # of a node's, that a replica's host cache takes there


def packed(pools: Sequence[PoolShape]) -> list[Spot]:
    """By replica. On each kind of GPU the larger replicas are placed first, to leave no gap."""
    order = sorted(range(len(pools)), key=lambda n: -pools[n].replica_gpus)
    kinds = list(dict.fromkeys(pools[n].gpu for n in order))
    placed: list[list[Spot]] = [[] for _ in pools]
    node, used, ram, last = 0, 0, 0.0, None
    for pool in sorted(order, key=lambda n: kinds.index(pools[n].gpu)):
        kind, gpus, size, replicas, share = pools[pool]
        for _ in range(replicas):
            if used and (used + gpus > size or kind != last or ram + share > 1):
                node, used = node + 1, 0
            placed[pool].append(Spot(pool, node, used))
            ram, last = ram * bool(used) + share, kind
            node, used = node + (used + gpus) // size, (used + gpus) % size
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
        return range(
            spot.node, spot.node - (-self.replica_gpus[spot.pool] // self.node_gpus[spot.pool])
        )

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
        """The replicas that fail with so many nodes: those that have the most of this pool's."""
        spots = self.spots(layout)
        lost = {n for n, _ in Counter(s.node for s in spots if s.pool == pool).most_common(count)}
        return [replica for replica, spot in enumerate(spots) if spot.node in lost]
