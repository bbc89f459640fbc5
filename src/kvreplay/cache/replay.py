"""One cache that sees every request, one at a time."""

# Compiled by mypyc.
from typing import Final

import numpy as np
from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.arrays import Ints
from kvreplay.cache.extent import Directory
from kvreplay.cache.hit_rule import Prompts
from kvreplay.cache.policy import Policy
from kvreplay.cache.pool import BlockPool
from kvreplay.progress import Progress
from kvreplay.vectors import as_array

BATCH: Final = 1 << 15


def access(
    pool: BlockPool, request: i64, chain: i64, cacheable: i64, hittable: i64, allocated: i64
) -> i64:
    """Run one request alone, and return its hit blocks. If it is too large, its head stays."""
    hit, shared = pool.lookup(chain, hittable, cacheable)
    allocated = min(allocated, pool.capacity)
    kept = min(cacheable, pool.capacity)
    tip = pool.pin(chain, shared)
    pool.allocate(allocated - shared)
    tip = pool.commit(tip, chain, kept)
    pool.release(tip, allocated - kept, request, kept)
    return hit


def replay(
    prompts: Prompts, policy: Policy, capacity: i64, times: Ints, ttl: i64, progress: Progress
) -> Ints:
    """Each request's hit blocks. `times` and `ttl` share a unit; a `ttl` of 0 is none."""
    pool = BlockPool(Directory(prompts.parent, prompts.start), 0, policy, capacity)
    pool.ttl = ttl
    hits: Ints = np.empty(len(times), dtype=np.int64)
    first: i64
    for first in range(0, len(times), BATCH):
        progress("Replaying", int(first) / len(times))
        rows = slice(first, first + BATCH)
        time = vec[i64](times[rows])
        chain = vec[i64](prompts.chain[rows])
        cacheable = vec[i64](prompts.inserted[rows])
        hittable = vec[i64](prompts.hittable[rows])
        allocated = vec[i64](prompts.allocated[rows])
        hit = vec[i64](hits[rows])
        for i in range(len(time)):
            pool.advance(time[i])
            hit[i] = access(pool, first + i, chain[i], cacheable[i], hittable[i], allocated[i])
        hits[rows] = as_array(hit)
    return hits


def ceiling_blocks(prompts: Prompts) -> Ints:
    """Each request's hit blocks in a cache that never evicts. No policy hits more."""
    directory = Directory(prompts.parent, prompts.start)
    hits: Ints = np.empty(len(prompts.chain), dtype=np.int64)
    for first in range(0, len(hits), BATCH):
        rows = slice(first, first + BATCH)
        chain, cacheable = vec[i64](prompts.chain[rows]), vec[i64](prompts.inserted[rows])
        hit = vec[i64](prompts.hittable[rows])
        for i in range(len(chain)):
            hit[i] = directory.ever_held(chain[i], hit[i])
            directory.note_held(chain[i], cacheable[i])
        hits[rows] = as_array(hit)
    return hits
