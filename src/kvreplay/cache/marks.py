"""Which request last marked each block: the last use going forward, the next going backward."""

# Compiled by mypyc.
from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.arrays import Ints
from kvreplay.cache.extent import NONE


class Marks:
    """A mark covers a prefix, so each chain keeps a stack of them, the shallowest on top."""

    def __init__(self, parent: Ints, start: Ints) -> None:
        self.parent = vec[i64](parent)
        self.start = vec[i64](start)
        self.top = vec[i64]([NONE] * len(start))
        self.end = vec[i64]()
        self.mark = vec[i64]()
        self.under = vec[i64]()
        # What the last call covered, from the root down: `pieces` pairs of end depth and mark.
        self.pieces: i64 = 0
        self.piece_end = vec[i64]()
        self.piece_mark = vec[i64]()

    def cover(self, chain: i64, depth: i64, mark: i64) -> None:
        """Mark a prefix, and list the marks that it had. Blocks that had none come with NONE."""
        self.pieces = 0
        self._cover(chain, depth, mark)

    def _cover(self, chain: i64, depth: i64, mark: i64) -> None:
        if chain == NONE:
            return
        done = self.start[chain]
        self._cover(self.parent[chain], min(depth, done), mark)
        if depth <= done:
            return
        entry = self.top[chain]
        spare: i64 = NONE
        while done < depth and entry != NONE:
            done = min(depth, self.end[entry])
            self._list(done, self.mark[entry])
            if self.end[entry] <= depth:
                spare, entry = entry, self.under[entry]
        if done < depth:
            self._list(depth, NONE)
        if spare == NONE:
            spare = len(self.end)
            self.end = append(self.end, 0)
            self.mark = append(self.mark, 0)
            self.under = append(self.under, 0)
        self.end[spare] = depth
        self.mark[spare] = mark
        self.under[spare] = entry
        self.top[chain] = spare

    def _list(self, end: i64, mark: i64) -> None:
        if self.pieces == 0 or self.piece_mark[self.pieces - 1] != mark:
            self.pieces += 1
        if self.pieces > len(self.piece_end):
            self.piece_end = append(self.piece_end, 0)
            self.piece_mark = append(self.piece_mark, 0)
        self.piece_end[self.pieces - 1] = end
        self.piece_mark[self.pieces - 1] = mark
