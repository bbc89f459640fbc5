"""Extents, and the directory that finds them.

A block is (chain, depth), and a prefix is the path from the root down to a depth of a chain; see
`BlockTree`. Only leaves are ever evicted, so a pool holds every ancestor of a block that it holds.
"""

# Compiled by mypyc.
from __future__ import annotations

from typing import Final

from librt.vecs import append
from mypy_extensions import i32, i64, mypyc_attr

from kvreplay.arrays import Ints
from kvreplay.cache.vectors import as_narrow_vector

NONE: Final[i64] = -1
LONGEST_WALK: Final = 4  # along a chain's holders, before they are indexed by pool


class Operations:
    """A count that puts events in order. Pools share one if a tier compares their blocks."""

    def __init__(self) -> None:
        self.count: i64 = 0


@mypyc_attr(free_list_len=1)
class Extent:
    """Blocks `start` to `end` of one chain in one pool, all with the same history."""

    def __init__(self, pool: i64, chain: i64, start: i64, end: i64, parent: Extent | None) -> None:
        self.pool = pool
        self.chain = chain
        self.start = start
        self.end = end
        self.parent = parent
        self.children: i64 = 0
        self.pins: i64 = 1
        self.node_child: Extent | None = None  # continues this radix node on another chain
        self.next_holder: Extent | None = None  # the directory's next entry for this chain
        self.crowd: list[Extent | None] | None = None  # all those entries by pool, if they are many
        # A hybrid model's checkpoint at `end`; and, on that checkpoint, the way back here.
        self.checkpoint: Extent | None = None
        self.anchor: Extent | None = None
        self.copies: list[Extent] | None = None  # if there are several; see `Copies`
        # History. `created` and `used` are readings of the pool's `Operations`.
        self.created: i64 = 0
        self.used: i64 = 0
        self.uses: i64 = 0
        self.used_at: i64 = 0
        self.request: i64 = NONE
        self.prompt_blocks: i64 = 0
        # For the eviction policy, which alone gives them a meaning. `slot` is for `Leaves`.
        self.rank = 0.0
        self.slot: i64 = NONE
        self.queue: i64 = 0  # which of its queues, for a policy that has several
        self.frequency: i64 = 0

    def inherit(self, earlier: Extent) -> None:
        """Take on the history that these blocks had in a tier."""
        self.uses = max(self.uses, earlier.uses)
        self.created = min(self.created, earlier.created)

    def split(self, depth: i64) -> Extent:
        """Cut off and return the part above `depth`. References to this extent stay right."""
        parent = self.parent
        upper = Extent(self.pool, self.chain, self.start, depth, parent)
        upper.children = 1
        upper.pins = self.pins
        upper.created = self.created
        upper.used = self.used
        upper.uses = self.uses
        upper.used_at = self.used_at
        upper.request = self.request
        upper.prompt_blocks = self.prompt_blocks
        upper.rank = self.rank
        upper.queue = self.queue
        upper.frequency = self.frequency
        if parent is not None and parent.node_child is self:
            parent.node_child = upper
        self.parent = upper
        self.start = depth
        return upper


class Directory:
    """The chains of a trace and, for each, the deepest extent of every pool that holds any."""

    def __init__(self, parent: Ints, start: Ints, pools: i64 = 1) -> None:
        self.pools = pools
        self.parent = as_narrow_vector(parent)
        self.start = as_narrow_vector(start)
        self.reached = as_narrow_vector(start)  # the depth down to which a chain has ever been held
        self.holders: Final[list[Extent | None]] = [None] * len(start)

    def add_chain(self, parent: i64, start: i64) -> i64:
        self.parent = append(self.parent, i32(parent))
        self.start = append(self.start, i32(start))
        self.reached = append(self.reached, i32(start))
        self.holders.append(None)
        return len(self.holders) - 1

    def parent_of(self, chain: i64) -> i64:
        return i64(self.parent[chain])

    def start_of(self, chain: i64) -> i64:
        return i64(self.start[chain])

    def reach(self, chain: i64, depth: i64) -> None:
        self.reached[chain] = max(self.reached[chain], i32(depth))

    def chain_at(self, chain: i64, depth: i64) -> i64:
        """The chain that holds block `depth` of the path to `chain`."""
        while self.start_of(chain) > depth:
            chain = self.parent_of(chain)
        return chain

    def run_end(self, chain: i64, depth: i64, end: i64) -> i64:
        """Where the path to (`chain`, `end`) leaves the chain that holds its block `depth`."""
        while self.start_of(chain) > depth:
            end = min(end, self.start_of(chain))
            chain = self.parent_of(chain)
        return end

    def common(self, chain: i64, depth: i64, other: i64, other_depth: i64) -> i64:
        """The blocks that two prefixes share."""
        depth = min(depth, other_depth)
        while chain != other:  # a parent has a lower number than its child
            chain, other = max(chain, other), min(chain, other)
            chain, depth = self.parent_of(chain), min(depth, self.start_of(chain))
        return depth

    def ever_held(self, chain: i64, depth: i64) -> i64:
        """The longest part of a prefix that some pool has held at some time."""
        while chain != NONE:
            start = self.start_of(chain)
            if start < depth:
                if (reached := i64(self.reached[chain])) > start:
                    return min(depth, reached)
                depth = start
            chain = self.parent_of(chain)
        return 0

    def note_held(self, chain: i64, depth: i64) -> None:
        """Record a whole prefix for `ever_held`."""
        while chain != NONE:
            start = self.start_of(chain)
            if start < depth:
                ancestors_are_noted = i64(self.reached[chain]) > start
                self.reach(chain, depth)
                if ancestors_are_noted:
                    return
                depth = start
            chain = self.parent_of(chain)

    def find(self, pool: i64, chain: i64) -> Extent | None:
        extent = self.holders[chain]
        if extent is not None and extent.crowd is not None:
            return extent.crowd[pool]
        passed: i64 = 0
        while extent is not None and extent.pool != pool:
            extent = extent.next_holder
            passed += 1
        if passed > LONGEST_WALK:
            self._index_holders(chain)
        return extent

    def extents_of(self, pool: i64) -> list[Extent]:
        """All that a pool holds. This looks at every chain, so it is for checks only."""
        extents = []
        for chain in range(len(self.holders)):
            extent = self.find(pool, chain)
            while extent is not None and extent.chain == chain:
                extents.append(extent)
                extent = extent.parent
        return extents

    def enter(self, extent: Extent) -> None:
        extent.next_holder = first = self.holders[extent.chain]
        self.holders[extent.chain] = extent
        if first is not None and first.crowd is not None:
            extent.crowd = first.crowd
            first.crowd[extent.pool] = extent

    def leave(self, extent: Extent) -> None:
        before = self.holders[extent.chain]
        if before is extent:
            self.holders[extent.chain] = extent.next_holder
        else:
            while before is not None and before.next_holder is not extent:
                before = before.next_holder
            assert before is not None
            before.next_holder = extent.next_holder
        extent.next_holder = None
        if extent.crowd is not None:
            extent.crowd[extent.pool] = None
            extent.crowd = None

    def _index_holders(self, chain: i64) -> None:
        crowd: list[Extent | None] = [None] * self.pools
        extent = self.holders[chain]
        while extent is not None:
            crowd[extent.pool], extent.crowd = extent, crowd
            extent = extent.next_holder
