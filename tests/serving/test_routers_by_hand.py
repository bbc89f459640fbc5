"""The routers that weigh costs. A step is 10 ms, plus 1 ms a prefill token; a block is 4 tokens.

Ties are drawn at random, so a route is given as whether it is that of the first request.
"""

import pytest

from kvreplay.config.slo import Slo
from kvreplay.serving.spec import ClusterSpec, TierSpec, Watch
from serving.checked import simulate_checked
from serving.scenarios import pools, replicas, workload_of

A, B, C = [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]
SEEDS = range(8)


def run(requests, router, seed, prefill=None, decode=None):
    spec = ClusterSpec(pools(prefill or replicas(2), decode), router=router, seed=seed)
    return simulate_checked(workload_of(requests), spec, Watch(Slo(1, 1)))


def last_joins_first(requests, router, **pools):
    """The same for every seed, as no tie decides it."""
    [answer] = {
        bool((places := run(requests, router, seed, **pools).replica)[-1] == places[0])
        for seed in SEEDS
    }
    return answer


def test_dynamo_counts_a_shared_prefix_once():
    # Three decode on A's replica, which has 4 shared blocks and 3 tails. The fourth would cost
    # 1 token + 8 blocks there, or 33 tokens, and 17 + 5 blocks, or 37, on the idle replica.
    requests = [(100 * n, 17, 90, A) for n in range(4)]
    assert last_joins_first(requests, "kv-aware")
    # The second costs 17 + 24 against 17 + 20; or 0.2 + 24 against 3.4 + 20.
    assert not last_joins_first(requests[:2], "kv-aware:overlap_credit=0")
    assert not last_joins_first(requests[:2], "kv-aware:prefill_load_scale=0.2")


def test_dynamos_prefill_pool_does_not_count_active_blocks():
    # The first is still held by its prefill replica, with 25 blocks, as its link is slow.
    long = [*A, *range(100, 121)]
    requests = [(0, 100, 2, long), (200, 17, 2, A)]
    pools = {"prefill": replicas(2, transfer_token_s=0.1), "decode": replicas()}
    assert last_joins_first(requests, "kv-aware", **pools)
    assert not last_joins_first([(0, 100, 90, long), requests[1]], "kv-aware")


@pytest.mark.parametrize("seed", SEEDS)
def test_dynamos_decode_pool_takes_the_fewest_blocks(seed):
    requests = [(0, 100, 90, list(range(100, 125))), *((200 + 50 * n, 17, 90, A) for n in range(3))]
    long, *short = run(requests, "kv-aware", seed, replicas(), replicas(2)).decode_replica.tolist()
    assert long not in short  # 25 blocks against 0, 5 and 10
    assert run(requests, "lmetric", seed, replicas(), replicas(2)).decode_replica.tolist() == [
        1,
        2,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("is_host", "weights", "joins"),
    [
        (True, "", True),
        (False, "", False),
        (False, "disk_weight=0.75", True),
        (True, "host_weight=0.25", False),
    ],
)
def test_dynamo_weighs_host_memory_and_disk(is_host, weights, joins):
    # The second request keeps the first's head, of 4 blocks, in HBM, and has 7 blocks of its own.
    # For the third, those 7 cost more than on an idle replica, and the head saves 4. The other 8
    # are in the tier, and save 6 in host memory but 2 on disk.
    pool = replicas(
        2, idle_limit_blocks=0, tiers=(TierSpec(50, 0.0001, name="host" if is_host else "ssd"),)
    )
    long, other = [*A, *B, *C], [*A, *range(50, 57)]
    requests = [(0, 49, 1, long), (100, 44, 90, other), (200, 49, 1, long)]
    assert last_joins_first(requests, f"kv-aware:{weights}", prefill=pool) == joins


def test_ties_are_drawn_evenly_and_by_the_seed():
    def routes(seed):
        return run([(100 * n, 3, 1, []) for n in range(400)], "kv-aware", seed, replicas(4)).replica

    assert routes(1).tolist() == routes(1).tolist() != routes(2).tolist()
    assert all(70 < (routes(1) == place).sum() < 130 for place in range(4))


@pytest.mark.parametrize(("running", "joins"), [(2, True), (4, False)])
def test_lmetric_multiplies_new_tokens_by_the_batch_size(running, joins):
    # 5 new tokens × (running + 1) on A's replica, against 21 × 1 on the idle one.
    requests = [*((100 * n, 17, 90, A) for n in range(running)), (500, 21, 1, [*A, 99])]
    assert last_joins_first(requests, "lmetric") == joins


@pytest.mark.parametrize(("router", "joins"), [("llm-d:prefix=3", True), ("llm-d:kv=7", False)])
def test_llmd_sets_the_prefix_against_free_kv(router, joins):
    # At 60 ms the first holds 6 of 10 blocks: 3 + 0.4 × kv, against 0 + 1 × kv.
    requests = [(0, 17, 20, A), (60, 17, 1, A)]
    assert last_joins_first(requests, router, prefill=replicas(2, capacity_blocks=10)) == joins


@pytest.mark.parametrize(("router", "joins"), [("llm-d:kv=0", True), ("llm-d:kv=0,queue=4", False)])
def test_llmd_sets_the_prefix_against_the_queue_that_the_last_step_left(router, joins):
    requests = [(0, 17, 20, A), (60, 17, 1, A), (100, 17, 1, A)]
    assert last_joins_first(requests, router, prefill=replicas(2, max_seqs=1)) == joins
    # Before the next step, the engine has not yet reported the second as waiting.
    assert last_joins_first(
        [*requests[:2], (61, 17, 1, A)], router, prefill=replicas(2, max_seqs=1)
    )


def test_a_guessing_llmd_never_learns_of_evictions():
    requests, forgetful = [(0, 17, 1, A), (100, 17, 1, A)], replicas(2, idle_limit_blocks=0)
    assert last_joins_first(requests, "llm-d:prefix=3", prefill=forgetful)
    assert not last_joins_first(requests, "llm-d:guess_tokens=0", prefill=forgetful)


def test_llmd_gives_cold_requests_to_each_replica_in_turn():
    requests = [(100 * n, 5, 1, [n]) for n in range(6)]
    for seed in SEEDS:
        assert run(requests, "llm-d:prefix=3", seed, replicas(3)).replica.tolist() == [
            0,
            1,
            2,
            0,
            1,
            2,
        ]


@pytest.mark.parametrize(("blocks", "replica"), [(8, 0), (7, 1)])
def test_llmd_forgets_what_would_not_fit_in_a_replica(blocks, replica):
    # A and C, of 4 blocks each, go to replica 0. Once A is forgotten it is cold, and 1 is next.
    requests = [(100 * n, 17, 1, ids) for n, ids in enumerate([A, B, C, A])]
    assert (
        run(requests, "llm-d:prefix=3", 0, replicas(2, capacity_blocks=blocks)).replica[-1]
        == replica
    )


@pytest.mark.parametrize(
    ("router", "joins"),
    [
        ("cache-aware", True),
        ("cache-aware:cache_threshold=0.5", False),
        ("cache-aware:balance_abs_threshold=0", False),
    ],
)
def test_sglangs_thresholds(router, joins):
    requests = [(0, 17, 90, A), (100, 17, 1, [*A[:2], *B[:2]])]  # 8 of 17 tokens match
    assert last_joins_first(requests, router) == joins
