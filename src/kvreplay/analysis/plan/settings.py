"""A plan's options, checked, with names resolved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from kvreplay.analysis.plan.options import CHANGE_THE_FLEET, LAYOUT_KINDS, NOT_SEARCHED, PlanOptions
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.errors import UsageError, unknown_name
from kvreplay.executors.options import ExecutorOptions
from kvreplay.interfaces import Router
from kvreplay.options import flag, known_options, settings_of
from kvreplay.plugins import Plugin
from kvreplay.scenario.options import RUN_OPTIONS
from kvreplay.scenario.settings import Settings


@dataclass(frozen=True)
class PlanSettings:
    own: PlanOptions
    executor: ExecutorOptions
    base: Settings  # what every deployment has in common, and all the caches and tiers to try
    routers: tuple[str | Plugin[Router], ...]
    kinds: tuple[str, ...]
    gpu_names: dict[str, str]  # each GPU's own, by how it was given
    prices: dict[str, Fraction]  # empty if none was given

    @classmethod
    def take(cls, options: Mapping[str, Any]) -> "PlanSettings":
        options = known_options(options, PlanOptions, ExecutorOptions, *RUN_OPTIONS)
        if refused := [flag(name) for name in NOT_SEARCHED if options.get(name) is not None]:
            raise UsageError(
                f"{', '.join(refused)}: the pools of a plan can differ only in TP. To compare "
                "other pools, use `kvreplay run` or `kvreplay sweep`"
            )
        if refused := [flag(name) for name in CHANGE_THE_FLEET if options.get(name)]:
            raise UsageError(f"{refused[0]} is for `kvreplay run`: a plan sizes a fixed fleet")
        if isinstance(prices := options.get("price"), Mapping):
            options["price"] = [f"{name}={price}" for name, price in prices.items()]
        apart = {*PlanOptions.__struct_fields__, *ExecutorOptions.__struct_fields__}
        apart -= {"cache", "tier"}
        base = Settings.take({k: v for k, v in options.items() if k not in apart})
        if any(cache.policy == "optimal" for cache in base.caches):
            raise UsageError("--cache optimal is for replay only, and a plan simulates serving")
        routers = _routers(options.get("router"))
        named = {"router": [str(router) for router in routers], "cache": base.replay.cache}
        own = PlanOptions.take({**options, **named})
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
        shared = {k: v for k, v in self.base.to_dict().items() if k not in NOT_SEARCHED}
        return shared | settings_of(self.own)


def _routers(given: Any) -> tuple[str | Plugin[Router], ...]:
    given = PlanOptions().router if given is None else given
    routers: dict[str, str | Plugin[Router]] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        router = Settings.take({"router": each}).router
        if isinstance(router, Plugin) and routers.get(router.name, router) != router:
            router = replace(router, name=f"{router.name}#{len(routers) + 1}")
        routers[str(router)] = router
    return tuple(routers.values())


def parse_prices(
    pairs: tuple[str, ...], gpus: dict[str, str], tiers: list[str]
) -> dict[str, Fraction]:
    """An hour's price by tier and by `--gpu` as given. `gpus` has each one's own name."""
    meanings = {tier: [tier] for tier in tiers}
    for given, own in gpus.items():
        for name in {given.lower(), own.lower()}:
            meanings.setdefault(name, []).append(given)
    prices: dict[str, Fraction] = {}
    for pair in pairs:
        name, _, amount = (part.strip() for part in pair.rpartition("="))
        if not name or not _is_price(amount):
            raise UsageError(
                f"--price: expected NAME=PRICE with a price above 0, such as h100=2.5, got {pair!r}"
            )
        if name.lower() not in meanings:
            raise unknown_name("--gpu or --tier in --price", name, meanings)
        first, *others = meanings[name.lower()]
        if others:
            raise UsageError(f"--price {pair}: {name} could be {first} or {others[0]}")
        if first in prices:
            raise UsageError(f"--price: {name} is given twice")
        prices[first] = Fraction(repr(float(amount)))
    if prices and (unpriced := [given for given in gpus if given not in prices]):
        raise UsageError(f"--price: give one for each --gpu; {unpriced[0]} has none")
    return prices


def _is_price(text: str) -> bool:
    try:
        return math.isfinite(float(text)) and 0 < float(text) < 1e18
    except ValueError:
        return False
