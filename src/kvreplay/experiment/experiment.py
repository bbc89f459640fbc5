"""All that is simulated, with every name loaded and every value parsed. It pickles as it is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvreplay.cost.catalogue.model import VisionEncoder
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.options import PER_RANK_LIMITS
from kvreplay.cost.profile import Profile
from kvreplay.engines.rules import EngineRules
from kvreplay.experiment.caches import CacheChoice, TierChoice
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.nodes import Nodes
from kvreplay.experiment.prices import Prices
from kvreplay.experiment.target import Target
from kvreplay.plugins.interfaces import CostModel, QueueOrder, Router
from kvreplay.plugins.loading import Plugin
from kvreplay.plugins.scheduling import Scheduler
from kvreplay.serving.fleet.options import AutoscaleOptions, Failure
from kvreplay.trace.options import TraceOptions
from kvreplay.words.notices import Notice


@dataclass(frozen=True)
class LoadSettings:
    """How a trace becomes traffic."""

    reading: TraceOptions
    seed: int
    warmup: float
    speedup: float
    growth: float
    resample: bool
    sessions: int | None
    duration_s: float  # how long `sessions` run
    clients: int | None  # given: a closed loop
    follow_turns: bool | None  # None until the trace is known
    max_think_s: float | None
    partial_blocks: bool
    reuse_replies: bool
    # The warm-up of `sessions`. With the usual cap on a pause, every user takes a turn in it.
    run_up_s: float = 300.0
    encoder: VisionEncoder | None = None  # the model's, to cost the requests' pictures

    @property
    def users(self) -> int:
        """`sessions`, after `growth`."""
        return max(1, round((self.sessions or 0) * self.growth))


def nth_seed(first: int, n: int) -> int:
    return (first + n) % 2**63


@dataclass(frozen=True)
class Pool:
    """Replicas that are alike. Pools that are alike have the same `deployment` object."""

    name: str  # its role: colocated, prefill or decode
    deployment: Deployment
    profile: Profile | None  # None for a cost that needs none
    own: Mapping[str, Any]  # the options that were given for this pool alone


@dataclass(frozen=True)
class Experiment:
    """`resolve` in resolve.py makes one."""

    options: Mapping[str, Any]  # as given, with defaults: for commands and summaries alone
    pools: tuple[Pool, ...]  # the first is as the cluster's options say, even if no layout has it
    layouts: tuple[Layout, ...]
    load: LoadSettings
    target: Target
    prices: Prices
    caches: tuple[CacheChoice, ...]
    tiers: tuple[TierChoice, ...]
    ttl_s: float  # 0 for none
    hits_any_prefix: bool  # even in a hybrid model
    engine: EngineRules  # those of --engine, with the scheduler of --scheduler
    cost: str | Plugin[CostModel]
    router: str | Plugin[Router]
    queue: str | Plugin[QueueOrder]
    steering: Plugin[Scheduler] | None
    shared: Any  # what its plug-ins have a copy of
    recv_interval: int
    link_bytes_per_s: float
    overlaps_transfer: bool
    conditional_tokens: int | None
    router_delay_s: float
    failures: tuple[Failure, ...]
    autoscale: AutoscaleOptions | None
    notices: tuple[Notice, ...]  # about the options and the layouts
    is_driven: bool = False  # a program placed, moved or aborted requests, so no rerun is like it

    @property
    def cost_plugin(self) -> Plugin[CostModel] | None:
        return self.cost if isinstance(self.cost, Plugin) else None

    @property
    def plugins(self) -> list[Plugin[Any]]:
        """The plug-ins that a simulated cluster runs."""
        parts = (self.cost, self.router, self.queue, self.steering, self.caches[0].policy)
        return [part for part in parts if isinstance(part, Plugin)]

    @property
    def prices_in_use(self) -> list[str]:
        """The values of `--price` that are for its pools and its tiers."""
        deployments = (pool.deployment for pool in self.pools)
        return self.prices.pairs_for(deployments, (tier.name for tier in self.tiers))

    def pools_of(self, *layouts: Layout) -> list[Pool]:
        """The pools that any of these layouts has, in the order of their replicas' numbers."""
        return [pool for pool in self.pools if any(pool.name in each.roles for each in layouts)]

    def replica_gpus(self, layout: Layout) -> tuple[int, ...]:
        return tuple(pool.deployment.gpus for pool in self.pools_of(layout))

    def nodes(self, layout: Layout) -> Nodes:
        return Nodes.of([pool.deployment for pool in self.pools_of(layout)])

    def gpus(self, layout: Layout) -> int:
        return layout.total(self.replica_gpus(layout))

    def changed(self, options: Mapping[str, Any], **fields: Any) -> "Experiment":
        """A copy with other values of these `fields`, and of the `options` that give them."""
        return replace(self, options={**self.options, **options}, **fields)

    def with_profile(self, profile: Profile) -> "Experiment":
        """A copy in which the profile replaces `--cost` for pools with the cluster's GPU."""
        gpu = self.pools[0].deployment.gpu
        pools = (replace(p, profile=profile) if p.deployment.gpu == gpu else p for p in self.pools)
        return replace(self, pools=tuple(pools))

    def resolved_options(self) -> dict[str, Any]:
        """Every option, with the value that its default came to wherever all pools agree on it."""
        first, given = self.pools[0].deployment.settings(), self.options
        resolved = {k: v for k, v in given.items() if k not in PER_RANK_LIMITS} | first
        # The engine's defaults for these vary with the replica, and depend on one another.
        varying = ("gpu_memory_utilization", *PER_RANK_LIMITS.values())
        for pool in self.pools[1:]:
            values = pool.deployment.settings()
            if values["tp"] != first["tp"]:
                resolved[f"{pool.name}_tp"] = values["tp"]
            if any(values[name] != first[name] for name in varying if name not in pool.own):
                resolved |= {n: given[n] for n in (*varying, *PER_RANK_LIMITS) if n in given}
        if plugin := self.cost_plugin:
            resolved["cost"] = plugin.name
        return resolved
