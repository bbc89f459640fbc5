"""The GPUs of a run, and each layout of them as the simulator takes it."""

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from operator import or_
from typing import Any

from kvreplay.cost.accuracy import Margin
from kvreplay.cost.catalogue.lookup import gpu_names
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import PER_RANK_LIMITS
from kvreplay.cost.profile import Profile
from kvreplay.errors import UsageError
from kvreplay.experiment.layouts import Layout, expand
from kvreplay.experiment.options import PD_ROLES, ServingOptions
from kvreplay.experiment.pools import Deployments, check_kv_pool, check_room, deploy_pools
from kvreplay.experiment.prices import HourlyCost
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.settings import Settings
from kvreplay.serving.spec import MEMORY_BOUND, ClusterSpec, ReplicaSpec, TierSpec


def deploy_layouts(settings: Settings) -> tuple[Deployments, list[Layout], list[str]]:
    """With warnings. It needs no trace, so what cannot be deployed fails before a long read."""
    gpus = settings.serving.gpus
    deployment = deploy(settings.hardware, gpus)
    deployments = deploy_pools(deployment, settings.prefill, settings.decode, gpus)
    if settings.layouts == ("none",):
        return deployments, [], []
    if not settings.pools.sets_more_than_tp:  # it is replayed on, whatever the layouts
        deployment.pool_blocks(1)
    layouts, warnings = expand(settings.layouts, gpus, deployments.replica_gpus)
    check_room(deployments, layouts)
    for layout in layouts:
        _check_failures(settings.serving, layout)
    check_kv_pool(deployments.used_by(*layouts).items(), settings.by_role)
    prices, tiers = settings.serving.prices, [tier.name for tier in settings.tiers]
    used = deployments.used_by(*layouts).values()
    priced = [prices.name_of_gpu(each.options.gpu, each.gpu.name) for each in used if prices]
    for name in sorted(prices.by_name.keys() - {*priced, *tiers, *gpu_names()}):
        warnings.append(f"--price {name} is for no GPU or tier of this run")
    return deployments, layouts, [*warnings, *prices.warnings(tiers)]


def _check_failures(serving: ServingOptions, layout: Layout) -> None:
    scaling, counts = serving.scaling, filter(None, (layout.prefill, layout.decode))
    replicas = sum(max(count, scaling.most(count) if scaling else 0) for count in counts)
    for spec, failure in zip(serving.fail, serving.failures, strict=True):
        if failure.replica >= replicas:
            raise UsageError(f"--fail {spec}: {layout.name} has replicas 0 to {replicas - 1}")


