"""Every deployment that a plan considers, from the cheapest up."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import combinations, groupby, product
from typing import Literal, NamedTuple

from msgspec import structs

from kvreplay.analysis.plan.settings import PlanSettings
from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.cost.deployment import Deployment, deploy_on
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import DeploymentError
from kvreplay.scenario.layouts import Layout
from kvreplay.scenario.options import PoolOptions
from kvreplay.scenario.pools import PoolSettings, check_kv_pool, deploy_pools
from kvreplay.scenario.scenario import Scenario
from kvreplay.scenario.settings import Settings
from kvreplay.serving.spec import ClusterSpec

_LARGEST_NODE = 8  # GPUs; a rack-scale link does not make a larger TP worth trying unasked
_SMALLEST = {"colocated": Layout(1), "pd": Layout(1, 1), "conditional": Layout(1, 1, True)}


class Design(NamedTuple):
    """All of a deployment but its replica counts and its router."""

    kind: str
    scenario: Scenario
    spec: ClusterSpec  # with one replica a pool

    @property
    def smallest(self) -> Layout:
        return _SMALLEST[self.kind]

    @property
    def family(self) -> Literal["colocated", "pd"]:
        return "colocated" if self.kind == "colocated" else "pd"


class Point(NamedTuple):
    """A deployment. Its order is the order of preference, where all else is equal."""

    design: int
    layout: Layout
    router: int


class ReplicaKinds(NamedTuple):
    """The kinds of replica that a layout is made of."""

    kind: str
    base: Deployment  # what `run` would be given, beside a --prefill-tp or a --decode-tp
    prefill: Deployment
    decode: Deployment


def usable_replicas(asked: PlanSettings) -> tuple[list[ReplicaKinds], list[str]]:
    """Those that can run the model within `--gpus`, and warnings. No trace is needed for this."""
    own, found, warnings = asked.own, list[ReplicaKinds](), list[str]()
    for gpu in asked.gpu_names:
        options = structs.replace(asked.base.hardware, gpu=gpu)
        alike = _deployments(options, own.tp, own.gpus, warnings)
        pairs = [(each, each) for each in alike]
        if own.prefill_tp or own.decode_tp:
            prefill, decode = (
                _deployments(options, tps, own.gpus, warnings, is_pool=True) if tps else alike
                for tps in (own.prefill_tp, own.decode_tp)
            )
            pairs = list(product(prefill, decode))
        for kind in asked.kinds:
            if kind == "colocated":
                found += [ReplicaKinds(kind, each, each, each) for each in alike]
            else:
                fitting = [(p, d) for p, d in pairs if p.gpus + d.gpus <= own.gpus]
                found += [ReplicaKinds(kind, _base(options, p), p, d) for p, d in fitting]
    replicas = [(kinds.kind, each) for kinds in found for each in (kinds.prefill, kinds.decode)]
    gpus = dict.fromkeys(each.gpu for _, each in replicas)
    for one in gpus:
        of_gpu = [(kind, each) for kind, each in replicas if each.gpu == one]
        check_kv_pool(of_gpu, {}, remedy="give that --tp to every replica")
    if len(gpus) > 1 and asked.base.hardware.kv_pool:
        warnings.append("--kv-pool is used for every --gpu, whatever memory each has")
    warnings = list(dict.fromkeys(warnings))
    lacks_pd = asked.kinds != ("colocated",) and all(each.kind == "colocated" for each in found)
    if lacks_pd and (found or not warnings):
        warnings.append(f"PD needs two replicas, which is more than --gpus {own.gpus}")
    if not found:
        raise DeploymentError("no deployment is possible: " + "; ".join(warnings))
    return found, [f"not searched: {warning}" for warning in warnings]


def _base(options: HardwareOptions, prefill: Deployment) -> Deployment:
    """The replica whose TP and EP become `run`'s --tp and --ep.

    That is the prefill replica, unless its TP is too small for --ep. Then it is one at the default
    TP, so that the decode pool still gets the whole --ep.
    """
    if prefill.sharding.ep == options.ep:
        return prefill
    default = deploy_on(prefill.model, prefill.gpu, options)
    return deploy_on(prefill.model, prefill.gpu, structs.replace(options, tp=default.tp))


def _deployments(
    options: HardwareOptions,
    tps: tuple[int, ...],
    most_gpus: int,
    warnings: list[str],
    is_pool: bool = False,
) -> list[Deployment]:
    """At each of these TPs that works, or at the usual ones. `is_pool`: they are a PD pool's."""
    model, gpu = load_model(options.model), load_gpu(options.gpu)
    default = None if tps else deploy_on(model, gpu, options, most_gpus)
    if default is not None:
        top = max(default.tp, min(gpu.gpus_per_node, _LARGEST_NODE) // options.cp)
        tps = tuple(options.ep << power for power in range((top // options.ep).bit_length()))
    usable, faults = [], {}
    for tp in sorted(set(tps)):
        try:
            own = PoolSettings(tp=tp, ep=None if is_pool else options.ep)
            deployment = deploy_on(model, gpu, own.over(options))
            deployment.pool_blocks(1)
            if deployment.gpus > most_gpus:
                raise DeploymentError(
                    f"a replica on {gpu.name} at TP {tp} is {deployment.gpus} GPUs, and --gpus is "
                    f"{most_gpus}"
                )
            usable.append(deployment)
        except DeploymentError as error:
            faults[tp] = str(error)
    if default is None:
        warnings += faults.values()
    elif not usable:
        warnings.append(faults[default.tp])
    return usable


class Space:
    def __init__(self, asked: PlanSettings, replicas: list[ReplicaKinds], block_size: int) -> None:
        self.asked = asked
        self.most_gpus = asked.own.gpus
        self.designs: list[Design] = []
        scenarios: dict[tuple[object, ...], Scenario] = {}  # so that kinds share their cost tables
        for kinds in replicas:
            for number, settings in enumerate(_variants(asked.base, kinds)):
                key = (kinds.base.options, kinds.prefill.tp, kinds.decode.tp, number)
                if key not in scenarios:
                    deployments = deploy_pools(kinds.base, settings.prefill, settings.decode)
                    scenarios[key] = Scenario(deployments, settings, block_size)
                spec = scenarios[key].spec(_SMALLEST[kinds.kind])
                self.designs.append(Design(kinds.kind, scenarios[key], spec))

    def __len__(self) -> int:
        count = 0
        for design in self.designs:
            each = design.scenario.replica_gpus
            for prefill in range(1, self.most_gpus // each.prefill + 1):
                decodes = (self.most_gpus - prefill * each.prefill) // each.decode
                count += len(self._routers(prefill)) * (decodes if design.spec.decode else 1)
        return count

    def levels(self) -> Iterator[tuple[Fraction, list[Point]]]:
        """Each cost in turn, with the deployments that have it."""
        for cost, alike in groupby(self._by_cost(), key=lambda entry: entry[0]):
            yield (
                cost,
                [
                    Point(design, layout, router)
                    for _, design, layout in alike
                    for router in self._routers(layout.prefill)
                ],
            )

    def largest(self) -> list[Point]:
        """Of each design, as many replicas as there is room for; under PD, half the GPUs a pool."""
        points = []
        for number, design in enumerate(self.designs):
            each = design.scenario.replica_gpus
            layout = Layout(self.most_gpus // each.prefill)
            if design.spec.decode:
                room = min(self.most_gpus // 2, self.most_gpus - each.decode)
                prefill = max(1, room // each.prefill)
                decode = (self.most_gpus - prefill * each.prefill) // each.decode
                layout = Layout(prefill, decode, design.kind == "conditional")
            points.append(Point(number, layout, 0))
        return points

    def gpus(self, design: int, layout: Layout) -> int:
        return self.designs[design].scenario.replica_gpus.used_by(layout)

    def cost(self, design: int, layout: Layout) -> Fraction:
        """An hour's price; without prices, the GPUs."""
        prices, settings = self.asked.prices, self.designs[design].scenario.settings
        cost = self.gpus(design, layout) * prices.get(settings.hardware.gpu, Fraction(1))
        for tier in settings.tiers:
            cost += prices.get(tier.name, 0) * (
                1 if tier.shared else layout.prefill + layout.decode
            )
        return cost

    def settings(self, point: Point) -> Settings:
        """Those with which `run` simulates this deployment."""
        settings = self.designs[point.design].scenario.settings
        router, layouts = self.asked.routers[point.router], (point.layout.name,)
        gpus = self.gpus(point.design, point.layout)
        serving = structs.replace(settings.serving, gpus=gpus, layout=layouts, router=str(router))
        return replace(settings, serving=serving, layouts=layouts, router=router)

    def _routers(self, prefill_replicas: int) -> range:
        """With one replica to pick, every router is the same."""
        return range(len(self.asked.routers) if prefill_replicas > 1 else 1)

    def _by_cost(self) -> Iterator[tuple[Fraction, int, Layout]]:
        """Made as needed: a large `--gpus` has millions, and the search stops long before."""
        heap: list[tuple[Fraction, int, Layout]] = []

        def offer(design: int, layout: Layout) -> None:
            if self.gpus(design, layout) <= self.most_gpus:
                heapq.heappush(heap, (self.cost(design, layout), design, layout))

        for number, design in enumerate(self.designs):
            offer(number, design.smallest)
        while heap:
            yield heap[0]
            _, number, layout = heapq.heappop(heap)
            if layout.decode > 0:
                offer(number, layout._replace(decode=layout.decode + 1))
            if layout.decode <= 1:
                offer(number, layout._replace(prefill=layout.prefill + 1))


def _variants(base: Settings, kinds: ReplicaKinds) -> Iterator[Settings]:
    """Each cache with each subset of the tiers, the fewest first."""
    tiers = list(zip(base.serving.tier, base.tiers, strict=True))
    subsets = [some for count in range(len(tiers) + 1) for some in combinations(tiers, count)]
    prefill_tp, decode_tp = (
        None if pool.tp == kinds.base.tp else pool.tp for pool in (kinds.prefill, kinds.decode)
    )
    for subset, cache in product(subsets, base.caches):
        specs = tuple(spec for spec, _ in subset)
        yield replace(
            base,
            hardware=kinds.base.options,
            replay=structs.replace(base.replay, cache=(cache.spec,)),
            serving=structs.replace(base.serving, tier=specs),
            pools=PoolOptions(prefill_tp=prefill_tp, decode_tp=decode_tp),
            caches=(cache,),
            tiers=tuple(tier for _, tier in subset),
        )
