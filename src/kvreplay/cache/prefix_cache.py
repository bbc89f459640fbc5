"""A cache that the user's own simulator drives, a request at a time."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from kvreplay.cache.extent import NONE, Directory
from kvreplay.cache.hit_rule import block_limits
from kvreplay.cache.policies.table import ENDLESS_BLOCKS, choose_policy, make_policy
from kvreplay.cache.pool import BlockPool
from kvreplay.cache.replay import access
from kvreplay.errors import DataError, UsageError
from kvreplay.plugins.interfaces import EvictionPolicy


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, Real) and least <= float(value) <= ENDLESS_BLOCKS and value % 1 == 0


class PrefixCache:
    """Follows the rules of replay. It remembers the id of every distinct block that it has seen.

    >>> cache = PrefixCache("lru", capacity_blocks=100, block_size=16)
    >>> cache.access([1, 2, 3], 40), cache.access([1, 2, 4], 40)
    (0, 32)
    """

    def __init__(
        self,
        policy: str | EvictionPolicy | type[EvictionPolicy] = "lru",
        *,
        capacity_blocks: int | None = None,
        block_size: int,
        ttl_s: float | None = None,
    ) -> None:
        choice = choose_policy(policy)
        if (capacity_blocks is None) != (choice == "infinite"):
            raise UsageError("every policy but infinite takes capacity_blocks")
        capacity = ENDLESS_BLOCKS if capacity_blocks is None else capacity_blocks
        if not (_is_count(capacity, 0) and _is_count(block_size, 1)):
            raise UsageError("expected a whole capacity_blocks from 0, and block_size from 1")
        capacity = int(capacity)
        if ttl_s is not None and not 1e-9 <= ttl_s <= 1e9:
            raise UsageError(f"ttl_s must be between 1e-9 and 1e9, got {ttl_s}")
        empty = np.empty(0, dtype=np.int64)
        self._pool = BlockPool(
            Directory(empty, empty), 0, make_policy(choice, capacity, 1e9), capacity
        )
        self._pool.ttl = round((ttl_s or 0) * 1e9)
        self._block_size = int(block_size)
        self._chains: dict[tuple[int, int, Hashable], int] = {}  # by (parent's chain, depth, id)
        self._chain_ends: list[int] = []
        self._requests = 0
        self._last_time_ns: int = NONE

    def __len__(self) -> int:
        """The blocks held."""
        return self._pool.idle

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> NoReturn:
        raise UsageError("a PrefixCache cannot be copied or pickled; make one for each replica")

    def match(
        self, hash_ids: Sequence[Hashable], input_tokens: int, time_s: float | None = None
    ) -> int:
        """The tokens that would hit at `time_s`, or just after the last access. Changes nothing."""
        pool, (chain, depth) = self._pool, self._walk(self._full_blocks(hash_ids, input_tokens))
        _, hittable, _ = block_limits(int(input_tokens), self._block_size)
        hit, _ = pool.lookup(chain, hittable, depth)
        if time_s is not None and pool.ttl:
            expired_by, extent = self._nanoseconds(time_s) - pool.ttl, pool.locate(chain, hit)
            while extent is not None and extent.used_at <= expired_by:
                hit, extent = extent.start, extent.parent
        return hit * self._block_size

    def access(
        self, hash_ids: Sequence[Hashable], input_tokens: int, time_s: float | None = None
    ) -> int:
        """Run a request, and return the tokens that hit.

        `time_s` is for `ttl_s` and for a policy's `last_used_s`. Until one is given, requests come
        a second apart.
        """
        ids = self._full_blocks(hash_ids, input_tokens)
        if time_s is not None:
            self._last_time_ns = self._nanoseconds(time_s)
        elif self._pool.ttl:
            raise UsageError("a cache with ttl_s needs the time_s of each access")
        is_timed = self._last_time_ns != NONE
        self._pool.advance(self._last_time_ns if is_timed else self._requests * 10**9)
        limits = block_limits(int(input_tokens), self._block_size)
        hit = access(self._pool, self._requests, self._learn(ids), *limits)
        self._requests += 1
        return hit * self._block_size

    def _nanoseconds(self, time_s: float) -> int:
        if not 0 <= time_s < 9e9 or round(time_s * 1e9) < self._last_time_ns:
            raise DataError(
                f"request {self._requests}: time_s {time_s} is before the last request's, or is "
                "not from 0 to 9e9"
            )
        return round(time_s * 1e9)

    def _full_blocks(self, hash_ids: Sequence[Hashable], tokens: int) -> Sequence[Hashable]:
        try:
            hash(ids := tuple(hash_ids))
        except TypeError as error:
            raise DataError(f"request {self._requests}: expected hashable ids: {error}") from None
        size = self._block_size
        if not _is_count(tokens, 1) or len(ids) not in (tokens // size, -(-int(tokens) // size)):
            raise DataError(
                f"request {self._requests}: {len(ids)} ids do not fit {tokens!r} tokens "
                f"in blocks of {size}"
            )
        return ids[: int(tokens) // size]

    def _walk(self, ids: Sequence[Hashable]) -> tuple[int, int]:
        """The chain and depth of the longest prefix seen before."""
        chain = NONE
        for depth, block in enumerate(ids):
            if (chain, depth, block) not in self._chains:
                return chain, depth
            chain = self._chains[chain, depth, block]
        return chain, len(ids)

    def _learn(self, ids: Sequence[Hashable]) -> int:
        chain, known = self._walk(ids)
        for depth in range(known, len(ids)):
            key = (chain, depth, ids[depth])
            if chain == NONE or self._chain_ends[chain] != depth:
                chain = self._pool.directory.add_chain(chain, depth)
                self._chain_ends.append(depth)
            self._chain_ends[chain] += 1
            self._chains[key] = chain
        return chain