class Scenario:
    """Every command that simulates gets its `ClusterSpec` here."""

    def __init__(
        self,
        deployments: Deployments,
        settings: Settings,
        block_size: int,
        profile: Profile | None = None,
        costs: dict[object, Cost] | None = None,
    ) -> None:
        """`profile` takes the place of `--cost` on the replicas that have the cluster's GPU.

        Scenarios that are given the same `costs` share their tables.
        """
        self.deployments = deployments
        self.settings = settings
        self.replica_gpus = deployments.replica_gpus
        gpu = deployments.colocated.gpu
        distinct = {id(deployment): deployment for deployment in deployments}
        models = {
            key: ReplicaModel(d, settings, block_size, profile if d.gpu == gpu else None, costs)
            for key, d in distinct.items()
        }
        self.colocated, self.prefill, self.decode = (models[id(each)] for each in deployments)

    def pools(self, layout: Layout) -> list[tuple[str, ReplicaModel, int]]:
        """Each pool's role, kind of replica and count, in the order of the replicas' indices."""
        if layout.decode == 0:
            return [("colocated", self.colocated, layout.prefill)]
        return [("prefill", self.prefill, layout.prefill), ("decode", self.decode, layout.decode)]

    def replicas(self, layouts: Sequence[Layout]) -> dict[str, ReplicaModel]:
        """The kinds that these layouts have, by role."""
        return {role: getattr(self, role) for role in self.deployments.used_by(*layouts)}

    def replayed_on(self, layouts: Sequence[Layout]) -> tuple[ReplicaModel, ReplicaModel]:
        """The replicas that prefill and decode each request alone, outside any simulation.

        The cluster's options describe both, unless no layout has such a replica and the pools have
        more of their own than a TP: --gpu, say, may then be a GPU that nothing runs on.
        """
        is_only_pd = bool(layouts) and all(layout.decode for layout in layouts)
        if is_only_pd and self.settings.pools.sets_more_than_tp:
            return self.prefill, self.decode
        return self.colocated, self.colocated

    def margin(self, layouts: Sequence[Layout], reuse: bool) -> Margin:
        """The cost model's error on like traffic, in the pool where it is largest."""
        replicas = self.replicas(layouts).items()
        return reduce(
            or_, (r.cost.accuracy.margin(reuse, role in PD_ROLES) for role, r in replicas)
        )

    def accuracy_statement(self, layouts: Sequence[Layout], reuse: bool) -> str:
        if self.settings.cost:
            return "The error of this cost model has not been measured."
        is_split = [layout.decode > 0 for layout in layouts]
        gpus: dict[str, dict[str, None]] = {}
        for replica in self.replicas(layouts).values():
            text = replica.cost.accuracy.statement_for(reuse, not all(is_split), any(is_split))
            gpus.setdefault(text, {})[replica.deployment.gpu.name] = None
        if len(gpus) == 1:
            return next(iter(gpus))
        return " ".join(f"On {' and '.join(names)}: {text}" for text, names in gpus.items())

    def repeatable(self, resolved: dict[str, Any]) -> dict[str, Any]:
        """The colocated replica's `resolved` settings, changed so that they give the same pools."""
        base, resolved = self.deployments.colocated, dict(resolved)
        # The engine's defaults for these vary with the replica, and the first follows the others.
        defaults = ("gpu_memory_utilization", *PER_RANK_LIMITS.values())
        defaults_differ = False
        for role, own in self.settings.by_role.items():
            pool = getattr(self.deployments, role)
            if pool.tp != base.tp:
                resolved[f"{role}_tp"] = pool.tp
            values = pool.settings()
            inherited = [name for name in defaults if not getattr(own, name, None)]
            defaults_differ |= any(values[name] != base.settings()[name] for name in inherited)
        if defaults_differ:
            given = self.settings.hardware.to_dict()
            resolved |= {
                name: given[name] for name in (*defaults, *PER_RANK_LIMITS) if name in given
            }
        return resolved

    def hourly_cost(self, layout: Layout) -> HourlyCost:
        """Without prices, in GPUs."""
        prices, replicas, shared = self.settings.serving.prices, [], Fraction(0)
        for _, replica, _ in self.pools(layout):
            deployment, shared = replica.deployment, Fraction(0)
            cost = deployment.gpus * prices.of_gpu(deployment.options.gpu, deployment.gpu.name)
            for tier in self.settings.tiers:
                size_bytes = tier.size.amount
                if tier.size.unit != "bytes":
                    size_bytes = round(replica.stores()[tier.name][0] * replica.block_bytes)
                own = prices.of_tier(tier.name, size_bytes)
                cost, shared = (cost, shared + own) if tier.shared else (cost + own, shared)
            replicas.append(cost)
        return HourlyCost(tuple(replicas), shared)

    def tier_names(self, layout: Layout) -> list[str]:
        """Below HBM. With unlike pools, a cache may spill into host memory in one pool only."""
        each = [list(replica.stores()) for _, replica, _ in self.pools(layout)]
        return max(each, key=len)[1:]

    def spec(self, layout: Layout) -> ClusterSpec:
        settings, serving = self.settings, self.settings.serving
        deployments = self.deployments.used_by(layout)
        check_kv_pool(deployments.items(), settings.by_role)
        _check_failures(serving, layout)
        tiers = len(self.tier_names(layout))
        prefill, *decode = (
            _padded(kind.spec(count), tiers) for _, kind, count in self.pools(layout)
        )
        # Conditional PD is for hits on decode replicas, so there they have a cache in any engine.
        if decode and not (settings.engine.cache.on_decode_servers or layout.conditional):
            decode = [decode[0]._replace(caches_prefixes=False)]
        layers = self.colocated.deployment.model.layers
        return ClusterSpec(
            prefill=prefill,
            decode=decode[0] if decode else None,
            policy=settings.caches[0].policy,
            router=settings.router,
            queue=settings.queue,
            scheduler=settings.engine.scheduler,
            cost=settings.cost,
            ttl_s=settings.replay.ttl_s,
            local_prefill=(serving.conditional_tokens or MEMORY_BOUND) if layout.conditional else 0,
            overlap_layers=layers if serving.overlap_transfer else 1,
            seed=settings.trace.seed,
            router_delay_s=serving.router_delay_s,
            failures=serving.failures,
            autoscale=serving.scaling,
            pools_share_gpus=len({(d.gpu, d.gpus) for d in deployments.values()}) == 1,
        )


def _padded(replicas: ReplicaSpec, tiers: int) -> ReplicaSpec:
    """Both pools must list the same tiers, so one with no host memory gets an empty one."""
    empty_host = (TierSpec(0, 0.0),) * (tiers - len(replicas.tiers))
    return replicas._replace(tiers=empty_host + replicas.tiers)
