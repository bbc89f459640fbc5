"""A scheduler's hooks and the moves of KV. A step is 10 ms, plus 1 ms a prefill token."""

import pytest

import kvreplay
from kvreplay.config.slo import Slo
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import ClusterSpec, TierSpec, Watch
from serving.scenarios import replicas, workload_of
from serving.test_by_hand import A, B, ms, run
from serving.test_control_by_hand import plugin, router

HOST = (TierSpec(50, 0.002, name="host"),)  # 2 ms a block


def scheduler(**methods):
    return plugin(kvreplay.Scheduler, **{n: staticmethod(f) for n, f in methods.items()})


def at_ms(time_ms, act, route=lambda *_: 0):
    """A router that does something at one tick, and keeps the answer."""

    def on_event(self, event, cluster):
        if event.kind == "tick" and round(event.now_s * 1e3) == time_ms:
            self.answer = act(cluster)

    return router(route, on_event=on_event, tick_s=0.001)


def test_a_token_budget_cuts_a_prefill_beside_a_decode():
    budget = scheduler(token_budget=lambda replica: 5 if replica.running else 100)
    outcome = run([(0, 8, 4, [1, 2]), (1, 8, 1, [5, 6])], steering=budget)
    # 18 for the first prefill; then twice a decode with 4 new tokens.
    assert (ms(outcome.first_token), ms(outcome.longest_gap)) == ([18, 18 + 14 + 14], [14, 0])


def test_a_budget_that_lets_nothing_run_is_raised():
    whole = replicas(chunks_prefills=False)
    outcome = run([(0, 8, 1, [1, 2])], whole, steering=scheduler(token_budget=lambda _: 1))
    assert ms(outcome.finish) == [18]


def test_a_preempted_request_gives_way_and_comes_back_to_its_cached_blocks():
    def preempt(replica):
        return [e for e in replica.running if e.generated_tokens == 2 and not e.preemptions]

    requests = [(0, 8, 4, [1, 2]), (1, 4, 1, [5])]
    outcome = run(requests, replicas(max_seqs=1), steering=scheduler(preempt=preempt))
    # It leaves at 28 with 10 tokens, of which 8 are cached.
    assert ms(outcome.finish) == [28 + 14 + 12 + 10, 28 + 14]
    assert (outcome.preempted.tolist(), ms(outcome.longest_gap)) == ([0], [14 + 12, 0])


@pytest.mark.parametrize(
    ("action", "second_ms", "hit", "transfer_ms"),
    [
        (kvreplay.KEEP, 100, 16, 0),
        (kvreplay.DROP, 100, 0, 0),
        (kvreplay.SWAP, 100, 16, 8),
        (kvreplay.SWAP, 30, 16, 0),  # it is written from 27 to 35, and is in HBM until then
    ],
)
def test_what_happens_to_kv_when_a_request_ends(action, second_ms, hit, transfer_ms):
    steering = scheduler(on_finish=lambda request: action)
    outcome = run([(0, 17, 1, A), (second_ms, 17, 1, A)], replicas(tiers=HOST), steering=steering)
    assert (outcome.cached_tokens[1], ms(outcome.transfer)[1]) == (hit, transfer_ms)


def test_a_load_queues_behind_a_swap():
    slow, steering = (TierSpec(50, 0.001),), scheduler(on_finish=lambda request: kvreplay.SWAP)
    requests = [(0, 17, 1, A), (100, 17, 1, B), (128, 17, 1, A)]
    outcome = run(requests, replicas(tiers=slow), steering=steering)
    assert ms(outcome.transfer)[2] == (127 + 4 - 128) + 4


def test_dropping_spares_a_prefix_that_another_request_extends():
    steering = scheduler(on_finish=lambda e: kvreplay.DROP if e.request else kvreplay.KEEP)
    requests = [(0, 9, 1, [1, 7]), (50, 17, 1, A), (100, 17, 1, A)]
    assert run(requests, steering=steering).cached_tokens.tolist() == [0, 4, 4]


def test_only_the_hooks_of_a_step_stop_steps_from_being_skipped():
    def logged(**methods):
        spec = ClusterSpec((replicas(),), steering=scheduler(**methods))
        return len(simulate(workload_of([(0, 4, 50, [1])]), spec, Watch(Slo(1, 1), (), 0, 9)).steps)

    assert logged(on_finish=lambda _: kvreplay.KEEP) == 2
    assert logged(token_budget=lambda _: 9) == 50


def test_a_migration_stalls_for_its_tokens_on_the_link():
    # Steps end at 18, 28 and 38. It then has 11 tokens, at 2 ms each.
    pool = replicas(2, transfer_token_s=0.002)
    outcome = run([(0, 8, 5, [1, 2])], pool, router=at_ms(30, lambda c: c.migrate(0, 1)))
    assert (ms(outcome.finish), ms(outcome.longest_gap)) == ([38 + 22 + 20], [22 + 10])
    assert (outcome.migrated.tolist(), outcome.decode_replica.tolist()) == ([0], [1])


def test_a_request_stays_if_its_target_has_no_room():
    pool = replicas(2, max_seqs=1)
    moving = at_ms(30, lambda c: c.migrate(0, 1), lambda request, _: request.request)
    outcome = run([(0, 8, 5, [1, 2]), (0, 8, 9, [5, 6])], pool, router=moving)
    assert (ms(outcome.finish)[0], len(outcome.migrated)) == (58, 0)


