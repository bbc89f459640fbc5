"""The hit rule: which blocks of a prompt can be looked up, and which it leaves in a cache.

As in vLLM and SGLang, only full blocks are cached, a hit is the longest cached prefix, and the last
prompt token is always computed. Replay, routers, tiers, the curve and the ceiling all take their
limits from `Prompts`, and `BlockPool.lookup` applies them.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from kvreplay.arrays import Ints, Prompts

Tokens = TypeVar("Tokens", int, Ints)


def block_limits(tokens: Tokens, block_size: int) -> tuple[Tokens, Tokens, Tokens]:
    """A prompt's `cacheable`, `hittable` and `allocated` blocks."""
    hittable = (tokens - 1) // block_size
    return tokens // block_size, hittable, hittable + 1


def hit_tokens(hit_blocks: Ints, prompt_tokens: Ints, block_size: int) -> Ints:
    """A partial last block counts only for the tokens that it holds."""
    return np.minimum(hit_blocks * block_size, prompt_tokens)


class Hybrid(NamedTuple):
    """How an engine caches a model that has window or recurrent layers beside full attention.

    Those layers' KV and states are counted in pages, each as large as a block of full attention.
    They are kept only at checkpoints, so a hit ends at the deepest checkpoint in a cached prefix.
    """

    block_size: int  # the engine's, which need not be the trace's
    window: int = 0  # tokens
    window_pages: int = 0  # for each block in the window
    chunked: bool = False  # a query sees its own chunk of `window` tokens, and every page is kept
    state_pages: int = 0  # of one state of all the recurrent layers
    step_tokens: int = 8192  # in a chunk of a prefill
    # Above 0, SGLang's rules hold instead of vLLM's: those layers have a pool of their own. These
    # are its pages, and the blocks left to full attention, for each block of room.
    own_pool: float = 0.0
    full_pool: float = 1.0
    # vLLM's kernels for these states cannot save one from inside a chunk. So a prefill stops at
    # its last full block, and its tail is another step.
    splits_tail: bool = False


def in_blocks_of(
    block_size: int,
    prompts: Prompts,
    trace_block_size: int,
    input_tokens: Ints,
    output_tokens: Ints,
) -> Prompts:
    """The same requests in an engine's blocks, each named by the trace's block of its last token.

    Only the trace's full blocks count. A partial one never matches the next turn's, and the
    checkpoint in it would be lost through no fault of the engine.
    """

    def regrouped(blocks: Ints, tokens: Ints) -> Ints:
        full: Ints = np.minimum(blocks, tokens // trace_block_size)
        return full * trace_block_size // block_size

    cacheable = regrouped(prompts.cacheable, input_tokens)
    _, hittable, allocated = block_limits(input_tokens, block_size)
    with_reply = prompts.with_reply
    if with_reply is not None:
        tokens = input_tokens + np.maximum(output_tokens - 1, 0)
        with_reply, allocated = regrouped(with_reply, tokens), -(-tokens // block_size)
    return prompts._replace(
        start=prompts.start * trace_block_size // block_size,
        cacheable=cacheable,
        hittable=np.minimum(hittable, cacheable),
        allocated=allocated,
        with_reply=with_reply,
    )
