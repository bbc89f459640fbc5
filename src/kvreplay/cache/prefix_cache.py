"""A cache that the user's own simulator drives, a request at a time."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from kvreplay.cache.extent import NONE, Directory, Extent
from kvreplay.cache.growing import GrowingTree, is_count
from kvreplay.cache.hit_rule import block_limits
from kvreplay.cache.policies.plugin import Units
from kvreplay.cache.policies.table import ENDLESS_BLOCKS, choose_policy, make_policy
from kvreplay.cache.pool import BlockPool
from kvreplay.cache.replay import access
from kvreplay.errors import DataError, UsageError
from kvreplay.plugins.interfaces import EvictionPolicy


@dataclass(frozen=True, eq=False)
class Pin:
    """A request's hold on a `PrefixCache`, until it is given to `release`."""

    hit_tokens: int


class PrefixCache:
    """Follows the rules of replay. It remembers the id of every distinct block that it has seen.

    `on_evict` is called with the ids of blocks that have left, before the call that evicts returns.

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
        on_evict: Callable[[list[Hashable]], object] | None = None,
    ) -> None:
        choice = choose_policy(policy)
        if (capacity_blocks is None) != (choice == "infinite"):
            raise UsageError("every policy but infinite takes capacity_blocks")
        capacity = ENDLESS_BLOCKS if capacity_blocks is None else capacity_blocks
        if not (is_count(capacity, 0) and is_count(block_size, 1)):
            raise UsageError("expected a whole capacity_blocks from 0, and block_size from 1")
        capacity, self._block_size = int(capacity), int(block_size)
        if ttl_s is not None and not 1e-9 <= ttl_s <= 1e9:
            raise UsageError(f"ttl_s must be between 1e-9 and 1e9, got {ttl_s}")
        if not (on_evict is None or callable(on_evict)):
            raise UsageError(f"on_evict: expected a function of a list of ids, got {on_evict!r}")
        empty, units = np.empty(0, dtype=np.int64), Units(1e9, self._block_size, self._block_size)
        self._pool = BlockPool(
            Directory(empty, empty), 0, make_policy(choice, capacity, units), capacity
        )
        self._pool.ttl = round((ttl_s or 0) * 1e9)
        self._pool.changes = [] if on_evict else None
        self._on_evict = on_evict
        self._tree = GrowingTree()
        # Each one's tip, private blocks, request and full blocks.
        self._pins: dict[Pin, tuple[Extent | None, int, int, int]] = {}
        self._requests = 0
        self._last_time_ns: int = NONE

    def __len__(self) -> int:
        """The blocks held, pinned or not."""
        return self._pool.capacity - self._pool.free

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> NoReturn:
        raise UsageError("a PrefixCache cannot be copied or pickled; make one for each replica")

    def match(
        self, hash_ids: Sequence[Hashable], input_tokens: int, time_s: float | None = None
    ) -> int:
        """The tokens that would hit at `time_s`, or just after the last access. Changes nothing."""
        ids = self._tree.of_prompt(hash_ids, input_tokens, self._block_size, self._requests)
        cacheable, hittable, _ = block_limits(int(input_tokens), self._block_size)
        pool, (chain, depth) = self._pool, self._tree.walk(ids, cacheable)
        hit, _ = pool.lookup(chain, hittable, depth)
        if time_s is not None and pool.ttl:
            expired_by, extent = self._nanoseconds(time_s) - pool.ttl, pool.locate(chain, hit)
            while extent is not None and extent.pins == 0 and extent.used_at <= expired_by:
                hit, extent = extent.start, extent.parent
        return hit * self._block_size

    def access(
        self, hash_ids: Sequence[Hashable], input_tokens: int, time_s: float | None = None
    ) -> int:
        """Run a request, and return the tokens that hit.

        `time_s` is for `ttl_s` and for a policy's `last_used_s`. Until one is given, requests come
        a second apart.
        """
        request = self._requests
        hit = access(self._pool, request, *self._arrive(hash_ids, input_tokens, time_s))
        self._report()
        return hit * self._block_size

    def pin(
        self, hash_ids: Sequence[Hashable], input_tokens: int, time_s: float | None = None
    ) -> Pin | None:
        """Start a request: its blocks are cached, and are not evicted until it is released.

        None if they do not fit beside those that are pinned; then nothing is evicted for it.
        """
        pool, request = self._pool, self._requests
        chain, cacheable, hittable, allocated = self._arrive(hash_ids, input_tokens, time_s)
        (hit, shared), pin = pool.lookup(chain, hittable, cacheable), None
        if allocated - pool.pinned_part(chain, shared) <= pool.free + pool.idle:
            tip, pin = pool.pin(chain, shared), Pin(hit * self._block_size)
            pool.allocate(allocated - shared)
            tip = pool.commit(tip, chain, cacheable)
            self._pins[pin] = tip, allocated - cacheable, request, cacheable
        self._report()
        return pin

    def release(self, pin: Pin, time_s: float | None = None) -> None:
        """End that request. Its full blocks stay cached, as the most recently used."""
        if not isinstance(pin, Pin) or pin not in self._pins:
            raise UsageError(f"release: {pin!r} is not one of this cache's, or is released already")
        self._advance(time_s)
        self._pool.release(*self._pins.pop(pin))
        self._report()

    def _arrive(
        self, hash_ids: Sequence[Hashable], tokens: int, time_s: float | None
    ) -> tuple[int, int, int, int]:
        """Its chain, and its `block_limits`."""
        tree, directory = self._tree, self._pool.directory
        ids = tree.of_prompt(hash_ids, tokens, self._block_size, self._requests)
        self._advance(time_s)
        self._requests += 1
        limits = block_limits(int(tokens), self._block_size)
        if (chain := tree.add(ids, limits[0])) == len(directory.start):
            directory.add_chain(tree.parent[chain], tree.start[chain])
        return chain, *limits

    def _advance(self, time_s: float | None) -> None:
        if time_s is not None:
            self._last_time_ns = self._nanoseconds(time_s)
        elif self._pool.ttl:
            raise UsageError("a cache with ttl_s needs the time_s of each access")
        is_timed = self._last_time_ns != NONE
        self._pool.advance(self._last_time_ns if is_timed else self._requests * 10**9)

    def _report(self) -> None:
        if self._on_evict and (changes := self._pool.changes):
            self._pool.changes = []
            runs = (self._tree.ids_of(*run) for *run, came in changes if not came)
            if ids := [each for run in runs for each in reversed(run)]:
                self._on_evict(ids)

    def _nanoseconds(self, time_s: float) -> int:
        if not 0 <= time_s < 9e9 or round(time_s * 1e9) < self._last_time_ns:
            raise DataError(
                f"request {self._requests}: time_s {time_s} is before the last request's, or is "
                "not from 0 to 9e9"
            )
        return round(time_s * 1e9)
