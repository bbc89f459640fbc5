"""The prompts that a router has sent to each replica, with shared blocks counted once."""

# Compiled by mypyc.

from collections import deque
from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i32, i64

from kvreplay.cache.extent import NONE, Directory
from kvreplay.cache.vectors import filled, filled_narrow


class SentPrefixes:
    """Each chain has a list of uses: a place, how deep prompts there go on the chain, and how many.

    A prompt uses every chain on its path, so the deepest use of a place covers all its others.
    """

    def __init__(self, directory: Directory, places: i64) -> None:
        self.directory: Final = directory
        self.blocks = filled(places, 0)  # distinct, at each place
        self.first_use = filled_narrow(len(directory.start), -1)  # by chain
        # By use. Those that have ended are listed from `spare`, to be used again.
        self.place = vec[i64]()
        self.end = vec[i64]()
        self.count = vec[i64]()
        self.next = vec[i64]()
        self.spare: i64 = NONE

    def match(self, chain: i64, depth: i64, matched: vec[i64]) -> None:
        """Fill `matched` with the blocks of a prefix that each place has. Changes nothing else."""
        self._reach(chain)
        places, ends, following = self.place, self.end, self.next
        directory = self.directory
        for place in range(len(matched)):
            matched[place] = 0
        while chain != NONE:
            use = i64(self.first_use[chain]) if directory.start_of(chain) < depth else NONE
            while use != NONE:
                place = places[use]
                matched[place] = max(matched[place], min(depth, ends[use]))
                use = following[use]
            chain, depth = directory.parent_of(chain), min(depth, directory.start_of(chain))

    def change(self, place: i64, chain: i64, depth: i64, prompts: i64) -> None:
        """Add a prompt's prefix to a place with `prompts` 1, or take it away with -1."""
        self._reach(chain)
        while chain != NONE:
            start = self.directory.start_of(chain)
            if start < depth:
                others_end = max(start, self._count(place, chain, depth, prompts))
                self.blocks[place] += prompts * max(0, depth - others_end)
                depth = start
            chain = self.directory.parent_of(chain)

    def _reach(self, chain: i64) -> None:
        """An open cluster's chains come with its requests."""
        while chain >= len(self.first_use):
            self.first_use = append(self.first_use, -1)

    def _count(self, place: i64, chain: i64, end: i64, prompts: i64) -> i64:
        """Change one use's count. Returns how deep the place's other prompts go on the chain."""
        places, following = self.place, self.next
        others_end: i64 = 0
        own: i64 = NONE
        before_own: i64 = NONE
        before: i64 = NONE
        use = i64(self.first_use[chain])
        while use != NONE:
            if places[use] == place:
                if self.end[use] == end:
                    own, before_own = use, before
                else:
                    others_end = max(others_end, self.end[use])
            before, use = use, following[use]
        if own == NONE:
            self._begin(place, chain, end)
            return others_end
        self.count[own] += prompts
        if self.count[own] > 0:
            return end
        if before_own == NONE:
            self.first_use[chain] = i32(following[own])
        else:
            following[before_own] = following[own]
        following[own] = self.spare
        self.spare = own
        return others_end

    def _begin(self, place: i64, chain: i64, end: i64) -> None:
        if self.spare == NONE:
            self.spare = len(self.next)
            self.place = append(self.place, 0)
            self.end = append(self.end, 0)
            self.count = append(self.count, 0)
            self.next = append(self.next, NONE)
        use = self.spare
        self.spare = self.next[use]
        self.place[use] = place
        self.end[use] = end
        self.count[use] = 1
        self.next[use] = i64(self.first_use[chain])
        self.first_use[chain] = i32(use)


class RecentPrefixes:
    """A router's guess at what each replica caches: the latest prompts that would fit there."""

    def __init__(self, directory: Directory, places: i64, capacity_blocks: i64) -> None:
        self.capacity_blocks = capacity_blocks
        self.sent = SentPrefixes(directory, places)
        self.prompts: list[deque[tuple[int, int]]] = [deque() for _ in range(places)]

    def match(self, chain: i64, depth: i64, matched: vec[i64]) -> None:
        self.sent.match(chain, depth, matched)

    def add(self, place: i64, chain: i64, depth: i64) -> None:
        prompts = self.prompts[place]
        prompts.append((chain, depth))
        self.sent.change(place, chain, depth, 1)
        while self.sent.blocks[place] > self.capacity_blocks and len(prompts) > 1:
            oldest_chain, oldest_depth = prompts.popleft()
            self.sent.change(place, oldest_chain, oldest_depth, -1)
