"""The block pool, shared by replay and by the replicas of the serving simulation."""

# Compiled by mypyc.
from __future__ import annotations

from collections import Counter
from heapq import heappop, heappush
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.copies import Copies
from kvreplay.cache.extent import NONE, Directory, Extent, Operations
from kvreplay.cache.named_pages import NamedPages
from kvreplay.cache.policy import Policy
from kvreplay.cache.tier import Tier

LONG_AGO: Final = 1 << 60  # in operations


class BlockPool:
    """Every block is free, private to a request, pinned in the cache, or idle in the cache.

    Private blocks (prompt blocks not yet committed, a partial tail, a reply under way) are only a
    count. A request's hold on the cache is its `tip`, the deepest extent that it pins.
    """

    def __init__(
        self,
        directory: Directory,
        index: i64,
        policy: Policy,
        capacity: i64,
        operations: Operations | None = None,
    ) -> None:
        self.directory: Final = directory
        self.index = index
        self.policy: Final = policy
        self.capacity = capacity
        self.free = capacity
        self.idle: i64 = 0
        self.idle_limit = capacity
        self.defers_evictions = False  # so that `free` can fall below 0, until `make_free`
        self.below: Tier | None = None  # receives what is evicted
        self.checkpoint_store: BlockPool | None = None  # this pool, or one for checkpoints alone
        self.named_pages: NamedPages | None = None
        self.copies: Final = Copies()
        self.ttl: i64 = 0  # in the unit of `now`; 0 for none
        self.now: i64 = 0
        self.operations: Final = operations or Operations()
        self.expiring: list[tuple[int, int, Extent]] = []
        self.queued_to_expire: i64 = 0
        # If it is a list: the chain, start and end of blocks, and whether they came or went.
        self.changes: list[tuple[int, int, int, bool]] | None = None

    def used(self) -> i64:
        """The blocks that requests hold."""
        return self.capacity - self.free - self.idle

    def match(self, chain: i64, depth: i64) -> i64:
        """How many blocks of a prefix are here. Changes nothing."""
        directory = self.directory
        while chain != NONE:
            start = directory.start_of(chain)
            if start < depth:
                extent = directory.find(self.index, chain)
                if extent is not None:
                    return min(depth, extent.end)
                depth = start
            chain = directory.parent_of(chain)
        return 0

    def locate(self, chain: i64, depth: i64) -> Extent | None:
        """The extent that holds the last block of a prefix that is here. Changes nothing."""
        if depth == 0:
            return None
        extent = self.directory.find(self.index, self.directory.chain_at(chain, depth - 1))
        while extent is not None and extent.start >= depth:
            extent = extent.parent
        return extent

    def pinned_part(self, chain: i64, depth: i64) -> i64:
        """How many blocks of a prefix that is here are pinned already. Changes nothing."""
        extent = self.locate(chain, depth)
        while extent is not None and extent.pins == 0:
            extent = extent.parent
        return i64(0) if extent is None else min(depth, extent.end)

    def free_to_pin(self, chain: i64, depth: i64) -> i64:
        """How many blocks of a prefix that is here a hit would find pinned. Changes nothing."""
        depth = self.pinned_part(chain, depth)
        return depth - self.copies.found_idle(self.locate(chain, depth), depth)

    def lookup(self, chain: i64, hittable: i64, cacheable: i64) -> tuple[i64, i64]:
        """A request's hit blocks, and the blocks that it would pin. Changes nothing.

        The block with the last prompt token is recomputed even if it is cached. vLLM pins that
        block with the rest, and SGLang does not.
        """
        cached = self.match(chain, cacheable)
        hit = min(cached, hittable)
        return hit, hit if self.policy.whole_nodes else cached

    def pin(self, chain: i64, depth: i64, held: Extent | None = None) -> Extent | None:
        """Protect a prefix that is here, of which `held` is pinned already, and return its tip."""
        tip = self.cut(chain, depth)
        self._pin(tip, held)
        return tip

    def cut(self, chain: i64, depth: i64) -> Extent | None:
        """Make an extent, and a radix node, end with a prefix that is here; return that extent."""
        tip = self.locate(chain, depth)
        if tip is None:
            return None
        if depth < tip.end:
            lower = tip
            tip = self._split(lower, depth)
            if self.policy.whole_nodes:
                self._split_node(tip, lower)
        elif tip.node_child is not None:
            self._split_node(tip, tip.node_child)
        return tip

    def refresh(self, chain: i64, depth: i64) -> None:
        """Under LRU, make a prefix that is here the newest, as any look-up does in SGLang."""
        tip = self.cut(chain, depth) if self.policy.is_lru else None
        if tip is None:
            return
        self.operations.count += 1
        extent: Extent | None = tip
        while extent is not None:
            extent.used = self.operations.count
            extent = extent.parent
        if tip.slot != NONE:
            self.policy.remove(tip)
            self.policy.add(tip)

    def make_free(self, blocks: i64) -> None:
        """Evict until so many blocks are free, or none is idle."""
        self.defers_evictions = False
        blocks = min(blocks, self.free + self.idle)
        self.allocate(blocks)
        self.free += blocks

    def adopt(self, checkpoint: Extent) -> None:
        """Turn private blocks into a pinned extent that is no part of a prefix."""
        self.operations.count += 1
        checkpoint.created = self.operations.count
        self.policy.inserted(checkpoint)

    def pin_page(self, page: Extent) -> None:
        self._pin(page, None)

    def put_first(self, page: Extent) -> None:
        """Under LRU, make an idle page older than any that has not been put first."""
        if page.pins == 0 and self.policy.is_lru:
            self.policy.remove(page)
            self.operations.count += 1
            page.used = self.operations.count - LONG_AGO
            self.policy.add(page)

    def leave_copies(self, blocks: i64, request: i64) -> None:
        """Replay's stand-in for `Copies`: blocks that take room, and never hit."""
        blocks = min(blocks, self.free + self.idle)
        if blocks > 0:
            self.allocate(blocks)
            self.release(
                self.commit(None, self.directory.add_chain(NONE, 0), blocks), 0, request, 0
            )

    def touch(self, checkpoint: Extent, request: i64, prompt_blocks: i64) -> None:
        self._pin(checkpoint, None)
        self.release(checkpoint, 0, request, prompt_blocks)

    def allocate(self, blocks: i64) -> None:
        """Take private blocks, evicting as needed. There must be `free + idle` of them."""
        if self.free < blocks and not self.defers_evictions:
            while self.free < blocks:
                self._evict(blocks - self.free)
            self.trim_tiers()
        self.free -= blocks

    def commit(
        self, tip: Extent | None, chain: i64, depth: i64, copier: i64 = NONE
    ) -> Extent | None:
        """Turn private blocks into the prefix from `tip` down to `depth`; return the new tip.

        Those that are here already are freed, unless they are to be the copies of a request.
        """
        held = 0 if tip is None else tip.end
        if depth <= held:
            return tip
        if tip is None or tip.children > 0:
            present = self.match(chain, depth)
            if present > held:
                above, tip = tip, self.cut(chain, present)
                self._pin(tip, above, copier)
                self.free += present - held if copier == NONE else 0
                held = present
        self.operations.count += 1
        same_node = False
        while held < depth:
            end = self.directory.run_end(chain, held, depth)
            tip = self._append(tip, self.directory.chain_at(chain, held), held, end, same_node)
            same_node = self.policy.whole_nodes
            held = end
        return tip

    def release(self, tip: Extent | None, private: i64, request: i64, prompt_blocks: i64) -> None:
        """Free a request's private blocks and unpin its prefix, which becomes the newest."""
        self.free += private
        if tip is None:
            return
        self.policy.released(tip)
        self.operations.count = used = self.operations.count + 1
        if tip.anchor is None:
            prompt_blocks = min(prompt_blocks, tip.end)
        extent: Extent | None = tip
        while extent is not None:
            extent.used = used
            extent.used_at = self.now
            extent.uses += 1
            extent.request = request
            extent.prompt_blocks = prompt_blocks
            extent.pins -= 1
            if extent.pins == 0:
                self.idle += extent.end - extent.start
            if extent.copies is not None:
                self.idle += self.copies.release(extent, request)
            extent = extent.parent
        if tip.pins == 0 and tip.children == 0:
            self._offer(tip)
        if self.idle > self.idle_limit:
            while self.idle > self.idle_limit:
                self._evict(self.idle - self.idle_limit)
            self.trim_tiers()

    def own_from(self, chain: i64, depth: i64) -> i64:
        """Of a prefix that is here: the depth beyond which nothing pins it or branches off."""
        extent = self.locate(chain, depth)
        children: i64 = 0
        while extent is not None and extent.end <= depth:
            if extent.pins > 0 or extent.children > children:
                break
            depth, extent, children = extent.start, extent.parent, 1
        return depth

    def let_go(self, chain: i64, depth: i64, tier: Tier | None, written_to: i64) -> None:
        """Evict such a prefix from `own_from` on. A tier takes the blocks before `written_to`."""
        start = self.own_from(chain, depth)
        while depth > start:
            leaf = self.locate(chain, depth)
            assert leaf is not None
            spare_blocks, depth = self.copies.drop_all(leaf), leaf.start
            self.free += spare_blocks
            self.idle -= spare_blocks
            if tier is not None and leaf.checkpoint is not None:
                self.evict_checkpoint(leaf.checkpoint)
            if tier is not None and depth < written_to:
                tier.take(leaf, depth, min(leaf.end, written_to), self.now)
            self._drop(leaf, leaf.end - depth, expired=True)
        if tier is not None:
            tier.trim(self.now)

    def trim_tiers(self) -> None:
        if self.below is not None:
            self.below.trim(self.now)

    def inherit(self, tip: Extent | None, start: i64, earlier: Extent) -> None:
        """Give the pinned blocks from `start` to `tip` the history that some had in a tier."""
        start, extent = max(start, earlier.start), tip
        while extent is not None and min(extent.end, earlier.end) > start:
            if extent.start < earlier.end:
                if extent.end > earlier.end:
                    extent = self._split_history(extent, earlier.end)
                if extent.start < start:
                    self._split_history(extent, start)
                extent.inherit(earlier)
            extent = extent.parent

    def advance(self, now: i64) -> None:
        """Move the clock, and drop what has been idle for the time to live."""
        self.now = self.policy.now = now
        store = self.checkpoint_store
        if store is not None and store is not self:
            store.advance(now)
        if self.ttl == 0:
            return
        spares = self.copies.spares
        while spares.size > 0 and spares.first().used_at <= now - self.ttl:
            self._evict_spare(self.idle)
        while self.expiring and self.expiring[0][0] <= now - self.ttl:
            extent = heappop(self.expiring)[2]
            if extent.slot != NONE and extent.used_at <= now - self.ttl:
                self._drop(extent, extent.end - extent.start, expired=True)

    def next_expiry(self, latest: i64) -> i64:
        """The first time up to `latest` at which `advance` may drop something. Changes nothing."""
        if not self.expiring:
            return latest
        return max(self.now, min(i64(self.expiring[0][0]), latest - self.ttl) + self.ttl)

    def clear(self, tips: list[Extent]) -> None:
        """Lose everything, with what requests hold down to these tips. No tier gets any of it."""
        idle_limit, self.idle_limit = self.idle_limit, self.capacity
        while self.copies.spares.size > 0:
            self._evict_spare(self.idle)
        for tip in tips:
            extent: Extent | None = tip
            while extent is not None:
                extent.copies, extent = None, extent.parent
            self.release(tip, 0, max(0, tip.request), 0)
        for page in self._pages():
            while page.pins > 0:
                self.release(page, 0, max(0, page.request), 0)
        while self.idle > 0:
            victim = self.policy.victim()
            self._drop(victim, victim.end - victim.start, expired=True)
        self.free, self.idle_limit = self.capacity, idle_limit
        self.policy.cleared()
        store = self.checkpoint_store
        if store is not None:
            store.free = store.capacity

    def check_integrity(self, tips: list[Extent], private: i64, state_blocks: i64 = 0) -> None:
        """Recount everything, given the tips and other blocks that requests hold. For tests."""
        extents = self.directory.extents_of(self.index)
        children = Counter([extent.parent for extent in extents])
        pages = self._pages()
        pins: Counter[Extent] = Counter()
        for tip in tips:
            pinned: Extent | None = tip
            while pinned is not None:
                pins[pinned] += 1
                pinned = pinned.parent
        present = {*extents, *pages}
        assert set(pins) <= present, "a request pins blocks that have been evicted"
        for extent in extents + pages:
            parent = extent.parent
            assert extent.start < extent.end, "an extent is empty"
            assert parent is None or parent in present, "a block has outlived its parent"
            assert extent.start == (0 if parent is None else parent.end), "a prefix has a gap"
            assert extent.children == children[extent], "a count of children is wrong"
            assert extent.pins == pins[extent], "a count of pins is wrong"
            is_evictable = extent.pins == 0 and extent.children == 0
            assert (extent.slot != NONE) == is_evictable, "the policy lists the wrong leaves"
            copies = extent.copies or [extent]
            assert sum([int(copy.pins) for copy in copies]) == extent.pins, (
                "a copy's pins are wrong"
            )
        held = [copy for extent in extents + pages for copy in extent.copies or [extent]]
        cached = sum([int(extent.end - extent.start) for extent in held])
        idle = sum([int(extent.end - extent.start) for extent in held if extent.pins == 0])
        checkpoints = [extent.checkpoint for extent in extents if extent.checkpoint is not None]
        assert all(each.slot != NONE for each in checkpoints), "a checkpoint cannot be evicted"
        saved, store = sum([int(each.end) for each in checkpoints]), self.checkpoint_store or self
        if store is self:
            self._check_counts(idle + saved, cached + saved + private + state_blocks)
        else:
            self._check_counts(idle, cached + private)
            store._check_counts(saved, saved + state_blocks)

    def _check_counts(self, idle: i64, in_use: i64) -> None:
        assert self.idle == idle <= self.idle_limit, "the count of idle blocks is wrong"
        assert 0 <= self.free == self.capacity - in_use, "blocks are lost or invented"

    def _pages(self) -> list[Extent]:
        return [] if self.named_pages is None else self.named_pages.pages()

    def _pin(self, extent: Extent | None, held: Extent | None, copier: i64 = NONE) -> None:
        while extent is not None and extent is not held:
            if copier != NONE:
                self.idle += self.copies.hold(extent, self.copies.add(extent, copier))
            elif extent.copies is not None:
                self._hold_first_copy(extent)
            if extent.pins == 0:
                self.idle -= extent.end - extent.start
                if extent.children == 0:
                    self.policy.remove(extent)
            extent.pins += 1
            extent = extent.parent

    def _hold_first_copy(self, extent: Extent) -> None:
        while (copies := extent.copies) is not None:
            if copies[0].end == extent.end:
                self.idle += self.copies.hold(extent, copies[0])
                return
            self._split(extent, copies[0].end)

    def _split(self, extent: Extent, depth: i64) -> Extent:
        upper = extent.split(depth)
        if extent.copies is not None:
            self.copies.split(upper, extent)
        return upper

    def _split_history(self, extent: Extent, depth: i64) -> Extent:
        """Returns the upper part, which stays in the same radix node."""
        upper = self._split(extent, depth)
        if self.policy.whole_nodes:
            upper.node_child = extent
        return upper

    def _split_node(self, upper: Extent, lower: Extent) -> None:
        """As in SGLang, the upper half is a new node and the lower half counts as touched."""
        self.operations.count += 1
        upper.node_child = None
        upper.created = self.operations.count
        while upper.parent is not None and upper.parent.node_child is upper:
            upper = upper.parent
            upper.created = self.operations.count
        lower.used = self.operations.count
        while lower.node_child is not None:
            lower = lower.node_child
            lower.used = self.operations.count
        if lower.slot != NONE:
            self.policy.remove(lower)
            self.policy.add(lower)

    def _append(
        self, tip: Extent | None, chain: i64, start: i64, end: i64, same_node: bool
    ) -> Extent:
        directory = self.directory
        directory.reach(chain, end)
        if self.changes is not None:
            self.changes.append((chain, start, end, True))
        if tip is not None and tip.chain == chain:
            is_open = tip.pins == 1 and tip.children == 0 and tip.checkpoint is None
            if self.policy.forgets_history and is_open and tip.copies is None:
                tip.end = end
                return tip
            directory.leave(tip)
        extent = Extent(self.index, chain, start, end, tip)
        extent.created = self.operations.count
        directory.enter(extent)
        if tip is not None:
            tip.children += 1
            if same_node:
                tip.node_child = extent
        self.policy.inserted(extent)
        return extent

    def _offer(self, leaf: Extent) -> None:
        self.policy.add(leaf)
        if self.ttl > 0:
            self.queued_to_expire += 1
            heappush(self.expiring, (leaf.used_at, self.queued_to_expire, leaf))

    def _evict(self, needed: i64) -> None:
        if self.copies.spares.size > 0 and self._is_spare_next():
            self._evict_spare(needed)
            return
        victim = self.policy.victim()
        checkpoint = victim if victim.anchor is not None else victim.checkpoint
        if checkpoint is not None:  # it goes whole, and before the block that it ends on
            self.evict_checkpoint(checkpoint)
            return
        if not self.policy.whole_nodes:
            self._demote(victim, self.policy.share(victim, needed))
            return
        while victim.parent is not None and victim.parent.node_child is victim:
            parent = victim.parent
            self._demote(victim, victim.end - victim.start)
            victim = parent
        self._demote(victim, victim.end - victim.start)

    def _is_spare_next(self) -> bool:
        """Any policy but LRU takes spare copies first."""
        policy = self.policy
        if not policy.is_lru or policy.leaves.size == 0:
            return True
        return self.copies.spares.first().rank < float(policy.victim().used)

    def _evict_spare(self, needed: i64) -> None:
        blocks = self.copies.evict(needed)
        self.free += blocks
        self.idle -= blocks

    def evict_checkpoint(self, checkpoint: Extent) -> None:
        anchor, store = checkpoint.anchor, self.checkpoint_store or self
        assert anchor is not None
        if store.below is not None and anchor.end <= checkpoint.prompt_blocks:
            store.below.take(checkpoint, 0, checkpoint.end, self.now)
        store._drop(checkpoint, checkpoint.end, expired=False)

    def _demote(self, leaf: Extent, blocks: i64) -> None:
        # As vLLM's offloading does by default, a tier stores prompts only.
        start, end = leaf.end - blocks, min(leaf.end, leaf.prompt_blocks)
        if self.below is not None and start < end:
            self.below.take(leaf, start, end, self.now)
        self._drop(leaf, blocks, expired=False)

    def _drop(self, leaf: Extent, blocks: i64, expired: bool) -> None:
        checkpoint = leaf.checkpoint
        if checkpoint is not None:
            (self.checkpoint_store or self)._drop(checkpoint, checkpoint.end, expired)
        self.policy.dropping(leaf, blocks, expired)
        if self.changes is not None and leaf.chain >= 0:
            self.changes.append((leaf.chain, leaf.end - blocks, leaf.end, False))
        self.free += blocks
        self.idle -= blocks
        leaf.end -= blocks
        if leaf.end > leaf.start:
            return
        self.policy.remove(leaf)
        if leaf.anchor is not None:
            leaf.anchor.checkpoint = None
            return
        if leaf.chain < NONE and self.named_pages is not None:
            self.named_pages.remove(leaf)
            return
        self.directory.leave(leaf)
        parent = leaf.parent
        if parent is None:
            return
        parent.children -= 1
        if parent.node_child is leaf:
            parent.node_child = None
        if parent.chain == leaf.chain:
            self.directory.enter(parent)
        if parent.children == 0 and parent.pins == 0:
            self._offer(parent)
