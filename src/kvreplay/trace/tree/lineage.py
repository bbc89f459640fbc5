"""Prompts whose blocks follow from other prompts': new-token turns, and text of a logged length."""

from dataclasses import replace

import numpy as np

from kvreplay.arrays import Bools, Ints
from kvreplay.cache.replay import ceiling_blocks
from kvreplay.errors import DataError
from kvreplay.trace.limits import MAX_STRETCH, MAX_TOKENS
from kvreplay.trace.model import NONE, BlockTree, Trace
from kvreplay.trace.tree.blocks import recut
from kvreplay.trace.tree.walks import crossings


class _Grafts:
    """Gives requests, in order, the first blocks of an earlier one and then blocks of their own."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.parent: list[int] = trace.tree.parent.tolist()
        self.start: list[int] = trace.tree.start.tolist()
        self.chain: list[int] = trace.chain.tolist()
        self.id_count: list[int] = trace.id_count.tolist()

    def graft(self, request: int, source: int, shared: int, id_count: int) -> None:
        chain = self.chain[source] if shared else NONE
        while chain != NONE and self.start[chain] >= shared:
            chain = self.parent[chain]
        if id_count > shared:
            self.parent.append(chain)
            self.start.append(shared)
            chain = len(self.start) - 1
        self.chain[request], self.id_count[request] = chain, id_count

    def finish(self, input_tokens: Ints) -> Trace:
        parent, start, chain, id_count = (
            np.array(values, dtype=np.int64)
            for values in (self.parent, self.start, self.chain, self.id_count)
        )
        grafted = replace(self.trace, id_count=id_count, chain=chain, tree=BlockTree(parent, start))
        return recut(replace(grafted, input_tokens=input_tokens))


def extends_previous(trace: Trace, previous: Ints, later_turns: Bools) -> bool:
    """Whether most of these turns begin as the turn before did, as only whole prompts would."""
    request, root, _ = crossings(*trace.tree, trace.chain, np.minimum(trace.id_count, 1))
    first_block = -1 - np.arange(len(trace))
    first_block[request] = root
    return bool((first_block == first_block[previous])[later_turns].mean() > 0.5)


def mostly_grow(trace: Trace, previous: Ints, later_turns: Bools) -> bool:
    """Whether more of these turns outgrow the one before than chance would let new tokens."""
    grows = (trace.input_tokens > trace.input_tokens[previous])[later_turns]
    return len(grows) >= 20 and bool(grows.mean() > 0.8)


def share_prefixes(trace: Trace, sources: Ints, shared_tokens: Ints, block_size: int) -> Trace:
    """Blocks for a trace without any: a prompt begins with so many tokens of an earlier one."""
    grafts = _Grafts(replace(trace, block_size=block_size))
    counts = (sources, shared_tokens // block_size, -(-trace.input_tokens // block_size))
    for request, each in enumerate(zip(*(column.tolist() for column in counts), strict=True)):
        grafts.graft(request, *each)
    return grafts.finish(trace.input_tokens)


def share_more(trace: Trace, sources: Ints, shared_tokens: Ints) -> Trace:
    """Each prompt begins with so many tokens of an earlier one, unless its ids show more."""
    assert trace.block_size is not None
    own = ceiling_blocks(trace.prompts(partial_blocks=True))
    offered = np.where(sources == NONE, 0, shared_tokens // trace.block_size)
    if not (is_more := offered > own).any():
        return trace
    sources = np.where(is_more, sources, first_writers(trace, own))
    grafts, columns = _Grafts(trace), (sources, np.maximum(own, offered), trace.id_count)
    for request, each in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        grafts.graft(request, *each)
    return grafts.finish(trace.input_tokens)


def accumulate_turns(trace: Trace, previous: Ints) -> Trace:
    """Rows held only new tokens: a prompt is the one before, its reply, and then those."""
    tokens, outputs = trace.input_tokens.tolist(), trace.output_tokens.tolist()
    grafts, size = _Grafts(trace), trace.block_size
    for request, before in enumerate(previous.tolist()):
        if before == NONE:
            continue
        tokens[request] += tokens[before] + outputs[before]
        if tokens[request] > MAX_TOKENS:
            raise DataError(
                f"with --prompts new, a session's prompt passes {MAX_TOKENS:,} tokens; "
                "are the rows whole prompts?"
            )
        if size is not None:
            # The row's own ids are no help: the reply before them shifts their blocks.
            grafts.graft(request, before, tokens[before] // size, -(-tokens[request] // size))
    input_tokens = np.array(tokens, dtype=np.int64)
    return grafts.finish(input_tokens) if size else replace(trace, input_tokens=input_tokens)


def rescale_to_logged(trace: Trace, logged_tokens: Ints) -> Trace:
    """Make prompts as long as the log says, where our count of their text's tokens differs.

    The first prompt to hold some text decides how many tokens that text is: whatever it adds to
    the prefix that it shares is spread evenly over the tokens that it adds.
    """
    assert trace.block_size is not None
    size = trace.block_size
    shared_blocks = ceiling_blocks(trace.prompts(partial_blocks=True))
    sources = first_writers(trace, shared_blocks).tolist()
    text_end, end = trace.input_tokens.tolist(), logged_tokens.tolist()
    text_shared = np.minimum(shared_blocks * size, trace.input_tokens).tolist()
    shared = [0] * len(trace)
    links = [] if trace.repeated_by is None else trace.repeated_by.tolist()
    continues = {later: earlier for earlier, later in enumerate(links)}
    grafts = _Grafts(trace)
    for request, source in enumerate(sources):
        id_count, common = -(-end[request] // size), 0
        if source != NONE:
            text_into_source = min(text_shared[request], text_end[source]) - text_shared[source]
            text_added = text_end[source] - text_shared[source]
            tokens_added = end[source] - shared[source]
            tokens_added = min(tokens_added, MAX_STRETCH * text_added)
            position = shared[source] + text_into_source * tokens_added // text_added
            shared[request] = min(position, end[request])
            is_repeat = shared[request] == end[request] == end[source]
            common = id_count if is_repeat else shared[request] // size
        earlier = continues.get(request)
        if earlier is not None and shared[request] < end[earlier] <= end[request]:
            # It repeats that request's reply, so it has the whole of that prompt.
            source, shared[request], common = earlier, end[earlier], end[earlier] // size
        grafts.graft(request, source, common, id_count)
    return grafts.finish(logged_tokens)


def first_writers(trace: Trace, shared_blocks: Ints) -> Ints:
    """The first request that had the last of each request's shared blocks, or NONE."""
    depth_limit = int(trace.id_count.max()) + 1
    request, chain, stop = crossings(*trace.tree, trace.chain, trace.id_count)
    # On one chain, each request that adds blocks goes deeper than the last.
    adds = stop > shared_blocks[request]
    reached = chain[adds] * depth_limit + stop[adds]
    order = np.argsort(reached)
    asker, chain, stop = crossings(*trace.tree, trace.chain, shared_blocks)
    last = stop == shared_blocks[asker]
    found = np.searchsorted(reached[order], chain[last] * depth_limit + stop[last])
    writers = np.full(len(trace), NONE)
    writers[asker[last]] = request[adds][order][found]
    return writers
