"""The hit rule: which blocks of a prompt can be looked up, and which it leaves in a cache.

As in vLLM and SGLang, only full blocks are cached, a hit is the longest cached prefix, and the last
prompt token is always computed. Replay, routers, tiers, the curve and the ceiling all take their
limits from `Prompts`, and `BlockPool.lookup` applies them.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from kvreplay.arrays import Ints

Tokens = TypeVar("Tokens", int, Ints)


class Prompts(NamedTuple):
    """What a cache needs to know of a trace: the tree of chains, then one element a request."""

    parent: Ints
    start: Ints
    chain: Ints
    cacheable: Ints  # the blocks that its prompt leaves in a cache
    hittable: Ints  # the blocks that it looks up
    allocated: Ints  # the blocks that it takes while it runs, a partial one included
    with_reply: Ints | None = None  # `cacheable` and its reply's, if `chain` goes on through that

    @property
    def inserted(self) -> Ints:
        """The blocks that it leaves in a replayed cache."""
        return self.cacheable if self.with_reply is None else self.with_reply


def block_limits(tokens: Tokens, block_size: int) -> tuple[Tokens, Tokens, Tokens]:
    """A prompt's `cacheable`, `hittable` and `allocated` blocks."""
    hittable = (tokens - 1) // block_size
    return tokens // block_size, hittable, hittable + 1


def hit_tokens(hit_blocks: Ints, prompt_tokens: Ints, block_size: int) -> Ints:
    """A partial last block counts only for the tokens that it holds."""
    return np.minimum(hit_blocks * block_size, prompt_tokens)
