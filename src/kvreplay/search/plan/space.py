"""Every deployment that a plan considers, from the cheapest up."""

import heapq
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from itertools import combinations, groupby, product
from typing import Any, Literal, NamedTuple

from kvreplay.cost.cost import Cost
from kvreplay.errors import DeploymentError
from kvreplay.experiment.command import worth_naming
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.fleet import MOST_NODE_RAM_BYTES, node_ram_bytes
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.nodes import Nodes
from kvreplay.experiment.options import RUN_OPTIONS, PoolOptions
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.scenario import Scenario
from kvreplay.search.plan.launchable import usable_routers
from kvreplay.search.plan.replicas import ReplicaKinds
from kvreplay.search.plan.settings import SpaceSettings
from kvreplay.search.plan.sizes import DesignSizes
from kvreplay.serving.spec import ClusterSpec
from kvreplay.words.formatting import parallelism_words

_SMALLEST = {"colocated": Layout(1), "pd": Layout(1, 1), "conditional": Layout(1, 1, True)}
_ALWAYS_NAMED = ("model", "gpu", "gpus", "tp", "layout", "router", "slo_ttft", "slo_tpot")


class Group(NamedTuple):
    """The designs of which a plan shows the best."""

    family: Literal["colocated", "pd"]
    gpu: str  # as in "h100", or "h100 and h20" for a prefill and a decode pool


class Design(NamedTuple):
    """All of a deployment but its replica counts and its router."""

    kind: str
    scenario: Scenario
    spec: ClusterSpec  # with one replica a pool
    sizes: DesignSizes
    group: Group
    routers: tuple[int, ...]  # of those asked for

    @property
    def replicas(self) -> list[ReplicaModel]:
        """Each pool's kind of replica: the first prefills, and the last decodes."""
        return list(self.scenario.replicas(self.sizes.smallest).values())

    @property
    def shape(self) -> int:
        """A key shared by designs that differ only in their kind of PD, caches and tiers."""
        return id(self.scenario.experiment.pools)

    def parallelism(self) -> str:
        """As in "TP 2", "TP 2 and 4", or "TP 8 + TP 16, EP 16, DP attention"."""
        pools = (self.replicas[end].deployment.sharding for end in (0, -1))
        prefill, decode = (parallelism_words(p.tp, p.ep, p.attention_dp, p.pp) for p in pools)
        if prefill == decode:
            return prefill
        if "," in prefill + decode:
            return f"{prefill} + {decode}"
        return f"{prefill} and {decode.removeprefix('TP ')}"


class Point(NamedTuple):
    """A deployment. Its order is the order of preference, where all else is equal."""

    design: int
    layout: Layout
    router: int


