"""`lru` under a hybrid model's hit rule, which no single pass gives: a replay for each capacity."""

from functools import cached_property

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.cache.hit_rule import Hybrid
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress
from kvreplay.search.curve.lru import LruCurve, OnePassCurve

_PRECISION = 1.01  # of the least capacity for a target
_FIRST_CORNER_TOKENS = 4096


def lru_curve(traffic: Traffic, hybrid: Hybrid | None, progress: Progress) -> LruCurve:
    if hybrid is None:
        return OnePassCurve(traffic, progress)
    return ReplayedCurve(traffic, hybrid, progress)


class ReplayedCurve(LruCurve):
    def __init__(self, traffic: Traffic, hybrid: Hybrid, progress: Progress) -> None:
        super().__init__(traffic)
        self._hybrid = hybrid
        self._progress = progress

    def hit_tokens(self, capacity_blocks: int | None) -> Ints:
        traffic, hybrid = self._traffic, self._hybrid
        if capacity_blocks is None:
            return traffic.most_hits(hybrid)
        return traffic.replay("lru", capacity_blocks, hybrid, self._progress)

    @cached_property
    def corners(self) -> tuple[Ints, Ints]:
        """The capacity doubles until it hits as much as endless room does."""
        most = self._total(None)
        capacities, tokens = [0], [0]
        blocks = -(-_FIRST_CORNER_TOKENS // self._traffic.block_size)
        while tokens[-1] < most:
            capacities.append(blocks)
            tokens.append(self._total(blocks))
            blocks *= 2
        return np.array(capacities), np.array(tokens)

    def least_capacity(self, hit_tokens: int) -> int:
        """Bisect below the first corner that hits enough."""
        capacities, tokens = self.corners
        above = int(np.argmax(tokens >= hit_tokens))
        low, high = int(capacities[max(above - 1, 0)]), int(capacities[above])
        while high > max(low + 1, low * _PRECISION):
            middle = (low + high) // 2
            low, high = (low, middle) if self._total(middle) >= hit_tokens else (middle, high)
        return high

    def _total(self, capacity_blocks: int | None) -> int:
        return self._traffic.total(self.hit_tokens(capacity_blocks))
