"""Replies that later prompts repeat, so that a cache which kept them hits.

A trace links such a request to one prompt that repeats it. That prompt's blocks are then the
reply's too, so replies need no ids of their own.
"""

from dataclasses import replace

import numpy as np

from kvreplay.arrays import Ints, Prompts
from kvreplay.cache.marks import next_to_share
from kvreplay.cache.replay import ceiling_blocks
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.tree.blocks import recut
from kvreplay.trace.tree.sharing import common_depths, names_conversations
from kvreplay.trace.tree.walks import last_chains
from kvreplay.words.notices import notice


def link_replies(trace: Trace, chain: Ints, blocks: Ints, reply_tokens: Ints) -> Trace:
    """Find the replies that are repeated, and take the others' blocks out of the tree.

    Each prompt with its reply is so many `blocks` on the path to `chain`. `reply_tokens` is our
    count of the reply, which for text need not be the output's length.
    """
    assert trace.block_size is not None
    prompts, output = trace.prompts(), trace.output_tokens
    later, shared = next_to_share(prompts, chain, blocks)
    is_repeated = shared > prompts.cacheable
    counted = shared * trace.block_size - trace.input_tokens
    tokens = np.where(shared == blocks, output, counted * output // np.maximum(reply_tokens, 1))
    # Other files of the trace may have come with their links.
    repeated_by = NONE if trace.repeated_by is None else trace.repeated_by
    repeated_tokens = 0 if trace.repeated_tokens is None else trace.repeated_tokens
    return recut(
        replace(
            trace,
            repeated_by=np.where(is_repeated, later, repeated_by),
            repeated_tokens=np.where(is_repeated, tokens, repeated_tokens),
        )
    )


def repeating(trace: Trace, previous: Ints) -> Trace:
    """Mark each request as repeating the whole reply of its `previous`, unless that is NONE."""
    by, tokens = np.full(len(trace), NONE), np.zeros(len(trace), np.int64)
    if trace.repeated_by is not None and trace.repeated_tokens is not None:
        by, tokens = trace.repeated_by.copy(), trace.repeated_tokens.copy()
    later = np.flatnonzero(previous != NONE)[::-1]  # so that the first of several stays
    by[previous[later]], tokens[previous[later]] = later, trace.output_tokens[previous[later]]
    return replace(trace, repeated_by=by, repeated_tokens=tokens) if len(later) else trace


def assume_replies(trace: Trace) -> Trace:
    """Take each next turn to repeat the whole reply before it.

    A next turn shares the full blocks of an earlier prompt and no more, and is long enough to hold
    that prompt and its reply. It is in the same conversation or, where the trace names none, shares
    more than a prefix that is common to conversations.
    """
    if trace.has_notice("replies_assumed"):
        return trace
    if trace.block_size is None or trace.repeated_by is not None:
        why = "has no block ids" if trace.block_size is None else "shows which are repeated"
        return trace.noting(notice("reuse_replies_unused", why=why))
    prompts, requests = trace.prompts(), len(trace)
    shared = ceiling_blocks(prompts._replace(hittable=prompts.cacheable))
    # One row for where each request's match ends, and then one for where its prompt does.
    depth = np.stack([shared, prompts.cacheable], axis=1).ravel()
    chain = last_chains(*trace.tree, np.repeat(trace.chain, 2), depth)
    if names_conversations(trace):
        owner, is_own = np.repeat(trace.conversation, 2), np.ones(2 * requests, dtype=np.bool_)
    else:
        owner, is_own = np.zeros_like(chain), depth > np.append(common_depths(trace), 0)[chain]
    order = np.lexsort((depth, chain, owner))
    earlier, later = order[:-1], order[1:]
    follows = (earlier % 2 == 1) & (later % 2 == 0) & is_own[later]
    for key in (depth, chain, owner):
        follows &= key[earlier] == key[later]
    earlier, later = earlier[follows] // 2, later[follows] // 2
    holds_reply = trace.input_tokens[later] >= (trace.input_tokens + trace.output_tokens)[earlier]
    repeated_by = np.full(requests, NONE)
    repeated_by[earlier[holds_reply]] = later[holds_reply]
    return replace(
        trace,
        repeated_by=repeated_by,
        repeated_tokens=np.where(repeated_by == NONE, 0, trace.output_tokens),
        notices=(*trace.notices, notice("replies_assumed")),
    )


def prompts_with_replies(trace: Trace) -> Prompts:
    """The requests as a cache sees them. If any reply is repeated, all replies take room.

    The blocks of a reply that nothing repeats get a chain of their own.
    """
    prompts, size, later = trace.prompts(), trace.block_size, trace.repeated_by
    if size is None or later is None or trace.repeated_tokens is None or not trace.repeats_replies:
        return prompts
    tokens = trace.input_tokens + np.maximum(trace.output_tokens - 1, 0)  # the last has no KV
    kept = tokens // size
    repeated = np.minimum((trace.input_tokens + trace.repeated_tokens) // size, kept)
    repeated = np.minimum(repeated, prompts.cacheable[later])
    own = last_chains(*trace.tree, trace.chain, prompts.cacheable)
    is_repeated = (later != NONE) & (repeated > prompts.cacheable)
    is_repeated &= last_chains(*trace.tree, trace.chain[later], prompts.cacheable) == own
    shared = np.where(is_repeated, repeated, prompts.cacheable)
    chain = np.where(is_repeated, last_chains(*trace.tree, trace.chain[later], repeated), own)
    has_tail = kept > shared
    return prompts._replace(
        parent=np.concatenate([prompts.parent, chain[has_tail]]),
        start=np.concatenate([prompts.start, shared[has_tail]]),
        chain=np.where(has_tail, len(prompts.start) + np.cumsum(has_tail) - 1, chain),
        allocated=-(-tokens // size),
        with_reply=kept,
    )
