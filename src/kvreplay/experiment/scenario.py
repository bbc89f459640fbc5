"""An experiment at a trace's block size: its cost models, and each layout for the simulator."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from operator import or_

from kvreplay.config.options import PD_ROLES
from kvreplay.cost.accuracy import Margin
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.cost import Cost
from kvreplay.errors import UsageError
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.prices import HourlyCost
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.serving.spec import MEMORY_BOUND, ClusterSpec, TierSpec
from kvreplay.words.formatting import format_bytes


class Scenario:
    """Every command that simulates gets its `ClusterSpec` here."""

    def __init__(
        self, experiment: Experiment, block_size: int, costs: dict[object, Cost] | None = None
    ) -> None:
        """Scenarios that are given the same `costs` share their tables."""
        self.experiment = experiment
        costs, pools = {} if costs is None else costs, experiment.pools
        models = {id(p.deployment): ReplicaModel(p, experiment, block_size, costs) for p in pools}
        self._models = {pool.name: models[id(pool.deployment)] for pool in pools}
        self.first = self._models[pools[0].name]  # as the cluster's options say

    def replicas(self, *layouts: Layout) -> dict[str, ReplicaModel]:
        """The kinds of replica that these layouts have, by role."""
        return {pool.name: self._models[pool.name] for pool in self.experiment.pools_of(*layouts)}

    def pools(self, layout: Layout) -> list[tuple[str, ReplicaModel, int]]:
        """Each pool's role, kind of replica and count, in the order of the replicas' indices."""
        replicas = self.replicas(layout)
        return list(zip(replicas, replicas.values(), layout.counts, strict=True))

    def phases(self, *layouts: Layout) -> tuple[ReplicaModel, ReplicaModel]:
        """The replicas that prefill and that decode: the colocated one, if any layout has it."""
        replicas = self.replicas(*layouts)
        if "colocated" in replicas or not replicas:
            return self.first, self.first
        return replicas["prefill"], replicas["decode"]

    def margin(self, layouts: Sequence[Layout], reuse: bool) -> Margin:
        """The cost model's error on like traffic, in the pool where it is largest."""
        replicas = self.replicas(*layouts).items()
        margins = (each.cost.accuracy.margin(reuse, role in PD_ROLES) for role, each in replicas)
        return reduce(or_, margins)

    def accuracy_statement(self, layouts: Sequence[Layout], reuse: bool) -> str:
        if self.experiment.cost_plugin:
            return "The error of this cost model has not been measured."
        is_split = [layout.decode > 0 for layout in layouts]
        gpus: dict[str, dict[str, None]] = {}
        for replica in self.replicas(*layouts).values():
            text = replica.cost.accuracy.statement_for(reuse, not all(is_split), any(is_split))
            gpus.setdefault(text, {})[replica.deployment.gpu.name] = None
        if len(gpus) == 1:
            return next(iter(gpus))
        return " ".join(f"On {' and '.join(names)}: {text}" for text, names in gpus.items())

    def hourly_cost(self, layout: Layout) -> HourlyCost:
        """What the layout's replicas and tiers cost an hour. Without prices, the unit is a GPU."""
        prices, replicas, shared = self.experiment.prices, [], Fraction(0)
        for replica in self.replicas(layout).values():
            cost, shared = prices.of_replica(replica.deployment), Fraction(0)
            for tier in self.experiment.tiers:
                size_bytes = tier.size.amount
                if tier.size.unit != "bytes":
                    block_bytes = replica.block_bytes * replica.copies_in(tier.name, tier.shared)
                    size_bytes = round(replica.stores()[tier.name].capacity_blocks * block_bytes)
                own = prices.of_tier(tier.name, size_bytes)
                cost, shared = (cost, shared + own) if tier.shared else (cost + own, shared)
            replicas.append(cost)
        return HourlyCost(tuple(replicas), shared)

    def ram_fault(self, layout: Layout, unless_stated: int | None = None) -> str:
        """Why a node lacks RAM for its host caches, or "". `unless_stated` is the default RAM."""
        replicas, nodes = list(self.replicas(layout).values()), self.experiment.nodes(layout)
        taken: defaultdict[tuple[int, Gpu], float] = defaultdict(float)
        for spot in nodes.spots(layout) if any(each.host_bytes for each in replicas) else ():
            own = replicas[spot.pool]
            taken[spot.node, own.deployment.gpu] += own.host_bytes / own.deployment.nodes
        for (_, gpu), need in taken.items():
            if (ram := gpu.node_memory_bytes or unless_stated) and need > ram:
                has = "it has" if gpu.node_memory_bytes else "one is taken to have at most"
                return (
                    f"host caches take {format_bytes(need)} on a node of {gpu.name}, and {has} "
                    f"{format_bytes(ram)} of RAM (node_memory_bytes, in a GPU file)"
                )
        return ""

    def tier_names(self, layout: Layout) -> list[str]:
        """The tiers below HBM. With unlike pools, only one pool may spill into host memory."""
        return max((list(each.stores()) for each in self.replicas(layout).values()), key=len)[1:]

    def spec(self, layout: Layout) -> ClusterSpec:
        experiment, tiers, pools = self.experiment, len(self.tier_names(layout)), []
        # Conditional PD is for hits on decode replicas, so there they have a cache in any engine.
        caches_in_decode = experiment.engine.cache.on_decode_servers or layout.conditional
        for role, kind, count in self.pools(layout):
            pool = kind.spec(count)
            # Every pool must list the same tiers, so one with no host memory gets an empty one.
            padded = (TierSpec(0, 0.0, name="host"),) * (tiers - len(pool.tiers)) + pool.tiers
            pools.append(
                pool._replace(tiers=padded, caches_prefixes=role != "decode" or caches_in_decode)
            )
        deployments = [pool.deployment for pool in experiment.pools_of(layout)]
        is_vllms = experiment.engine.scheduler == "vllm" and experiment.steering is None
        if not is_vllms and any(each.sharding.pp > 1 for each in deployments):
            raise UsageError("--pp is simulated only with vLLM's own scheduler")
        return ClusterSpec(
            pools=tuple(pools),
            policy=experiment.caches[0].policy,
            router=experiment.router,
            queue=experiment.queue,
            scheduler=experiment.engine.scheduler,
            cost=experiment.cost_plugin,
            ttl_s=experiment.ttl_s,
            local_prefill=layout.conditional * (experiment.conditional_tokens or MEMORY_BOUND),
            overlap_layers=deployments[0].model.layers if experiment.overlaps_transfer else 1,
            seed=experiment.load.seed,
            router_delay_s=experiment.router_delay_s,
            steering=experiment.steering,
            failures=experiment.failures,
            autoscale=experiment.autoscale,
            pools_share_gpus=len({(d.gpu, d.gpus) for d in deployments}) == 1,
        )
