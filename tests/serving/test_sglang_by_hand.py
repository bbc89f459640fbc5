"""SGLang's scheduler. A step is 10 ms, plus 1 ms a prefill token, and a block is 4 tokens."""

from serving.scenarios import replicas
from serving.test_by_hand import ms, run

EXACT = {"has_exact_lengths": True}


def sglang(requests, *pools, **changes):
    return run(requests, *pools, scheduler="sglang", **changes)


def test_a_prefill_stalls_the_decodes():
    outcome = sglang([(0, 4, 3, [1]), (14, 8, 1, [5, 6])], workload=EXACT)
    assert ms(outcome.finish) == [14 + 18 + 20, 14 + 18]


def test_the_budget_of_tokens_does_not_limit_decodes():
    requests = [(0, 4, 2, [n]) for n in range(6)]
    outcome = sglang(requests, replicas(max_batch_tokens=4), workload=EXACT)
    assert ms(outcome.finish) == [6 * 14 + 10] * 6


def test_outputs_of_a_known_length_are_reserved_in_full():
    # The pool has 32 tokens, and each request comes to 20.
    requests, pool = [(0, 8, 12, [1, 2]), (0, 8, 12, [5, 6])], replicas(capacity_blocks=8)
    outcome = sglang(requests, pool, workload=EXACT)
    assert (ms(outcome.queue), outcome.preemptions) == ([0, 18 + 110], 0)
    assert run(requests, pool, workload=EXACT).preemptions == 1


def test_after_a_refusal_no_request_is_tried_until_one_leaves():
    # The reservation has fallen far enough after 59 decode steps, but nothing looks.
    outcome = sglang([(0, 8, 100, [1, 2]), (1, 8, 1, [5, 6])], replicas(capacity_blocks=1700))
    assert ms(outcome.queue) == [0, 18 + 990 - 1]


def test_the_reservation_falls_with_each_step_and_starts_again_once_the_replica_is_idle():
    # After 60 decode steps, 6,800 - 68 - 8 tokens are spare, and the reservation is below that:
    # 4,096 + 4,096 × (0.7 - 60 × 0.602 / 600). After 50 it is not.
    pool = replicas(capacity_blocks=1700)
    late = [(0, 8, 100, [1, 2]), (18 + 600, 8, 1, [5, 6])]
    early = [(2000, 8, 100, [3, 4]), (2018 + 500, 8, 1, [7, 8])]
    assert ms(sglang([*late, *early], pool).queue) == [0, 0, 0, 490]


def test_a_rank_of_data_parallel_attention_reserves_three_tenths_as_much():
    # 4,096 + 4,096 × 0.21 tokens fit in 5,200. Round robin sends the third to the first's rank.
    requests = [(0, 8, 100, [1, 2]), (0, 8, 1, [3, 4]), (26, 8, 1, [5, 6])]
    pool = replicas(capacity_blocks=1300, ranks=2)
    assert ms(sglang(requests, pool, router="round-robin").queue) == [0, 0, 0]


def test_a_known_length_counts_on_the_room_that_a_shorter_reply_gives_up():
    # Of 48 tokens, the prompts take 24 and the replies 4 + 24, but never all at once.
    requests = [(0, 16, 4, [1, 2, 3, 4]), (0, 8, 24, [5, 6])]
    assert ms(sglang(requests, replicas(capacity_blocks=12), workload=EXACT).queue) == [0, 0]


def test_of_equal_outputs_the_longest_prompt_is_retracted_and_its_reply_recomputed():
    # The prefills end at 43, and the 18th decode step would need 16 blocks.
    pool = replicas(capacity_blocks=15, max_context_tokens=32)
    outcome = sglang([(0, 12, 20, [1, 2, 3]), (1, 11, 21, [5, 6])], pool)
    assert outcome.preemptions == 1
    assert ms(outcome.finish) == [43 + 200 + (10 + 18) + 10, 43 + 200]


def test_a_decoding_replica_looks_for_requests_only_every_few_steps():
    # Decode steps end at 24, 34, 44 and so on, and the second request comes during the first.
    requests = [(0, 4, 20, [1]), (15, 8, 1, [5, 6])]
    waits = [ms(sglang(requests, replicas(recv_interval=n), workload=EXACT).queue) for n in (1, 3)]
    assert waits == [[0, 24 - 15], [0, 44 - 15]]
