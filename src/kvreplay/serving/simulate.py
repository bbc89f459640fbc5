"""Builds a cluster from its description and runs a workload through it."""

from collections.abc import Callable
from itertools import count

from kvreplay.cache.build import build_cache
from kvreplay.cache.checkpoints import SavedDepths
from kvreplay.cache.extent import Directory
from kvreplay.cache.policies.table import make_policy
from kvreplay.cache.tier import Tier
from kvreplay.plugins import Plugin
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.blocks import spec_in_engine_blocks, workload_in_engine_blocks
from kvreplay.serving.clock import LAST_TICK, TICKS_PER_S, Link
from kvreplay.serving.cluster import DECODE_POOL, PREFILL_POOL, Cluster
from kvreplay.serving.pool import ReplicaPool
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.footprint import Footprint
from kvreplay.serving.replica.hybrid_manager import HybridKVCacheManager
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.queues import LongestPrefix, PluginQueue, Queue, ShortestJob
from kvreplay.serving.replica.replica import Rank, Replica
from kvreplay.serving.replica.scheduler import Scheduler
from kvreplay.serving.replica.sglang_scheduler import SglangScheduler
from kvreplay.serving.replica.tiers import TierLink, TierStack
from kvreplay.serving.replica.timer import PluginStepTimer, StepTimer
from kvreplay.serving.routing.table import decode_router, prefill_router
from kvreplay.serving.routing.view import RouterView
from kvreplay.serving.spec import ClusterSpec, Outcome, ReplicaSpec, Watch, Workload

SCHEDULERS: dict[str, type[Scheduler]] = {"vllm": Scheduler, "sglang": SglangScheduler}
QUEUES: dict[str, Callable[[KVCacheManager], Queue]] = {
    "fcfs": lambda _: Queue(),
    "longest-prefix": LongestPrefix,
    "shortest-job": lambda _: ShortestJob(),
}


def simulate(
    workload: Workload,
    spec: ClusterSpec,
    watch: Watch,
    progress: Progress = ignore_progress,
    stage: str = "Simulating",
) -> Outcome:
    cluster = build_cluster(workload, spec, watch)
    cluster.run(progress, stage)
    return cluster.recorder.outcome()


def build_cluster(workload: Workload, spec: ClusterSpec, watch: Watch) -> Cluster:
    spec, workload = (
        spec_in_engine_blocks(spec, workload.block_size),
        workload_in_engine_blocks(workload, spec),
    )
    builder = _Builder(workload, spec, watch)
    pools = [builder.pool(PREFILL_POOL, spec.prefill, decodes=spec.decode is None)]
    routers = [prefill_router(spec, workload, RouterView(pools[0]))]
    if spec.decode is not None:
        pools.append(builder.pool(DECODE_POOL, spec.decode, decodes=True))
        routers.append(decode_router(spec, RouterView(pools[1])))
    return Cluster(workload, spec, pools, routers, builder.recorder)


class _Builder:
    """Holds what the replicas of a cluster share."""

    def __init__(self, workload: Workload, spec: ClusterSpec, watch: Watch) -> None:
        self.spec = spec
        self.ranks = sum(pool.replicas * pool.ranks for pool in (spec.prefill, spec.decode) if pool)
        self.block_size = workload.block_size
        self.directory = Directory(workload.prompts.parent, workload.prompts.start, self.ranks)
        self.ever_saved = SavedDepths(self.directory)
        self.recorder = Recorder(workload, spec, watch)
        self.shared_tiers = [Tier(tier.capacity_blocks) for tier in spec.prefill.tiers]
        self.replica_indices, self.rank_indices = count(), count()

    def pool(self, number: int, kind: ReplicaSpec, decodes: bool) -> ReplicaPool:
        if self.spec.cost is None:
            timer = StepTimer(kind.table, kind.max_batch_tokens)
        else:
            timer = PluginStepTimer(kind, self.spec.cost.fresh())
        footprint = Footprint(kind, self.block_size, decodes)
        ranks: list[Rank] = []
        for _ in range(kind.replicas):
            schedulers = [self._scheduler(kind, footprint, timer) for _ in range(kind.ranks)]
            replica = Replica(next(self.replica_indices), schedulers)
            for scheduler in schedulers:
                link = Link(kind.transfer_token_s)
                ranks.append(Rank(number, len(ranks), replica, scheduler, link))
        return ReplicaPool(ranks, self.ranks)

    def _scheduler(self, kind: ReplicaSpec, footprint: Footprint, timer: StepTimer) -> Scheduler:
        spec = self.spec
        blocks, checkpoints = build_cache(
            self.directory,
            next(self.rank_indices),
            lambda cached_blocks: make_policy(spec.policy, cached_blocks, TICKS_PER_S),
            kind.capacity_blocks,
            kind.idle_limit_blocks,
            min(round(spec.ttl_s * TICKS_PER_S), LAST_TICK),
            kind.hybrid,
        )
        levels = [
            TierLink(n, self.shared_tiers[n] if tier.shared else Tier(tier.capacity_blocks), tier)
            for n, tier in enumerate(kind.tiers)
        ]
        parts = footprint, TierStack(blocks, levels), spec.overlap_layers, timer, self.recorder
        if checkpoints is None:
            kv_cache = KVCacheManager(*parts)
        else:
            kv_cache = HybridKVCacheManager(*parts, checkpoints, self.ever_saved)
        queue = spec.queue
        waiting = (
            PluginQueue(queue.fresh()) if isinstance(queue, Plugin) else QUEUES[queue](kv_cache)
        )
        return SCHEDULERS[spec.scheduler](kind, kv_cache, waiting)
