"""The window and state pages that vLLM has cached, by group and by the prefix that each ends.

A page is an extent of one block with no parent. Requests pin it as they do a prefix, and the
eviction policy, the time to live and the tiers treat it as they do any leaf.
"""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.depths import SavedDepths
from kvreplay.cache.extent import Directory, Extent

DEPTH_BITS: Final = 24
DEPTH_MASK: Final = (1 << DEPTH_BITS) - 1
GROUP_BITS: Final = 10


class NamedPages:
    """Like the directory, it links a page's copies by `next_holder`. A hit takes the first."""

    def __init__(self, directory: Directory, groups: i64) -> None:
        self.directory: Final = directory
        self.groups = groups
        self.by_name: Final[dict[int, list[Extent | None]]] = {}  # and then by group
        self.depths: Final = SavedDepths(directory)  # at which some group has a page

    def name(self, chain: i64, depth: i64) -> i64:
        return page_name(self.directory, chain, depth)

    def entry(self, name: i64) -> list[Extent | None]:
        """A name's pages by group, made if absent. The caller must then add a page."""
        firsts = self.by_name.get(name)
        if firsts is None:
            firsts = self.by_name[name] = [None] * self.groups
            self.depths.add(name >> DEPTH_BITS, name & DEPTH_MASK)
        return firsts

    def add(self, page: Extent, entry: list[Extent | None]) -> None:
        page.crowd, last = entry, entry[_group(page)]
        if last is None:
            entry[_group(page)] = page
            return
        while last.next_holder is not None:
            last = last.next_holder
        last.next_holder = page

    def remove(self, page: Extent) -> None:
        entry, page.crowd = page.crowd, None
        assert entry is not None
        before = entry[_group(page)]
        if before is page:
            entry[_group(page)] = page.next_holder
        while before is not None:
            if before.next_holder is page:
                before.next_holder = page.next_holder
            before = before.next_holder
        for first in entry:
            if first is not None:
                return
        name = (-2 - page.chain) >> GROUP_BITS
        del self.by_name[name]
        self.depths.discard(name >> DEPTH_BITS, name & DEPTH_MASK)

    def pages(self) -> list[Extent]:
        pages = []
        for entry in self.by_name.values():
            for page in entry:
                while page is not None:
                    pages.append(page)
                    page = page.next_holder
        return pages


def page_key(name: i64, group: i64) -> i64:
    """Stands for a chain where a tier or a policy files the page. No real chain has it."""
    return -2 - (name << GROUP_BITS | group)


def depth_of(key: i64) -> i64:
    return (-2 - key) >> GROUP_BITS & DEPTH_MASK


def page_name(directory: Directory, chain: i64, depth: i64) -> i64:
    return directory.chain_at(chain, depth - 1) << DEPTH_BITS | depth


def _group(page: Extent) -> i64:
    return (-2 - page.chain) & ((1 << GROUP_BITS) - 1)
