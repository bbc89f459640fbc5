import random
from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvreplay.serving.histogram import Histogram, middle
from kvreplay.serving.replica.footprint import never_fits
from kvreplay.serving.slo import Slo
from kvreplay.serving.spec import Watch
from serving.checked import simulate_checked
from serving.scenarios import random_scenario
from serving.twin.cluster import TwinCluster


def check(seed):
    rows, workload, spec = random_scenario(random.Random(seed))
    fast = simulate_checked(workload, spec, Watch(Slo(1.0, 1.0)))
    twin = TwinCluster(rows, workload, spec).run()

    assert all(sequence.closed for sequence in twin.sequences)
    rejected = never_fits(spec, workload.block_size, workload.input_tokens, workload.output_tokens)
    assert (
        rejected.tolist()
        == (~fast.completed).tolist()
        == [not sequence.finish for sequence in twin.sequences]
    )
    assert fast.arrival.tolist() == [sequence.arrival for sequence in twin.sequences]
    assert fast.finish.tolist() == [sequence.finish or -1 for sequence in twin.sequences]
    gaps = Histogram()
    for sequence in filter(lambda sequence: sequence.finish, twin.sequences):
        row, times = sequence.index, sequence.token_times
        assert fast.finish[row] - fast.first_token[row] == times[-1] - times[0]
        assert fast.cached_tokens[row] == sequence.cached_tokens
        assert fast.replica[row] == sequence.replicas[0].group.index
        assert fast.decode_replica[row] == sequence.replicas[-1].group.index
        waits = (fast.queue[row], fast.transfer[row], fast.prefill[row])
        assert waits == (sequence.queue, sequence.transfer, sequence.prefill)
        for earlier, later in pairwise(times):
            gaps.add(later - earlier, int(sequence.measured))
    assert fast.gap_counts.tolist() == list(gaps.counts)
    assert fast.memory_bound.tolist() == [twin.recorder.busy[r.index, True] for r in twin.groups]
    assert fast.compute_bound.tolist() == [twin.recorder.busy[r.index, False] for r in twin.groups]
    assert fast.tier_tokens.tolist() == twin.recorder.tier_tokens
    assert fast.preemptions == twin.recorder.preemptions
    assert fast.once_computed_tokens == twin.recorder.once_computed_tokens
    assert fast.once_cached_tokens == twin.recorder.once_cached_tokens
    assert fast.elsewhere_tokens == twin.recorder.elsewhere_tokens
    return fast


@settings(max_examples=600)
@given(st.integers(0, 2**32))
def test_the_simulator_equals_the_step_by_step_twin_to_the_tick(seed):
    check(seed)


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
