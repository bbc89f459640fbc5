"""Keywords to an `Experiment`: the one place where options are parsed, and names loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from kvreplay.config.options import PD_ROLES, known_options, of_pool, settings_of
from kvreplay.config.units import BARE_PERIOD, BARE_STEP, parse_bandwidth, parse_seconds
from kvreplay.cost.catalogue.lookup import gpu_names
from kvreplay.cost.options import COST_KINDS, PER_RANK_LIMITS, HardwareOptions, for_ranks
from kvreplay.engines.rules import engine_rules
from kvreplay.errors import MismatchError, UsageError
from kvreplay.experiment.caches import caches_of, tiers_of
from kvreplay.experiment.experiment import Experiment, LoadSettings
from kvreplay.experiment.layouts import Layout, check_layouts, expand
from kvreplay.experiment.options import (
    RUN_OPTIONS,
    PoolOptions,
    ReplayOptions,
    ServingOptions,
    check_one_load,
    parse_ttl,
)
from kvreplay.experiment.pools import (
    Catalogue,
    check_kv_pool,
    check_room,
    deploy_pools,
    sharing_kv_pool,
)
from kvreplay.experiment.prices import Prices
from kvreplay.experiment.target import Target
from kvreplay.plugins.interfaces import CostModel, QueueOrder, Router, calls_default
from kvreplay.plugins.loading import Plugin, choose, is_object, shared_object
from kvreplay.plugins.scheduling import Scheduler
from kvreplay.serving.build import QUEUES, SCHEDULERS
from kvreplay.serving.fleet.options import LONGEST_S, AutoscaleOptions, Failure
from kvreplay.serving.routing.options import ROUTER_OPTIONS, parse_router, router_name
from kvreplay.trace.limits import MAX_DELAY_NS
from kvreplay.trace.options import TraceOptions
from kvreplay.words.notices import notice

_TAKE_OBJECTS = ("router", "queue", "scheduler", "cost")


def resolve(keywords: Mapping[str, Any], catalogue: Catalogue | None = None) -> Experiment:
    """Resolve the keywords of `run`. No trace is needed, so a bad option fails before a read."""
    draft = Draft.of(keywords, catalogue)
    gpus, names = (draft.experiment.options[name] for name in ("gpus", "layout"))
    experiment = draft.deployed(gpus)
    if names == ["none"]:
        return experiment
    each = {pool.name: pool.deployment.gpus for pool in experiment.pools}
    layouts, notices = expand(names, gpus, each)
    check_room(used := experiment.pools_of(*layouts))
    check_kv_pool(sharing_kv_pool(used))
    prices, tiers = experiment.prices, [tier.name for tier in experiment.tiers]
    priced = [
        prices.name_of_gpu(p.deployment.options.gpu, p.deployment.gpu) for p in used if prices
    ]
    unused = prices.by_name.keys() - {*priced, *tiers, *gpu_names()}
    notices += [notice("price_unused", name=name) for name in sorted(unused)]
    notices += prices.notices(tiers)
    for layout in layouts:
        _check_failures(experiment, layout)
    return replace(experiment, layouts=tuple(layouts), notices=tuple(notices))


@dataclass(frozen=True)
class Draft:
    """An experiment with no pools or layouts yet, and what they are made from."""

    experiment: Experiment
    hardware: HardwareOptions
    own: Mapping[str, Mapping[str, Any]]  # the options of each PD pool
    catalogue: Catalogue

    @classmethod
    def of(cls, keywords: Mapping[str, Any], catalogue: Catalogue | None = None) -> "Draft":
        given = {k: v for k, v in known_options(keywords, *RUN_OPTIONS).items() if v is not None}
        catalogue = catalogue or Catalogue()
        objects = {n: given.pop(n) for n in _TAKE_OBJECTS if is_object(given.get(n))}
        shared, given["shared"] = shared_object(given.get("shared"))
        serving, pools = ServingOptions.take(given), PoolOptions.take(given)
        scheduler, steering = _scheduler(objects.get("scheduler", serving.scheduler), shared)
        hardware = HardwareOptions.take({"engine": scheduler} | given)  # it implies its engine
        cost = _cost(objects.get("cost", hardware.cost), catalogue, shared)
        if isinstance(cost, Plugin):  # the roofline has no time outside steps
            hardware = structs.replace(
                hardware, cost="calibrated" if calls_default(cost.source) else "roofline"
            )
        engine = engine_rules(hardware.engine)
        engine = structs.replace(engine, scheduler=scheduler or engine.scheduler)
        caches = caches_of(given.get("cache", engine.cache.policy), shared)
        replay = ReplayOptions.take(given | {"cache": [cache.spec for cache in caches]})
        reading = TraceOptions.take(given)
        router = choose_router(objects.get("router", serving.router), shared)
        queue = choose(objects.get("queue", serving.queue), QueueOrder, QUEUES, shared)
        options = settings_of(replay, hardware, serving, pools, reading)
        options |= {
            "router": str(router),
            "queue": str(queue),
            "scheduler": str(steering or engine.scheduler),
            "layout": check_layouts(serving.layout),
        }
        delay_s = parse_seconds(serving.router_delay, "--router-delay", BARE_STEP)
        if delay_s > LONGEST_S:
            raise UsageError(
                f"--router-delay: expected at most a day, got {serving.router_delay!r}"
            )
        model, scaling = catalogue.model(hardware.model), serving.autoscale
        experiment = Experiment(
            options=options,
            pools=(),
            layouts=(),
            load=replace(load_settings(replay, serving, reading), encoder=model.vision),
            target=Target.of(serving),
            prices=Prices(serving.price),
            caches=caches,
            tiers=tiers_of(serving.tier, engine.cache.host_writes_through),
            ttl_s=0.0 if replay.ttl is None else parse_ttl(replay.ttl),
            hits_any_prefix=replay.hit_rule.lower() == "prefix",
            engine=engine,
            cost=cost,
            router=router,
            queue=queue,
            steering=steering,
            shared=shared,
            recv_interval=serving.scheduler_recv_interval,
            link_bytes_per_s=parse_bandwidth(serving.link, "--link"),
            overlaps_transfer=serving.overlap_transfer,
            conditional_tokens=serving.conditional_tokens,
            router_delay_s=delay_s,
            failures=tuple(map(Failure.parse, serving.fail)),
            autoscale=None if scaling is None else AutoscaleOptions.parse(scaling),
            notices=(),
        )
        if shared is not None and delay_s and any(p is not router for p in experiment.plugins):
            raise MismatchError(
                "--router-delay repeats each replica and its plug-ins later, when what they share "
                "has changed; leave out that or --shared"
            )
        own = {role: of_pool(pools, role) for role in PD_ROLES}
        return cls(experiment, hardware, own, catalogue)

    def options(self, has_ranks: bool = False) -> dict[str, Any]:
        """The options as given, except that without DP attention `max_num_seqs` is `max_seqs`."""
        pools = (self.hardware.to_dict(), *self.own.values())
        has_ranks = has_ranks or any(each.get("attention_dp") for each in pools)
        hardware = self.hardware if has_ranks else for_ranks(self.hardware, 1)
        options = {**self.experiment.options, **structs.asdict(hardware)}
        options |= {f"{role}_{n}": v for role, own in self.own.items() for n, v in own.items()}
        options["cost"] = str(self.experiment.cost)
        return {n: v for n, v in options.items() if v is not None or n not in PER_RANK_LIMITS}

    def deployed(self, most_gpus: int | None = None) -> Experiment:
        """The experiment with its pools. `most_gpus` bounds their default TP."""
        pools = deploy_pools(self.hardware, self.own, self.catalogue, most_gpus)
        return replace(self.experiment, options=self.options(), pools=pools)


def choose_router(given: object, shared: object) -> str | Plugin[Router]:
    if isinstance(given, str) and router_name(given) in ROUTER_OPTIONS:
        parse_router(given)
        return "".join(given.lower().split()).rstrip(":,")
    return choose(given, Router, ROUTER_OPTIONS, shared)


def _scheduler(given: object, shared: object) -> tuple[str | None, Plugin[Scheduler] | None]:
    """The name of a built-in scheduler, or else a plug-in that steers the engine's."""
    choice = None if given is None else choose(given, Scheduler, SCHEDULERS, shared)
    return (None, choice) if isinstance(choice, Plugin) else (choice, None)


