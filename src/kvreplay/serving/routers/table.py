"""The routers by name."""

from kvreplay.serving.routers.at_random import AtRandom
from kvreplay.serving.routers.base import FleetRouter
from kvreplay.serving.routers.cache_aware import CacheAware
from kvreplay.serving.routers.kv_aware import KvAware
from kvreplay.serving.routers.least_loaded import LeastLoaded
from kvreplay.serving.routers.round_robin import RoundRobin
from kvreplay.serving.routers.sticky import Sticky

ROUTERS: dict[str, type[FleetRouter]] = {
    "kv-aware": KvAware,
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "random": AtRandom,
    "sticky": Sticky,
    "cache-aware": CacheAware,
}
