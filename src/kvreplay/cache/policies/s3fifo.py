"""S3-FIFO (Yang et al., SOSP 2023), restricted to leaves.

New blocks enter a small queue, which is drained while it holds a tenth of the capacity or more.
A leaf that was reused gets a second chance in the main queue, together with the ancestors that no
other request has used since. Blocks dropped from the small queue are remembered as ghosts; a run
of ghosts that starts an insert goes straight to the main queue.
"""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import Extent
from kvreplay.cache.policy import Leaves, Policy
from kvreplay.cache.tier import Tier

SMALL: Final = 0
MAIN: Final = 1
MOST_FREQUENCY: Final = 3


class S3Fifo(Policy):
    """`leaves` is the main queue, and an extent's rank is its place in its queue."""

    def __init__(self, capacity: i64) -> None:
        super().__init__()
        self.small = Leaves()
        self.small_blocks: i64 = 0
        self.small_target = capacity // 10
        self.ghosts = Tier(capacity - self.small_target)
        self.places: i64 = 0

    def add(self, extent: Extent) -> None:
        (self.leaves if extent.queue == MAIN else self.small).add(extent)

    def remove(self, extent: Extent) -> None:
        (self.leaves if extent.queue == MAIN else self.small).remove(extent)

    def victim(self) -> Extent:
        while True:
            small_is_full = self.small_blocks >= self.small_target or self.leaves.size == 0
            leaf = (self.small if self.small.size > 0 and small_is_full else self.leaves).first()
            if leaf.frequency == 0:
                return leaf
            self._requeue(leaf)

    def share(self, victim: Extent, needed: i64) -> i64:
        if victim.queue == SMALL and self.leaves.size > 0:
            needed = min(needed, self.small_blocks - self.small_target + 1)
        return min(needed, victim.end - victim.start)

    def inserted(self, extent: Extent) -> None:
        self.places += 1
        extent.rank = float(self.places)
        parent, start = extent.parent, extent.start
        known = start
        if parent is None or parent.queue == MAIN or parent.created != extent.created:
            known = self.ghosts.reach(extent.chain, start, extent.end)
        if extent.anchor is not None and known < extent.end:  # a checkpoint stays in one piece
            known = start
        self.ghosts.discard(extent.chain, start, extent.end)
        self.small_blocks += extent.end - known
        if known > start:
            (extent.split(known) if known < extent.end else extent).queue = MAIN

    def released(self, tip: Extent) -> None:
        extent: Extent | None = tip
        while extent is not None:
            if extent.uses > 0:
                extent.frequency = min(extent.frequency + 1, MOST_FREQUENCY)
            extent = extent.parent

    def dropping(self, extent: Extent, blocks: i64, expired: bool) -> None:
        if extent.queue == MAIN:
            return
        self.small_blocks -= blocks
        if not expired:
            self.ghosts.put(extent.chain, extent.end - blocks, extent.end, 0)

    def cleared(self) -> None:
        self.ghosts.clear()

    def _requeue(self, leaf: Extent) -> None:
        self.remove(leaf)
        self.places += 1
        extent: Extent | None = leaf
        while extent is not None and extent.used == leaf.used:
            if extent.queue == SMALL:
                self.small_blocks -= extent.end - extent.start
            extent.frequency = max(extent.frequency - 1, 0) if extent.queue == MAIN else i64(0)
            extent.queue = MAIN
            extent.rank = float(self.places)
            extent = extent.parent
        self.add(leaf)
