"""The least `lru` capacity at which each block reference hits, from one pass.

A block's distance is the greatest, since its last use, of its stack depth after each other request,
plus 1 if that request had a partial tail. Depth never falls between uses, so that is the depth at
reuse, plus 1 if it has not grown since the last request with a tail.
"""

# Compiled by mypyc.
from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.arrays import Prompts
from kvreplay.cache.absences import Distances
from kvreplay.cache.extent import NONE
from kvreplay.cache.marks import Marks
from kvreplay.cache.replay import BATCH
from kvreplay.cache.vectors import as_array, as_vector
from kvreplay.progress import Progress


class Stack:
    """How many blocks each request was the last to use, as a Fenwick tree."""

    def __init__(self, requests: i64) -> None:
        self.sums = vec[i64]([0] * (requests + 1))

    def add(self, request: i64, blocks: i64) -> None:
        node = request + 1
        while node > 0:
            self.sums[node] += blocks
            node -= node & -node

    def newer_than(self, request: i64) -> i64:
        blocks: i64 = 0
        node = request + 2
        while node < len(self.sums):
            blocks += self.sums[node]
            node += node & -node
        return blocks


def stack_distances(prompts: Prompts, progress: Progress) -> Distances:
    """Runs of references that can hit, each with the distance of its first.

    The distances in a run are consecutive, and a request's runs come in the prompt's order.
    """
    chain = as_vector(prompts.chain)
    cacheable = as_vector(prompts.inserted)
    hittable = as_vector(prompts.hittable)
    allocated = as_vector(prompts.allocated)
    marks = Marks(prompts.parent, prompts.start)
    stack = Stack(len(chain))
    requests, firsts, counts, users = vec[i64](), vec[i64](), vec[i64](), vec[i64]()
    last_tail: i64 = NONE
    oldest_moved: i64 = NONE  # since that tail, the earliest last use of any block used
    for request in range(len(chain)):
        if request % BATCH == 0:
            progress("Measuring reuse", int(request) / len(prompts.chain))
        marks.cover(chain[request], cacheable[request], request)
        start: i64 = 0
        for piece in range(marks.pieces):
            user, end = marks.piece_mark[piece], min(marks.piece_end[piece], hittable[request])
            if user != NONE and end > start:
                tail: i64 = 1 if user < last_tail and user <= oldest_moved else 0
                requests = append(requests, request)
                firsts = append(firsts, stack.newer_than(user) + 1 + tail)
                counts = append(counts, end - start)
                users = append(users, user)
            start = end
        start = 0
        for piece in range(marks.pieces):
            user, end = marks.piece_mark[piece], marks.piece_end[piece]
            stack.add(user, start - end)
            oldest_moved = min(oldest_moved, user)
            start = end
        stack.add(request, cacheable[request])
        if allocated[request] > cacheable[request]:
            last_tail = oldest_moved = request
    return Distances(as_array(requests), as_array(firsts), as_array(counts), as_array(users))
