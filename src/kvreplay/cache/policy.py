"""What a pool asks of an eviction policy. The base class is LRU, as in vLLM's block pool."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Extent


class Leaves:
    """A heap of extents, the lowest rank first and then the least recently used."""

    def __init__(self) -> None:
        self.heap: list[Extent] = []

    def add(self, extent: Extent) -> None:
        self.heap.append(extent)
        self._settle(extent, len(self.heap) - 1)

    def remove(self, extent: Extent) -> None:
        last = self.heap.pop()
        if last is not extent:
            self._settle(last, extent.slot)
        extent.slot = NONE

    def _settle(self, extent: Extent, slot: i64) -> None:
        heap = self.heap
        while slot > 0:
            above = heap[(slot - 1) >> 1]
            if not _before(extent, above):
                break
            heap[slot] = above
            above.slot, slot = slot, above.slot
        size: i64 = len(heap)
        while 2 * slot + 1 < size:
            below = heap[2 * slot + 1]
            if 2 * slot + 2 < size and _before(heap[2 * slot + 2], below):
                below = heap[2 * slot + 2]
            if not _before(below, extent):
                break
            heap[slot] = below
            below.slot, slot = slot, below.slot
        heap[slot] = extent
        extent.slot = slot


def _before(a: Extent, b: Extent) -> bool:
    return a.rank < b.rank or (a.rank == b.rank and a.used < b.used)


class Policy:
    """Orders the leaves that no request pins. Most policies only override `rank`."""

    def __init__(self) -> None:
        self.leaves = Leaves()
        # SGLang's way: what one insert adds is a node, and a node is evicted whole.
        self.whole_nodes = False
        # True where the last use is all that counts, so that an extent can simply grow.
        self.forgets_history = False
        self.reads_clock = False  # its choice of victim depends on `now`
        self.now: i64 = 0

    def rank(self, extent: Extent) -> float:
        """The lowest goes first. Asked when the extent becomes an idle leaf."""
        return 0.0

    def add(self, extent: Extent) -> None:
        """The extent has become an idle leaf."""
        extent.rank = self.rank(extent)
        self.leaves.add(extent)

    def remove(self, extent: Extent) -> None:
        """The extent is an idle leaf no longer."""
        self.leaves.remove(extent)

    def victim(self) -> Extent:
        return self.leaves.heap[0]

    def share(self, victim: Extent, needed: i64) -> i64:
        """How many blocks to take from the victim's tail."""
        return min(needed, victim.end - victim.start)

    def inserted(self, extent: Extent) -> None:
        """The pool has added the extent. A policy may split it."""

    def released(self, tip: Extent) -> None:
        """A request is about to let go of the path to `tip`. A policy may split its extents."""

    def dropping(self, extent: Extent, blocks: i64, expired: bool) -> None:
        """The pool is about to drop the extent's last `blocks` blocks."""

    def cleared(self) -> None:
        """The pool has lost everything, as at a restart."""
