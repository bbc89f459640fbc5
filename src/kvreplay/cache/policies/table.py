"""The eviction policies by name."""

from collections.abc import Callable

from kvreplay.arrays import Prompts
from kvreplay.cache.policies.fifo import Fifo
from kvreplay.cache.policies.lfu import Lfu
from kvreplay.cache.policies.lru import Lru
from kvreplay.cache.policies.optimal import Optimal
from kvreplay.cache.policies.plugin import PluginPolicy, Units
from kvreplay.cache.policies.s3fifo import S3Fifo
from kvreplay.cache.policy import Policy
from kvreplay.errors import UsageError
from kvreplay.plugins.facts import RequestFacts
from kvreplay.plugins.interfaces import EvictionPolicy
from kvreplay.plugins.loading import Plugin, choose

ENDLESS_BLOCKS = 1 << 60


def radix(order: Policy) -> Policy:
    """SGLang's RadixCache: any order of leaves, but a node at a time."""
    order.whole_nodes = True
    order.forgets_history = False
    return order


# Each takes the capacity in blocks.
ONLINE: dict[str, Callable[[int], Policy]] = {
    "lru": lambda _: Lru(),
    "fifo": lambda _: Fifo(),
    "lfu": lambda _: Lfu(),
    "s3fifo": S3Fifo,
    "radix": lambda _: radix(Lru()),
    "radix-fifo": lambda _: radix(Fifo()),
    "radix-lfu": lambda _: radix(Lfu()),
    "infinite": lambda _: Lru(),
}


def choose_policy(given: object, shared: object = None) -> str | Plugin[EvictionPolicy]:
    return choose(given, EvictionPolicy, [*ONLINE, "optimal"], shared)


def make_policy(
    choice: str | Plugin[EvictionPolicy],
    capacity_blocks: int,
    units: Units,
    future: Prompts | None = None,
    facts: RequestFacts | None = None,
) -> Policy:
    if isinstance(choice, Plugin):
        return PluginPolicy(choice.fresh(), units, facts)
    if choice in ONLINE:
        return ONLINE[choice](capacity_blocks)
    if future is None:
        raise UsageError(
            "the optimal policy needs the whole trace in a fixed order, so it is for replay only: "
            "put another --cache first, or use --layout none"
        )
    return Optimal(future)
