"""Priorities, plug-ins and a changing fleet. A step is 10 ms, plus 1 ms a prefill token."""

import pytest

import kvreplay
from kvreplay.cache.hit_rule import Hybrid
from kvreplay.config.slo import Slo
from kvreplay.evaluate.fleet import PoolHistory
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.fleet.options import AutoscaleOptions, Failure
from kvreplay.serving.spec import Classes, TierSpec
from serving.scenarios import ints, replicas
from serving.test_by_hand import A, B, C, ms, run


def plugin(base, **members):
    return Plugin("mine", type("Mine", (base,), members))


def router(route=None, **members):
    if route:
        members["route"] = lambda self, request, replicas: route(request, replicas)
    return plugin(kvreplay.Router, **members)


def classes(*of_request, slos=None):
    """Class 0 goes first."""
    return {"classes": Classes(ints(of_request), ("a", "b"), slos or (Slo(1, 1),) * 2, (0, 1))}


def test_a_higher_priority_is_admitted_first_and_does_not_preempt_to_get_in():
    requests = [(0, 4, 2, [1]), (1, 4, 1, [2]), (2, 4, 1, [3])]
    outcome = run(requests, replicas(max_seqs=1), workload=classes(1, 1, 0))
    assert (ms(outcome.finish), outcome.preemptions) == ([24, 52, 38], 0)


def test_the_lowest_priority_is_preempted_even_if_it_came_first():
    # At 46 both have 2 blocks of the 4, and the first has its token in the step when the second
    # needs a third block. The first comes back at 66, with its first block still cached.
    requests, pool = [(0, 4, 5, [1]), (15, 8, 3, [5, 6])], replicas(capacity_blocks=4)
    outcome = run(requests, pool, workload=classes(1, 0))
    assert outcome.preempted.tolist() == [0]
    assert ms(outcome.finish)[1] == 24 + 18 + 20
    assert run(requests, pool).preempted.tolist() == [1]


def test_each_class_is_judged_by_its_own_slo():
    slos = Slo(0.010, 1), Slo(0.020, 1)
    outcome = run([(0, 4, 1, [1]), (100, 4, 1, [2])], workload=classes(0, 1, slos=slos))
    assert outcome.met_slo.tolist() == [False, True]  # both take 14 ms


def test_time_held_counts_in_ttft():
    def on_event(self, event, cluster):
        for request in cluster.held:
            cluster.dispatch(request, 0)

    holding = router(lambda *_: kvreplay.HOLD, on_event=on_event, tick_s=0.05)
    outcome = run([(20, 4, 1, [1])], router=holding)
    assert (ms(outcome.queue), ms(outcome.first_token)) == ([30], [50 + 14])


@pytest.mark.parametrize("members", [{}, {"on_event": lambda *_: None, "tick_s": 60}])
def test_a_request_that_is_held_for_ever_is_an_error(members):
    with pytest.raises(kvreplay.PluginError, match="mine still holds request 0 and 1 more"):
        run([(0, 4, 1, [1]), (5, 4, 1, [2])], router=router(lambda *_: kvreplay.HOLD, **members))


def test_a_shed_request_is_told_apart_from_one_that_cannot_fit():
    requests = [(0, 4, 1, [1]), (0, 4, 1, [2]), (0, 17, 1, A)]
    shedding = router(lambda request, _: kvreplay.REJECT if request.request else 0)
    outcome = run(requests, replicas(capacity_blocks=3), router=shedding)
    assert (outcome.shed.tolist(), outcome.rejected.tolist()) == ([0, 1, 0], [0, 0, 1])


def test_a_prefix_is_fetched_over_its_holders_link():
    fetching = router(lambda request, _: kvreplay.Place(request.request, fetch_from=0))
    pool = replicas(3, transfer_token_s=0.0005)
    outcome = run([(0, 17, 1, A), (100, 17, 1, A), (100, 17, 1, A)], pool, router=fetching)
    assert ms(outcome.transfer) == [0, 8, 16]  # 16 tokens each, one after the other
    assert ms(outcome.first_token) == [27, 100 + 8 + 11, 100 + 16 + 11]
    assert outcome.fetched_tokens == 32


