"""Every option of a run, checked, with names resolved to policies, routers and plug-ins."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from kvreplay.cache.policies.table import ENDLESS_BLOCKS, choose_policy
from kvreplay.config.options import known_options, settings_of
from kvreplay.config.units import Size, parse_bandwidth, parse_size
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.options import COST_KINDS, HardwareOptions, per_rank_again
from kvreplay.engines.rules import EngineRules, engine_rules
from kvreplay.errors import UsageError, unknown_name
from kvreplay.experiment.layouts import check_layouts
from kvreplay.experiment.options import (
    PD_ROLES,
    RUN_OPTIONS,
    PoolOptions,
    ReplayOptions,
    ServingOptions,
)
from kvreplay.experiment.pools import PoolSettings, errors_of_pool
from kvreplay.plugins.interfaces import CostModel, EvictionPolicy, QueueOrder, Router
from kvreplay.plugins.loading import Plugin, choose, name_of
from kvreplay.serving.build import QUEUES, SCHEDULERS
from kvreplay.serving.routing.options import ROUTER_OPTIONS, parse_router, router_name
from kvreplay.trace.options import TraceOptions

_TIER_FLAGS = {"shared", "write-through", "write-back"}


def blocks_in(size: Size, deployment: Deployment, block_size: int) -> int:
    return min(size.blocks(block_size, deployment.kv_bytes_per_token), ENDLESS_BLOCKS)


class CacheChoice(NamedTuple):
    spec: str
    policy: str | Plugin[EvictionPolicy]
    size: Size | None

    @classmethod
    def parse(cls, spec: str, objects: Mapping[str, object]) -> "CacheChoice":
        name, colon, size = (part.strip() for part in spec.partition(":"))
        policy = choose_policy(objects.get(name, name), name)
        if policy == "infinite" and colon:
            raise UsageError(f"--cache {spec}: an infinite cache takes no size")
        return cls(spec, policy, parse_size(size, "--cache") if colon else None)

    def capacity_blocks(self, deployment: Deployment, block_size: int) -> int | None:
        """None for an infinite cache."""
        if self.policy == "infinite":
            return None
        if self.size is None:
            return deployment.pool_blocks(block_size)
        return blocks_in(self.size, deployment, block_size)


class TierChoice(NamedTuple):
    name: str
    size: Size
    bytes_per_s: float | None  # a replica's; None for its GPUs' PCIe
    shared: bool
    write_through: bool

    @classmethod
    def parse(cls, spec: str, host_writes_through: bool) -> "TierChoice":
        name, *parts = (part.strip() for part in spec.split(":"))
        flags = {part.lower() for part in parts} & _TIER_FLAGS
        figures = [part for part in parts if part.lower() not in flags]
        over_pcie = len(figures) == 1 and name.lower() == "host"
        if not name or not (over_pcie or len(figures) == 2) or len(flags - {"shared"}) > 1:
            raise UsageError(
                "--tier: expected NAME:SIZE:BANDWIDTH, as in ssd:4TB:7GB/s, then :shared or "
                f":write-through if wanted (only host may leave out the bandwidth); got {spec!r}"
            )
        if name.lower() == "host" and host_writes_through and "write-back" not in flags:
            flags.add("write-through")
        return cls(
            name.lower(),
            parse_size(figures[0], "--tier"),
            None if over_pcie else parse_bandwidth(figures[1], "--tier"),
            "shared" in flags,
            "write-through" in flags,
        )


@dataclass(frozen=True)
class Settings:
    trace: TraceOptions
    replay: ReplayOptions
    hardware: HardwareOptions
    serving: ServingOptions
    pools: PoolOptions
    caches: tuple[CacheChoice, ...]
    tiers: tuple[TierChoice, ...]
    layouts: tuple[str, ...]  # empty for the default
    router: str | Plugin[Router]
    queue: str | Plugin[QueueOrder]
    engine: EngineRules  # those of --engine, with the scheduler of --scheduler
    cost: Plugin[CostModel] | None

    @classmethod
    def take(cls, options: Mapping[str, Any]) -> "Settings":
        options = known_options(options, *RUN_OPTIONS)
        given, objects = _name_objects(options)
        if isinstance(prices := given.get("price"), Mapping):
            given["price"] = [f"{name}={price}" for name, price in prices.items()]
        serving, pools = ServingOptions.take(given), PoolOptions.take(given)
        cost = _cost_plugin(given.get("cost"), objects)
        router, queue = serving.router, serving.queue
        scheduler = _scheduler(serving.scheduler)
        if given.get("engine") is None:
            given["engine"] = scheduler  # each scheduler is named for its engine
        # A plug-in gives times only; FLOPs, bytes and bounds are still the roofline's.
        hardware = _hardware(given | {"cost": "roofline"} if cost else given, pools)
        engine = engine_rules(hardware.engine)
        replay = ReplayOptions.take(given | {"cache": given.get("cache", [engine.cache.policy])})
        check_one_load(replay.sessions, serving.concurrency)
        trace = TraceOptions.take(given)
        if serving.class_by and serving.class_by not in trace.keep:
            trace = structs.replace(trace, keep=(*trace.keep, serving.class_by))
        return cls(
            trace=trace,
            replay=replay,
            hardware=hardware,
            serving=serving,
            pools=pools,
            caches=tuple(CacheChoice.parse(spec, objects) for spec in replay.cache),
            tiers=_tiers(serving.tier, engine.cache.host_writes_through),
            layouts=check_layouts(serving.layout),
            router=_router(router, objects),
            queue=choose(objects.get(queue, queue), QueueOrder, QUEUES, queue),
            engine=structs.replace(engine, scheduler=scheduler or engine.scheduler),
            cost=cost,
        )

    @property
    def prefill(self) -> PoolSettings:
        return PoolSettings.of(self.pools, "prefill")

    @property
    def decode(self) -> PoolSettings:
        return PoolSettings.of(self.pools, "decode")

    @property
    def by_role(self) -> dict[str, PoolSettings]:
        return {role: PoolSettings.of(self.pools, role) for role in PD_ROLES}

    def to_dict(self) -> dict[str, Any]:
        """The options as given, with defaults. Plug-ins appear by name."""
        options = settings_of(self.replay, self.hardware, self.serving, self.pools, self.trace)
        options["keep"] = [name for name in self.trace.keep if name != self.serving.class_by]
        options |= {"router": str(self.router), "queue": str(self.queue)}
        options |= {"scheduler": self.engine.scheduler, "layout": list(self.layouts)}
        return options | {"cost": self.cost.name} if self.cost else options


def _hardware(given: Mapping[str, Any], pools: PoolOptions) -> HardwareOptions:
    """The cluster's, once they are known to go with what each pool has of its own."""
    hardware = HardwareOptions.take(given)
    if pools.prefill_attention_dp or pools.decode_attention_dp:
        hardware = per_rank_again(hardware, given)
    for role in PD_ROLES:
        with errors_of_pool(role):
            PoolSettings.of(pools, role).over(hardware)
    return hardware


