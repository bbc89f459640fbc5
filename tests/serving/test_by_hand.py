"""Each mechanism on a case small enough to work out. A step is 10 ms, plus 1 ms a prefill token."""

import pytest

from kvreplay.arrays import Waits
from kvreplay.config.slo import Slo
from kvreplay.errors import DeploymentError
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import MEMORY_BOUND, ClusterSpec, TierSpec, Watch
from serving.checked import simulate_checked
from serving.scenarios import MS, ints, plain_table, pools, replicas, terms, workload_of

A, B, C = [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]


def run(requests, prefill=None, decode=None, workload=None, **spec):
    made = workload_of(requests, **(workload or {}))
    cluster = ClusterSpec(pools(prefill or replicas(), decode), **spec)
    return simulate_checked(made, cluster, Watch(Slo(0.03, 0.01)))


def ms(ticks):
    return (ticks / MS).tolist()


def test_a_lone_request_takes_its_chunks_and_then_a_step_a_token():
    outcome = run([(0, 17, 4, A)], replicas(max_batch_tokens=8))
    assert ms(outcome.first_token) == [18 + 18 + 11]
    assert ms(outcome.finish) == [47 + 30]
    assert (ms(outcome.compute_bound), ms(outcome.memory_bound)) == ([36], [11 + 30])


def test_an_arrival_waits_for_the_step_in_flight_and_slows_the_next():
    outcome = run([(0, 4, 6, [1]), (30, 8, 1, [5, 6])])
    assert ms(outcome.queue) == [0, 4]  # steps end at 14, 24, 34
    assert ms(outcome.finish) == [34 + 18 + 20, 34 + 18]


def test_an_arrival_on_a_step_boundary_joins_the_next_step():
    assert ms(run([(0, 4, 6, [1]), (34, 8, 1, [5, 6])]).queue) == [0, 0]


def test_only_a_busy_replica_leaves_a_request_unseen_for_a_share_of_its_step():
    pool = replicas(table=plain_table(arrival_steps=0.5))
    outcome = run([(0, 4, 6, [1]), (30, 8, 1, [5, 6])], pool)
    assert ms(outcome.first_token) == [14, 34 + 18 + 5]


def test_a_hand_over_grows_with_the_prompt_and_with_a_busy_decode_replicas_step():
    table = plain_table(hand_over_s=0.003, hand_over_token_s=0.0005, hand_over_steps=2.0)
    requests = [(0, 4, 20, [1]), (50, 8, 1, [5, 6])]
    plain = run(requests, replicas(), replicas())
    slow = run(requests, replicas(table=table), replicas(table=table))
    assert ms(slow.first_token - plain.first_token) == [3 + 2, 3 + 4 + 20]


def test_a_block_can_be_hit_once_its_chunk_is_scheduled():
    assert run([(0, 17, 1, A), (0, 17, 1, A)]).cached_tokens.tolist() == [0, 16]


def test_the_newest_request_is_preempted_and_recomputed():
    # Both fill 2 of the 4 blocks. The older one's ninth token takes the other's room.
    outcome = run([(0, 8, 3, [1, 2]), (0, 8, 3, [5, 6])], replicas(capacity_blocks=4))
    assert outcome.preemptions == 1
    # It comes back at 46 with one block still cached, and computes 9 - 4 tokens.
    assert ms(outcome.finish) == [26 + 20, 46 + 15 + 10]


def test_what_can_never_fit_or_passes_the_context_is_rejected():
    requests = [(0, 16, 1, A), (0, 16, 2, A), (0, 4, 0, [1])]
    assert (run(requests, replicas(capacity_blocks=4)).finish < 0).tolist() == [False, True, False]
    assert (run(requests, replicas(max_context_tokens=17)).finish < 0).tolist() == [0, 1, 0]


def test_a_small_cache_limits_only_the_idle_prefixes():
    outcome = run([(0, 17, 1, A), (100, 17, 1, A)], replicas(idle_limit_blocks=2))
    assert outcome.cached_tokens.tolist() == [0, 8]


def test_an_idle_prefix_expires():
    requests = [(0, 17, 1, A), (126, 17, 1, A), (237, 17, 1, A)]  # these end at 27 and 137
    assert run(requests, ttl_s=0.1).cached_tokens.tolist() == [0, 16, 0]


def test_pd_holds_the_prefill_the_transfer_and_one_decode_step():
    outcome = run(
        [(0, 16, 3, A), (100, 20, 1, [*A, 5])], replicas(transfer_token_s=5e-4), replicas()
    )
    # The second hits 16 tokens on both sides, so it computes 4 and pulls 4.
    assert ms(outcome.first_token) == [26 + 8 + 10, 100 + 14 + 2 + 10]
    assert ms(outcome.transfer) == [8, 2]