class Space:
    def __init__(self, asked: SpaceSettings, replicas: list[ReplicaKinds], block_size: int) -> None:
        self.asked = asked
        self.most_gpus = asked.own.gpus
        self.is_priced = bool(asked.base.experiment.prices)
        self.designs: list[Design] = []
        self._block_size = block_size
        self._costs: dict[object, Cost] = {}
        # Why each thing that was asked for is not in some design; empty once it is in any.
        self._faults: dict[tuple[str, object], str] = {}
        self._ram_limit = ""
        for kind, base in replicas:
            for experiment in _variants(base, asked.tier_shares):
                self._add(kind, Scenario(experiment, block_size, self._costs))
        # By default PD is only an alternative, so the lack of it is not an error.
        lacks_pd = self._faults.pop(("layout", "pd"), "")
        if fault := next(filter(None, self._faults.values()), lacks_pd * (not self.designs)):
            raise DeploymentError(fault)
        self.not_searched = list(filter(None, [lacks_pd, self._ram_limit]))
        self.groups = list(dict.fromkeys(design.group for design in self.designs))

    def _add(self, kind: str, scenario: Scenario) -> None:
        experiment, smallest = scenario.experiment, _SMALLEST[kind]
        sizes, fault = self._sizes(scenario, smallest)
        by_router = usable_routers(self.asked, scenario, smallest)
        faults = {number: fault or own for number, own in by_router.items()}
        if routers := tuple(number for number, own in faults.items() if not own):
            names = dict.fromkeys(p.deployment.gpu.name for p in experiment.pools_of(smallest))
            group = Group("colocated" if kind == "colocated" else "pd", " and ".join(names))
            spec = scenario.spec(smallest)
            self.designs.append(Design(kind, scenario, spec, sizes, group, routers))
        # Of the routers' faults, the one that most share is the design's own.
        fault = "" if routers else Counter(faults.values()).most_common(1)[0][0]
        asked = [("layout", kind), ("cache", experiment.caches[0].spec)]
        asked += [("tier", tier.name) for tier in experiment.tiers]
        found: dict[tuple[str, object], str] = dict.fromkeys(asked, fault)
        if self.asked.routers_were_listed:
            found |= {("router", number): own for number, own in faults.items()}
        for key, own in found.items():
            self._faults[key] = own and self._faults.get(key, own)

    def _sizes(self, scenario: Scenario, smallest: Layout) -> tuple[DesignSizes, str]:
        """The design's sizes, and why it has none, if so."""
        nodes, hourly = scenario.experiment.nodes(smallest), scenario.hourly_cost(smallest)
        whole = nodes if self.asked.whole_nodes else None
        most = _most_gpus_by_ram(scenario, smallest)
        most_gpus = self.most_gpus if most is None else min(most, self.most_gpus)
        sizes, fault = DesignSizes(smallest, nodes.replica_gpus, hourly, most_gpus, whole), ""
        if most_gpus < self.most_gpus:
            counts = [max(1, size // gpus) for gpus, size in zip(*nodes[:2], strict=True)]
            fault = scenario.ram_fault(Layout(counts[0], sum(counts[1:])), MOST_NODE_RAM_BYTES)
            limit = f"{fault}, so they are tried on {most_gpus} GPUs at most"
            self._ram_limit = self._ram_limit or limit
        if (whole or fault) and not sizes.within(sizes.most_cost):
            return sizes, fault or _whole_nodes_fault(nodes)
        return sizes, ""

    def with_less_room(self, point: Point) -> list[Point]:
        """The same replicas with smaller tiers, or fewer. The least room comes first."""
        own = self.designs[point.design]

        def room(design: Design) -> dict[str, int]:
            return {tier.name: tier.size.amount for tier in design.scenario.experiment.tiers}

        def is_less(design: Design) -> bool:
            caches = [each.scenario.experiment.caches for each in (design, own)]
            is_alike = (design.shape, design.kind, caches[0]) == (own.shape, own.kind, caches[1])
            fits = all(size <= room(own).get(name, 0) for name, size in room(design).items())
            return is_alike and fits and design is not own and point.router in design.routers

        numbers = [number for number, design in enumerate(self.designs) if is_less(design)]
        numbers.sort(key=lambda number: sum(room(self.designs[number]).values()))
        return [point._replace(design=number) for number in numbers]

    def __len__(self) -> int:
        count = 0
        for design in self.designs:
            gpus, most = design.sizes.gpus, design.sizes.most_gpus
            for prefill in range(1, most // gpus[0] + 1):
                decodes = (most - prefill * gpus[0]) // gpus[-1] if len(gpus) > 1 else 1
                if whole := design.sizes.whole:
                    counts = range(1, decodes + 1) if len(gpus) > 1 else [0]
                    decodes = sum(whole.are_full(Layout(prefill, each)) for each in counts)
                count += len(self.routers(design, prefill)) * decodes
        return count

    def levels(self) -> Iterator[tuple[Fraction, list[Point]]]:
        """Each cost in turn, with the deployments that have it."""
        for cost, alike in groupby(self._by_cost(), key=lambda entry: entry[0]):
            points = [
                Point(design, layout, router)
                for _, design, layout in alike
                for router in self.routers(self.designs[design], layout.prefill)
            ]
            yield cost, points

    def routers(self, design: Design, prefill_replicas: int) -> tuple[int, ...]:
        """With one replica or rank to pick, every router is the same."""
        has_choice = prefill_replicas * design.spec.pools[0].ranks > 1
        return design.routers if has_choice else design.routers[:1]

    def group(self, point: Point) -> Group:
        return self.designs[point.design].group

    def gpus(self, point: Point) -> int:
        return point.layout.total(self.designs[point.design].sizes.gpus)

    def cost(self, point: Point) -> Fraction:
        """An hour's price; without prices, the GPUs."""
        return self.designs[point.design].sizes.cost(point.layout)

    def experiment(self, point: Point) -> Experiment:
        """The point's experiment, as `run` would resolve it from `options`."""
        experiment, layout = self.designs[point.design].scenario.experiment, point.layout
        router, prices = self.asked.routers[point.router], experiment.prices_in_use
        options = {"gpus": self.gpus(point), "layout": [layout.name], "router": str(router)}
        if not layout.decode:
            options |= PoolOptions().to_dict()
        return experiment.changed(options | {"price": prices}, layouts=(layout,), router=router)

    def scenario(self, point: Point) -> Scenario:
        return Scenario(self.experiment(point), self._block_size, self._costs)

    def options(self, point: Point) -> dict[str, Any]:
        """The options with which `run` simulates this deployment."""
        return worth_naming(self.experiment(point).options, *RUN_OPTIONS, always=_ALWAYS_NAMED)

    def name(self, point: Point) -> str:
        design, layout = self.designs[point.design], point.layout
        scenario, experiment = design.scenario, design.scenario.experiment
        gpus: dict[str, int] = {}
        for _, replica, count in scenario.pools(layout):
            name = replica.deployment.gpu.name
            gpus[name] = gpus.get(name, 0) + count * replica.deployment.gpus
        counts = " and ".join(f"{count} × {name}" for name, count in gpus.items())
        parts = [counts, layout.name, design.parallelism()]
        if len(set(self.asked.own.kv_dtype)) > 1:
            parts.append(f"{scenario.first.deployment.sharding.kv_dtype} KV")
        if layout.prefill * design.spec.pools[0].ranks > 1:
            parts.append(str(self.asked.routers[point.router]))
        if len(self.asked.base.experiment.caches) > 1:
            parts.append(experiment.caches[0].spec)
        given = self.asked.base.experiment.tiers
        parts += (
            f"{tier.name} tier" + f" of {tier.size_words}" * (tier not in given)
            for tier in experiment.tiers
        )
        return ", ".join(parts)

    def _by_cost(self) -> Iterator[tuple[Fraction, int, Layout]]:
        """Layouts from the cheapest, lazily: a large `--gpus` has millions, and few are needed."""
        heap: list[tuple[Fraction, int, Layout]] = []

        def offer(design: int, layout: Layout) -> None:
            if self.gpus(point := Point(design, layout, 0)) <= self.designs[design].sizes.most_gpus:
                heapq.heappush(heap, (self.cost(point), design, layout))

        for number, design in enumerate(self.designs):
            offer(number, design.sizes.smallest)
        while heap:
            _, number, layout = cheapest = heapq.heappop(heap)
            if self.designs[number].sizes.is_bought(layout):
                yield cheapest
            if layout.decode > 0:
                offer(number, layout._replace(decode=layout.decode + 1))
            if layout.decode <= 1:
                offer(number, layout._replace(prefill=layout.prefill + 1))


def _most_gpus_by_ram(scenario: Scenario, smallest: Layout) -> int | None:
    """The most GPUs whose host caches fit one node's RAM; None if a full node's do."""
    limits = []
    for replica in scenario.replicas(smallest).values():
        gpu, gpus = replica.deployment.gpu, replica.deployment.gpus
        ram_bytes = node_ram_bytes(gpu)
        if ram_bytes * gpus < replica.host_bytes * gpu.gpus_per_host:
            limits.append(int(ram_bytes * gpus // replica.host_bytes))
    return min(limits, default=None)


def _whole_nodes_fault(nodes: Nodes) -> str:
    for gpus, size in zip(nodes.replica_gpus, nodes.node_gpus, strict=True):
        if max(gpus, size) % min(gpus, size):
            return f"--whole-nodes: replicas of {gpus} GPUs do not fill nodes of {size}"
    return f"--whole-nodes: --gpus is too few to fill nodes of {nodes.node_gpus[0]} GPUs"


def _variants(base: Experiment, shares: tuple[Fraction, ...]) -> Iterator[Experiment]:
    """Each cache with each subset of the tiers, the fewest first; and with one of those smaller."""
    subsets = [some for n in range(len(base.tiers) + 1) for some in combinations(base.tiers, n)]
    subsets += [
        (*some[:place], tier.part(share), *some[place + 1 :])
        for some in subsets
        for place, tier in enumerate(some)
        for share in shares
    ]
    for tiers, cache in product(subsets, base.caches):
        options = {"cache": [cache.spec], "tier": [tier.spec for tier in tiers]}
        yield base.changed(options, caches=(cache,), tiers=tiers)