def test_a_fetched_state_has_been_cached_even_if_another_replica_has_dropped_its_own():
    # Replica 0 supersedes the first turn's state, which replica 1 keeps and then sends to 2.
    places = [0, 1, 0, kvreplay.Place(2, fetch_from=1)]
    turns = [(0, 9, 1, A[:2]), (100, 9, 1, A[:2]), (200, 17, 1, A), (300, 9, 1, A[:2])]
    pool = replicas(3, hybrid=Hybrid(4, state_pages=3, own_pool=0.5, full_pool=0.5))
    outcome = run(turns, pool, router=router(lambda request, _: places[request.request]))
    assert outcome.cached_tokens.tolist() == [0, 0, 8, 8]
    assert outcome.once_cached_tokens == 24


def test_a_replica_that_is_down_is_no_better_route_for_seeing_a_shared_tier():
    # Loading takes 20 ms to save 16, so the second request is computed again.
    pool = replicas(2, idle_limit_blocks=0, tiers=(TierSpec(100, 0.005, True, True),))
    outcome = run([(10, 17, 1, A), (100, 17, 1, A)], pool, failures=(Failure(0, 1, None),))
    assert (outcome.cached_tokens.tolist(), outcome.elsewhere_tokens) == ([0, 0], 0)


def test_a_router_can_pick_the_decode_replica():
    last = router(route_decode=lambda self, request, replicas: len(replicas) - 1)
    outcome = run([(0, 4, 2, [1])], replicas(), replicas(3), router=last)
    assert outcome.decode_replica.tolist() == [3]


def heard(requests, *pools, **spec):
    def on_event(self, event, cluster):
        self.heard = [*self.heard, (event.kind, round(event.now_s * 1e3), event.replica)]

    listening = router(on_event=on_event, heard=[], tick_s=0.04)
    return run(requests, *pools, router=listening, **spec).plugins["router"].heard


def test_a_first_token_is_heard_when_it_comes_though_decode_steps_are_skipped():
    assert heard([(0, 4, 5, [1])], replicas(), replicas()) == [
        ("tick", 0, None),
        ("first_token", 24, 1),
        ("tick", 40, None),
        ("finished", 64, 1),
    ]


def test_preemptions_and_restarts_are_heard():
    pair = [(0, 8, 3, [1, 2]), (0, 8, 3, [5, 6])]
    assert ("preempted", 26, 0) in heard(pair, replicas(capacity_blocks=4))
    assert ("restarted", 5, 0) in heard(pair[:1], failures=(Failure(0.005, 0, 0.01),))


def test_a_queue_picks_at_each_admission_and_hears_of_it():
    def on_event(self, event, cluster):
        self.admitted = self.admitted + [event.request.request] * (event.kind == "admitted")

    members = {"pick": lambda self, waiting, now_s: len(waiting) - 1, "admitted": []}
    newest = plugin(kvreplay.QueueOrder, on_event=on_event, **members)
    outcome = run([(n, 4, 1, [n]) for n in range(4)], replicas(max_seqs=1), queue=newest)
    assert ms(outcome.finish) == [14, 56, 42, 28]
    assert outcome.plugins["queue"][0].admitted == [0, 3, 2, 1]


@pytest.mark.parametrize(("keep_s", "hit"), [(0.1, 0), (0.2, 16)])
def test_a_protected_prefix_outlasts_a_newer_one(keep_s, hit):
    # A is last used at 27. At 200, C needs 4 blocks more than are free.
    policy = plugin(
        kvreplay.EvictionPolicy, keep_s=lambda _, prefix: keep_s * (prefix.request == 0)
    )
    requests = [(100 * n, 17, 1, ids) for n, ids in enumerate([A, B, C, A])]
    assert run(requests, replicas(capacity_blocks=9), policy=policy).cached_tokens[-1] == hit


def test_protection_gives_way_when_nothing_else_can_go():
    policy = plugin(kvreplay.EvictionPolicy, keep_s=lambda *_: float("inf"))
    outcome = run([(0, 17, 1, A), (100, 17, 1, B)], replicas(capacity_blocks=5), policy=policy)
    assert ms(outcome.finish) == [27, 127]


