"""Replicas that are alike, and what their caches really hold."""

# Compiled by mypyc.

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64, u8

from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import filled
from kvreplay.serving.load import Load
from kvreplay.serving.replica.replica import Rank
from kvreplay.serving.replica.sequence import Sequence


class ReplicaPool:
    """The colocated, the prefill or the decode replicas. A rank's place here counts from 0."""

    def __init__(self, ranks: list[Rank], cluster_ranks: i64) -> None:
        kv_cache = ranks[0].kv_cache
        self.ranks = ranks
        self.size: i64 = len(ranks)
        self.directory: Final = kv_cache.block_pool.directory
        self.block_size = kv_cache.block_size
        self.has_tiers = kv_cache.has_tiers
        self.place_of = filled(cluster_ranks, NONE)  # by a rank's index in the cluster
        for rank in ranks:
            self.place_of[rank.index] = rank.place
        self.load: Final = Load(self.directory, self.size, self.block_size)
        # The fleet keeps these. Places from `num_shown` on are for machines of the other pool.
        self.active = vec[u8]([0] * len(ranks))
        self.machine = filled(self.size, NONE)
        self.num_active: i64 = 0
        self.num_shown: i64 = 0
        self._bounds = filled(self.size, 0)

    def bound_hits(self, sequence: Sequence, bounds: vec[i64], floor: i64 = 0) -> None:
        """Fill `bounds` with the most blocks that each rank's HBM could hit, if above `floor`.

        This reads the directory instead of asking each rank. A rank in a decode run has not
        yet evicted for its skipped steps, so it may hold less.
        """
        directory, place_of = self.directory, self.place_of
        for place in range(self.size):
            bounds[place] = 0
        chain, depth = sequence.chain, sequence.hittable
        while chain != NONE and depth > floor:
            extent = directory.holders[chain] if directory.start_of(chain) < depth else None
            while extent is not None:
                place = place_of[extent.pool]
                if place != NONE and bounds[place] == 0:
                    bounds[place] = min(depth, extent.end)
                extent = extent.next_holder
            chain, depth = directory.parent_of(chain), min(depth, directory.start_of(chain))

    def longest_hit_elsewhere(self, sequence: Sequence, now: i64, longest: i64) -> i64:
        """On any active rank but its own, which is starting a step; `longest` if none has more."""
        bounds = self._bounds
        if not self.has_tiers:
            self.bound_hits(sequence, bounds, longest)
        for place in range(self.size):
            if not self.has_tiers and bounds[place] <= longest:
                continue
            rank = self.ranks[place]
            if rank.index != sequence.rank and self.active[place]:
                rank.catch_up_for(sequence, now)
                hit = rank.kv_cache.lookup(sequence)
                longest = min(max(longest, hit), sequence.num_once_cached_blocks)
                if longest == sequence.num_once_cached_blocks:
                    break
        return longest
