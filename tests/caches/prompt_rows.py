"""Random prompts that share prefixes, in the twin's form and in the pool's."""

import numpy as np

from caches.twin_cache import Reply, prefixes
from kvreplay.arrays import Prompts
from kvreplay.cache.hit_rule import Hybrid


def random_prompts(rng, count, block_size, partial=False):
    """Token counts, and rows of (ids of the cacheable blocks, hittable blocks, room)."""
    tokens, rows, earlier = [], [], [[]]
    for _ in range(count):
        ids = rng.choice(earlier[-rng.choice([3, 30]) :])
        ids = ids[: rng.choice([len(ids), len(ids), rng.randint(0, len(ids))])][:12]
        ids = ids + [rng.randrange(3) for _ in range(rng.choice([0, 1, 2, 5]))] or [0]
        earlier.append(ids)
        n = len(ids) * block_size - rng.choice([0, rng.randrange(block_size)])
        tokens.append(n)
        whole = (ids[: n // block_size], (n - 1) // block_size, len(ids))
        rows.append((ids, len(ids), len(ids)) if partial else whole)
    return tokens, rows


def with_replies(rows, tokens, outputs, block_size):
    """The rows with their replies' blocks, which the next prompt that extends each one repeats."""
    longer = []
    for row, ((ids, hittable, _), n, m) in enumerate(zip(rows, tokens, outputs, strict=True)):
        later = next((other for other, _, _ in rows[row + 1 :] if other[: len(ids)] == ids), ids)
        total = n + max(0, m - 1)
        path = [*later, *[Reply(row)] * (m + 1)][: total // block_size]
        longer.append((path, hittable, -(-total // block_size)))
    return longer


def random_hybrid(rng, block_size, step_tokens):
    """Windows, chunks, states or both, in vLLM's one pool or SGLang's two."""
    hybrid = Hybrid(block_size, step_tokens=step_tokens)
    kind = rng.choice(["window", "window", "chunks", "state", "state", "both"])
    if kind != "state":
        window = rng.choice([2, 5, 2 * block_size, 30])
        hybrid = hybrid._replace(window=window, window_pages=rng.choice([1, 1, 2]))
    if kind in ("state", "both"):
        hybrid = hybrid._replace(state_pages=rng.choice([1, 3]), splits_tail=rng.random() < 0.3)
    if kind != "chunks" and rng.random() < 0.3:
        return hybrid._replace(own_pool=0.5, full_pool=0.6)
    return hybrid._replace(chunked=kind == "chunks")


def as_prompts(rows, rng=None):
    """Cut the tree into chains; with `rng`, also at places where nothing forks."""
    parent, start, end, chain_of = [], [], [], {(): -1}
    for ids, _, _ in rows:
        for key in prefixes(ids):
            if key in chain_of:
                continue
            chain = chain_of[key[:-1]]
            if chain < 0 or end[chain] != len(key) - 1 or (rng and rng.random() < 0.2):
                parent.append(chain)
                start.append(len(key) - 1)
                end.append(0)
                chain = len(parent) - 1
            chain_of[key], end[chain] = chain, len(key)
    columns = [(chain_of[tuple(ids)], len(ids), hittable, room) for ids, hittable, room in rows]
    return Prompts(
        *(np.array(c, dtype=np.int64) for c in (parent, start, *zip(*columns, strict=True)))
    )
