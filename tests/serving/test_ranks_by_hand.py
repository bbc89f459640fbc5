"""Data-parallel attention. A rank's step is 10 ms, plus 1 ms a token if any rank prefills."""

import numpy as np

from kvreplay.cost.table import DataParallel
from serving.scenarios import plain_table, replicas, terms
from serving.test_by_hand import A, B, ms, run


def two_ranks(time=None, sent_s=0.0, **changes):
    """The experts add 0.5 ms a token to a step with a prefill, and 2 ms a decode to another."""
    count = np.arange(257.0)
    pooled = DataParallel(2, 0.0005 * count, 0.002 * count, sent_s * count, sent_s * count)
    table = plain_table(data_parallel=pooled, time=time or terms(0.010, 0.001))
    return replicas(table=table, ranks=2, **changes)


def test_a_prompt_is_cut_by_one_ranks_budget_and_the_ranks_step_together():
    outcome = run([(0, 16, 1, A), (0, 4, 2, [5])], two_ranks(max_batch_tokens=8))
    # Both steps wait for the first rank's 8 tokens. The experts see 12, and then 9.
    assert ms(outcome.first_token) == [24 + 22.5, 24]
    assert ms(outcome.finish) == [24 + 22.5] * 2
    assert outcome.replica.tolist() == [0, 0]


def test_a_decode_step_waits_for_the_rank_with_most_to_read():
    time = terms(0.010, 0.001, context=0.001)
    requests = [(0, 4, 5, [1]), (0, 10, 5, [5, 6]), (0, 4, 5, [9])]
    outcome = run(requests, two_ranks(time), router="round-robin")
    # One rank reads 10, 12, 14 and 16 tokens, and the other 11, 12, 13 and 14.
    assert ms(outcome.finish - outcome.first_token) == [4 * (10 + 6) + 11 + 12 + 14 + 16] * 3


def test_a_step_waits_for_an_exchange_that_outlasts_its_compute():
    time = terms(0.010, 0.001, context=0.001)
    outcome = run([(0, 4, 5, [1])], two_ranks(time, sent_s=0.0185))
    # A decode computes for 12 ms and reads 5, 6, 7 and 8 tokens, while it is sent for 18.5.
    assert ms(outcome.first_token) == [4 * 18.5]
    assert ms(outcome.finish - outcome.first_token) == [18.5 + 18.5 + 19 + 20]


def test_a_prefix_is_hit_only_on_the_rank_that_holds_it():
    requests = [(0, 17, 1, A), (100, 17, 1, A)]
    blind = run(requests, two_ranks(), router="round-robin")
    assert (blind.cached_tokens.tolist(), blind.elsewhere_tokens) == ([0, 0], 16)
    assert run(requests, two_ranks()).cached_tokens.tolist() == [0, 16]


def test_a_request_must_fit_in_one_ranks_pool():
    outcome = run([(0, 16, 1, A), (0, 16, 1, B), (0, 17, 1, A)], two_ranks(capacity_blocks=4))
    assert outcome.completed.tolist() == [True, True, False]
    assert ms(outcome.queue[:2]) == [0, 0]
