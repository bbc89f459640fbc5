"""The GPUs of a run, and each layout of them as the simulator wants it described."""

from kvreplay.analysis.engine import Engine
from kvreplay.analysis.layouts import Layout, ReplicaGpus
from kvreplay.analysis.settings import Settings
from kvreplay.cost.deployment import Deployment
from kvreplay.serving.spec import MEMORY_BOUND, ClusterSpec, ReplicaSpec, TierSpec


class Cluster:
    def __init__(self, deployment: Deployment, settings: Settings, block_size: int) -> None:
        self.settings = settings
        self.colocated = Engine(deployment, settings, block_size)
        self.prefill = self.colocated.with_tp(settings.serving.prefill_tp)
        self.decode = self.colocated.with_tp(settings.serving.decode_tp)
        engines = (self.colocated, self.prefill, self.decode)
        self.replica_gpus = ReplicaGpus(*(engine.deployment.gpus for engine in engines))

    def pools(self, layout: Layout) -> list[tuple[str, Engine, int]]:
        """Each pool's role, kind of replica and count, in the order of the replicas' indices."""
        if layout.decode == 0:
            return [("colocated", self.colocated, layout.prefill)]
        return [("prefill", self.prefill, layout.prefill), ("decode", self.decode, layout.decode)]

    def tier_names(self, layout: Layout) -> list[str]:
        """Below HBM. With two TPs, a cache may spill into host memory in one pool only."""
        each = [[store.name for store in engine.stores()] for _, engine, _ in self.pools(layout)]
        return max(each, key=len)[1:]

    def spec(self, layout: Layout) -> ClusterSpec:
        settings, serving = self.settings, self.settings.serving
        tiers = len(self.tier_names(layout))
        prefill, *decode = (_padded(e.replicas(count), tiers) for _, e, count in self.pools(layout))
        layers = self.colocated.deployment.model.layers
        return ClusterSpec(
            prefill=prefill,
            decode=decode[0] if decode else None,
            policy=settings.caches[0].policy,
            router=settings.router,
            queue=settings.queue,
            scheduler=settings.scheduler,
            cost=settings.cost,
            ttl_s=settings.replay.ttl_s,
            local_prefill=(serving.conditional_tokens or MEMORY_BOUND) if layout.conditional else 0,
            overlap_layers=layers if serving.overlap_transfer else 1,
            seed=settings.trace.seed,
        )


def _padded(replicas: ReplicaSpec, tiers: int) -> ReplicaSpec:
    empty_host = (TierSpec(0, 0.0),) * (tiers - len(replicas.tiers))
    return replicas._replace(tiers=empty_host + replicas.tiers)
