"""What a cache needs to know of a trace."""

from typing import NamedTuple

from kvreplay.arrays import Ints


class Prompts(NamedTuple):
    """The tree of chains, then one element a request."""

    parent: Ints
    start: Ints
    chain: Ints
    cacheable: Ints  # the blocks that it leaves in the cache
    hittable: Ints  # the most that it can hit
    room: Ints  # the blocks that it holds while it runs
