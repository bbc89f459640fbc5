"""One cache that sees every request, one at a time."""

# Compiled by mypyc.
from typing import Final

import numpy as np
from mypy_extensions import i64

from kvreplay.arrays import Ints, Prompts
from kvreplay.cache.checkpoints import Checkpoints, next_checkpoint
from kvreplay.cache.extent import Directory
from kvreplay.cache.pool import BlockPool
from kvreplay.cache.vectors import as_array, as_vector, filled
from kvreplay.progress import Progress

BATCH: Final = 1 << 15


def access(
    pool: BlockPool, request: i64, chain: i64, cacheable: i64, hittable: i64, allocated: i64
) -> i64:
    """Run one request alone, and return its hit blocks. If it is too large, its head stays."""
    hit, shared = pool.lookup(chain, hittable, cacheable)
    room = pool.free + pool.idle
    if room < pool.capacity:
        room += pool.pinned_part(chain, shared)
    allocated, kept = min(allocated, room), min(cacheable, room)
    tip = pool.pin(chain, shared)
    pool.allocate(allocated - shared)
    tip = pool.commit(tip, chain, kept)
    pool.release(tip, allocated - kept, request, kept)
    return hit


def access_hybrid(
    checkpoints: Checkpoints,
    request: i64,
    chain: i64,
    cacheable: i64,
    hittable: i64,
    allocated: i64,
    inserted: i64,
) -> i64:
    """As `access`. While it runs, it also holds the other layers' pages for its first chunk."""
    pool, store, pages = checkpoints.pool, checkpoints.store, checkpoints.pages
    fork, shared = pool.lookup(chain, hittable, inserted)
    hit = checkpoints.deepest(chain, fork)
    allocated = min(allocated, pool.capacity)
    kept = min(inserted, pool.capacity)
    tip = pool.pin(chain, shared)
    checkpoints.resume(chain, hit, request, cacheable)
    pool.allocate(allocated - shared)
    start = hit * pages.block_size
    held = pages.in_chunk(start, min(allocated * pages.block_size, start + pages.step_tokens))
    held = min(held, store.free + store.idle)
    store.allocate(held)
    store.free += held
    tip = pool.commit(tip, chain, kept)
    last, depth = hit, next_checkpoint(hit, fork, hittable, cacheable)
    while 0 < depth <= kept:
        if checkpoints.save(chain, depth, last, request, cacheable):
            last = depth
        depth = next_checkpoint(depth, fork, hittable, cacheable)
    if kept > cacheable and pages.saves_after_reply(True):
        checkpoints.save(chain, kept, last, request, cacheable)
    if allocated - 1 > kept:  # a full block that ends in the trace's partial one, and has no id
        chain, kept = pool.directory.add_chain(chain, kept), allocated - 1
        tip = pool.commit(tip, chain, kept)
        if cacheable <= fork:
            checkpoints.save(chain, kept, last, request, cacheable)
    if not pages.has_own_pool:
        pool.leave_copies(fork - hit, request)
    pool.release(tip, allocated - kept, request, cacheable)
    return hit


class Residency:
    """The blocks that a cache holds over time, from `start` to the last request."""

    def __init__(self, start: i64) -> None:
        self.until = start
        self.block_time = 0.0
        self.most_blocks: i64 = 0

    def advance(self, pool: BlockPool, now: i64) -> None:
        """A block leaves when its time is up, which is between two requests."""
        store = pool.checkpoint_store or pool
        while True:
            time = min(pool.next_expiry(now), store.next_expiry(now))
            if time >= self.until:
                held = pool.idle + (0 if store is pool else store.idle)
                self.block_time += float(held) * float(time - self.until)
                self.most_blocks, self.until = max(self.most_blocks, held), time
            pool.advance(time)
            if time == now:
                return


def replay(
    prompts: Prompts,
    pool: BlockPool,
    checkpoints: Checkpoints | None,
    times: Ints,
    progress: Progress,
    residency: Residency | None = None,
) -> Ints:
    """Each request's hit blocks. `times` are in the unit of the pool's time to live."""
    hits: Ints = np.empty_like(prompts.hittable)
    first: i64
    for first in range(0, len(times), BATCH):
        progress("Replaying", int(first) / len(times))
        rows = slice(first, first + BATCH)
        time = as_vector(times[rows])
        chain = as_vector(prompts.chain[rows])
        cacheable = as_vector(prompts.cacheable[rows])
        inserted = as_vector(prompts.inserted[rows])
        hittable = as_vector(prompts.hittable[rows])
        allocated = as_vector(prompts.allocated[rows])
        hit = filled(len(time), 0)
        for i in range(len(time)):
            if residency is not None:
                residency.advance(pool, time[i])
            pool.advance(time[i])
            if checkpoints is None:
                hit[i] = access(pool, first + i, chain[i], inserted[i], hittable[i], allocated[i])
            else:
                hit[i] = access_hybrid(
                    checkpoints,
                    first + i,
                    chain[i],
                    cacheable[i],
                    hittable[i],
                    allocated[i],
                    inserted[i],
                )
        hits[rows] = as_array(hit)
    if residency is not None:
        residency.advance(pool, pool.now)
    return hits


def ceiling_blocks(prompts: Prompts) -> Ints:
    """Each request's hit blocks in a cache that never evicts. No policy hits more."""
    directory = Directory(prompts.parent, prompts.start)
    hits: Ints = np.empty_like(prompts.hittable)
    for first in range(0, len(hits), BATCH):
        rows = slice(first, first + BATCH)
        chain, cacheable = as_vector(prompts.chain[rows]), as_vector(prompts.inserted[rows])
        hit = as_vector(prompts.hittable[rows])
        for i in range(len(chain)):
            hit[i] = directory.ever_held(chain[i], hit[i])
            directory.note_held(chain[i], cacheable[i])
        hits[rows] = as_array(hit)
    return hits
