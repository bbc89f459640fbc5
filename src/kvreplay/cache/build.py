"""A block pool with its policy and, for a hybrid model, its checkpoints."""

from collections.abc import Callable

from kvreplay.cache.checkpoints import Checkpoints, Pages
from kvreplay.cache.extent import Directory, Operations
from kvreplay.cache.hit_rule import Hybrid
from kvreplay.cache.policies.lru import Lru
from kvreplay.cache.policies.s3fifo import S3Fifo
from kvreplay.cache.policy import Policy
from kvreplay.cache.pool import BlockPool
from kvreplay.cache.ranked_tier import RankedTier, S3FifoTier
from kvreplay.cache.tier import Tier


def build_cache(
    directory: Directory,
    index: int,
    policy_for: Callable[[int], Policy],
    capacity_blocks: int,
    idle_limit_blocks: int,
    ttl: int,
    hybrid: Hybrid | None,
    operations: Operations | None = None,
) -> tuple[BlockPool, Checkpoints | None]:
    """`policy_for` takes the blocks that can be cached."""

    def pool_of(share: float, policy_for: Callable[[int], Policy]) -> BlockPool:
        capacity, limit = (share_of(each, share) for each in (capacity_blocks, idle_limit_blocks))
        pool = BlockPool(directory, index, policy_for(min(capacity, limit)), capacity, operations)
        pool.idle_limit, pool.ttl = limit, ttl
        return pool

    if hybrid is None:
        return pool_of(1.0, policy_for), None
    pool = pool_of(hybrid.full_pool, policy_for)
    store = pool_of(hybrid.own_pool, lambda _: Lru()) if hybrid.own_pool else pool
    return pool, Checkpoints(pool, store, Pages(hybrid))


def build_tier(capacity_blocks: int, above: BlockPool) -> Tier:
    """It evicts by the pool's policy. Under LRU, that is the order in which it is written."""
    if isinstance(above.policy, Lru):
        return Tier(capacity_blocks)
    kind = S3FifoTier if isinstance(above.policy, S3Fifo) else RankedTier
    return kind(capacity_blocks, above.directory, above.policy, above.ttl)


def share_of(blocks: int, share: float) -> int:
    return blocks if share == 1 else int(blocks * share)
