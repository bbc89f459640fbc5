"""What a pool asks of an eviction policy. The base class is LRU, as in vLLM's block pool."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.leaf_heap import KeptLeaves

FIRST_IN_LINE: Final = -2
MOST_GAPS: Final = 256


class Leaves:
    """Extents in order: the lowest rank first, and then the least recently used.

    Most are added in that order, and those only join the end of a line. The others go in a heap.
    An extent's `slot` is its place in the heap, or FIRST_IN_LINE less its place in the line.
    """

    def __init__(self) -> None:
        self.size: i64 = 0
        self.heap: list[Extent] = []
        self.line: list[Extent | None] = []  # None where one has been removed
        self.front: i64 = 0  # all before this place are None
        self.last_rank = 0.0
        self.last_used: i64 = 0

    def first(self) -> Extent:
        """There must be one."""
        if self.size == len(self.heap):
            return self.heap[0]
        while (extent := self.line[self.front]) is None:
            self.front += 1
        return self.heap[0] if self.heap and _before(self.heap[0], extent) else extent

    def add(self, extent: Extent) -> None:
        in_line = self.size - len(self.heap)
        self.size += 1
        if in_line > 0 and _is_less(extent.rank, extent.used, self.last_rank, self.last_used):
            self.heap.append(extent)
            self._settle(extent, len(self.heap) - 1)
            return
        if len(self.line) > 4 * in_line + MOST_GAPS:
            self._close_gaps()
        self.last_rank, self.last_used = extent.rank, extent.used
        self._join_line(extent)

    def remove(self, extent: Extent) -> None:
        self.size -= 1
        if extent.slot <= FIRST_IN_LINE:
            self.line[FIRST_IN_LINE - extent.slot] = None
        elif (last := self.heap.pop()) is not extent:
            self._settle(last, extent.slot)
        extent.slot = NONE

    def _join_line(self, extent: Extent) -> None:
        extent.slot = FIRST_IN_LINE - len(self.line)
        self.line.append(extent)

    def _close_gaps(self) -> None:
        line, self.line, self.front = self.line, [], 0
        for extent in line:
            if extent is not None:
                self._join_line(extent)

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
    return _is_less(a.rank, a.used, b.rank, b.used)


def _is_less(rank: float, used: i64, other_rank: float, other_used: i64) -> bool:
    return rank < other_rank or (rank == other_rank and used < other_used)


class Policy:
    """Orders the leaves that no request pins. Most policies only override `rank`."""

    def __init__(self) -> None:
        self.leaves: Final = Leaves()
        # SGLang's way: what one insert adds is a node, and a node is evicted whole.
        self.whole_nodes = False
        # True where the last use is all that counts, so that an extent can simply grow.
        self.forgets_history = False
        self.is_lru = False  # the engines' own order, for which they have further rules
        self.reads_clock = False  # its choice of victim depends on `now`
        self.now: i64 = 0

    def rank(self, extent: Extent) -> float:
        """The lowest goes first. Asked when the extent becomes an idle leaf."""
        return 0.0

    def list_in(self, leaves: KeptLeaves, leaf: Extent, now: i64) -> None:
        """For a tier, which has leaves of its own."""
        leaves.free.add(self.rank(leaf), leaf)

    def round_at(self, now: i64) -> i64:
        """When this changes, all leaves are ranked again."""
        return 0

    def add(self, extent: Extent) -> None:
        """The extent has become an idle leaf."""
        extent.rank = self.rank(extent)
        self.leaves.add(extent)

    def remove(self, extent: Extent) -> None:
        """The extent is an idle leaf no longer."""
        self.leaves.remove(extent)

    def victim(self) -> Extent:
        return self.leaves.first()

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
