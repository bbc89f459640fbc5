"""The GPUs of a run, and each layout of them as the simulator takes it."""

from kvreplay.cost.profile import Profile
from kvreplay.scenario.layouts import Layout
from kvreplay.scenario.pools import Deployments, check_kv_pool
from kvreplay.scenario.replica import ReplicaModel
from kvreplay.scenario.settings import Settings
from kvreplay.serving.spec import MEMORY_BOUND, ClusterSpec, ReplicaSpec, TierSpec


class Scenario:
    """Every command that simulates gets its `ClusterSpec` here."""

    def __init__(
        self,
        deployments: Deployments,
        settings: Settings,
        block_size: int,
        profile: Profile | None = None,
    ) -> None:
        self.deployments = deployments
        self.settings = settings
        self.replica_gpus = deployments.replica_gpus
        distinct = {id(deployment): deployment for deployment in deployments}
        models = {
            key: ReplicaModel(d, settings, block_size, profile) for key, d in distinct.items()
        }
        self.colocated, self.prefill, self.decode = (models[id(each)] for each in deployments)

    def pools(self, layout: Layout) -> list[tuple[str, ReplicaModel, int]]:
        """Each pool's role, kind of replica and count, in the order of the replicas' indices."""
        if layout.decode == 0:
            return [("colocated", self.colocated, layout.prefill)]
        return [("prefill", self.prefill, layout.prefill), ("decode", self.decode, layout.decode)]

    def tier_names(self, layout: Layout) -> list[str]:
        """Below HBM. With two TPs, a cache may spill into host memory in one pool only."""
        each = [list(replica.stores()) for _, replica, _ in self.pools(layout)]
        return max(each, key=len)[1:]

    def spec(self, layout: Layout) -> ClusterSpec:
        settings, serving = self.settings, self.settings.serving
        check_kv_pool(self.deployments.used_by(layout))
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
        )


def _padded(replicas: ReplicaSpec, tiers: int) -> ReplicaSpec:
    """Both pools must list the same tiers, so one with no host memory gets an empty one."""
    empty_host = (TierSpec(0, 0.0),) * (tiers - len(replicas.tiers))
    return replicas._replace(tiers=empty_host + replicas.tiers)
