"""Small traces, and the slow, obvious answers about them."""

import json

import numpy as np

from kvreplay.cache.replay import ceiling_blocks
from kvreplay.trace.model import NONE

ARRAYS = (
    "arrival_ns",
    "input_tokens",
    "output_tokens",
    "id_count",
    "chain",
    "conversation",
    "previous_turn",
    "think_ns",
)


def row(tokens, ids, timestamp=0, output=1, **more):
    fields = {"timestamp": timestamp, "input_length": tokens, "output_length": output}
    return fields | {"hash_ids": ids} | more


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def hit_blocks(trace, partial_blocks=False):
    return int(ceiling_blocks(trace.prompts(partial_blocks)).sum())


def arrivals_s(trace):
    return (trace.arrival_ns / 1e9).tolist()


def unknown(trace):
    return [each.code for each in trace.unknowns]


def totals(trace):
    """Requests, tokens in, tokens out, and seconds."""
    tokens = (int(column.sum()) for column in (trace.input_tokens, trace.output_tokens))
    return len(trace), *tokens, round(trace.duration_s, 3)


def ceiling_tokens(trace):
    return hit_blocks(trace) * trace.block_size if trace.block_size else None


def contents(trace):
    """Everything that a run depends on. Equal prompts in equal order give equal trees."""
    arrays = {name: getattr(trace, name).tolist() for name in ARRAYS}
    arrays["also_waits"] = trace.also_waits and trace.also_waits.by_request()
    for name in ("from_person", "waits_for_tool"):
        arrays[name] = None if getattr(trace, name) is None else getattr(trace, name).tolist()
    return arrays | {"tree": [part.tolist() for part in trace.tree], "block_size": trace.block_size}


def blocks_of(trace, request):
    """A request's blocks as (chain, depth), root first."""
    blocks, chain = [], int(trace.chain[request])
    for depth in reversed(range(trace.id_count[request])):
        while trace.tree.start[chain] > depth:
            chain = int(trace.tree.parent[chain])
        assert chain != NONE
        blocks.append((chain, depth))
    return blocks[::-1]


def naive_ceiling(prompts, block_size, partial_blocks):
    """Each (tokens, ids) prompt's hits in a set that holds every prefix seen."""
    held, hits = set(), []
    for tokens, ids in prompts:
        kept = len(ids) if partial_blocks else tokens // block_size
        most = len(ids) if partial_blocks else (tokens - 1) // block_size
        hits.append(sum(tuple(ids[: depth + 1]) in held for depth in range(most)))
        held |= {tuple(ids[: depth + 1]) for depth in range(kept)}
    return hits


def check_invariants(trace):
    parent, start = trace.tree
    assert len(trace) > 0
    assert trace.arrival_ns[0] == 0
    assert (np.diff(trace.arrival_ns) >= 0).all()
    assert (trace.input_tokens >= 1).all()
    assert (trace.output_tokens >= 0).all()
    assert (trace.previous_turn < np.arange(len(trace))).all()
    assert (trace.think_ns >= NONE).all()
    assert (trace.think_ns[trace.previous_turn == NONE] == NONE).all()
    assert list(dict.fromkeys(trace.conversation)) == list(range(trace.conversation.max() + 1))
    assert (parent < np.arange(len(parent))).all()
    assert ((parent == NONE) == (start == 0)).all()
    assert ((trace.chain == NONE) == (trace.id_count == 0)).all()
    assert all(getattr(trace, name).dtype in (np.int32, np.int64) for name in ARRAYS)
    assert trace.arrival_ns.dtype == trace.think_ns.dtype == np.int64
    if trace.block_size:
        assert (
            abs(trace.id_count * trace.block_size - trace.input_tokens) < trace.block_size
        ).all()
