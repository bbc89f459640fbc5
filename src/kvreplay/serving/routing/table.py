"""The router of each pool, from what `--router` names."""

from collections.abc import Callable

from kvreplay.plugins.loading import Plugin
from kvreplay.serving.routing.options import (
    DEFAULT_ROUTER,
    CacheAwareOptions,
    KvAwareOptions,
    LlmdOptions,
    parse_router,
    router_name,
)
from kvreplay.serving.routing.routers import (
    AsRecorded,
    AtRandom,
    CacheAware,
    FewestBlocks,
    KvAware,
    LeastLoaded,
    Llmd,
    LMetric,
    PoolRouter,
    RoundRobin,
    Sticky,
)
from kvreplay.serving.routing.view import RouterView
from kvreplay.serving.spec import ClusterSpec, Workload


def as_recorded(router: PoolRouter, spec: ClusterSpec, workload: Workload) -> PoolRouter:
    if workload.recorded_replica is None:
        return router
    return AsRecorded(router, workload.recorded_replica, spec.pools[0].ranks)


def built_in_router(spec: ClusterSpec, workload: Workload, view: RouterView) -> PoolRouter:
    """Of the prefill or the colocated pool. A plug-in with no `route` gets the default."""
    name, options = parse_router(DEFAULT_ROUTER if isinstance(spec.router, Plugin) else spec.router)
    if isinstance(options, KvAwareOptions):
        return KvAware(view, spec.seed, options, decodes=len(spec.pools) == 1)
    if isinstance(options, CacheAwareOptions):
        return CacheAware(view, options)
    if isinstance(options, LlmdOptions):
        return Llmd(view, spec.seed, options)
    inferred = workload.inferred_conversation
    without_options: dict[str, Callable[[], PoolRouter]] = {
        "lmetric": lambda: LMetric(view, spec.seed),
        "sticky": lambda: Sticky(view, workload.conversation if inferred is None else inferred),
        "least-loaded": lambda: LeastLoaded(view),
        "round-robin": lambda: RoundRobin(view),
        "random": lambda: AtRandom(view, spec.seed),
    }
    return without_options[name]()


def decode_router(spec: ClusterSpec, view: RouterView) -> PoolRouter:
    is_dynamos = router_name(str(spec.router)) == "kv-aware"
    return FewestBlocks(view, spec.seed) if is_dynamos else LeastLoaded(view)
