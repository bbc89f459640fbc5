"""Which request last marked each block: the last use going forward, the next going backward."""

# Compiled by mypyc.
from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.arrays import Ints, Prompts
from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import as_array, as_vector, filled


class Marks:
    """A mark covers a prefix, so each chain keeps a stack of them, the shallowest on top."""

    def __init__(self, parent: Ints, start: Ints) -> None:
        self.parent = as_vector(parent)
        self.start = as_vector(start)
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

    def deepest(self, chain: i64, depth: i64) -> tuple[i64, i64]:
        """The mark of a prefix's last marked block, and the depth below it. Changes nothing."""
        while chain != NONE:
            entry = self.top[chain]
            if self.start[chain] < depth and entry != NONE:
                while self.end[entry] < depth and self.under[entry] != NONE:
                    entry = self.under[entry]
                return self.mark[entry], min(depth, self.end[entry])
            chain, depth = self.parent[chain], min(depth, self.start[chain])
        return NONE, 0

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


def next_to_share(prompts: Prompts, chains: Ints, depths: Ints) -> tuple[Ints, Ints]:
    """For a prefix of each request, the first later prompt with most of it, and those blocks."""
    marks = Marks(prompts.parent, prompts.start)
    prompt, cacheable = as_vector(prompts.chain), as_vector(prompts.cacheable)
    chain, shared = as_vector(chains), as_vector(depths)
    later = filled(len(chain), NONE)
    for request in range(len(chain) - 1, -1, -1):
        later[request], shared[request] = marks.deepest(chain[request], shared[request])
        marks.cover(prompt[request], cacheable[request], request)
    return as_array(later), as_array(shared)
