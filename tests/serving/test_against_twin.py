import random
from itertools import pairwise

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvreplay.serving.histogram import Histogram, middle
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import Watch
from serving.scenarios import random_scenario
from serving.twin_cluster import TwinCluster


def check(seed):
    rows, workload, spec = random_scenario(random.Random(seed))
    fast = simulate(workload, spec, Watch(1.0, 1.0))
    twin = TwinCluster(rows, workload, spec).run()

    assert all(job.closed for job in twin.jobs)
    assert fast.leaked_blocks == 0
    assert fast.arrival.tolist() == [job.arrival for job in twin.jobs]
    assert fast.finish.tolist() == [job.finish or -1 for job in twin.jobs]
    gaps = Histogram()
    for job in filter(lambda job: job.finish, twin.jobs):
        row, times = job.index, job.token_times
        assert fast.finish[row] - fast.first_token[row] == times[-1] - times[0]
        assert fast.cached_tokens[row] == job.cached_tokens
        assert fast.replica[row] == job.replicas[0].index
        assert fast.decode_replica[row] == job.replicas[-1].index
        waits = (fast.queue[row], fast.transfer[row], fast.prefill[row])
        assert waits == (job.queue, job.transfer, job.prefill)
        for earlier, later in pairwise(times):
            gaps.add(later - earlier, int(job.measured))
    assert fast.gap_counts.tolist() == list(gaps.counts)
    assert fast.memory_bound.tolist() == [replica.busy[True] for replica in twin.replicas]
    assert fast.compute_bound.tolist() == [replica.busy[False] for replica in twin.replicas]
    assert fast.tier_tokens.tolist() == twin.tier_tokens
    assert fast.preemptions == twin.preemptions
    assert fast.once_cached_tokens == twin.once_cached_tokens
    assert fast.elsewhere_tokens == twin.elsewhere_tokens
    return fast


@settings(max_examples=600)
@given(st.integers(0, 2**32))
@example(119)  # a write-through tier spills into the next
def test_the_simulator_equals_the_step_by_step_twin_to_the_tick(seed):
    check(seed)


def test_the_scenarios_reach_every_mechanism():
    outcomes = [check(seed) for seed in range(80)]
    assert sum(outcome.preemptions > 0 for outcome in outcomes) >= 5
    assert sum(outcome.tier_tokens.sum() > 0 for outcome in outcomes) >= 5
    assert sum(outcome.elsewhere_tokens > 0 for outcome in outcomes) >= 5
    assert sum((o.replica != o.decode_replica).any() for o in outcomes) >= 5
    assert sum((outcome.finish < 0).any() for outcome in outcomes) >= 5


@given(st.integers(10**7, 10**15))
def test_a_gap_is_within_half_a_percent_of_its_bucket(gap):
    histogram = Histogram()
    histogram.add(gap, 1)
    assert abs(middle(int(np.argmax(histogram.counts))) / gap - 1) < 0.004
