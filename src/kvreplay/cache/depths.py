"""Sets of prefixes, in which the longest that a prompt starts with is found quickly."""

# Compiled by mypyc.
from bisect import bisect_right

from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Directory


class SavedDepths:
    """The prefixes at which something is saved."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.by_chain: dict[int, list[int]] = {}  # in order

    def add(self, chain: i64, depth: i64) -> None:
        depths = self.by_chain.setdefault(self.directory.chain_at(chain, depth - 1), [])
        place = bisect_right(depths, depth)
        if place == 0 or depths[place - 1] != depth:
            depths.insert(place, depth)

    def discard(self, chain: i64, depth: i64) -> None:
        """`chain` holds the prefix's last block."""
        depths = self.by_chain.get(chain)
        if depths is not None and (place := bisect_right(depths, depth) - 1) >= 0:
            if depths[place] == depth:
                del depths[place]
            if not depths:
                del self.by_chain[chain]

    def deepest(self, chain: i64, depth: i64) -> i64:
        """In a prefix; 0 if there is none."""
        while chain != NONE:
            depths = self.by_chain.get(chain)
            if depths and depths[0] <= depth:
                return depths[bisect_right(depths, depth) - 1]
            depth = min(depth, self.directory.start_of(chain))
            chain = self.directory.parent_of(chain)
        return 0