@pytest.mark.parametrize(("delay_s", "places"), [(0.02, [0, 1]), (0.021, [0, 0])])
def test_a_late_router_herds(delay_s, places):
    requests = [(0, 4, 9, [1]), (20, 4, 9, [2])]
    outcome = run(requests, replicas(2), router="least-loaded", router_delay_s=delay_s)
    assert outcome.replica.tolist() == places


def test_a_failure_restarts_requests_elsewhere_and_loses_the_cache():
    requests = [(0, 17, 5, A), (200, 17, 1, A)]
    outcome = run(requests, replicas(2), router="least-loaded", failures=(Failure(0.04, 0, 0.1),))
    assert (outcome.replica.tolist(), outcome.restarted.tolist()) == ([1, 0], [0])
    assert (ms(outcome.first_token)[0], ms(outcome.finish)[0]) == (40 + 27, 40 + 27 + 40)
    assert outcome.cached_tokens.tolist() == [0, 0]
    assert PoolHistory(outcome, 0).changes(2) == [(0, 2, 2), (0.04, 1, 1), (0.14, 2, 2)]


def test_with_no_replica_a_request_waits_for_one_that_returns_and_is_otherwise_shed():
    assert ms(run([(5, 4, 1, [1])], failures=(Failure(0, 0, 0.05),)).finish) == [64]
    assert run([(5, 4, 1, [1])], failures=(Failure(0, 0),)).shed.all()


def test_a_replica_drains_and_starts_before_it_takes_its_new_role():
    def on_event(self, event, cluster):
        if event.kind == "first_token":
            cluster.set_role(1, "prefill", startup_s=0.03)

    switching = router(lambda _, replicas: len(replicas) - 1, on_event=on_event)
    requests = [(0, 4, 5, [1]), (70, 4, 1, [2]), (100, 4, 1, [3])]
    outcome = run(requests, replicas(), replicas(2), router=switching)
    # It decodes the first until 64, and is a prefill replica from 94.
    assert outcome.number[outcome.replica].tolist() == [0, 0, 1]
    assert outcome.number[outcome.decode_replica].tolist() == [1, 2, 2]
    assert outcome.redirected == 1


def test_the_autoscaler_adds_a_replica_under_pressure_and_drains_it_after_the_cooldown():
    # The first TTFT is 27 of the 30 ms allowed, so the tick at 100 asks for 1.5 replicas.
    scaling = AutoscaleOptions(max=3, every=0.1, startup=0.05, cooldown=0.3)
    outcome = run([(0, 17, 1, A), (1000, 1, 1, [])], autoscale=scaling)
    history = PoolHistory(outcome, 0)
    assert history.changes(1) == [(0, 1, 1), (0.1, 1, 2), (0.15, 2, 2), (0.4, 1, 1)]
    assert history.replica_s(0, 10**12) == pytest.approx(1.3)


def test_a_prefill_replica_that_must_become_the_only_decoder_gives_up_what_it_has_prefilled():
    def swap(self, event, cluster):
        if event.kind == "tick" and event.now_s > 0:
            cluster.set_role(0, "decode")
            cluster.set_role(1, "prefill")

    swapping = router(on_event=swap, tick_s=0.005)
    outcome = run([(0, 4, 2, [1])], decode=replicas(), router=swapping)
    assert (outcome.restarted.tolist(), outcome.completed.tolist()) == ([0], [True])
    assert (ms(outcome.queue), outcome.number[outcome.replica].tolist()) == ([14], [1])


def test_a_request_held_for_ever_is_an_error_though_roles_keep_changing():
    def toggle(self, event, cluster):
        cluster.set_role(0, "off" if event.now_s // 60 % 2 else "colocated", 90)

    with pytest.raises(kvreplay.PluginError, match="still holds request 0"):
        run([(0, 4, 1, [1])], router=router(lambda *_: kvreplay.HOLD, on_event=toggle, tick_s=30))
