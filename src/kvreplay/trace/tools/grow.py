"""More traffic of the same kind: copies of a trace's conversations beside the originals."""

import math
from dataclasses import replace

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.errors import UsageError
from kvreplay.trace.model import BlockTree, Trace
from kvreplay.trace.tools.subset import sample_groups, take
from kvreplay.trace.tree.sharing import common_depths, families

# A copy starts this near its original, and within a tenth of the trace: far enough that they do
# not arrive together, near enough that the trace keeps its peaks.
MAX_SHIFT_NS = 60 * 10**9
MAX_REQUESTS = 10**8


def grow(trace: Trace, factor: float, seed: int = 0) -> Trace:
    """About `factor` times the conversations, in the same time.

    A copy has fresh blocks, except for prefixes that are common to conversations. The fraction in
    `factor` is met by a random share of whole conversations; below 1 that thins the trace.
    """
    if not 0 < factor * len(trace) <= MAX_REQUESTS:
        raise UsageError(
            f"--growth: expected a factor above 0 that gives at most {MAX_REQUESTS:,} requests, "
            f"got {factor:g}"
        )
    if factor == 1:
        return trace
    trace = trace.without_observations()  # they were made under another load
    copies, generator = math.ceil(factor), np.random.default_rng(seed)
    common_depth = common_depths(trace)
    family = families(trace, common_depth)
    keep = np.ones((copies, len(trace)), dtype=np.bool_)
    keep[-1] = sample_groups(family, factor - (copies - 1), generator)
    if not keep.any():
        raise UsageError(f"--growth {factor:g} leaves none of the trace's conversations")

    arrivals = [_shifted(trace.arrival_ns, family, generator) for _ in range(copies - 1)]
    tree, chain = _copied_tree(trace, common_depth, copies)
    offset = np.repeat(np.arange(copies) * len(trace), len(trace))
    copied = trace.map_columns(lambda column: np.tile(column, copies))
    everything = replace(
        copied.renumbered(lambda request: request + offset),
        arrival_ns=np.concatenate([trace.arrival_ns, *arrivals]),
        chain=chain,
        tree=tree,
        conversation=copied.conversation + offset,
        notes=(*trace.notes, f"{factor:g} times the conversations (seed {seed})"),
    )
    del copied
    order = np.argsort(everything.arrival_ns, kind="stable")
    return take(everything, order[keep.ravel()[order]])


def _shifted(arrival_ns: Ints, family: Ints, generator: np.random.Generator) -> Ints:
    """Each family moved as a whole, and kept within the trace's span."""
    end_ns = int(arrival_ns[-1])
    first = np.full(int(family.max()) + 1, end_ns)
    last = np.zeros_like(first)
    np.minimum.at(first, family, arrival_ns)
    np.maximum.at(last, family, arrival_ns)
    most = min(MAX_SHIFT_NS, end_ns // 10)
    shift = generator.integers(-np.minimum(first, most), np.minimum(end_ns - last, most) + 1)
    shifted_ns: Ints = arrival_ns + shift[family]
    return shifted_ns


def _copied_tree(trace: Trace, common_depth: Ints, copies: int) -> tuple[BlockTree, Ints]:
    """A copy of a chain holds its uncommon blocks, below the original's common ones."""
    parent, start = trace.tree
    original = np.arange(len(start))
    depth_of = np.append(common_depth, 0)  # the extra one is what NONE indexes
    parents, chains = [parent], [trace.chain]
    for copy in range(1, copies):
        offset = copy * len(start)
        below = np.where(start <= depth_of[parent], parent, parent + offset)
        parents.append(np.where(common_depth > start, original, below))
        is_common = trace.id_count <= depth_of[trace.chain]
        chains.append(np.where(is_common, trace.chain, trace.chain + offset))
    starts = [start, *[common_depth] * (copies - 1)]
    return BlockTree(np.concatenate(parents), np.concatenate(starts)), np.concatenate(chains)