def test_a_waiting_request_moves_at_once_and_a_prefilling_one_does_not():
    moving = at_ms(5, lambda c: (c.migrate(0, 1), c.migrate(1, 1)))
    outcome = run([(0, 8, 5, [1, 2]), (0, 8, 1, [5, 6])], replicas(2, max_seqs=1), router=moving)
    assert (outcome.plugins["router"].answer, ms(outcome.finish)[1]) == ((False, True), 5 + 18)


@pytest.mark.parametrize(("asked_ms", "waited_ms"), [(80, 0), (97, 5), (200, 8)])
def test_a_prefetch_takes_the_tiers_link_and_a_request_waits_only_for_its_rest(asked_ms, waited_ms):
    pool = replicas(tiers=HOST, capacity_blocks=6, idle_limit_blocks=6)
    requests = [(0, 17, 1, A), (30, 21, 1, [*B, 9]), (100, 17, 1, A)]
    outcome = run(requests, pool, router=at_ms(asked_ms, lambda c: c.prefetch(0, 0)))
    assert (outcome.cached_tokens[2], ms(outcome.transfer)[2]) == (16, waited_ms)
    assert outcome.tier_tokens.tolist() == [16 if waited_ms else 0]


def test_a_copy_takes_the_link_and_is_then_a_hit():
    pool = replicas(2, transfer_token_s=0.002)
    copying = at_ms(40, lambda c: (c.copy(0, 0, 1), c.copy(0, 0, 1)), lambda e, _: e.request)
    outcome = run([(0, 17, 1, A), (60, 17, 1, A)], pool, router=copying)
    assert outcome.plugins["router"].answer == (16, 0)
    assert (outcome.cached_tokens[1], ms(outcome.transfer)[1]) == (16, 40 + 32 - 60)


@pytest.mark.parametrize(("token_s", "waited_ms"), [(0.0001, 8), (0.001, 16)])
def test_a_fetch_reads_the_others_host_memory_at_the_slower_link(token_s, waited_ms):
    pool = replicas(2, tiers=HOST, idle_limit_blocks=0, transfer_token_s=token_s)
    fetching = router(lambda request, _: kvreplay.Place(request.request, fetch_from=0))
    outcome = run([(0, 17, 1, A), (60, 17, 1, A)], pool, router=fetching)
    assert (outcome.fetched_tokens, ms(outcome.transfer)[1]) == (16, waited_ms)


def test_a_router_sees_hits_by_tier_what_would_be_evicted_and_progress():
    seen = []

    def route(request, view):
        by_tier = {name: each.tolist() for name, each in view.cached_tokens_by_tier.items()}
        seen.append((by_tier, view.would_evict.tolist()))
        return 0

    pool = replicas(tiers=HOST, capacity_blocks=7, idle_limit_blocks=7)
    looking = at_ms(135, lambda c: c.running(0), route)
    outcome = run([(0, 17, 1, A), (30, 17, 1, B), (100, 17, 9, A)], pool, router=looking)
    # The second evicted two of the first's four blocks, and left one free.
    assert seen[2] == ({"hbm": [8], "host": [8]}, [2])
    (running,) = outcome.plugins["router"].answer
    assert (running.request, running.generated_tokens, running.last_token_s) == (2, 3, 0.135)


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"token_budget": lambda _: 0}, "answered 0 at the step of 0 s on replica 0; .* 1 to 128"),
        ({"token_budget": lambda _: 129}, "--max-batch-tokens"),
        ({"token_budget": lambda _: 7.5}, "a whole token_budget"),
        ({"token_budget": lambda _: 1 / 0}, "ZeroDivisionError"),
        ({"preempt": lambda _: None}, "answered None .* a list of requests"),
        ({"preempt": lambda replica: replica.waiting}, "from replica.running"),
        ({"preempt": lambda replica: [*replica.running] * 2}, "each once"),
        ({"on_finish": lambda _: "keep"}, "answered 'keep' at request 0; .* KEEP, SWAP or DROP"),
        ({"on_finish": lambda _: kvreplay.SWAP}, "no --tier to swap to"),
    ],
)
def test_an_illegal_answer_names_its_cause(methods, cause):
    with pytest.raises(kvreplay.PluginError, match=cause):
        run([(0, 8, 3, [1, 2])], steering=scheduler(**methods))


def test_preempting_a_request_for_ever_is_an_error():
    pool = replicas(max_batch_tokens=2, caches_prefixes=False)
    with pytest.raises(kvreplay.PluginError, match="gets no further"):
        run([(0, 8, 3, [1, 2])], pool, steering=scheduler(preempt=lambda e: e.running))


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda cluster: cluster.migrate(0, 7), "no replica 7; expected 0 to 1"),
        (lambda cluster: cluster.migrate(9, 1), "no request 9"),
        (lambda cluster: cluster.prefetch(0, 0), "no --tier to prefetch from"),
        (lambda cluster: cluster.copy(0, 1, 1), "both the source and the target"),
    ],
)
def test_so_does_an_illegal_command(act, cause):
    with pytest.raises(kvreplay.PluginError, match=cause):
        run([(0, 8, 3, [1, 2])], replicas(2), router=at_ms(5, act))
