"""Which prefixes belong to everyone, such as system prompts, and which to one conversation."""

import numpy as np

from kvreplay.arrays import Ints, first_with, numbered_by_first_row
from kvreplay.trace.model import Trace
from kvreplay.trace.tree.walks import crossings

# Where a trace names no conversations, a prefix is common if prompts go on from it in this many
# ways. One conversation goes on in a few at most, however many turns it has.
MANY_BRANCHES = 16


def names_conversations(trace: Trace) -> bool:
    return int(trace.conversation.max()) < len(trace) - 1


def common_depths(trace: Trace) -> Ints:
    """For each chain, the depth down to which its blocks are common to conversations."""
    request, chain, stop = crossings(*trace.tree, trace.chain, trace.cacheable_blocks(False))
    if names_conversations(trace):
        owners, needed = trace.conversation, 2
    else:
        owners, needed = np.zeros(len(trace), dtype=np.int64), MANY_BRANCHES
        np.maximum.at(owners, request, chain)
    # Each owner's deepest use of each chain, deepest first; the `needed`th of them is the answer.
    order = np.lexsort((-stop, chain))
    pairs = chain[order] * (len(trace) + len(trace.tree.start)) + owners[request[order]]
    order = order[first_with(pairs) == np.arange(len(pairs))]
    chain, stop = chain[order], stop[order]
    rank = np.arange(len(chain)) - np.searchsorted(chain, chain)
    depths = trace.tree.start.copy()
    depths[chain[rank == needed - 1]] = stop[rank == needed - 1]
    return depths


def families(trace: Trace, common_depth: Ints) -> Ints:
    """Each request's conversation; where none are named, requests that share an uncommon block."""
    if names_conversations(trace):
        return trace.conversation
    request, chain, stop = crossings(*trace.tree, trace.chain, trace.cacheable_blocks(False))
    own = stop > common_depth[chain]
    # A chain's parent has a lower number, so the least is where a request's own blocks begin.
    labels = len(common_depth) + np.arange(len(trace))
    np.minimum.at(labels, request[own], chain[own])
    return numbered_by_first_row(labels)
