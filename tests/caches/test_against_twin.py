import random

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from caches.prompt_rows import as_prompts, random_hybrid, random_prompts, with_replies
from caches.twin_cache import TwinTier, twin_replay
from caches.twin_checkpoints import twin_hybrid_replay
from kvreplay.cache.build import build_cache
from kvreplay.cache.distances import stack_distances
from kvreplay.cache.extent import Directory
from kvreplay.cache.hit_rule import in_blocks_of
from kvreplay.cache.policies.plugin import Units
from kvreplay.cache.policies.table import ENDLESS_BLOCKS, ONLINE, make_policy
from kvreplay.cache.pool import BlockPool
from kvreplay.cache.prefix_cache import PrefixCache
from kvreplay.cache.replay import access, ceiling_blocks, replay
from kvreplay.cache.tier import Tier
from kvreplay.progress import ignore_progress

seeds = st.integers(0, 2**32)

UNITS = Units(1.0, 1, 1.0)


def fast_replay(prompts, policy, capacity, times=None, ttl=0, hybrid=None):
    times = np.array(times or [0] * len(prompts.chain), dtype=np.int64)
    directory, made = (
        Directory(*prompts[:2]),
        lambda size: make_policy(policy, size, UNITS, prompts),
    )
    cache = build_cache(directory, 0, made, capacity, capacity, ttl, hybrid)
    return replay(prompts, *cache, times, ignore_progress).tolist()


@pytest.mark.parametrize("policy", [*ONLINE, "optimal"])
@settings(max_examples=100)
@given(seed=seeds, capacity=st.integers(0, 45), partial=st.booleans())
def test_each_policy_equals_its_per_block_twin(policy, seed, capacity, partial):
    rng = random.Random(seed)
    _, rows = random_prompts(rng, 60, 4, partial)
    capacity = ENDLESS_BLOCKS if policy == "infinite" else capacity
    assert fast_replay(as_prompts(rows, rng), policy, capacity) == twin_replay(
        rows, policy, capacity
    )


@pytest.mark.parametrize("policy", ONLINE)
@settings(max_examples=40)
@given(seed=seeds, capacity=st.integers(1, 60), ttl=st.integers(1, 20))
def test_expiry_equals_the_twin(policy, seed, capacity, ttl):
    rng = random.Random(seed)
    _, rows = random_prompts(rng, 60, 4)
    times = sorted(rng.randrange(100) for _ in rows)
    fast = fast_replay(as_prompts(rows, rng), policy, capacity, times, ttl)
    assert fast == twin_replay(rows, policy, capacity, times, ttl)


@pytest.mark.parametrize("policy", ONLINE)
@settings(max_examples=50)
@given(seed=seeds, capacity=st.integers(0, 90), ttl=st.sampled_from([0, 0, 12]))
def test_a_hybrid_model_equals_its_per_page_twin(policy, seed, capacity, ttl):
    rng = random.Random(seed)
    tokens, rows = random_prompts(rng, 50, 4)
    own = [len(ids) for ids, _, _ in rows]
    if has_replies := rng.random() < 0.3:
        rows = with_replies(rows, tokens, [rng.randrange(12) for _ in rows], 4)
    # Now and then the engine has a full block for which the trace has no id.
    rows = [(ids, hittable, room + (rng.random() < 0.2)) for ids, hittable, room in rows]
    prompts = as_prompts(rows, rng)
    if has_replies:
        prompts = prompts._replace(cacheable=np.array(own), with_reply=prompts.cacheable)
    hybrid, times = random_hybrid(rng, 4, 16), sorted(rng.randrange(100) for _ in rows)
    slow = twin_hybrid_replay(rows, own, policy, capacity, hybrid, times, ttl)
    assert fast_replay(prompts, policy, capacity, times, ttl, hybrid) == slow


