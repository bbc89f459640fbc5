"""Builds a cluster from its description and runs a workload through it."""

from collections.abc import Callable

from kvreplay.cache.extent import Directory
from kvreplay.cache.policies.table import make_policy
from kvreplay.cache.pool import Pool
from kvreplay.cache.tier import Tier
from kvreplay.plugins import Plugin
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.clock import LAST_TICK, TICKS_PER_S
from kvreplay.serving.cluster import Cluster
from kvreplay.serving.fleet import Fleet
from kvreplay.serving.ledger import Ledger
from kvreplay.serving.memory import Memory
from kvreplay.serving.plugin_timer import PluginTimer
from kvreplay.serving.queues import LongestPrefix, PluginQueue, Queue, ShortestJob
from kvreplay.serving.replica import PrefillFirstReplica, Replica
from kvreplay.serving.routers.base import FleetRouter
from kvreplay.serving.routers.plugin import PluginRouter
from kvreplay.serving.routers.table import ROUTERS
from kvreplay.serving.spec import ClusterSpec, Outcome, ReplicaSpec, Watch, Workload
from kvreplay.serving.storage import Level, Storage
from kvreplay.serving.timer import Timer

SCHEDULERS: dict[str, type[Replica]] = {"vllm": Replica, "sglang": PrefillFirstReplica}
QUEUES: dict[str, Callable[[Pool], Queue]] = {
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
    builder = _Builder(workload, spec, watch)
    prefill = builder.fleet(spec.prefill, decodes=spec.decode is None)
    decode = None if spec.decode is None else builder.fleet(spec.decode, decodes=True)
    Cluster(workload, _router(spec, prefill), decode, spec.local_prefill).run(progress, stage)
    return builder.ledger.outcome(sum(p.capacity - p.free - p.idle for p in builder.pools))


def _router(spec: ClusterSpec, fleet: Fleet) -> FleetRouter:
    if isinstance(spec.router, Plugin):
        return PluginRouter(fleet, spec.router.fresh())
    return ROUTERS[spec.router](fleet, spec.seed)


class _Builder:
    """Holds what the replicas of a cluster share."""

    def __init__(self, workload: Workload, spec: ClusterSpec, watch: Watch) -> None:
        replicas = spec.prefill.replicas + (spec.decode.replicas if spec.decode else 0)
        self.spec = spec
        self.block_size = workload.block_size
        self.directory = Directory(workload.prompts.parent, workload.prompts.start)
        self.ledger = Ledger(len(workload.arrival), replicas, len(spec.prefill.tiers), watch)
        self.shared_tiers = [Tier(tier.capacity_blocks) for tier in spec.prefill.tiers]
        self.pools: list[Pool] = []

    def fleet(self, kind: ReplicaSpec, decodes: bool) -> Fleet:
        if self.spec.cost is None:
            timer = Timer(kind.table, kind.max_batch_tokens)
        else:
            timer = PluginTimer(kind, self.spec.cost.fresh())
        return Fleet([self._replica(kind, timer, decodes) for _ in range(kind.replicas)])

    def _replica(self, kind: ReplicaSpec, timer: Timer, decodes: bool) -> Replica:
        spec = self.spec
        cached_blocks = min(kind.capacity_blocks, kind.idle_limit_blocks)
        policy = make_policy(spec.policy, cached_blocks, TICKS_PER_S)
        pool = Pool(self.directory, len(self.pools), policy, kind.capacity_blocks)
        pool.idle_limit = kind.idle_limit_blocks
        pool.ttl = min(round(spec.ttl_s * TICKS_PER_S), LAST_TICK)
        self.pools.append(pool)
        levels = [
            Level(n, self.shared_tiers[n] if tier.shared else Tier(tier.capacity_blocks), tier)
            for n, tier in enumerate(kind.tiers)
        ]
        storage = Storage(pool, levels)
        memory = Memory(kind, self.block_size, spec.overlap_layers, storage, timer, self.ledger)
        if isinstance(spec.queue, Plugin):
            return SCHEDULERS[spec.scheduler](
                kind, memory, PluginQueue(spec.queue.fresh()), decodes
            )
        return SCHEDULERS[spec.scheduler](kind, memory, QUEUES[spec.queue](pool), decodes)
