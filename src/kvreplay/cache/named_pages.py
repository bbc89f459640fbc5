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
GROUP_BITS: Final = 10


class NamedPages:
    def __init__(self, directory: Directory) -> None:
        self.directory: Final = directory
        self.copies: Final[dict[int, list[Extent]]] = {}  # by key; a hit takes the first
        self.of_first_group: Final = SavedDepths(directory)  # where a hit may end

    def key(self, group: i64, chain: i64, depth: i64) -> i64:
        """Stands for a chain where a tier or a policy files the page. No real chain has it."""
        own_chain = self.directory.chain_at(chain, depth - 1)
        return -2 - ((own_chain << GROUP_BITS | group) << DEPTH_BITS | depth)

    def key_in_later_group(self, key: i64, groups: i64) -> i64:
        return key - (groups << DEPTH_BITS)

    def find(self, key: i64) -> Extent | None:
        copies = self.copies.get(key)
        return None if copies is None else copies[0]

    def add(self, page: Extent) -> None:
        self.copies.setdefault(page.chain, []).append(page)
        group, chain, depth = _named(page.chain)
        if group == 0:
            self.of_first_group.add(chain, depth)

    def remove(self, page: Extent) -> None:
        copies = self.copies[page.chain]
        copies.remove(page)
        if not copies:
            del self.copies[page.chain]
            group, chain, depth = _named(page.chain)
            if group == 0:
                self.of_first_group.discard(chain, depth)

    def pages(self) -> list[Extent]:
        return [page for copies in self.copies.values() for page in copies]


def _named(key: i64) -> tuple[i64, i64, i64]:
    bits = -2 - key
    depth, bits = bits & ((1 << DEPTH_BITS) - 1), bits >> DEPTH_BITS
    return bits & ((1 << GROUP_BITS) - 1), bits >> GROUP_BITS, depth
