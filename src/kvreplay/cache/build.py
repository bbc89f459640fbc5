"""A block pool with its policy and, for a hybrid model, its checkpoints."""

from collections.abc import Callable

from kvreplay.cache.checkpoints import Checkpoints, Pages
from kvreplay.cache.extent import Directory
from kvreplay.cache.hit_rule import Hybrid
from kvreplay.cache.policies.lru import Lru
from kvreplay.cache.policy import Policy
from kvreplay.cache.pool import BlockPool


def build_cache(
    directory: Directory,
    index: int,
    policy_for: Callable[[int], Policy],
    capacity_blocks: int,
    idle_limit_blocks: int,
    ttl: int,
    hybrid: Hybrid | None,
) -> tuple[BlockPool, Checkpoints | None]:
    """`policy_for` takes the blocks that can be cached."""

    def pool_of(share: float, policy_for: Callable[[int], Policy]) -> BlockPool:
        capacity, limit = (share_of(each, share) for each in (capacity_blocks, idle_limit_blocks))
        pool = BlockPool(directory, index, policy_for(min(capacity, limit)), capacity)
        pool.idle_limit, pool.ttl = limit, ttl
        return pool

    if hybrid is None:
        return pool_of(1.0, policy_for), None
    pool = pool_of(hybrid.full_pool, policy_for)
    store = pool_of(hybrid.own_pool, lambda _: Lru()) if hybrid.own_pool else pool
    return pool, Checkpoints(pool, store, Pages(hybrid))


def share_of(blocks: int, share: float) -> int:
    return blocks if share == 1 else int(blocks * share)
