"""Leaves in the order of any keys, some of which are protected for a while."""

# Compiled by mypyc.
from heapq import heapify, heappop, heappush
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import Extent

MOST_STALE: Final = 256  # entries in a heap, beyond as many as were live


class LeafHeap:
    """The lowest key first, then the least recently used, then the deepest.

    A leaf's `slot` is a ticket, and an entry with another ticket is stale.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[object, int, int, int, Extent]] = []
        self.longest: i64 = MOST_STALE

    def add(self, key: object, leaf: Extent) -> None:
        if len(self.entries) > self.longest:
            self.entries = [each for each in self.entries if each[4].slot == each[3]]
            heapify(self.entries)
            self.longest = 2 * len(self.entries) + MOST_STALE
        heappush(self.entries, (key, int(leaf.used), -int(leaf.end), int(leaf.slot), leaf))

    def first(self) -> Extent | None:
        entries = self.entries
        while entries and entries[0][4].slot != entries[0][3]:
            heappop(entries)
        return entries[0][4] if entries else None


class KeptLeaves:
    """Those in `kept` go only when none is left in `free`."""

    def __init__(self) -> None:
        self.free: Final = LeafHeap()
        self.kept: Final = LeafHeap()
        self.deadlines: list[tuple[int, int, object, Extent]] = []  # a heap, with ticket and key

    def add(self, key: object, kept_until: int, leaf: Extent) -> None:
        if kept_until > int(leaf.used_at):
            heappush(self.deadlines, (kept_until, int(leaf.slot), key, leaf))
            self.kept.add(key, leaf)
        else:
            self.free.add(key, leaf)

    def first(self, now: i64) -> Extent:
        """There must be one."""
        while self.deadlines and self.deadlines[0][0] <= int(now):
            _, ticket, key, due = heappop(self.deadlines)
            if due.slot == ticket:
                self.free.add(key, due)
        leaf = self.free.first() or self.kept.first()
        assert leaf is not None
        return leaf

    def take_all(self) -> list[Extent]:
        entries = self.free.entries + self.kept.entries
        self.free.entries, self.kept.entries, self.deadlines = [], [], []
        return list(dict.fromkeys([each[4] for each in entries if each[4].slot == each[3]]))
