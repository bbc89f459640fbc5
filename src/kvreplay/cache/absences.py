"""Cutting a pause short must not turn a miss into a hit.

So blocks that were idle through a cut pause are looked up only if the whole pause would have left
them: not once the time to live has passed, nor beyond what an LRU cache of that size would have
kept while other requests came.
"""

from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Floats, Ints, Prompts


class Distances(NamedTuple):
    """Runs of block references, as `stack_distances` gives them."""

    request: Ints
    first: Ints
    blocks: Ints
    last_user: Ints

    def kept(self, capacity_blocks: int) -> Ints:
        return np.clip(capacity_blocks + 1 - self.first, 0, self.blocks)

    def depths(self) -> Ints:
        """At which each run begins in its prompt."""
        starts = np.cumsum(self.blocks) - self.blocks
        depths: Ints = starts - starts[np.searchsorted(self.request, self.request)]
        return depths


class Absences(NamedTuple):
    """An element for each such run of a prompt's blocks, which are the trace's."""

    runs: Distances  # with the whole pause, as is the next
    idle_s: Floats
    depth: Ints
    block_size: int

    def limited(self, blocks: Ints, block_size: int, capacity_blocks: int, ttl_s: float) -> Ints:
        """Each request's blocks of this size, up to the first that would have been lost."""
        kept = self.runs.kept(capacity_blocks) * (self.idle_s < (ttl_s or np.inf))
        lost, blocks = kept < self.runs.blocks, blocks.copy()
        limits = (self.depth + kept)[lost] * self.block_size // block_size
        np.minimum.at(blocks, self.runs.request[lost], limits)
        return blocks

    def applied(
        self, prompts: Prompts, block_size: int, capacity_blocks: int, ttl_s: float
    ) -> Prompts:
        hittable = self.limited(prompts.hittable, block_size, capacity_blocks, ttl_s)
        return prompts._replace(hittable=hittable)