def _cost(given: object, catalogue: Catalogue, shared: object) -> str | Plugin[CostModel]:
    if isinstance(given, str):
        path = catalogue.locate(given)
        is_path = os.sep in path or path.lower().endswith((".json", ".toml"))
        if (is_path and "=" not in given) or os.path.isfile(path) or given.lower() in COST_KINDS:
            return given
    return choose(given, CostModel, COST_KINDS, shared)


def load_settings(
    replay: ReplayOptions, serving: ServingOptions, reading: TraceOptions
) -> LoadSettings:
    check_one_load(replay.sessions, serving.concurrency)
    duration_s = parse_seconds(
        "30min" if replay.duration is None else replay.duration, "--duration", BARE_PERIOD
    )
    if not 1 <= duration_s <= 30 * LONGEST_S:
        raise UsageError(f"--duration: expected from 1s to 30 days, got {replay.duration!r}")
    return LoadSettings(
        reading=with_classes(reading, serving.class_by),
        seed=reading.seed,
        warmup=replay.warmup,
        speedup=replay.speedup,
        growth=replay.growth,
        resample=replay.resample,
        sessions=replay.sessions,
        duration_s=duration_s,
        clients=serving.concurrency,
        follow_turns=serving.follow_turns,
        max_think_s=_max_think_s(replay),
        partial_blocks=replay.partial_blocks,
        reuse_replies=replay.reuse_replies,
    )


def with_classes(reading: TraceOptions, class_by: str | None) -> TraceOptions:
    is_kept = not class_by or class_by in reading.keep
    return reading if is_kept else structs.replace(reading, keep=(*reading.keep, class_by))


def _max_think_s(replay: ReplayOptions) -> float | None:
    usual = "5min" if replay.sessions else "none"
    given = usual if replay.max_think is None else replay.max_think
    if str(given).strip().lower() == "none":
        return None
    return min(parse_seconds(given, "--max-think", BARE_PERIOD), MAX_DELAY_NS / 1e9)


def _check_failures(experiment: Experiment, layout: Layout) -> None:
    scaling = experiment.autoscale
    replicas = sum(max(count, scaling.most(count) if scaling else 0) for count in layout.counts)
    for spec, failure in zip(experiment.options["fail"], experiment.failures, strict=True):
        if failure.replica >= replicas:
            raise MismatchError(f"--fail {spec}: {layout.name} has replicas 0 to {replicas - 1}")
