import random
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings, strategies as st

import kvreplay
from kvreplay.config.slo import Slo
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.fleet.options import AutoscaleOptions
from kvreplay.serving.histogram import Histogram, middle
from kvreplay.serving.replica.footprint import never_fits
from kvreplay.serving.spec import Watch
from serving.checked import simulate_checked
from serving.scenarios import changing_scenario, moving_scenario, random_scenario
from serving.twin.cluster import TwinCluster
from serving.twin.script import ScriptedRouter, look


def check(seed):
    return compare(*random_scenario(random.Random(seed)))


def check_changing(seed):
    return compare(*changing_scenario(random.Random(seed)))


def check_moving(seed):
    return compare(*moving_scenario(random.Random(seed)))


def compare(rows, workload, spec, script=None):
    fast = simulate_checked(workload, spec, Watch(Slo(1.0, 1.0)))
    twin = TwinCluster(rows, workload, spec, script).run()

    if script:
        assert fast.plugins["router"].script.seen == script.seen
    assert fast.sent.tolist() == [sequence.closed for sequence in twin.sequences]
    assert fast.sent.all() or workload.period
    assert fast.measured.tolist() == [each.closed and each.measured for each in twin.sequences]
    rejected = never_fits(spec, workload.block_size, workload.input_tokens, workload.output_tokens)
    assert (rejected & fast.sent).tolist() == fast.rejected.tolist()
    assert fast.shed.tolist() == [sequence.is_shed for sequence in twin.sequences]
    assert fast.aborted.tolist() == [sequence.is_aborted for sequence in twin.sequences]
    assert (fast.completed ^ fast.rejected ^ fast.shed ^ fast.aborted == fast.sent).all()
    assert fast.migrated.tolist() == twin.migrated
    assert fast.restarted.tolist() == [each.index for each in twin.abandoned]
    assert fast.arrival.tolist() == [each.arrival if each.closed else -1 for each in twin.sequences]
    assert fast.finish.tolist() == [sequence.finish or -1 for sequence in twin.sequences]
    gaps = Histogram()
    for sequence in filter(lambda sequence: sequence.finish, twin.sequences):
        row, times = sequence.index, sequence.token_times
        assert fast.finish[row] - fast.first_token[row] == times[-1] - times[0]
        assert fast.cached_tokens[row] == (sequence.first_attempt or sequence).cached_tokens
        assert fast.replica[row] == sequence.prefilled_on.group.index
        assert fast.decode_replica[row] == sequence.replicas[-1].group.index
        assert fast.longest_gap[row] == max((b - a for a, b in pairwise(times)), default=0)
        assert (fast.preempted == row).sum() == sequence.preemptions
        waits = (fast.queue[row], fast.transfer[row], fast.prefill[row])
        assert waits == (sequence.queue, sequence.transfer, sequence.prefill)
    for sequence in twin.sequences + twin.abandoned:
        for earlier, later in pairwise(sequence.token_times):
            gaps.add(later - earlier, int(sequence.measured))
    assert fast.gap_counts.tolist() == list(gaps.counts)
    for ticks, is_memory_bound in ((fast.memory_bound, True), (fast.compute_bound, False)):
        assert ticks.tolist() == [twin.recorder.busy[n, is_memory_bound] for n in range(len(ticks))]
    assert [*fast.tier_tokens.tolist(), fast.fetched_tokens] == [
        *twin.recorder.tier_tokens.values()
    ]
    assert fast.preemptions == twin.recorder.preemptions
    assert fast.once_computed_tokens == twin.recorder.once_computed_tokens
    assert fast.once_cached_tokens == twin.recorder.once_cached_tokens
    assert fast.elsewhere_tokens == twin.recorder.elsewhere_tokens
    return fast


@settings(max_examples=600)
@given(st.integers(0, 2**32))
def test_the_simulator_equals_the_step_by_step_twin_to_the_tick(seed):
    check(seed)


@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_so_it_does_under_priorities_failures_holds_fetches_and_changes_of_role(seed):
    check_changing(seed)


@settings(max_examples=500)
@given(st.integers(0, 2**32))
def test_and_under_aborts_migrations_prefetches_copies_and_a_schedulers_hooks(seed):
    check_moving(seed)


def test_the_moving_scenarios_reach_every_mechanism():
    outcomes = [check_moving(seed) for seed in range(150)]
    scripts = [o.plugins["router"].script.seen for o in outcomes if "router" in o.plugins]
    done = [
        {e[0] for e in seen if isinstance(e, tuple) and len(e) == 5 and e[4]} for seen in scripts
    ]
    assert min(sum(kind in each for each in done) for kind in ("migrate", "copy")) >= 5
    assert sum("prefetch" in each for each in done) >= 2
    assert sum(outcome.aborted.any() for outcome in outcomes) >= 5
    assert sum(len(o.migrated) > 0 and len(o.restarted) > 0 for o in outcomes) >= 2


