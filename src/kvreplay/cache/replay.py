"""One cache that sees every request, one at a time."""

# Compiled by mypyc.
from typing import Final

import numpy as np
from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.arrays import Ints
from kvreplay.cache.extent import Directory
from kvreplay.cache.policy import Policy
from kvreplay.cache.pool import Pool
from kvreplay.cache.prompts import Prompts
from kvreplay.progress import Progress

BATCH: Final = 1 << 15


def access(pool: Pool, request: i64, chain: i64, cacheable: i64, hittable: i64, room: i64) -> i64:
    """Run one request alone, and return its hit blocks. If it is too large, its head stays."""
    cached = pool.match(chain, cacheable)
    hit = min(cached, hittable)
    shared = pool.shareable(cached, hit)
    room = min(room, pool.capacity)
    kept = min(cacheable, pool.capacity)
    tip = pool.pin(chain, shared)
    pool.allocate(room - shared)
    tip = pool.commit(tip, chain, kept)
    pool.release(tip, room - kept, request)
    return hit


def replay(
    prompts: Prompts, policy: Policy, capacity: i64, times: Ints, ttl: i64, progress: Progress
) -> Ints:
    """Each request's hit blocks. `times` and `ttl` share a unit; a `ttl` of 0 is none."""
    pool = Pool(Directory(prompts.parent, prompts.start), 0, policy, capacity)
    pool.ttl = ttl
    hits: Ints = np.empty(len(times), dtype=np.int64)
    first: i64
    for first in range(0, len(times), BATCH):
        progress("Replaying", int(first) / len(times))
        rows = slice(first, first + BATCH)
        time = vec[i64](times[rows])
        chain = vec[i64](prompts.chain[rows])
        cacheable = vec[i64](prompts.cacheable[rows])
        hittable = vec[i64](prompts.hittable[rows])
        room = vec[i64](prompts.room[rows])
        hit = vec[i64](hits[rows])
        for i in range(len(time)):
            pool.advance(time[i])
            hit[i] = access(pool, first + i, chain[i], cacheable[i], hittable[i], room[i])
        hits[rows] = as_array(hit)
    return hits


def as_array(values: vec[i64]) -> Ints:
    """A read-only view, not a copy."""
    return np.frombuffer(memoryview(values), dtype=np.int64)