@settings(max_examples=60)
@given(seed=seeds, trace_size=st.sampled_from([2, 4, 8]), size=st.sampled_from([2, 3, 8, 17]))
def test_an_engines_block_is_named_by_the_traces_block_of_its_last_token(seed, trace_size, size):
    rng = random.Random(seed)
    tokens, rows = random_prompts(rng, 40, trace_size)
    regrouped = []
    for n, (ids, _, _) in zip(tokens, rows, strict=True):
        ends = range(size, len(ids) * trace_size + 1, size)
        names = [tuple(ids[: -(-end // trace_size)]) for end in ends]
        regrouped.append((names, min(len(names), (n - 1) // size), -(-n // size)))
    lengths = np.array(tokens), np.ones(len(tokens), np.int64)
    prompts = in_blocks_of(size, as_prompts(rows, rng), trace_size, *lengths)
    assert fast_replay(prompts, "lru", 30) == twin_replay(regrouped, "lru", 30)


@settings(max_examples=60)
@given(seed=seeds, partial=st.booleans())
def test_stack_distances_give_lru_at_every_capacity(seed, partial):
    rng = random.Random(seed)
    _, rows = random_prompts(rng, 50, 2, partial)
    prompts = as_prompts(rows, rng)
    request, first, count, _ = stack_distances(prompts, ignore_progress)
    for capacity in range(50):
        hits = np.bincount(request, np.clip(capacity - first + 1, 0, count), len(rows))
        assert hits.tolist() == fast_replay(prompts, "lru", capacity)


@pytest.mark.parametrize("policy", ["lru", "radix", "s3fifo"])
@settings(max_examples=30)
@given(seed=seeds, capacity=st.integers(0, 40))
def test_a_cache_driven_from_outside_equals_the_twin(policy, seed, capacity):
    tokens, rows = random_prompts(random.Random(seed), 50, 4)
    cache = PrefixCache(policy, capacity_blocks=capacity, block_size=4)
    for n, (ids, _, _), hit in zip(tokens, rows, twin_replay(rows, policy, capacity), strict=True):
        assert cache.match(ids, n) == cache.access(ids, n) == 4 * hit
        assert len(cache) <= capacity


@given(seed=seeds, capacity=st.integers(0, 25))
def test_a_tier_equals_its_per_block_twin(seed, capacity):
    rng = random.Random(seed)
    tier, twin = Tier(capacity), TwinTier(capacity)
    for _ in range(60):
        chain, (start, end) = rng.randrange(3), sorted(rng.sample(range(13), 2))
        if rng.random() < 0.7:
            tier.put(chain, start, end, 0)
            for depth in reversed(range(start, end)):
                twin.blocks.pop((chain, depth), None)
            for depth in reversed(range(start, end)):
                twin.put((chain, depth), 0)
        else:
            tier.discard(chain, start, end)
            for depth in range(start, end):
                twin.blocks.pop((chain, depth), None)
        held = {(c, d) for c in range(3) for d in range(12) if tier.reach(c, d, d + 1) > d}
        assert held == set(twin.blocks)
        assert tier.held == len(held)


@pytest.mark.parametrize("policy", [*ONLINE, "optimal"])
@settings(max_examples=25)
@given(seed=seeds, capacity=st.integers(0, 45), ttl=st.sampled_from([0, 0, 9]))
def test_the_block_pool_stays_whole_after_every_request(policy, seed, capacity, ttl):
    rng = random.Random(seed)
    prompts = as_prompts(random_prompts(rng, 40, 4)[1], rng)
    directory = Directory(prompts.parent, prompts.start)
    pool = BlockPool(directory, 0, make_policy(policy, capacity, UNITS, prompts), capacity)
    pool.ttl = ttl
    for request, row in enumerate(zip(*(column.tolist() for column in prompts[2:6]), strict=True)):
        pool.advance(request)
        access(pool, request, *row)
        pool.check_integrity([], 0)


@pytest.mark.parametrize(
    ("owner", "field", "message"),
    [
        ("pool", "free", "lost or invented"),
        ("pool", "idle", "idle blocks"),
        ("leaf", "pins", "pins"),
        ("leaf", "children", "children"),
        ("leaf", "start", "gap"),
    ],
)
def test_the_integrity_check_finds_a_wrong_count(owner, field, message):
    prompts = as_prompts([([1, 2, 3], 2, 3)])
    directory = Directory(prompts.parent, prompts.start)
    pool = BlockPool(directory, 0, make_policy("lru", 8, UNITS), 8)
    access(pool, 0, 0, 3, 2, 3)
    broken = pool if owner == "pool" else directory.find(0, 0)
    setattr(broken, field, getattr(broken, field) + 1)
    with pytest.raises(AssertionError, match=message):
        pool.check_integrity([], 0)


@settings(max_examples=60)
@given(seed=seeds, partial=st.booleans())
def test_the_ceiling_is_what_an_endless_cache_hits(seed, partial):
    rng = random.Random(seed)
    _, rows = random_prompts(rng, 60, 4, partial)
    expected = twin_replay(rows, "lru", ENDLESS_BLOCKS)
    assert ceiling_blocks(as_prompts(rows, rng)).tolist() == expected
