"""Every option of a run, checked, with names resolved to policies, routers and plug-ins."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from kvreplay.analysis.layouts import check_layouts
from kvreplay.analysis.options import ReplayOptions, ServingOptions
from kvreplay.analysis.specs import CacheChoice, TierChoice
from kvreplay.cost.options import COST_KINDS, HardwareOptions
from kvreplay.errors import UsageError, unknown_name
from kvreplay.interfaces import CostModel, QueueOrder, Router
from kvreplay.options import reject_unknown
from kvreplay.plugins import Plugin, choose, name_of
from kvreplay.serving.routers.table import ROUTERS
from kvreplay.serving.simulate import QUEUES, SCHEDULERS
from kvreplay.trace.options import TraceOptions

RUN_OPTIONS = (ReplayOptions, HardwareOptions, ServingOptions, TraceOptions)


@dataclass(frozen=True)
class Settings:
    trace: TraceOptions
    replay: ReplayOptions
    hardware: HardwareOptions
    serving: ServingOptions
    caches: tuple[CacheChoice, ...]
    tiers: tuple[TierChoice, ...]
    layouts: tuple[str, ...]  # empty for the default
    router: str | Plugin[Router]
    queue: str | Plugin[QueueOrder]
    scheduler: str
    cost: Plugin[CostModel] | None

    @classmethod
    def take(cls, options: Mapping[str, Any]) -> "Settings":
        reject_unknown(options, *RUN_OPTIONS)
        given, objects = _name_objects(options)
        replay, serving = ReplayOptions.take(given), ServingOptions.take(given)
        cost = _cost_plugin(given.get("cost"), objects)
        router, queue = serving.router, serving.queue
        if serving.scheduler.lower() not in SCHEDULERS:
            raise unknown_name("--scheduler", serving.scheduler, SCHEDULERS)
        return cls(
            trace=TraceOptions.take(given),
            replay=replay,
            # A plug-in gives times only; FLOPs, bytes and bounds are still the roofline's.
            hardware=HardwareOptions.take(given | {"cost": "roofline"} if cost else given),
            serving=serving,
            caches=tuple(CacheChoice.parse(spec, objects) for spec in replay.cache),
            tiers=_tiers(serving.tier),
            layouts=check_layouts(serving.layout),
            router=choose(objects.get(router, router), Router, ROUTERS, router),
            queue=choose(objects.get(queue, queue), QueueOrder, QUEUES, queue),
            scheduler=serving.scheduler.lower(),
            cost=cost,
        )

    def to_dict(self) -> dict[str, Any]:
        """The options as given, with defaults. Plug-ins appear by name."""
        groups = (self.replay, self.hardware, self.serving, self.trace)
        options = {name: value for group in groups for name, value in group.to_dict().items()}
        options |= {"router": str(self.router), "queue": str(self.queue)}
        options |= {"scheduler": self.scheduler, "layout": self.layouts}
        options |= {"cost": self.cost.name} if self.cost else {}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in options.items()}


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
    return given, objects


def _cost_plugin(cost: object, objects: Mapping[str, object]) -> Plugin[CostModel] | None:
    if not isinstance(cost, str):
        return None
    is_file = os.path.isfile(cost) or os.sep in cost or cost.lower().endswith((".json", ".toml"))
    if is_file and cost not in objects:
        return None
    choice = choose(objects.get(cost, cost), CostModel, COST_KINDS, cost)
    return choice if isinstance(choice, Plugin) else None


def _tiers(specs: tuple[str, ...]) -> tuple[TierChoice, ...]:
    tiers = tuple(TierChoice.parse(spec) for spec in specs)
    names = ["hbm", *(tier.name for tier in tiers)]
    if len(set(names)) < len(names):
        raise UsageError("--tier: each tier needs a name of its own, other than hbm")
    for above, below in pairwise(tiers):
        if above.shared and not below.shared:
            raise UsageError(f"--tier: put {below.name} before {above.name}, which is shared")
    return tiers
