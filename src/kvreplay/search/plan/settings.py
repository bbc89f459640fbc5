"""The options of a space of deployments, checked, with names resolved."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain
from typing import Any

from kvreplay.config.options import (
    PD_ROLES,
    as_builtins,
    known_options,
    of_pool,
    option_names,
    settings_of,
)
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.dtypes import parse_dtype
from kvreplay.errors import UsageError, unknown_name
from kvreplay.evaluate.api import ApiPrice
from kvreplay.executors.options import ExecutorOptions
from kvreplay.experiment.options import CHANGE_THE_FLEET
from kvreplay.experiment.pools import Catalogue
from kvreplay.experiment.prices import Prices
from kvreplay.experiment.resolve import Draft, choose_router
from kvreplay.launch.abilities import ENGINES
from kvreplay.plugins.interfaces import Router
from kvreplay.plugins.loading import Plugin, told_apart
from kvreplay.search.plan.options import (
    LAYOUT_KINDS,
    SPACE_OPTIONS,
    PlanOptions,
    SearchedPools,
    SpaceOptions,
)
from kvreplay.words.formatting import flag

_TIER_SHARES = (Fraction(1, 2), Fraction(1, 4), Fraction(1, 8))


@dataclass(frozen=True)
class SpaceSettings:
    own: SpaceOptions
    by_pool: dict[str, dict[str, Any]]  # for each PD role, the GPUs, TPs and EPs listed for it
    executor: ExecutorOptions
    base: Draft  # what every deployment has in common, and all the caches and tiers to try
    routers: tuple[str | Plugin[Router], ...]
    kinds: tuple[str, ...]
    gpus: dict[str, Gpu]  # by how each was given
    options: dict[str, Any]  # without where the work runs, as that changes nothing
    routers_were_listed: bool = True
    stack: str | None = None  # that of --emit
    whole_nodes: bool = False
    tier_shares: tuple[Fraction, ...] = ()  # of each tier's size, to try besides the whole

    @classmethod
    def take(
        cls,
        given: Mapping[str, Any],
        catalogue: Catalogue | None = None,
        other_gpus: Collection[str] = (),
    ) -> "SpaceSettings":
        """A price may also be for one of `other_gpus`, which other models run on."""
        options = known_options(given, *SPACE_OPTIONS)
        if refused := [flag(name) for name in CHANGE_THE_FLEET if options.get(name)]:
            raise UsageError(f"{refused[0]} is for `kvreplay run`: a plan sizes a fixed fleet")
        apart = option_names(SpaceOptions, SearchedPools, ExecutorOptions) - {"cache", "tier"}
        base = Draft.of({k: v for k, v in options.items() if k not in apart}, catalogue)
        if any(cache.policy == "optimal" for cache in base.experiment.caches):
            raise UsageError("--cache optimal is for replay only, and a plan simulates serving")
        routers = _routers(options.get("router"), base.experiment.shared)
        named = {"router": list(map(str, routers)), "cache": base.experiment.options["cache"]}
        own, pools = SpaceOptions.take(options | named), SearchedPools.take(options)
        for each in own.kv_dtype:
            parse_dtype(each, "--kv-dtype")
        kinds = tuple(kind for kind in LAYOUT_KINDS if kind in map(str.lower, own.layout))
        by_pool = {role: of_pool(pools, role) for role in PD_ROLES}
        of_pools = [listed.get("gpu", ()) for listed in by_pool.values()]
        names = chain(own.gpu if "colocated" in kinds or not all(of_pools) else (), *of_pools)
        gpus = {name: base.catalogue.gpu(name) for name in names}
        priced = gpus | {name: base.catalogue.gpu(name) for name in other_gpus}
        _check_prices(base.experiment.prices, priced, [tier.name for tier in base.experiment.tiers])
        has_experts = bool(base.catalogue.model(base.hardware.model).experts)
        settings = base.options(has_experts and own.attention_dp is not False)
        settings |= settings_of(own, pools)
        return cls(
            own, by_pool, ExecutorOptions.take(options), base, routers, kinds, gpus, settings
        )


def plan_settings(
    given: Mapping[str, Any], catalogue: Catalogue | None = None, other_gpus: Collection[str] = ()
) -> tuple[SpaceSettings, PlanOptions]:
    options = known_options(given, PlanOptions, *SPACE_OPTIONS)
    own = PlanOptions.take(options)
    stack = own.emit and own.emit.lower()
    if stack in ENGINES and options.get("engine") is None:
        options["engine"] = stack
    if own.headroom > 1 and options.get("concurrency") is not None:
        raise UsageError("--headroom speeds arrivals up, and --concurrency has no rate: raise that")
    shared = {k: v for k, v in options.items() if k not in PlanOptions.__struct_fields__}
    listed = options.get("router") is not None
    asked = SpaceSettings.take(shared, catalogue, other_gpus)
    if own.api_price is not None:
        ApiPrice.parse(own.api_price)
    asked = replace(
        asked,
        routers_were_listed=listed,
        stack=stack,
        whole_nodes=own.whole_nodes,
        tier_shares=_TIER_SHARES,
    )
    return asked, own


def _routers(given: Any, shared: object) -> tuple[str | Plugin[Router], ...]:
    given = SpaceOptions().router if given is None else as_builtins(given)
    listed = given if isinstance(given, tuple) else [given]
    chosen = told_apart(choose_router(each, shared) for each in listed)
    return tuple({str(router): router for router in chosen}.values())


def _check_prices(prices: Prices, gpus: dict[str, Gpu], tiers: list[str]) -> None:
    """Each price must name one GPU or tier in the space, and each GPU must have a price."""
    known = dict.fromkeys(
        [*tiers, *map(str.lower, gpus), *(gpu.name.lower() for gpu in gpus.values())]
    )
    if unknown := [name for name in prices.by_name if name not in known]:
        raise unknown_name("--gpu or --tier in --price", unknown[0], known)
    priced: dict[str, str] = {}
    for given, own in gpus.items() if prices else ():
        name = prices.name_of_gpu(given, own)
        if gpus[first := priced.setdefault(name, given)] != own:
            raise UsageError(f"--price {name}: it could be {first} or {given}")
    if twice := prices.by_name.keys() - {*priced, *tiers}:
        raise UsageError(f"--price: {min(twice)} is given twice, by its name and by its file")
