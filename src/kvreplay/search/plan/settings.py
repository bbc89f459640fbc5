"""The options of a space of deployments, checked, with names resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvreplay.config.options import flag, known_options, settings_of
from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.cost.dtypes import parse_dtype
from kvreplay.cost.options import per_rank_again
from kvreplay.errors import UsageError, unknown_name
from kvreplay.executors.options import ExecutorOptions
from kvreplay.experiment.options import CHANGE_THE_FLEET, RUN_OPTIONS
from kvreplay.experiment.prices import Prices
from kvreplay.experiment.settings import Settings
from kvreplay.plugins.interfaces import Router
from kvreplay.plugins.loading import Plugin
from kvreplay.search.plan.options import LAYOUT_KINDS, PlanOptions, SpaceOptions


@dataclass(frozen=True)
class SpaceSettings:
    own: SpaceOptions
    executor: ExecutorOptions
    base: Settings  # what every deployment has in common, and all the caches and tiers to try
    routers: tuple[str | Plugin[Router], ...]
    kinds: tuple[str, ...]
    gpu_names: dict[str, str]  # each GPU's own, by how it was given

    @classmethod
    def take(cls, given: Mapping[str, Any]) -> "SpaceSettings":
        options = known_options(given, SpaceOptions, ExecutorOptions, *RUN_OPTIONS)
        if refused := [flag(name) for name in CHANGE_THE_FLEET if options.get(name)]:
            raise UsageError(f"{refused[0]} is for `kvreplay run`: a plan sizes a fixed fleet")
        apart = {*SpaceOptions.__struct_fields__, *ExecutorOptions.__struct_fields__}
        apart -= {"cache", "tier"}
        base = Settings.take({k: v for k, v in options.items() if k not in apart})
        if options.get("attention_dp") is not False and load_model(base.hardware.model).experts:
            base = replace(base, hardware=per_rank_again(base.hardware, options))
        if any(cache.policy == "optimal" for cache in base.caches):
            raise UsageError("--cache optimal is for replay only, and a plan simulates serving")
        routers = _routers(options.get("router"))
        named = {"router": [str(router) for router in routers], "cache": base.replay.cache}
        own = SpaceOptions.take({**options, **named})
        for each in own.kv_dtype:
            parse_dtype(each, "--kv-dtype")
        kinds = tuple(kind for kind in LAYOUT_KINDS if kind in map(str.lower, own.layout))
        is_unused = "colocated" not in kinds and own.prefill_gpu and own.decode_gpu
        gpus = (*(() if is_unused else own.gpu), *own.prefill_gpu, *own.decode_gpu)
        gpu_names = {each: load_gpu(each).name for each in gpus}
        _check_prices(base.serving.prices, gpu_names, [tier.name for tier in base.tiers])
        return cls(own, ExecutorOptions.take(options), base, routers, kinds, gpu_names)

    def to_dict(self) -> dict[str, Any]:
        """Where the work ran is left out, as it changes nothing."""
        return self.base.to_dict() | settings_of(self.own)


def plan_settings(given: Mapping[str, Any]) -> tuple[SpaceSettings, PlanOptions]:
    options = known_options(given, PlanOptions, SpaceOptions, ExecutorOptions, *RUN_OPTIONS)
    own = PlanOptions.take(options)
    if own.emit and options.get("engine") is None and options.get("scheduler") is None:
        options["engine"] = own.emit
    if own.headroom > 1 and options.get("concurrency") is not None:
        raise UsageError("--headroom speeds arrivals up, and --concurrency has no rate: raise that")
    shared = {k: v for k, v in options.items() if k not in PlanOptions.__struct_fields__}
    return SpaceSettings.take(shared), own


def _routers(given: Any) -> tuple[str | Plugin[Router], ...]:
    given = SpaceOptions().router if given is None else given
    routers: dict[str, str | Plugin[Router]] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        router = Settings.take({"router": each}).router
        if isinstance(router, Plugin) and routers.get(router.name, router) != router:
            router = replace(router, name=f"{router.name}#{len(routers) + 1}")
        routers[str(router)] = router
    return tuple(routers.values())


def _check_prices(prices: Prices, gpus: dict[str, str], tiers: list[str]) -> None:
    """Each must be for one thing in the space, and each GPU must have one."""
    known = dict.fromkeys([*tiers, *map(str.lower, gpus), *map(str.lower, gpus.values())])
    if unknown := [name for name in prices.by_name if name not in known]:
        raise unknown_name("--gpu or --tier in --price", unknown[0], known)
    priced: dict[str, str] = {}
    for given, own in gpus.items() if prices else ():
        name = prices.name_of_gpu(given, own)
        if load_gpu(first := priced.setdefault(name, given)) != load_gpu(given):
            raise UsageError(f"--price {name}: it could be {first} or {given}")
    if twice := prices.by_name.keys() - {*priced, *tiers}:
        raise UsageError(f"--price: {min(twice)} is given twice, by its name and by its file")
