"""Scheduling ahead. A step is 10 ms, plus 1 ms a prefill token, and a block is 4 tokens."""

import pytest

from kvreplay.config.slo import Slo
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import ClusterSpec, Watch
from serving.scenarios import replicas, workload_of
from serving.test_by_hand import ms, run

AHEAD = replicas(schedules_ahead=True)
pytestmark = pytest.mark.parametrize("scheduler", ["vllm", "sglang"])


def test_an_arrival_also_waits_for_the_step_that_is_planned(scheduler):
    # Steps end at 14, 24, 34 and 44.
    requests = [(0, 4, 6, [1]), (30, 8, 1, [5, 6])]
    outcome = run(requests, AHEAD._replace(max_context_tokens=100), scheduler=scheduler)
    assert ms(outcome.first_token) == [14, 44 + 18]


@pytest.mark.parametrize(("is_exact", "busy_ms"), [(False, 14 + 30), (True, 14 + 20)])
def test_only_a_reply_of_unknown_length_takes_a_step_too_many(scheduler, is_exact, busy_ms):
    lengths = {"has_exact_lengths": is_exact}
    outcome = run([(0, 4, 3, [1])], AHEAD, workload=lengths, scheduler=scheduler)
    assert ms(outcome.finish) == [14 + 20]
    assert ms(outcome.compute_bound + outcome.memory_bound) == [busy_ms]


def test_a_request_that_just_fits_needs_no_room_for_that_step(scheduler):
    outcome = run([(0, 4, 5, [1])], AHEAD._replace(capacity_blocks=2), scheduler=scheduler)
    assert ms(outcome.finish) == [14 + 40]


def test_uneventful_decode_steps_are_still_skipped(scheduler):
    spec, watch = ClusterSpec((AHEAD,), scheduler=scheduler), Watch(Slo(1, 1), steps_until_s=100)
    steps = simulate(workload_of([(0, 4, 1000, [1])]), spec, watch).steps
    assert steps[:, 3].tolist() == [1, 999, 1]
