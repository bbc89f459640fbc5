"""A prompt is a string, a letter a block of 2 tokens. Hits are in blocks."""

import pytest

import kvreplay
from caches.prompt_rows import as_prompts
from caches.test_against_twin import fast_replay


def hits(policy, capacity, *prompts):
    rows = [(list(prompt), len(prompt), len(prompt)) for prompt in prompts]
    return fast_replay(as_prompts(rows), policy, capacity)


def test_lru_trims_the_oldest_tail_and_radix_drops_the_whole_leaf():
    assert hits("lru", 4, "abc", "xy", "abc") == [0, 0, 2]
    assert hits("radix", 4, "abc", "xy", "abc") == [0, 0, 0]


def test_a_match_splits_a_radix_node():
    assert hits("radix", 4, "abc", "a", "xy", "abc") == [0, 1, 0, 1]


@pytest.mark.parametrize("prefix", ["", "radix-"])
def test_fifo_ignores_use_and_lfu_counts_it(prefix):
    assert hits(f"{prefix}fifo", 2, *"abaca")[-1] == 0
    assert hits("lru", 2, *"abaca")[-1] == 1
    assert hits(f"{prefix}lfu", 2, *"aabca")[-1] == 1
    assert hits("lru", 2, *"aabca")[-1] == 0


def test_s3fifo_keeps_a_reused_block_through_a_scan():
    scan = "bcdefghijklmnopq"
    assert hits("s3fifo", 10, "a", "a", *scan, "a")[-1] == 1
    assert hits("lru", 10, "a", "a", *scan, "a")[-1] == 0


def test_s3fifo_remembers_what_it_dropped():
    assert hits("s3fifo", 10, "a", *"bcdefghijk", "a", *"lmnopqrstuvw", "a")[-1] == 1


def test_optimal_evicts_what_is_needed_last():
    assert hits("optimal", 2, *"abcab") == [0, 0, 0, 1, 0]
    assert hits("lru", 2, *"abcab") == [0] * 5


def test_a_partial_tail_takes_room_and_is_dropped():
    cache = kvreplay.PrefixCache(capacity_blocks=3, block_size=2)
    cache.access("ab", 4)
    cache.access("xy", 3)
    assert (len(cache), cache.match("abc", 6)) == (2, 2)


def test_a_request_larger_than_the_cache_leaves_its_head():
    cache = kvreplay.PrefixCache(capacity_blocks=2, block_size=4)
    assert [cache.access([1, 2, 3, 4], 17), cache.access([1, 2, 3, 4], 17)] == [0, 8]


def test_a_time_to_live_counts_from_the_last_use():
    cache = kvreplay.PrefixCache("infinite", block_size=2, ttl_s=10)
    assert [cache.access("ab", 5, time_s) for time_s in (0, 9, 18, 28)] == [0, 4, 4, 0]


def test_a_cache_driven_from_outside_checks_what_it_is_given():
    cache = kvreplay.PrefixCache(capacity_blocks=2, block_size=4, ttl_s=1)
    with pytest.raises(kvreplay.DataError, match="3 ids do not fit 5 tokens"):
        cache.access([1, 2, 3], 5, 0)
    with pytest.raises(kvreplay.DataError, match="hashable"):
        cache.access([[1]], 5, 0)
    with pytest.raises(kvreplay.UsageError, match="whole capacity_blocks"):
        kvreplay.PrefixCache(capacity_blocks=float("inf"), block_size=4)
    with pytest.raises(kvreplay.UsageError, match="time_s"):
        cache.access([1], 5)
    with pytest.raises(kvreplay.UsageError, match="replay only"):
        kvreplay.PrefixCache("optimal", capacity_blocks=2, block_size=4)


def test_a_match_at_a_later_time_leaves_out_what_has_expired_by_then():
    cache = kvreplay.PrefixCache("infinite", block_size=2, ttl_s=10)
    cache.access("abc", 6, time_s=0)
    cache.access("ax", 3, time_s=5)
    assert [cache.match("abc", 6, time_s) for time_s in (None, 9.9, 10, 15)] == [4, 4, 2, 0]
    assert len(cache) == 3


def test_a_policy_that_ranks_by_time_works_without_times():
    class MostRecent(kvreplay.EvictionPolicy):
        def rank(self, prefix):
            return -prefix.last_used_s

    cache = kvreplay.PrefixCache(MostRecent, capacity_blocks=3, block_size=2)
    for prompt in ("a", "b", "c"):
        cache.access(prompt, 3)
    assert [cache.match(prompt, 3) for prompt in "abc"] == [2, 0, 2]
