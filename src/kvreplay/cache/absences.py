"""Cutting a pause short must not turn a miss into a hit.

So a request that follows a cut pause looks up only what the whole pause would have left: nothing
of its own once the time to live has passed, and no more than an LRU cache of that size would have
kept while other requests came. Prefixes that conversations share are left to the cache.
"""

from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Floats, Ints, Prompts


class Distances(NamedTuple):
    """Runs of block references, as `stack_distances` gives them."""

    request: Ints
    first: Ints
    blocks: Ints

    def hit_blocks(self, capacity_blocks: int, requests: int) -> Ints:
        hits = np.clip(capacity_blocks + 1 - self.first, 0, self.blocks)
        return np.bincount(self.request, hits, requests).astype(np.int64)


class Absences(NamedTuple):
    """An element for each request that follows a cut pause. Blocks are the trace's."""

    request: Ints
    away_s: Floats  # since its prefix was last used, with the whole pause
    common_blocks: Ints
    distances: Distances  # with the whole pause; a request is its place here
    block_size: int

    def kept_blocks(self, capacity_blocks: int, ttl_s: float) -> Ints:
        kept = self.distances.hit_blocks(capacity_blocks, len(self.request))
        kept[self.away_s >= (ttl_s or np.inf)] = 0
        return np.maximum(kept, self.common_blocks)

    def applied(
        self, prompts: Prompts, block_size: int, capacity_blocks: int, ttl_s: float
    ) -> Prompts:
        """To prompts in blocks of this size."""
        hittable, kept = prompts.hittable.copy(), self.kept_blocks(capacity_blocks, ttl_s)
        np.minimum.at(hittable, self.request, kept * self.block_size // block_size)
        return prompts._replace(hittable=hittable)