def test_transfers_from_one_replica_share_its_link():
    outcome = run([(0, 16, 1, A), (0, 16, 1, B)], replicas(transfer_token_s=5e-4), replicas(2))
    assert ms(outcome.transfer) == [8, 16]


def test_an_overlapped_transfer_leaves_only_the_last_layer():
    outcome = run([(0, 16, 1, A)], replicas(transfer_token_s=5e-4), replicas(), overlap_layers=8)
    assert ms(outcome.first_token) == [26 + 1 + 10]


@pytest.mark.parametrize("rule", [MEMORY_BOUND, 4])
def test_conditional_pd_prefills_a_short_turn_where_its_prefix_is(rule):
    requests = [(0, 16, 2, A), (100, 20, 2, [*A, 5]), (200, 25, 2, [*A, 5, 6])]
    outcome = run(requests, replicas(transfer_token_s=5e-4), replicas(2), local_prefill=rule)
    assert outcome.replica.tolist() == [0, 1, 0]
    assert ms(outcome.first_token)[1] == 100 + 14


THRICE = [(0, 17, 1, A), (100, 17, 1, B), (200, 17, 1, A)]


def test_a_tier_hit_pays_its_load():
    outcome = run(THRICE, replicas(capacity_blocks=5, tiers=(TierSpec(8, 0.001),)))
    assert outcome.tier_tokens.tolist() == [16]
    assert ms(outcome.first_token)[2] == 200 + 4 + 11


def test_a_replica_recomputes_where_that_is_faster_than_the_tier():
    outcome = run(THRICE, replicas(capacity_blocks=5, tiers=(TierSpec(8, 0.0041),)))
    assert outcome.tier_tokens.tolist() == [0]
    assert ms(outcome.first_token)[2] == 200 + 27


@pytest.mark.parametrize(("write_through", "hit"), [(False, 16), (True, 0)])
def test_sizes_add_under_write_back_only(write_through, hit):
    tier = TierSpec(4, 0.001, write_through=write_through)
    assert run(THRICE, replicas(capacity_blocks=5, tiers=(tier,))).cached_tokens[2] == hit


@pytest.mark.parametrize(("shared", "hit", "elsewhere"), [(True, 16, 0), (False, 0, 16)])
def test_a_shared_tier_serves_other_replicas(shared, hit, elsewhere):
    pool = replicas(2, tiers=(TierSpec(8, 0.001, shared, write_through=True),))
    outcome = run([(0, 17, 1, A), (100, 17, 1, A)], pool, router="round-robin")
    assert (outcome.cached_tokens[1], outcome.elsewhere_tokens) == (hit, elsewhere)


@pytest.mark.parametrize("block_s", [0.003, 1.0])
def test_a_router_prefers_hbm_to_a_slow_tier_that_every_replica_sees(block_s):
    pool = replicas(2, tiers=(TierSpec(8, block_s, shared=True, write_through=True),))
    outcome = run([(0, 17, 1, B), (0, 17, 1, A), (100, 17, 1, A)], pool)
    assert outcome.replica.tolist() == [0, 1, 1]


def test_misses_are_told_apart():
    evicted = run(THRICE, replicas(capacity_blocks=5))
    assert (evicted.once_cached_tokens, evicted.elsewhere_tokens) == (16, 0)
    # The first replica has scheduled only half the prompt when the second admits its twin.
    early = run([(0, 17, 1, A)] * 2, replicas(2, max_batch_tokens=8), router="round-robin")
    assert (early.once_cached_tokens, early.elsewhere_tokens) == (8, 8)


@pytest.mark.parametrize(
    ("queue", "order"),
    [("fcfs", [1, 2, 3]), ("shortest-job", [2, 3, 1]), ("longest-prefix", [3, 1, 2])],
)
def test_queue_orders(queue, order):
    requests = [(0, 16, 1, A), (1, 16, 1, B), (2, 4, 1, [9]), (3, 24, 1, [*A, 5, 6])]
    outcome = run(requests, replicas(max_seqs=1), queue=queue)
    assert outcome.finish.argsort().tolist() == [0, *order]


