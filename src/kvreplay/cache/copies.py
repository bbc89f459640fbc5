"""Blocks that vLLM has computed again although they were cached, and so holds twice.

In vLLM 0.35.0 a hit takes the copy that was cached first, and each copy has its own place in the
LRU order. A block can be hit for as long as any copy is left. So an extent stands for the copy that
will be the last to go, and the others are spares that only take room.
"""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.policy import Leaves


class Copies:
    """A copy is an extent whose `anchor` lists it, and whose `request` computed it and holds it.

    An idle one ranks by its last use and then, as a request frees its blocks, deepest first. A
    spare loses its tail a block at a time, and its anchor is split there only if that is needed.
    """

    def __init__(self) -> None:
        self.spares: Final = Leaves()

    def add(self, extent: Extent, request: i64) -> Extent:
        """A new copy, which is yet to be held."""
        if extent.copies is None:
            first = _copy_of(extent, extent.start, extent.end, extent)
            first.rank, first.request = float(extent.used), NONE
            extent.copies = [first]
        copy = _copy_of(extent, extent.start, extent.end, extent)
        copy.pins, copy.request = 0, request
        extent.copies.append(copy)
        return copy

    def hold(self, extent: Extent, copy: Extent) -> i64:
        """Before the extent itself is pinned. Returns by how much the spare blocks grow."""
        grown: i64 = 0
        if copy.slot != NONE:
            self.spares.remove(copy)
            grown -= copy.end - copy.start
        copy.pins += 1
        for other in extent.copies or []:
            if other.pins == 0 and other.slot == NONE:  # the idle extent stood for it
                self.spares.add(other)
                grown += other.end - other.start
        return grown

    def release(self, extent: Extent, request: i64) -> i64:
        """After the extent itself is unpinned. Returns by how much the spare blocks grow."""
        copies = extent.copies
        assert copies is not None
        copy = copies[0]
        for other in copies:
            if other.request == request:
                copy, other.request = other, NONE
        copy.pins -= 1
        copy.rank, copy.used_at = float(extent.used), extent.used_at
        if copy.pins > 0 or extent.pins == 0:
            return 0
        self.spares.add(copy)
        return copy.end - copy.start

    def found_idle(self, extent: Extent | None, depth: i64) -> i64:
        """The blocks down to `depth` of a pinned path, of which a hit would take a spare."""
        blocks: i64 = 0
        while extent is not None and self.spares.size > 0:
            start = extent.start
            for copy in extent.copies or []:
                end = max(start, min(depth, copy.end))
                blocks += end - start if copy.pins == 0 else 0
                start = end
            extent = extent.parent
        return blocks

    def split(self, upper: Extent, lower: Extent) -> None:
        """The extent `lower`, which has copies, has just been split."""
        upper.copies = []
        for copy in list(lower.copies or []):
            part = _copy_of(upper, upper.start, min(upper.end, copy.end), copy)
            upper.copies.append(part)
            if copy.slot != NONE:
                self.spares.remove(copy)
                self.spares.add(part)
            copy.start, copy.used = lower.start, -lower.start
            if copy.end <= copy.start:
                _forget(copy)
            elif part.slot != NONE:
                self.spares.add(copy)

    def drop_all(self, extent: Extent) -> i64:
        """The spares of an idle extent. Returns their blocks."""
        blocks: i64 = 0
        for copy in extent.copies or []:
            if copy.slot != NONE:
                self.spares.remove(copy)
                blocks += copy.end - copy.start
        extent.copies = None
        return blocks

    def evict(self, needed: i64) -> i64:
        """Up to so many blocks of the first spare. Returns how many."""
        spare = self.spares.first()
        blocks = min(needed, spare.end - spare.start)
        spare.end -= blocks
        if spare.end == spare.start:
            self.spares.remove(spare)
            _forget(spare)
        return blocks


def _copy_of(anchor: Extent, start: i64, end: i64, like: Extent) -> Extent:
    copy = Extent(anchor.pool, anchor.chain, start, end, None)
    copy.anchor, copy.used = anchor, -start
    copy.pins, copy.request = like.pins, like.request
    copy.rank, copy.used_at = like.rank, like.used_at
    return copy


def _forget(copy: Extent) -> None:
    anchor = copy.anchor
    assert anchor is not None
    assert anchor.copies is not None
    anchor.copies.remove(copy)
    if len(anchor.copies) == 1:
        anchor.copies = None
