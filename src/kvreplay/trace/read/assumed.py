"""What the prompts share in a trace that has only their lengths."""

from dataclasses import replace

import numpy as np

from kvreplay.arrays import MISSING, Ints
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE, NONE, Trace
from kvreplay.trace.read.evidence import hits_far_above_ceiling
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import Rows
from kvreplay.trace.tree.lineage import share_prefixes
from kvreplay.words.notices import notice

_ASSUMED = ("hits_assumed", "hits_as_logged", "sharing_assumed")
_NEAR_BLOCKS = 8  # a provider caches a prompt up to about its end


def assume_prefixes(
    trace: Trace, rows: Rows, previous: Ints | None, block_size: int | None, log: Log
) -> Trace:
    """Give the trace block ids, from its prefix groups, conversations and observed hits.

    `previous` is None for a format whose turns do not extend each other.
    """
    size, tokens = block_size or DEFAULT_BLOCK_SIZE, trace.input_tokens
    source, shared = np.full(len(trace), NONE), np.zeros(len(trace), np.int64)
    salt = rows.get("salt", shared.copy())

    def offer(others: Ints, lengths: Ints) -> bool:
        is_longer = (others != NONE) & (lengths > shared) & (salt == salt[others])
        source[is_longer], shared[is_longer] = others[is_longer], lengths[is_longer]
        return bool(is_longer.any())

    has_groups = "prefix" in rows and "prefix_group" in rows
    if has_groups:
        group = np.where(rows["prefix_group"] == 0, MISSING, rows["prefix_group"] ^ salt)
        offer(*_by_group(group, rows["prefix"]))
    if previous is not None and (later := previous != NONE).any():
        grows = later & (tokens > tokens[previous])
        if offer(np.where(grows, previous, NONE), tokens[previous]):
            log.note(
                notice("turns_extend"),
                f"the trace has conversations but no prompts; {grows.sum():,} of {later.sum():,} "
                "later turns are longer than the one before, and the others, as after a "
                "compaction, share nothing",
            )
    found = share_prefixes(trace, source, shared, size) if has_groups or shared.any() else trace
    cached = trace.observed_cached_tokens
    why = previous is not None and cached is not None and hits_far_above_ceiling(found, cached)
    if why and cached is not None and offer(*_by_hits(tokens, cached, salt, size)):
        log.note(notice("hits_as_logged"), why)
        log.warn(notice("sharing_assumed"))
        return share_prefixes(trace, source, shared, size)
    if found is trace:
        log.explain("hit rates unknown", "the trace has no block ids")
        if block_size is not None:
            log.warn(notice("block_size_unused"))
    elif not has_groups:
        log.warn(notice("hits_assumed"))
    return found


def with_observed_hits(trace: Trace) -> Trace:
    """Where the prompts are not known, each shares what it hit, on the replica that it had."""
    cached, replica = trace.observed_cached_tokens, trace.observed_replica
    is_assumed = trace.block_size is None or any(map(trace.has_notice, _ASSUMED))
    if cached is None or cached.max() <= 0 or not is_assumed:
        return trace
    owner = np.zeros(len(trace), np.int64) if replica is None else replica
    size = trace.block_size or DEFAULT_BLOCK_SIZE
    source, shared = _by_hits(trace.input_tokens, cached.clip(0), owner, size)
    unknown = (cached == NONE) & (trace.previous_turn != NONE)
    grows = unknown & (trace.input_tokens > trace.input_tokens[trace.previous_turn])
    source = np.where(grows, trace.previous_turn, source)
    shared = np.where(grows, trace.input_tokens[source], shared) * (source != NONE)
    if not shared.any():
        return trace
    others = tuple(each for each in trace.notices if each.code not in (*_ASSUMED, "turns_extend"))
    trace = replace(share_prefixes(trace, source, shared, size), notices=others)
    return trace.noting(*map(notice, _ASSUMED[1:]))


def _by_group(group: Ints, prefix: Ints) -> tuple[Ints, Ints]:
    """The earlier request of each one's group that has the longest prefix, and what both have."""
    source, longest, lengths = [], dict[int, int](), prefix.tolist()
    for request, name in enumerate(group.tolist()):
        source.append(before := longest.get(name, NONE))
        if name != MISSING and (before == NONE or lengths[request] > lengths[before]):
            longest[name] = request
    return np.array(source), np.minimum(prefix, prefix[source])


def _by_hits(tokens: Ints, cached: Ints, salt: Ints, size: int) -> tuple[Ints, Ints]:
    """The latest prompt of about the length that each one hit, or else the latest longer one."""
    source, blocks = [], (tokens // size).tolist()
    latest: dict[tuple[int, int], int] = {}
    longest: dict[int, list[int]] = {}  # each is longer than all that came after it
    hit_blocks = (cached // size).tolist()
    for request, (hit, key) in enumerate(zip(hit_blocks, salt.tolist(), strict=True)):
        earlier = longest.setdefault(key, [])
        near = (latest.get((key, hit + more)) for more in range(_NEAR_BLOCKS))
        longer = (other for other in reversed(earlier) if blocks[other] >= hit)
        found = next((other for other in near if other is not None), None)
        source.append(next(longer, earlier[0] if earlier else NONE) if found is None else found)
        while earlier and blocks[earlier[-1]] <= blocks[request]:
            earlier.pop()
        earlier.append(request)
        latest[key, blocks[request]] = request
    return np.array(source), np.minimum(cached, tokens[source])