def test_a_prefill_that_waits_for_a_decode_goes_on_when_that_is_retracted():
    assert check(348048).preemptions > 0


def test_the_changing_scenarios_reach_every_mechanism():
    outcomes = [check_changing(seed) for seed in range(120)]
    assert sum(len(outcome.restarted) > 0 for outcome in outcomes) >= 5
    assert sum(outcome.shed.any() for outcome in outcomes) >= 5
    assert sum(outcome.fetched_tokens > 0 for outcome in outcomes) >= 5
    assert sum(outcome.redirected > 0 for outcome in outcomes) >= 5
    assert sum(len(set(o.number[o.number >= 0])) < (o.number >= 0).sum() for o in outcomes) >= 5


class Watching(kvreplay.Router):
    """Its answers do not depend on what it sees, so they are the same at any delay."""

    def __init__(self):
        self.script = SimpleNamespace(seen=[])

    def route(self, request, replicas):
        self.script.seen.append(request.request)
        ScriptedRouter.look(self, replicas)
        return request.request % len(replicas)

    def route_decode(self, request, replicas):
        return request.request % len(replicas)


class TwinWatching:
    tick = hear = None

    def route(self, cluster, sequence):
        return cluster.prefill[sequence.index % len(cluster.prefill)]

    def route_decode(self, cluster, sequence):
        return cluster.decode[sequence.index % len(cluster.decode)]


def check_late(seed):
    rng = random.Random(seed)
    rows, workload, spec = random_scenario(rng)
    delay_ms = rng.choice([1, 10, 50, 300])
    spec = spec._replace(
        router=Plugin("", Watching), router_delay_s=delay_ms / 1e3, local_prefill=0
    )
    fast = simulate_checked(workload, spec, Watch(Slo(1.0, 1.0)))
    twin, seen = (
        TwinCluster(rows, workload, spec, TwinWatching()),
        fast.plugins["router"].script.seen,
    )
    for request, (_, shown) in zip(seen[::2], seen[1::2], strict=True):
        then = int(fast.arrival[request]) - delay_ms * 10**9
        for replica in twin.run(until=then).prefill:
            replica.kv_cache.pool.advance(then)
        assert shown == look(twin.prefill, twin.sequences[request])


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_a_late_router_sees_exactly_what_the_twin_was_that_long_before(seed):
    check_late(seed)


def check_late_and_changing(seed):
    _, workload, spec, _ = changing_scenario(rng := random.Random(seed))
    scaling = AutoscaleOptions(max=4, target=0.02, every=0.05, startup=0.03, cooldown=0.1)
    is_lasting = any(failure.downtime_s is None for failure in spec.failures)
    spec = spec._replace(
        router_delay_s=rng.choice([0, 0.01, 0.2]),
        autoscale=None if is_lasting else rng.choice([None, scaling]),
    )
    if hybrid := spec.pools[0].hybrid:  # the engine's blocks need not be the trace's
        size = rng.choice([hybrid.block_size, 3, 7, 24])
        pools = (p._replace(hybrid=p.hybrid._replace(block_size=size)) for p in spec.pools)
        spec = spec._replace(pools=tuple(pools))
    outcome = simulate_checked(workload, spec, Watch(Slo(1.0, 1.0)))
    assert (outcome.completed ^ outcome.rejected ^ outcome.shed).all() or workload.period


@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_with_delay_and_autoscaling_too_every_request_ends_and_no_block_stays_pinned(seed):
    check_late_and_changing(seed)


def test_the_scenarios_reach_every_mechanism():
    outcomes = [check(seed) for seed in range(160)]
    assert sum(outcome.preemptions > 0 for outcome in outcomes) >= 5
    assert sum(outcome.tier_tokens.sum() > 0 for outcome in outcomes) >= 5
    assert sum(outcome.elsewhere_tokens > 0 for outcome in outcomes) >= 5
    assert sum(o.once_computed_tokens > o.once_cached_tokens for o in outcomes) >= 5
    assert sum((o.replica != o.decode_replica).any() for o in outcomes) >= 5
    assert sum((outcome.finish < 0).any() for outcome in outcomes) >= 5


@given(st.integers(10**7, 10**15))
def test_a_gap_is_within_half_a_percent_of_its_bucket(gap):
    histogram = Histogram()
    histogram.add(gap, 1)
    assert abs(middle(int(np.argmax(histogram.counts))) / gap - 1) < 0.004
