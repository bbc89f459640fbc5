"""Builds a cluster's replicas from its description. It has no routers yet."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from kvreplay.cache.build import build_cache, build_tier
from kvreplay.cache.depths import SavedDepths
from kvreplay.cache.extent import Directory, Operations
from kvreplay.cache.policies.plugin import PluginPolicy, Units
from kvreplay.cache.policies.table import make_policy
from kvreplay.cache.tier import Tier
from kvreplay.plugins.facts import RequestFacts
from kvreplay.plugins.interfaces import Plugins, QueueOrder
from kvreplay.plugins.loading import Plugin, overrides
from kvreplay.serving.clock import TICKS_PER_S, Link, ReceivingLink, on_clock
from kvreplay.serving.cluster import SimulatedCluster
from kvreplay.serving.pool import ReplicaPool
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.checkpoint_manager import CheckpointKVCacheManager
from kvreplay.serving.replica.footprint import Footprint
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.paged_manager import PagedKVCacheManager
from kvreplay.serving.replica.pipeline import PipelineReplica, PipelineScheduler
from kvreplay.serving.replica.queues import (
    ByPriority,
    LongestPrefix,
    PluginPick,
    PluginPriority,
    Queue,
    ShortestJob,
)
from kvreplay.serving.replica.replica import Rank, Replica
from kvreplay.serving.replica.scheduler import EngineScheduler
from kvreplay.serving.replica.sequence import Requests
from kvreplay.serving.replica.sglang_scheduler import SglangScheduler
from kvreplay.serving.replica.tiers import TierLink, TierStack
from kvreplay.serving.replica.timer import PluginStepTimer, StepTimer
from kvreplay.serving.spec import ClusterSpec, ReplicaSpec, Watch, Workload
from kvreplay.serving.steering import Steering

SCHEDULERS: dict[str, type[EngineScheduler]] = {"vllm": EngineScheduler, "sglang": SglangScheduler}
QUEUES: dict[str, Callable[[KVCacheManager], Queue]] = {
    "fcfs": lambda _: Queue(),
    "longest-prefix": LongestPrefix,
    "shortest-job": lambda _: ShortestJob(),
}


class Builder:
    """Holds what the replicas of a cluster share. All is in the engine's blocks."""

    def __init__(
        self,
        workload: Workload,
        spec: ClusterSpec,
        watch: Watch,
        roles_may_change: bool,
        facts: RequestFacts,
    ) -> None:
        self.workload, self.spec, self.roles_may_change = workload, spec, roles_may_change
        self.kinds = spec.pools
        # Each replica's pool: the layout's, then those that an autoscaler can add, and then a
        # place in the other pool for each of these.
        counts = [kind.replicas for kind in self.kinds]
        spare = [max(0, spec.autoscale.most(n) - n) if spec.autoscale else 0 for n in counts]
        self.on, self.off = (np.repeat(range(len(counts)), n).tolist() for n in (counts, spare))
        self.pool_of = [*self.on, *self.off]
        if roles_may_change and len(spec.pools) > 1 and spec.pools_share_gpus:
            self.pool_of += sorted(1 - pool for pool in self.pool_of)
        self.ranks = sum(self.kinds[pool].ranks for pool in self.pool_of)
        self.directory = Directory(workload.prompts.parent, workload.prompts.start, self.ranks)
        self.ever_saved = SavedDepths(self.directory)
        self.recorder = Recorder(workload, spec, watch, np.array(self.pool_of))
        self.facts = facts
        self.requests = Requests(workload, self.facts)
        self.tiers: list[list[Tier]] = [[] for _ in spec.pools[0].tiers]  # by level
        self.operations = Operations() if self.tiers else None
        self.rank_indices = count()
        self.plugins: Plugins = {}

    def cluster(self) -> SimulatedCluster:
        timers = [self._timer(kind) for kind in self.kinds]
        ranks: list[list[Rank]] = [[] for _ in self.kinds]
        for index, pool in enumerate(self.pool_of):
            kind, decodes = self.kinds[pool], pool == len(self.kinds) - 1
            footprint = Footprint(kind, self.workload.block_size, decodes, pulls=pool > 0)
            schedulers = [self._scheduler(kind, footprint, timers[pool]) for _ in range(kind.ranks)]
            if isinstance(first := schedulers[0], PipelineScheduler):
                replica: Replica = PipelineReplica(index, first)
            else:
                replica = Replica(index, schedulers)
            for scheduler in schedulers:
                link = Link(kind.transfer_token_s)
                ranks[pool].append(Rank(pool, len(ranks[pool]), replica, scheduler, link))
        pools = [ReplicaPool(each, self.ranks) for each in ranks]
        cluster = SimulatedCluster(self.workload, self.spec, self.requests, pools, self.recorder)
        for number, pool in enumerate([*self.on, *self.off]):
            cluster.fleet.add_machine(pool, is_on=number < len(self.on))
        if steering := self.spec.steering:
            self.plugins["scheduler"] = [steering.fresh() for _ in cluster.ranks]
            for rank, plugin in zip(cluster.ranks, self.plugins["scheduler"], strict=True):
                Steering(cluster, rank, plugin).attach()
        return cluster

    def _timer(self, kind: ReplicaSpec) -> StepTimer:
        timer: StepTimer
        if self.spec.cost is None:
            timer = StepTimer(kind.table, kind.max_batch_tokens)
        else:
            self.plugins.setdefault("cost", []).append(plugin := self.spec.cost.fresh())
            timer = PluginStepTimer(kind, plugin)
        if self.workload.pictures is not None:
            timer.see(self.workload.pictures, kind.encoder_flop_s)
        return timer

    def _scheduler(
        self, kind: ReplicaSpec, footprint: Footprint, timer: StepTimer
    ) -> EngineScheduler:
        spec, units = self.spec, Units(TICKS_PER_S, self.workload.block_size, kind.block_bytes)
        blocks, checkpoints = build_cache(
            self.directory,
            next(self.rank_indices),
            lambda blocks: make_policy(spec.policy, blocks, units, facts=self.facts),
            kind.capacity_blocks,
            kind.idle_limit_blocks,
            on_clock(spec.ttl_s),
            kind.hybrid,
            self.operations,
        )
        if isinstance(blocks.policy, PluginPolicy):
            self.plugins.setdefault("cache", []).append(blocks.policy.plugin)
        for tier, made in zip(kind.tiers, self.tiers, strict=True):
            if not (tier.shared and made):
                made.append(build_tier(tier.capacity_blocks, blocks))
        levels = [TierLink(n, self.tiers[n][-1], tier) for n, tier in enumerate(kind.tiers)]
        tiers, inbound = TierStack(blocks, levels), ReceivingLink(kind.transfer_token_s)
        parts = footprint, tiers, inbound, spec.overlap_layers, timer, self.recorder
        if checkpoints is None or footprint.pages is None:
            kv_cache = KVCacheManager(*parts)
        elif footprint.pages.are_named:
            kv_cache = PagedKVCacheManager(*parts, footprint.pages, self.ever_saved)
        else:
            kv_cache = CheckpointKVCacheManager(*parts, checkpoints, self.ever_saved)
        is_pipeline = len(kind.table.stage_shares) > 1
        scheduler = PipelineScheduler if is_pipeline else SCHEDULERS[spec.scheduler]
        return scheduler(kind, kv_cache, self._queue(kv_cache))

    def _queue(self, kv_cache: KVCacheManager) -> Queue:
        order: Any = self.spec.queue
        if isinstance(order, Plugin):
            self.plugins.setdefault("queue", []).append(order := order.fresh())

        def level() -> Queue:
            if isinstance(order, str):
                return QUEUES[order](kv_cache)
            picks = overrides(order, QueueOrder, "pick")
            return PluginPick(kv_cache, order) if picks else PluginPriority(order)

        levels = [level() for _ in range(self.requests.priority_levels)]
        return ByPriority(levels) if len(levels) > 1 else levels[0]
