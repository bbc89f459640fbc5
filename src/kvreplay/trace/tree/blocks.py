"""From a block tree back to ids, and from changed ids to a new tree."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from kvreplay.arrays import Ints, Lists, counting_runs, narrowed
from kvreplay.trace.model import NONE, BlockTree, Trace
from kvreplay.trace.tree.chaining import Chainer
from kvreplay.trace.tree.walks import crossings

_BATCH_IDS = 2**20


def chain_ends(trace: Trace) -> Ints:
    """The depth at which each chain ends."""
    parent, start = trace.tree
    end = start.copy()
    has_ids = trace.chain != NONE
    np.maximum.at(end, trace.chain[has_ids], trace.id_count[has_ids])
    np.maximum.at(end, parent[parent != NONE], start[parent != NONE])
    return end


def block_numbers(trace: Trace) -> Iterator[tuple[slice, Lists]]:
    """Every request's ids, in batches, as numbers from 0 that each stand for one whole prefix."""
    start = trace.tree.start
    request, chain, stop = crossings(*trace.tree, trace.chain, trace.id_count)
    lengths = chain_ends(trace) - start
    first_number = np.cumsum(lengths)
    first_number -= lengths
    batch = np.cumsum(trace.id_count + 1) // _BATCH_IDS
    edges = [0, *(np.flatnonzero(np.diff(batch)) + 1).tolist(), len(trace)]
    for low, high in pairwise(edges):
        runs = slice(*np.searchsorted(request, [low, high]))
        numbers = counting_runs(first_number[chain[runs]], stop[runs] - start[chain[runs]])
        yield slice(low, high), Lists(numbers, trace.id_count[low:high])


def with_prompts(trace: Trace, prompts: Iterable[Lists]) -> Trace:
    """The trace with a tree made afresh from these ids, a list for each request in order."""
    chainer = Chainer()
    nodes, counts = [], []
    for ids in prompts:
        nodes.append(chainer.add(ids.items, ids.counts, np.zeros(len(ids.counts), dtype=np.int64)))
        counts.append(ids.counts)
    chain, parent, start = chainer.cut(np.concatenate(nodes))
    return replace(
        trace, id_count=narrowed(np.concatenate(counts)), chain=chain, tree=BlockTree(parent, start)
    )


def parted(trace: Trace, owners: Ints) -> Trace:
    """The same prompts, where those of different owners share nothing."""
    span = int((chain_ends(trace) - trace.tree.start).sum())
    prompts = (
        Lists(ids.items + span * np.repeat(owners[rows], ids.counts), ids.counts)
        for rows, ids in block_numbers(trace)
    )
    return with_prompts(trace, prompts)


def recut(trace: Trace) -> Trace:
    """The same prompts, where the tree has unused blocks or is not cut along its heavy paths."""
    return with_prompts(trace, (ids for _, ids in block_numbers(trace)))
