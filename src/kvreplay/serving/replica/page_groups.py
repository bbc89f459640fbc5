"""One rank's window and state groups: their pages are found, cached and freed here."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.checkpoints import Pages
from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.named_pages import NamedPages, page_key
from kvreplay.serving.replica.held_pages import HeldPages, Slot
from kvreplay.serving.replica.lineage import Lineage
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.replica.tiers import TierStack


class PageGroups:
    """The window groups are numbered first. As in vLLM, each frees its deepest page first."""

    def __init__(self, pages: Pages, tiers: TierStack, has_tiers: bool) -> None:
        self.pages: Final = pages
        self.tiers = tiers
        self.has_tiers = has_tiers
        self.pool: Final = tiers.pool
        self.windows = pages.window_pages
        self.count = pages.window_pages + pages.state_pages
        self.named: Final = NamedPages(tiers.pool.directory, self.count)
        self.pool.named_pages = self.named
        self.lineage = Lineage(self.named, self.windows, self.pool.capacity + 1)

    def name_of(self, chain: i64, depth: i64) -> i64:
        return NONE if depth == 0 else self.named.name(chain, depth)

    def deepest(self, chain: i64, depth: i64) -> i64:
        """Where a hit ends, in a prefix whose full attention is here. Changes nothing."""
        while (depth := self.named.depths.deepest(chain, depth)) > 0:
            lacking = self.lacking_at(chain, depth, NONE)
            if lacking == 0:
                break
            depth = lacking - 1
        return depth

    def lacking_at(self, chain: i64, depth: i64, furthest: i64) -> i64:
        """The depth of a page that a hit needs, and neither HBM nor a tier that near has; or 0."""
        for page in range(depth, self._before_first(depth), -1):
            name = self.named.name(chain, page)
            entry = self.named.by_name.get(name)
            for group in range(self.count if page == depth else self.windows):
                is_here = entry is not None and entry[group] is not None
                if not is_here and not self.tiers.has_checkpoint(page_key(name, group), furthest):
                    return page
        return 0

    def idle_at(self, chain: i64, depth: i64) -> i64:
        """The pages of a hit that no request holds. Changes nothing."""
        idle: i64 = 0
        for page in range(depth, self._before_first(depth), -1):
            entry = self.named.by_name[self.named.name(chain, page)]
            for group in range(self.count if page == depth else self.windows):
                idle += 1 if _first(entry, group).pins == 0 else 0
        return idle

    def resume(self, held: HeldPages, chain: i64) -> None:
        """Pin the pages of its hit."""
        if self.windows > 0:
            for before in range(held.window_start, held.hit):
                held.window.append(self._pinned(chain, before + 1, 0, self.windows))
        if self.count > self.windows and held.hit > 0:
            held.states.append(self._pinned(chain, held.hit, self.windows, self.count))

    def name_window(self, sequence: Sequence, start: i64, end: i64) -> None:
        held = sequence.held_pages()
        start = max(start, held.window[-1].depth if held.window else held.window_start)
        for before in range(start, end if self.windows > 0 else start):
            held.window.append(slot := Slot(before + 1))
            self._name(sequence, slot, 0, self.windows)

    def name_state(self, sequence: Sequence, slot: Slot) -> None:
        self._name(sequence, slot, self.windows, self.count)
        sequence.held_pages().last_state = slot.depth

    def slide(self, sequence: Sequence, start: i64) -> None:
        """Free the window's pages before this block."""
        held = sequence.held_pages()
        if start <= held.window_start:
            return
        unnamed = max(0, min(start, held.end) - held.window_start)
        held.window_start = start
        if held.window and held.window[0].depth <= start:
            gone = [slot for slot in held.window if slot.depth <= start]
            held.window = held.window[len(gone) :]
            unnamed -= len(gone)
            self._unpin(sequence, gone, self.windows)
        self._free_unnamed(sequence, self.windows * unnamed)

    def drop_states(self, sequence: Sequence, depth: i64) -> None:
        """Free the states before this depth."""
        held, groups = sequence.held_pages(), self.pages.state_pages
        if held.states and held.states[0].depth < depth:
            gone = [slot for slot in held.states if slot.depth < depth]
            held.states = held.states[len(gone) :]
            self._unpin(sequence, gone, groups)
            self._free_unnamed(sequence, groups * len([slot for slot in gone if not slot.named]))

    def release(self, sequence: Sequence, held: HeldPages) -> None:
        """Its cached pages. A state that it supersedes becomes the first to be evicted."""
        self._unpin(sequence, held.window, self.windows)
        if held.has_finished and self.count > self.windows:
            chain = sequence.path()
            superseded = self.lineage.turn_ended(
                self.name_of(chain, held.hit),
                self.name_of(chain, held.fork),
                self.name_of(chain, held.last_state),
            )
            entry = None if superseded == NONE else self.named.by_name.get(superseded)
            for page in [] if entry is None else entry[self.windows :]:
                if page is not None:
                    self.pool.put_first(page)
        self._unpin(sequence, held.states, self.pages.state_pages)

    def clear(self) -> None:
        self.lineage.before = {}

    def _before_first(self, depth: i64) -> i64:
        """A hit needs the pages from there on: those of its window, and its last state."""
        return max(0, min(depth - 1, self.pages.behind_window(depth * self.pages.block_size)))

    def _pinned(self, chain: i64, depth: i64, first_group: i64, end_group: i64) -> Slot:
        slot, entry = Slot(depth), self.named.by_name[self.named.name(chain, depth)]
        for group in range(first_group, end_group):
            slot.named.append(page := _first(entry, group))
            self.pool.pin_page(page)
        return slot

    def _name(self, sequence: Sequence, slot: Slot, first_group: i64, end_group: i64) -> None:
        name = self.named.name(sequence.path(), slot.depth)
        entry = self.named.entry(name)
        for group in range(first_group, end_group):
            key = page_key(name, group)
            slot.named.append(page := Extent(self.pool.index, key, 0, 1, None))
            self.pool.adopt(page)
            self.named.add(page, entry)
            if self.has_tiers and slot.depth <= sequence.cacheable:
                for earlier in self.tiers.history(key, 0, 1):
                    page.inherit(earlier)
                self.tiers.saved_checkpoint(sequence, key, 1, True)
        sequence.num_state_blocks -= end_group - first_group

    def _unpin(self, sequence: Sequence, slots: list[Slot], groups: i64) -> None:
        for group in range(groups):
            for place in range(len(slots) - 1, -1, -1):
                slot = slots[place]
                if slot.named:
                    prompt_blocks = sequence.cacheable if slot.depth <= sequence.cacheable else 0
                    self.pool.release(slot.named[group], 0, sequence.request, prompt_blocks)

    def _free_unnamed(self, sequence: Sequence, pages: i64) -> None:
        sequence.num_state_blocks -= pages
        self.pool.free += pages


def _first(entry: list[Extent | None], group: i64) -> Extent:
    page = entry[group]
    assert page is not None
    return page
