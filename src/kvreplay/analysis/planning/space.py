"""Every deployment that a plan considers, from the cheapest up."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import combinations, groupby, product
from typing import Literal, NamedTuple

from msgspec import structs

from kvreplay.analysis.cluster import Cluster
from kvreplay.analysis.layouts import Layout
from kvreplay.analysis.planning.question import Question
from kvreplay.analysis.settings import Settings
from kvreplay.cost.catalogue import load_gpu, load_model
from kvreplay.cost.deployment import Deployment, deploy_on
from kvreplay.errors import DeploymentError
from kvreplay.serving.spec import ClusterSpec

_LARGEST_NODE = 8  # GPUs; a rack-scale link does not make a larger TP worth trying unasked
_SMALLEST = {"colocated": Layout(1), "pd": Layout(1, 1), "conditional": Layout(1, 1, True)}


class Design(NamedTuple):
    """All of a deployment but its replica counts and its router."""

    kind: str
    cluster: Cluster
    spec: ClusterSpec  # with one replica a pool

    @property
    def family(self) -> Literal["colocated", "pd"]:
        return "colocated" if self.kind == "colocated" else "pd"


class Point(NamedTuple):
    """A deployment. Its order is the order of preference, where all else is equal."""

    design: int
    layout: Layout
    router: int


class Replicas(NamedTuple):
    """The kinds of replica that a layout is made of."""

    kind: str
    prefill: Deployment
    decode: Deployment


def usable_replicas(question: Question) -> tuple[list[Replicas], list[str]]:
    """Those that can run the model within `--gpus`, and warnings. No trace is needed for this."""
    own, found, warnings = question.own, list[Replicas](), list[str]()
    for gpu in question.gpu_names:
        alike = _deployments(question, gpu, own.tp, warnings)
        pairs = [(each, each) for each in alike]
        if own.prefill_tp or own.decode_tp:
            pools = (own.prefill_tp, own.decode_tp)
            prefill, decode = (
                _deployments(question, gpu, tps, warnings) if tps else alike for tps in pools
            )
            pairs = list(product(prefill, decode))
        for kind in question.kinds:
            if kind == "colocated":
                found += [Replicas(kind, each, each) for each in alike]
            else:
                found += [Replicas(kind, p, d) for p, d in pairs if p.gpus + d.gpus <= own.gpus]
    warnings = list(dict.fromkeys(warnings))
    lacks_pd = question.kinds != ("colocated",) and all(each.kind == "colocated" for each in found)
    if lacks_pd and (found or not warnings):
        warnings.append(f"PD needs two replicas, which is more than --gpus {own.gpus}")
    if not found:
        raise DeploymentError("no deployment is possible: " + "; ".join(warnings))
    return found, [f"not searched: {warning}" for warning in warnings]


def _deployments(
    question: Question, gpu_name: str, tps: tuple[int, ...], warnings: list[str]
) -> list[Deployment]:
    most_gpus = question.own.gpus
    options = structs.replace(question.base.hardware, gpu=gpu_name)
    model, gpu = load_model(options.model), load_gpu(gpu_name)
    default = None if tps else deploy_on(model, gpu, options, most_gpus)
    if default is not None:
        top = max(default.tp, min(gpu.gpus_per_node, _LARGEST_NODE) // options.cp)
        tps = tuple(options.ep << power for power in range((top // options.ep).bit_length()))
    usable, faults = [], {}
    for tp in sorted(set(tps)):
        try:
            deployment = deploy_on(model, gpu, structs.replace(options, tp=tp))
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
    def __init__(self, question: Question, replicas: list[Replicas], block_size: int) -> None:
        self.question = question
        self.most_gpus = question.own.gpus
        self.designs: list[Design] = []
        clusters: dict[tuple[object, ...], Cluster] = {}  # so that kinds share their cost tables
        for kind, prefill, decode in replicas:
            for number, settings in enumerate(_variants(question.base, prefill, decode)):
                key = (prefill.options, decode.tp, number)
                if key not in clusters:
                    clusters[key] = Cluster(prefill, settings, block_size)
                self.designs.append(
                    Design(kind, clusters[key], clusters[key].spec(_SMALLEST[kind]))
                )

    def __len__(self) -> int:
        count = 0
        for design in self.designs:
            each = design.cluster.replica_gpus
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
            each = design.cluster.replica_gpus
            layout = Layout(self.most_gpus // each.prefill)
            if design.spec.decode:
                room = min(self.most_gpus // 2, self.most_gpus - each.decode)
                prefill = max(1, room // each.prefill)
                decode = (self.most_gpus - prefill * each.prefill) // each.decode
                layout = Layout(prefill, decode, design.kind == "conditional")
            points.append(Point(number, layout, 0))
        return points

    def gpus(self, design: int, layout: Layout) -> int:
        return self.designs[design].cluster.replica_gpus.used_by(layout)

    def cost(self, design: int, layout: Layout) -> Fraction:
        """An hour's price; without prices, the GPUs."""
        prices, settings = self.question.prices, self.designs[design].cluster.settings
        cost = self.gpus(design, layout) * prices.get(settings.hardware.gpu, Fraction(1))
        for tier in settings.tiers:
            cost += prices.get(tier.name, 0) * (
                1 if tier.shared else layout.prefill + layout.decode
            )
        return cost

    def settings(self, point: Point) -> Settings:
        """Those with which `run` simulates this deployment."""
        settings = self.designs[point.design].cluster.settings
        router, layouts = self.question.routers[point.router], (point.layout.name,)
        gpus = self.gpus(point.design, point.layout)
        serving = structs.replace(settings.serving, gpus=gpus, layout=layouts, router=str(router))
        return replace(settings, serving=serving, layouts=layouts, router=router)

    def _routers(self, prefill_replicas: int) -> range:
        """With one replica to pick, every router is the same."""
        return range(len(self.question.routers) if prefill_replicas > 1 else 1)

    def _by_cost(self) -> Iterator[tuple[Fraction, int, Layout]]:
        """Made as needed: a large `--gpus` has millions, and the search stops long before."""
        heap: list[tuple[Fraction, int, Layout]] = []

        def offer(design: int, layout: Layout) -> None:
            if self.gpus(design, layout) <= self.most_gpus:
                heapq.heappush(heap, (self.cost(design, layout), design, layout))

        for number, design in enumerate(self.designs):
            offer(number, _SMALLEST[design.kind])
        while heap:
            yield heap[0]
            _, number, layout = heapq.heappop(heap)
            if layout.decode > 0:
                offer(number, layout._replace(decode=layout.decode + 1))
            if layout.decode <= 1:
                offer(number, layout._replace(prefill=layout.prefill + 1))


def _variants(base: Settings, prefill: Deployment, decode: Deployment) -> Iterator[Settings]:
    """Each cache with each subset of the tiers, the fewest first."""
    tiers = list(zip(base.serving.tier, base.tiers, strict=True))
    subsets = [some for count in range(len(tiers) + 1) for some in combinations(tiers, count)]
    decode_tp = None if decode.tp == prefill.tp else decode.tp
    for subset, cache in product(subsets, base.caches):
        specs = tuple(spec for spec, _ in subset)
        yield replace(
            base,
            hardware=prefill.options,
            replay=structs.replace(base.replay, cache=(cache.spec,)),
            serving=structs.replace(base.serving, tier=specs, decode_tp=decode_tp),
            caches=(cache,),
            tiers=tuple(tier for _, tier in subset),
        )
