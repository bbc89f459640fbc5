"""Every deployment that a plan considers, from the cheapest up."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import combinations, groupby, product
from typing import Any, Literal, NamedTuple

from msgspec import structs

from kvreplay.cost.cost import Cost
from kvreplay.experiment.command import worth_naming
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.settings import Settings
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

    def parallelism(self) -> str:
        """As in "TP 2", "TP 2 and 4", or "TP 8 + TP 16, EP 16, DP attention"."""
        pools = (each.deployment.sharding for each in (self.scenario.prefill, self.scenario.decode))
        prefill, decode = (parallelism_words(p.tp, p.ep, p.attention_dp) for p in pools)
        if prefill == decode:
            return prefill
        is_plain = "," not in prefill + decode
        return (
            f"{prefill} and {decode.removeprefix('TP ')}" if is_plain else f"{prefill} + {decode}"
        )


class Point(NamedTuple):
    """A deployment. Its order is the order of preference, where all else is equal."""

    design: int
    layout: Layout
    router: int


class Space:
    def __init__(self, asked: SpaceSettings, replicas: list[ReplicaKinds], block_size: int) -> None:
        self.asked = asked
        self.most_gpus = asked.own.gpus
        self.designs: list[Design] = []
        self._block_size = block_size
        self._costs: dict[object, Cost] = {}
        for kind, base, deployments in replicas:
            for settings in _variants(base):
                scenario = Scenario(deployments, settings, block_size, costs=self._costs)
                smallest, gpus = _SMALLEST[kind], scenario.replica_gpus
                sizes = DesignSizes(smallest, gpus, scenario.hourly_cost(smallest), self.most_gpus)
                names = dict.fromkeys(each.gpu.name for each in deployments[1:])
                group = Group("colocated" if kind == "colocated" else "pd", " and ".join(names))
                self.designs.append(Design(kind, scenario, scenario.spec(smallest), sizes, group))
        self.groups = list(dict.fromkeys(design.group for design in self.designs))

    def __len__(self) -> int:
        count = 0
        for design in self.designs:
            each = design.sizes.each
            for prefill in range(1, self.most_gpus // each.prefill + 1):
                decodes = (self.most_gpus - prefill * each.prefill) // each.decode
                count += len(self.routers(design, prefill)) * (decodes if design.spec.decode else 1)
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

    def routers(self, design: Design, prefill_replicas: int) -> range:
        """With one replica or rank to pick, every router is the same."""
        has_choice = prefill_replicas * design.spec.prefill.ranks > 1
        return range(len(self.asked.routers) if has_choice else 1)

    def group(self, point: Point) -> Group:
        return self.designs[point.design].group

    def gpus(self, point: Point) -> int:
        return self.designs[point.design].sizes.each.used_by(point.layout)

    def cost(self, point: Point) -> Fraction:
        """An hour's price; without prices, the GPUs."""
        return self.designs[point.design].sizes.cost(point.layout)

    def scenario(self, point: Point) -> Scenario:
        """As `run` makes it from `options`."""
        deployments = self.designs[point.design].scenario.deployments
        return Scenario(deployments, self.settings(point), self._block_size, costs=self._costs)

    def settings(self, point: Point) -> Settings:
        scenario = self.designs[point.design].scenario
        settings, prices = scenario.settings, scenario.settings.serving.prices
        router, layouts = self.asked.routers[point.router], (point.layout.name,)
        used = [
            prices.name_of_gpu(d.options.gpu, d.gpu.name) for d in scenario.deployments if prices
        ]
        used += [tier.name for tier in settings.tiers]
        serving = structs.replace(
            settings.serving,
            gpus=self.gpus(point),
            layout=layouts,
            router=str(router),
            price=prices.pairs_for(used),
        )
        return replace(settings, serving=serving, layouts=layouts, router=router)

    def options(self, point: Point) -> dict[str, Any]:
        """Those with which `run` simulates this deployment."""
        return worth_naming(self.settings(point).to_dict(), *RUN_OPTIONS, always=_ALWAYS_NAMED)

    def name(self, point: Point) -> str:
        design, layout = self.designs[point.design], point.layout
        scenario, settings = design.scenario, design.scenario.settings
        gpus: dict[str, int] = {}
        for _, replica, count in scenario.pools(layout):
            name = replica.deployment.gpu.name
            gpus[name] = gpus.get(name, 0) + count * replica.deployment.gpus
        counts = " and ".join(f"{count} × {name}" for name, count in gpus.items())
        parts = [counts, layout.name, design.parallelism()]
        if len(set(self.asked.own.kv_dtype)) > 1:
            parts.append(f"{scenario.prefill.deployment.sharding.kv_dtype} KV")
        if layout.prefill * design.spec.prefill.ranks > 1:
            parts.append(str(self.asked.routers[point.router]))
        if len(self.asked.base.caches) > 1:
            parts.append(settings.caches[0].spec)
        return ", ".join([*parts, *(f"{tier.name} tier" for tier in settings.tiers)])

    def _by_cost(self) -> Iterator[tuple[Fraction, int, Layout]]:
        """Made as needed: a large `--gpus` has millions, and the search stops long before."""
        heap: list[tuple[Fraction, int, Layout]] = []

        def offer(design: int, layout: Layout) -> None:
            if self.gpus(point := Point(design, layout, 0)) <= self.most_gpus:
                heapq.heappush(heap, (self.cost(point), design, layout))

        for number, design in enumerate(self.designs):
            offer(number, design.sizes.smallest)
        while heap:
            yield heap[0]
            _, number, layout = heapq.heappop(heap)
            if layout.decode > 0:
                offer(number, layout._replace(decode=layout.decode + 1))
            if layout.decode <= 1:
                offer(number, layout._replace(prefill=layout.prefill + 1))


def _variants(base: Settings) -> Iterator[Settings]:
    """Each cache with each subset of the tiers, the fewest first."""
    tiers = list(zip(base.serving.tier, base.tiers, strict=True))
    subsets = [some for count in range(len(tiers) + 1) for some in combinations(tiers, count)]
    for subset, cache in product(subsets, base.caches):
        yield replace(
            base,
            replay=structs.replace(base.replay, cache=(cache.spec,)),
            serving=structs.replace(base.serving, tier=tuple(spec for spec, _ in subset)),
            caches=(cache,),
            tiers=tuple(tier for _, tier in subset),
        )
