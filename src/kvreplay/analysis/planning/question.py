"""A plan's options, checked, with names resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from kvreplay.analysis.executors.options import ExecutorOptions
from kvreplay.analysis.planning.options import LAYOUT_KINDS, PlanOptions
from kvreplay.analysis.planning.prices import parse_prices
from kvreplay.analysis.settings import RUN_OPTIONS, Settings
from kvreplay.cost.catalogue import load_gpu
from kvreplay.errors import UsageError
from kvreplay.interfaces import Router
from kvreplay.options import reject_unknown
from kvreplay.plugins import Plugin


@dataclass(frozen=True)
class Question:
    own: PlanOptions
    executor: ExecutorOptions
    base: Settings  # what every deployment has in common, and all the caches and tiers to try
    routers: tuple[str | Plugin[Router], ...]
    kinds: tuple[str, ...]
    gpu_names: dict[str, str]  # each GPU's own, by how it was given
    prices: dict[str, Fraction]  # empty if none was given

    @classmethod
    def take(cls, options: Mapping[str, Any]) -> "Question":
        reject_unknown(options, PlanOptions, ExecutorOptions, *RUN_OPTIONS)
        apart = {*PlanOptions.__struct_fields__, *ExecutorOptions.__struct_fields__}
        apart -= {"cache", "tier"}
        base = Settings.take({k: v for k, v in options.items() if k not in apart})
        if any(cache.policy == "optimal" for cache in base.caches):
            raise UsageError("--cache optimal is for replay only, and a plan simulates serving")
        routers = _routers(options.get("router"))
        named = {"router": [str(router) for router in routers], "cache": base.replay.cache}
        own = PlanOptions.take({**options, **named})
        if base.hardware.kv_pool and len({*own.tp, *own.prefill_tp, *own.decode_tp}) != 1:
            raise UsageError("--kv-pool is the pool at one TP, so give that --tp and no other")
        gpu_names = {given: load_gpu(given).name for given in own.gpu}
        return cls(
            own=own,
            executor=ExecutorOptions.take(options),
            base=base,
            routers=routers,
            kinds=tuple(kind for kind in LAYOUT_KINDS if kind in map(str.lower, own.layout)),
            gpu_names=gpu_names,
            prices=parse_prices(own.price, gpu_names, [tier.name for tier in base.tiers]),
        )

    def to_dict(self) -> dict[str, Any]:
        """Where the work ran is left out, as it changes nothing."""
        own = {k: list(v) if isinstance(v, tuple) else v for k, v in self.own.to_dict().items()}
        return self.base.to_dict() | own


def _routers(given: Any) -> tuple[str | Plugin[Router], ...]:
    given = PlanOptions().router if given is None else given
    routers: dict[str, str | Plugin[Router]] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        router = Settings.take({"router": each}).router
        if isinstance(router, Plugin) and routers.get(router.name, router) != router:
            router = replace(router, name=f"{router.name}#{len(routers) + 1}")
        routers[str(router)] = router
    return tuple(routers.values())
