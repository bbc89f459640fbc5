"""A load as a generator sends it: each prompt whole and by the clock, or as a session's next turn.

A turn of AIPerf's gives only its new tokens. The generator puts the prompts and the server's own
replies before them, so no request outside that session can share them.
"""

from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from kvreplay.arrays import Bools
from kvreplay.cache.replay import ceiling_blocks
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.read.clock import likelier_unit
from kvreplay.trace.read.formats.mooncake import MOONCAKE, NEW_TOKENS_KEY
from kvreplay.trace.read.stored import IN_MS_KEY
from kvreplay.trace.tools.turns import numbered_by_root
from kvreplay.trace.tree.blocks import block_numbers, chain_ends
from kvreplay.trace.tree.lineage import first_writers
from kvreplay.trace.tree.replies import repeating
from kvreplay.trace.tree.walks import last_chains


def sent_block_size(trace: Trace) -> int:
    return trace.block_size or MOONCAKE.usual_block_size or 0


def session_turns(trace: Trace) -> Bools:
    """The requests that can be sent as the next turn of the one that they follow."""
    previous, tokens = trace.previous_turn, trace.input_tokens
    with_reply = tokens + trace.output_tokens.clip(1)
    is_turn: Bools = (previous != NONE) & (tokens > with_reply[previous])
    if trace.repeated_by is not None and trace.repeated_tokens is not None:
        is_mostly_repeated = 2 * trace.repeated_tokens >= trace.output_tokens
        is_turn &= ((trace.repeated_by != NONE) & is_mostly_repeated)[previous]
    first_children = np.unique(np.where(is_turn, previous, NONE), return_index=True)[1]
    is_turn &= np.isin(np.arange(len(trace)), first_children)
    if trace.block_size is None:
        return np.zeros_like(is_turn)
    prompts = trace.prompts()
    shared = ceiling_blocks(prompts._replace(hittable=prompts.cacheable))
    writer = first_writers(replace(trace, id_count=prompts.cacheable), shared)
    # It has all of that prompt, and shares nothing beyond it with any earlier one.
    ends = last_chains(*trace.tree, trace.chain, prompts.cacheable)
    is_turn &= shared == prompts.cacheable[previous]
    is_turn &= last_chains(*trace.tree, trace.chain, shared) == ends[previous]
    # From the last: a turn whose blocks are needed by a request that is sent whole is sent whole.
    turns, writers = is_turn.tolist(), writer.tolist()
    needed = [False] * len(turns)
    for request in reversed(range(len(turns))):
        turns[request] &= not needed[request]
        if not turns[request] and writers[request] != NONE:
            needed[writers[request]] = True
    return np.array(turns)


def in_sessions(trace: Trace, is_turn: Bools) -> Trace:
    """The trace as it is sent: in sessions, where only the `is_turn` wait and hit a reply."""
    previous = np.where(is_turn, trace.previous_turn, NONE)
    think_ns = np.where(is_turn, trace.think_ns, NONE)
    if trace.also_waits:  # such as for a sub-agent, which is a session of its own
        think_ns[trace.also_waits.request] = NONE
    sent = replace(
        trace,
        output_tokens=trace.output_tokens.clip(1),
        conversation=numbered_by_root(np.where(is_turn, previous, np.arange(len(trace)))),
        previous_turn=previous,
        think_ns=think_ns,
        also_waits=None,
        repeated_by=None,
        repeated_tokens=None,
        moved_ns=None,
        lead_in=0,
    )
    return repeating(sent, previous)


def replayable_lines(trace: Trace, has_sessions: bool) -> Iterator[bytes]:
    """Mooncake's rows for a trace `in_sessions`. Every block has an id; a partial one's is new."""
    size, previous, outputs = sent_block_size(trace), trace.previous_turn, trace.output_tokens
    is_turn, is_timed = previous != NONE, trace.think_ns == NONE
    tokens = trace.input_tokens - np.where(is_turn, (trace.input_tokens + outputs)[previous], 0)
    sessions = trace.conversation.tolist()
    looks_otherwise = likelier_unit(trace.arrival_ns, "ms") is not None
    fresh = int((chain_ends(trace) - trace.tree.start).sum())
    for rows, ids in block_numbers(trace):
        for request, known in enumerate(ids.split(), rows.start):
            length = int(tokens[request])
            kept = [] if is_turn[request] else known[: length // size].tolist()
            blocks = -(-length // size)
            own = range(fresh, fresh + blocks - len(kept))
            fresh = own.stop
            name, ns = (
                ("timestamp", trace.arrival_ns) if is_timed[request] else ("delay", trace.think_ns)
            )
            row: dict[str, object] = {name: round(int(ns[request]) / 1e6, 3)}
            row |= {"input_length": length, "output_length": int(outputs[request])}
            row |= {IN_MS_KEY: True} if looks_otherwise or has_sessions else {}
            if has_sessions:
                row |= {"session_id": f"s{sessions[request]}", NEW_TOKENS_KEY: True}
            yield msgspec.json.encode(row | {"block_size": size, "hash_ids": [*kept, *own]}) + b"\n"
