"""Gives a cluster its routers and plug-ins, and runs a workload through it."""

from kvreplay.plugins.facts import RequestFacts
from kvreplay.plugins.interfaces import QueueOrder, Router
from kvreplay.plugins.loading import Plugin, overrides
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.blocks import spec_in_engine_blocks, workload_in_engine_blocks
from kvreplay.serving.build import Builder
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.cluster import SimulatedCluster
from kvreplay.serving.fleet.autoscaler import Autoscaler
from kvreplay.serving.meter import LoadMeter
from kvreplay.serving.routing.control import listener, tick_interval, tier_weights
from kvreplay.serving.routing.dispatcher import Dispatcher
from kvreplay.serving.routing.news import AtOnce
from kvreplay.serving.routing.plugin import PluginRouter, ShownPool
from kvreplay.serving.routing.routers import PoolRouter
from kvreplay.serving.routing.stale import Past, Recorded
from kvreplay.serving.routing.table import built_in_router, decode_router
from kvreplay.serving.routing.view import RouterView
from kvreplay.serving.spec import ClusterSpec, Outcome, Watch, Workload


def simulate(
    workload: Workload,
    spec: ClusterSpec,
    watch: Watch,
    progress: Progress = ignore_progress,
    stage: str = "Simulating",
) -> Outcome:
    simulator = Simulator(workload, spec, watch)
    simulator.cluster.run(progress, stage)
    return simulator.outcome()


class Simulator:
    def __init__(
        self,
        workload: Workload,
        spec: ClusterSpec,
        watch: Watch,
        facts: RequestFacts | None = None,
    ) -> None:
        """`facts` are given for an open cluster, whose workload is empty."""
        self.workload = workload_in_engine_blocks(workload, spec)
        spec, shared = spec_in_engine_blocks(spec, workload.block_size).with_own_shared()
        self.spec, self.watch, is_open = spec, watch, facts is not None
        facts = facts or _facts_of(self.workload, watch)
        self.router = spec.router.fresh() if isinstance(spec.router, Plugin) else None
        listening = [self.router] if self.router and self._has("on_event") else []
        builder = Builder(self.workload, spec, watch, bool(listening), facts)
        self.plugins = builder.plugins
        if self.router:
            self.plugins["router"] = self.router
        if shared is not None:
            self.plugins["shared"] = shared
        if spec.autoscale:
            listening.append(Autoscaler(spec.autoscale))
        self.cluster = seen = cluster = _built(builder, bool(listening))
        if not is_open:
            self.start_meter(int(workload.arrival[workload.lead_in]))
        self.tiers = builder.tiers
        past = None
        if cluster.news.lag > 0:
            copy = Builder(self.workload, spec, Watch(watch.slo), builder.roles_may_change, facts)
            past = Past(cluster, seen := _built(copy, bool(listening)))
        self.past = past
        pools = zip(seen.pools, cluster.pools, strict=True)
        self.views = [RouterView(pool, members, cluster.news.lag) for pool, members in pools]
        self.shown = _shown(cluster, self.views) if self.router or listening or is_open else []
        self.dispatcher = dispatcher = Dispatcher(self._routers(), spec.local_prefill)
        cluster.dispatcher = Recorded(dispatcher, past) if past else dispatcher
        for plugin in listening:
            obey = past.obey if past else lambda command: command(cluster)
            tell = listener(cluster, self.shown, plugin, obey)
            (past or cluster.news).subscribe(tell, tick_interval(plugin))

    def start_meter(self, first_arrival: int) -> None:
        moved = [kind.table.moved for kind in self.spec.pools if kind.table.moved]
        if (window := round(self.watch.load_window_s * TICKS_PER_S)) and moved:
            self.cluster.meter = LoadMeter(moved, first_arrival, window)

    def outcome(self) -> Outcome:
        meter, block_size = self.cluster.meter, self.workload.block_size
        return self.cluster.recorder.outcome()._replace(
            redirected=sum(pool.redirected for pool in self.shown),
            plugins=self.plugins,
            load=meter.table() if meter else None,
            load_start=meter.start if meter else 0,
            written_tokens=tuple(block_size * sum(t.written for t in each) for each in self.tiers),
        )

    def _has(self, method: str) -> bool:
        return self.router is not None and overrides(self.router, Router, method)

    def _routers(self) -> list[PoolRouter]:
        spec, workload, (prefill, *decode) = self.spec, self.workload, self.views
        routers: list[PoolRouter] = []
        if self.router and self.router.tier_weights is not None:
            prefill.weigh_tiers(*tier_weights(self.router))
        if self._has("route"):
            routers.append(PluginRouter(self.shown[0], self.router, is_decode=False))
        else:
            routers.append(built_in_router(spec, workload, prefill))
        if decode and self._has("route_decode"):
            routers.append(PluginRouter(self.shown[1], self.router, is_decode=True))
        elif decode:
            routers.append(decode_router(spec, decode[0]))
        return routers


def _facts_of(workload: Workload, watch: Watch) -> RequestFacts:
    classes = workload.classes
    slos = (classes.slos, classes.of_request) if classes else ((watch.slo,), None)
    known = workload.prompts, workload.conversation, workload.tags, workload.agents
    return RequestFacts(*known, *slos)


def _built(builder: Builder, has_subscribers: bool) -> SimulatedCluster:
    """With each rank's listeners."""
    cluster = builder.cluster()
    queues = [q for q in builder.plugins.get("queue", []) if overrides(q, QueueOrder, "on_event")]
    if queues:
        shown = _shown(cluster, [RouterView(pool, pool) for pool in cluster.pools])
        for rank, queue in zip(cluster.ranks, queues, strict=True):
            tell = listener(cluster, shown, queue, None)
            rank.scheduler.listeners.append(AtOnce(tell, cluster.reporter))
    for rank in cluster.ranks if has_subscribers else ():
        rank.scheduler.listeners.append(cluster.news)
    return cluster


def _shown(cluster: SimulatedCluster, views: list[RouterView]) -> list[ShownPool]:
    return [ShownPool(view, cluster.spec.seed, cluster.events, cluster.held) for view in views]
