"""What a cache that never evicts would hit."""

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.trace.model import Trace
from kvreplay.trace.walks import seen_blocks


def ceiling_blocks(trace: Trace, partial_blocks: bool) -> Ints:
    """Each request's hit blocks under an infinite cache."""
    seen = seen_blocks(*trace.tree, trace.chain, trace.cacheable_blocks(partial_blocks))
    return np.minimum(seen, trace.hittable_blocks(partial_blocks))
