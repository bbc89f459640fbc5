"""The hits of `lru` against its capacity."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress

if TYPE_CHECKING:
    import polars as pl


class LruCurve(ABC):
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    @abstractmethod
    def hit_tokens(self, capacity_blocks: int | None) -> Ints:
        """Each request's hit tokens, as a replay at that capacity gives them. None is endless."""

    @cached_property
    @abstractmethod
    def corners(self) -> tuple[Ints, Ints]:
        """Capacities in blocks, from 0, and their hit tokens."""

    @abstractmethod
    def least_capacity(self, hit_tokens: int) -> int:
        """The fewest blocks that hit so many tokens, which endless room must reach."""

    def table(self, block_bytes: float) -> "pl.DataFrame":
        """The corners, in every unit."""
        import polars as pl

        blocks, hit_tokens = self.corners
        return pl.DataFrame(
            {
                "capacity_blocks": blocks,
                "capacity_tokens": blocks * self._traffic.block_size,
                "capacity_bytes": np.rint(blocks * block_bytes).astype(np.int64),
                "hit_tokens": hit_tokens,
                "hit_rate": hit_tokens / self._traffic.prompt_tokens,
            }
        )


class OnePassCurve(LruCurve):
    """Exact at every capacity, from the stack distances."""

    def __init__(self, traffic: Traffic, progress: Progress) -> None:
        super().__init__(traffic)
        self._distances = traffic.distances(progress)

    def hit_tokens(self, capacity_blocks: int | None) -> Ints:
        traffic = self._traffic
        if capacity_blocks is None:
            return traffic.tokens(traffic.ceiling)
        request, hits = self._distances.request, self._distances.kept(capacity_blocks)
        return traffic.tokens(np.bincount(request, hits, len(traffic.trace)).astype(np.int64))

    @cached_property
    def corners(self) -> tuple[Ints, Ints]:
        """The points where the slope changes. The curve is straight between them."""
        traffic, size = self._traffic, self._traffic.block_size
        measured = slice(*np.searchsorted(self._distances.request, [traffic.warmup, traffic.end]))
        request, first, blocks, _ = (column[measured] for column in self._distances)
        last = first + blocks - 1
        # A partial last block is worth less than `size` tokens. It ends its request's last run.
        short = (traffic.ceiling * size - traffic.tokens(traffic.ceiling))[request]
        ends_short = np.flatnonzero((np.diff(request, append=-1) != 0) & (short > 0))
        short, short_at = short[ends_short], last[ends_short]
        # The slope changes by so many tokens a block, just past each of these capacities.
        at = np.concatenate(([0], first - 1, last, short_at - 1, short_at))
        whole = np.full(len(first), size)
        change = np.concatenate(([0], whole, -whole, -short, short))
        order = np.argsort(at)
        is_last = np.diff(at[order], append=-1) != 0
        capacities, slopes = at[order][is_last], np.cumsum(change[order])[is_last]
        return capacities, np.concatenate(([0], np.cumsum(slopes[:-1] * np.diff(capacities))))

    def least_capacity(self, hit_tokens: int) -> int:
        capacities, tokens = self.corners
        above = int(np.searchsorted(tokens, hit_tokens))
        if above == 0:
            return 0
        left, right = capacities[above - 1 : above + 1].tolist()
        low, high = tokens[above - 1 : above + 1].tolist()
        slope = (high - low) // (right - left)
        return int(left - (low - hit_tokens) // slope)
