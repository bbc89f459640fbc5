"""The order in which idle leaves are offered for eviction, against sorting them."""

import random

import pytest

from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.policy import MOST_GAPS, Leaves


@pytest.mark.parametrize("share_in_order", [1.0, 0.8, 0.0])
def test_the_first_leaf_is_the_least_by_rank_and_then_by_last_use(share_in_order):
    dice, leaves, held = random.Random(share_in_order), Leaves(), []
    for turn in range(1, 40 * MOST_GAPS):
        if len(held) < dice.randrange(30):
            extent = Extent(0, turn, 0, 1, None)
            is_in_order = dice.random() < share_in_order
            extent.rank = 0.0 if is_in_order else dice.choice([-1.0, 0.0, 1.0])
            extent.used = turn if is_in_order or dice.random() < 0.5 else -turn
            leaves.add(extent)
            held.append(extent)
        elif held:
            gone = leaves.first() if dice.random() < 0.7 else dice.choice(held)
            leaves.remove(gone)
            held.remove(gone)
            assert gone.slot == NONE
        assert leaves.size == len(held)
        assert not held or leaves.first() is min(held, key=lambda each: (each.rank, each.used))
    assert len(leaves.line) < 2 * MOST_GAPS
