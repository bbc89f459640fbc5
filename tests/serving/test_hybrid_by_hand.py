"""Window and recurrent layers. A step is 10 ms, plus 1 ms a prefill token; a block is 4 tokens."""

import pytest

from kvreplay.cache.hit_rule import Hybrid
from kvreplay.serving.spec import TierSpec
from serving.scenarios import replicas
from serving.test_by_hand import A, B, ms, run

WINDOW = Hybrid(4, window=4, window_pages=1, step_tokens=128)
STATE = Hybrid(4, state_pages=3, step_tokens=128)
SHARING = [(100 * n, 21, 1, [*A, 20 + n]) for n in range(3)]


def hits(requests, hybrid, **changes):
    return run(requests, replicas(hybrid=hybrid, **changes)).cached_tokens.tolist()


@pytest.mark.parametrize("hybrid", [WINDOW, STATE])
def test_a_shared_prefix_misses_for_its_second_request_and_hits_from_the_third(hybrid):
    outcome = run(SHARING, replicas(hybrid=hybrid))
    assert outcome.cached_tokens.tolist() == [0, 0, 16]
    assert (outcome.once_computed_tokens, outcome.once_cached_tokens) == (32, 16)


@pytest.mark.parametrize("hybrid", [WINDOW, STATE])
def test_a_next_turn_resumes_at_the_end_of_the_last_prompt(hybrid):
    assert hits([(0, 17, 1, A), (100, 21, 1, [*A, 5])], hybrid) == [0, 16]


def test_chunked_attention_keeps_every_page_and_hits_any_prefix():
    assert hits(SHARING, WINDOW._replace(chunked=True)) == [0, 16, 16]


def test_a_checkpoint_takes_room_and_the_blocks_are_no_use_without_it():
    # A leaves 4 blocks and 3 pages. B takes 5 blocks, a state and its own checkpoint: 18 in all.
    requests = [(0, 17, 1, A), (100, 17, 1, B), (200, 17, 1, A)]
    assert hits(requests, STATE, capacity_blocks=18)[-1] == 16
    assert hits(requests, STATE, capacity_blocks=17)[-1] == 0


def test_a_chunk_with_states_ends_on_a_block():
    pool = replicas(hybrid=STATE._replace(step_tokens=7), max_batch_tokens=7)
    assert ms(run([(0, 14, 1, A[:3])], pool).first_token) == [14 + 14 + 16]


def test_kernels_that_cannot_save_inside_a_chunk_run_the_tail_as_a_second_step():
    whole, split = (replicas(hybrid=STATE._replace(splits_tail=each)) for each in (False, True))
    assert ms(run([(0, 18, 1, A)], whole).first_token) == [28]
    assert ms(run([(0, 18, 1, A)], split).first_token) == [26 + 12]


@pytest.mark.parametrize("hybrid", [WINDOW, STATE, STATE._replace(splits_tail=True)])
@pytest.mark.parametrize("step_tokens", [6, 128])
def test_a_checkpoint_is_rounded_down_to_the_blocks_that_the_trace_names(hybrid, step_tokens):
    # The engine's third block of 6 ends in the trace's partial one, so a next turn hits two.
    hybrid = hybrid._replace(block_size=6, step_tokens=step_tokens)
    requests = [(0, 19, 1, A), (1000, 25, 1, [*A, 5, 6])]
    assert hits(requests, hybrid, max_batch_tokens=step_tokens) == [0, 12]


def test_a_router_sees_only_what_can_be_resumed():
    # Replica 0 holds all of A, but no checkpoint at its end. Replica 1 has one halfway.
    requests = [(0, 21, 1, [*A, 20]), (0, 9, 1, A[:2]), (100, 21, 1, [*A, 21])]
    pool = replicas(2, hybrid=WINDOW)
    outcome = run(requests, pool, router="cache-aware:balance_abs_threshold=0")
    assert (outcome.replica.tolist(), outcome.cached_tokens.tolist()) == ([0, 1, 1], [0, 0, 8])


def test_a_tier_sends_the_checkpoint_with_the_blocks():
    pool = replicas(hybrid=STATE, idle_limit_blocks=0, tiers=(TierSpec(100, 0.001),))
    outcome = run([(0, 17, 1, A), (100, 17, 1, A)], pool)
    assert (outcome.cached_tokens.tolist(), ms(outcome.transfer)) == ([0, 16], [0, 4 + 3])


def test_sglangs_pool_of_states_limits_the_running_requests():
    # It has 10 pages, and a running request holds 3 states of 3.
    pool = replicas(hybrid=STATE._replace(own_pool=0.1, full_pool=0.9), capacity_blocks=100)
    assert ms(run([(0, 4, 3, [1]), (0, 4, 3, [5])], pool).queue) == [0, 14 + 20]


def test_a_state_that_sglang_has_dropped_is_not_lost_to_capacity():
    # The second turn's state supersedes the first's, from which the third would resume.
    requests = [(0, 9, 1, A[:2]), (100, 17, 1, A), (200, 13, 1, [1, 2, 9])]
    outcome = run(requests, replicas(hybrid=STATE._replace(own_pool=0.5, full_pool=0.5)))
    assert outcome.cached_tokens.tolist() == [0, 8, 0]
    assert (outcome.once_computed_tokens, outcome.once_cached_tokens) == (16, 8)
