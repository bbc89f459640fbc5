"""Passes over a block tree, on plain arrays."""

# Compiled by mypyc.

from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.arrays import Ints
from kvreplay.cache.vectors import as_array, as_vector

NONE: Final = -1


def crossings(
    parents: Ints, starts: Ints, chains: Ints, block_counts: Ints
) -> tuple[Ints, Ints, Ints]:
    """The chains under each request's first `block_counts` blocks, in order, root first.

    Returns the request, the chain, and the depth at which the request leaves that chain.
    """
    parent, start = as_vector(parents), as_vector(starts)
    last_chain, depths = as_vector(chains), as_vector(block_counts)
    requests, crossed, stops = vec[i64](), vec[i64](), vec[i64]()
    request = len(depths) - 1
    while request >= 0:
        chain, depth = last_chain[request], depths[request]
        while chain != NONE:
            if depth > start[chain]:
                requests = append(requests, request)
                crossed = append(crossed, chain)
                stops = append(stops, depth)
                depth = start[chain]
            chain = parent[chain]
        request -= 1
    return (
        as_array(requests)[::-1].copy(),
        as_array(crossed)[::-1].copy(),
        as_array(stops)[::-1].copy(),
    )


def last_chains(parents: Ints, starts: Ints, chains: Ints, block_counts: Ints) -> Ints:
    """The chain with the last of each request's first `block_counts` blocks; NONE for no block."""
    parent, start = as_vector(parents), as_vector(starts)
    found, depths = as_vector(chains), as_vector(block_counts)
    for request in range(len(found)):
        chain = found[request]
        while chain != NONE and start[chain] >= depths[request]:
            chain = parent[chain]
        found[request] = chain
    return as_array(found).copy()


def last_uses(
    starts: Ints, requests: Ints, chains: Ints, stops: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    """For `crossings` in arrival order, every stretch of blocks that is used again.

    Returns the request, the request that used the stretch last, and the depths that bound it.
    """
    start, user = as_vector(starts), as_vector(requests)
    crossed, stop = as_vector(chains), as_vector(stops)
    # Each chain has a stack of its crossings, the newest on top, each deeper than those above it.
    top = vec[i64]([NONE] * len(start))
    under = vec[i64]([NONE] * len(user))
    later, earlier, lows, highs = vec[i64](), vec[i64](), vec[i64](), vec[i64]()
    for crossing in range(len(user)):
        chain = crossed[crossing]
        depth, older = start[chain], top[chain]
        while older != NONE and depth < stop[crossing]:
            later = append(later, user[crossing])
            earlier = append(earlier, user[older])
            lows = append(lows, depth)
            if stop[older] > stop[crossing]:
                depth = stop[crossing]
            else:
                depth = stop[older]
                older = under[older]
            highs = append(highs, depth)
        under[crossing] = older
        top[chain] = crossing
    return (
        as_array(later).copy(),
        as_array(earlier).copy(),
        as_array(lows).copy(),
        as_array(highs).copy(),
    )
