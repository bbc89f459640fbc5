"""A trace made of copies of another's requests."""

from dataclasses import replace

import numpy as np

from kvreplay.arrays import Ints, widened
from kvreplay.trace.model import NONE, BlockTree, Trace
from kvreplay.trace.tools.subset import take

MAX_REQUESTS = 10**8


def copied(trace: Trace, common_depth: Ints, copy: Ints, row: Ints, arrival_ns: Ints) -> Trace:
    """Each request is that `row` in that `copy`. They come in order of copy, and then of row.

    Copy 0 has the trace's own blocks. Each other has fresh ones, below the common prefixes. The
    result is in the stable order of `arrival_ns`.
    """
    keys = copy * len(trace) + row

    def in_same_copy(request: Ints, other_row: Ints) -> Ints:
        wanted = copy[request] * len(trace) + other_row
        place = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where(keys[place] == wanted, place, NONE)

    chosen = trace.without_observations().select(row, in_same_copy)
    is_common = chosen.id_count <= np.append(common_depth, 0)[chosen.chain]  # NONE indexes the 0
    everything = replace(
        chosen,
        arrival_ns=arrival_ns,
        chain=np.where(is_common, chosen.chain, chosen.chain + copy * len(common_depth)),
        tree=_copied_tree(trace.tree, common_depth, int(copy.max()) + 1),
        conversation=chosen.conversation + copy * len(trace),
    )
    del chosen
    return take(everything, np.argsort(arrival_ns, kind="stable"))


def _copied_tree(tree: BlockTree, common_depth: Ints, copies: int) -> BlockTree:
    """A copy of a chain holds its uncommon blocks, below the original's common ones."""
    parent, start = widened(tree.parent), tree.start
    original, parents = np.arange(len(start)), [parent]
    hangs_on_common = start <= np.append(common_depth, 0)[parent]
    for copy in range(1, copies):
        below = np.where(hangs_on_common, parent, parent + copy * len(start))
        parents.append(np.where(common_depth > start, original, below))
    starts = [start, *[common_depth] * (copies - 1)]
    return BlockTree(np.concatenate(parents), np.concatenate(starts))
