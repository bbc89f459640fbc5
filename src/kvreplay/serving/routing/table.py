"""The router of each pool, from what `--router` names."""

from collections.abc import Callable

from kvreplay.plugins.loading import Plugin
from kvreplay.serving.routing.options import (
    DEFAULT_ROUTER,
    CacheAwareOptions,
    KvAwareOptions,
    LlmdOptions,
    ScorerOptions,
    parse_router,
)
from kvreplay.serving.routing.routers import (
    AtRandom,
    CacheAware,
    FewestBlocks,
    KvAware,
    LeastLoaded,
    Llmd,
    LMetric,
    PoolRouter,
    RoundRobin,
    Scorers,
    Sticky,
)
from kvreplay.serving.routing.view import RouterView
from kvreplay.serving.spec import ClusterSpec, Workload


def _named(spec: ClusterSpec) -> str:
    """What a plug-in does not define is the default's."""
    return DEFAULT_ROUTER if isinstance(spec.router, Plugin) else spec.router


def built_in_router(spec: ClusterSpec, workload: Workload, view: RouterView) -> PoolRouter:
    """Of the prefill or the colocated pool."""
    name, options = parse_router(_named(spec))
    if isinstance(options, KvAwareOptions):
        return KvAware(view, spec.seed, options, decodes=len(spec.pools) == 1)
    if isinstance(options, CacheAwareOptions):
        return CacheAware(view, options)
    if isinstance(options, LlmdOptions):
        return Llmd(view, spec.seed, options)
    if isinstance(options, ScorerOptions):
        return Scorers(view, spec.seed, options)
    without_options: dict[str, Callable[[], PoolRouter]] = {
        "lmetric": lambda: LMetric(view, spec.seed),
        "sticky": lambda: Sticky(view, workload.inferred_conversation),
        "least-loaded": lambda: LeastLoaded(view),
        "round-robin": lambda: RoundRobin(view),
        "random": lambda: AtRandom(view, spec.seed),
    }
    return without_options[name]()


def decode_router(spec: ClusterSpec, view: RouterView) -> PoolRouter:
    name, options = parse_router(_named(spec))
    if isinstance(options, CacheAwareOptions):  # those routers apply one policy to both pools
        return CacheAware(view, options)
    return FewestBlocks(view, spec.seed) if name == "kv-aware" else LeastLoaded(view)
