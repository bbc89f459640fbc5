"""Belady's rule on leaves: evict the one whose next use is furthest. For replay only."""

# Compiled by mypyc.
from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.arrays import Prompts
from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.marks import Marks
from kvreplay.cache.policy import Policy
from kvreplay.cache.vectors import as_vector


class Optimal(Policy):
    """Reads the trace backwards first, to learn each request's pieces of (end depth, next use)."""

    def __init__(self, prompts: Prompts) -> None:
        super().__init__()
        chain = as_vector(prompts.chain)
        cacheable = as_vector(prompts.inserted)
        hittable = as_vector(prompts.hittable)
        marks = Marks(prompts.parent, prompts.start)
        ends, uses, firsts = vec[i64](), vec[i64](), vec[i64]()
        never: i64 = len(chain)
        for request in range(never - 1, -1, -1):
            # A use that cannot hit counts as none: that request brings the block back anyway.
            marks.cover(chain[request], cacheable[request], NONE)
            if marks.pieces > 0:
                firsts = append(firsts, len(ends))
            for piece in range(marks.pieces):
                use = marks.piece_mark[piece]
                ends = append(ends, marks.piece_end[piece])
                uses = append(uses, never if use == NONE else use)
            marks.cover(chain[request], hittable[request], request)
        self.ends = ends
        self.uses = uses
        self.firsts = append(firsts, len(ends))
        self.to_come: i64 = len(firsts)  # requests that have blocks, so the next is the last listed

    def rank(self, extent: Extent) -> float:
        return extent.rank

    def released(self, tip: Extent) -> None:
        piece = self.firsts[self.to_come] - 1
        self.to_come -= 1
        first = self.firsts[self.to_come]
        extent: Extent | None = tip
        while extent is not None:
            while piece > first and self.ends[piece - 1] >= extent.end:
                piece -= 1
            if piece > first and self.ends[piece - 1] > extent.start:
                extent.split(self.ends[piece - 1])
            extent.rank = -float(self.uses[piece])
            extent = extent.parent