@pytest.mark.parametrize(
    ("router", "routes"),
    [
        ("round-robin", [0, 1, 0, 1]),
        ("least-loaded", [0, 1, 1, 0]),
        ("sticky", [0, 1, 0, 1]),
        ("cache-aware", [0, 1, 0, 1]),
    ],
)
def test_routers(router, routes):
    requests = [(0, 17, 50, A), (0, 17, 1, B), (100, 17, 9, A), (101, 17, 1, B)]
    talks = {"conversation": ints([0, 1, 0, 1])}
    assert run(requests, replicas(2), workload=talks, router=router).replica.tolist() == routes


def test_cache_aware_gives_up_the_prefix_once_the_load_is_uneven():
    requests = [(0, 17, 1, A)] + [(100, 17, 1, A)] * 66
    assert run(requests, replicas(2), router="cache-aware").replica.tolist() == [0] * 66 + [1]


def test_random_routes_are_even_and_seeded():
    def routes(seed):
        return run([(0, 4, 1, [1])] * 400, replicas(2), router="random", seed=seed).replica.tolist()

    assert routes(1) == routes(1) != routes(2)
    assert 160 < sum(routes(1)) < 240


def test_a_client_sends_its_next_request_when_it_has_the_reply():
    outcome = run([(0, 16, 2, A), (900, 16, 1, B), (900, 16, 1, C)], workload={"clients": 1})
    assert ms(outcome.arrival) == [0, 36, 62]


def test_a_turn_waits_for_the_reply_and_the_think_time():
    waits = [(1, 0, 50 * MS, False), (2, 1, 0, False)]
    turns = {"waits": Waits.listed(waits)}
    outcome = run([(0, 16, 2, A), (1, 16, 1, B), (2, 16, 1, C)], workload=turns)
    assert ms(outcome.arrival) == [0, 36 + 50, 86 + 26]


def test_the_slo_needs_both_limits():
    # The limits are 30 ms and 10 ms. The third request's prefill holds up the second's decode.
    outcome = run([(0, 20, 3, [*A, 5]), (100, 4, 3, [9]), (114, 21, 1, [*B, 9])])
    assert outcome.met_slo.tolist() == [1, 0, 0]


def test_a_hopeless_run_gives_up():
    workload = workload_of([(100 * n, 40, 1, [n] * 10) for n in range(50)])
    outcome = simulate(
        workload, ClusterSpec((replicas(),)), Watch(Slo(0.03, 0.01), most_misses=[2])
    )
    assert outcome.gave_up
    assert (outcome.finish >= 0).sum() == 3


def test_the_clock_says_when_it_runs_out():
    slow = replicas(table=plain_table(time=terms(step=80_000.0)))
    with pytest.raises(DeploymentError, match="100 days"):
        run([(0, 4, 200, [1])], slow)


@pytest.mark.parametrize(("waiting", "is_first"), [(128, True), (129, False)])
def test_longest_prefix_falls_back_to_fcfs_past_128_waiting(waiting, is_first):
    strangers = [(100, 4, 1, [100 + n]) for n in range(waiting - 1)]
    outcome = run(
        [(0, 17, 1, A), *strangers, (100, 17, 1, A)], replicas(max_seqs=1), queue="longest-prefix"
    )
    # Once the head has left, 128 wait, and the one with a prefix goes next.
    assert ms(outcome.queue)[-1] == (0 if is_first else 14)


@pytest.mark.parametrize(("reply", "hit_tokens"), [(4, 16), (5, 12), (9, 8)])
def test_a_replys_full_blocks_push_out_older_prefixes(reply, hit_tokens):
    # Of 9 blocks, A keeps 4. The second request keeps 1, and one for each 4 tokens of its reply but
    # the last. The third needs 4, so it evicts A's tail, which is older than that reply.
    requests = [(0, 17, 1, A), (100, 4, reply, [50]), (300, 16, 1, B), (400, 17, 1, A)]
    assert run(requests, replicas(capacity_blocks=9)).cached_tokens[-1] == hit_tokens


def test_a_preempted_request_hits_its_own_reply():
    # Both grow to 3 of the 6 blocks. At 98 ms the older one's 13th token preempts the other, and
    # evicts its third block. It comes back at 118 with 8 of its 13 tokens still cached.
    outcome = run([(0, 4, 11, [1]), (0, 4, 11, [5])], replicas(capacity_blocks=6))
    assert outcome.preemptions == 1
    assert ms(outcome.finish) == [18 + 100, 118 + 15 + 10]


def test_a_tier_stores_no_replies():
    # Were the 3 blocks of the reply written, they would push A out of the tier.
    pool = replicas(idle_limit_blocks=0, tiers=(TierSpec(5, 0.0),))
    requests = [(0, 17, 1, A), (100, 4, 13, [50]), (400, 17, 1, A)]
    assert run(requests, pool).cached_tokens[-1] == 16