def _name_objects(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, object]]:
    """The options with each class or instance replaced by a name, and those objects by name."""
    objects: dict[str, object] = {}

    def named(value: Any) -> Any:
        if value is None or isinstance(value, str | os.PathLike):
            return value
        if type(value).__module__ == "builtins" and not callable(value):
            return value  # a mistake, which the option's own check will name
        name = name_of(value)
        if objects.get(name, value) is not value:
            name += f"#{len(objects) + 1}"
        objects[name] = value
        return name

    def is_pair(value: Any) -> bool:
        size = value[-1] if isinstance(value, tuple | list) and len(value) == 2 else None
        return isinstance(size, str) and size.lstrip(". ")[:1].isdigit()

    given = dict(options) | {key: named(options.get(key)) for key in ("router", "queue", "cost")}
    if (caches := options.get("cache")) is not None:
        caches = caches.tolist() if isinstance(caches, np.ndarray) else caches
        listed = caches if isinstance(caches, list | tuple) and not is_pair(caches) else [caches]
        given["cache"] = [f"{named(c[0])}:{c[1]}" if is_pair(c) else named(c) for c in listed]
    else:
        given.pop("cache", None)
    return given, objects


def _scheduler(name: str | None) -> str | None:
    if name is not None and name.lower() not in SCHEDULERS:
        raise unknown_name("--scheduler", name, SCHEDULERS)
    return name and name.lower()


def _router(spec: str, objects: Mapping[str, object]) -> str | Plugin[Router]:
    if router_name(spec) in ROUTER_OPTIONS:
        parse_router(spec)
        return "".join(spec.lower().split()).rstrip(":,")
    # A misspelt name is reported without its options.
    name = spec.partition(":")[0] if "=" in spec else spec
    choice = choose(objects.get(spec, name), Router, ROUTER_OPTIONS, name)
    if name != spec:
        raise UsageError(f"--router {spec}: only a built-in router takes options")
    return choice


def _cost_plugin(cost: object, objects: Mapping[str, object]) -> Plugin[CostModel] | None:
    if not isinstance(cost, str):
        return None
    is_file = os.path.isfile(cost) or os.sep in cost or cost.lower().endswith((".json", ".toml"))
    if is_file and cost not in objects:
        return None
    choice = choose(objects.get(cost, cost), CostModel, COST_KINDS, cost)
    return choice if isinstance(choice, Plugin) else None


def _tiers(specs: tuple[str, ...], host_writes_through: bool) -> tuple[TierChoice, ...]:
    tiers = tuple(TierChoice.parse(spec, host_writes_through) for spec in specs)
    names = ["hbm", *(tier.name for tier in tiers)]
    if len(set(names)) < len(names):
        raise UsageError("--tier: each tier needs a name of its own, other than hbm")
    for above, below in pairwise(tiers):
        if above.shared and not below.shared:
            raise UsageError(f"--tier: put {below.name} before {above.name}, which is shared")
    return tiers


def check_one_load(sessions: object, concurrency: object) -> None:
    if sessions and concurrency:
        raise UsageError("--sessions and --concurrency each set the load; give one")
