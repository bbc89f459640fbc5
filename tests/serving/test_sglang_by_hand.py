"""SGLang's scheduler. A step is 10 ms, plus 1 ms a prefill token, and a block is 4 tokens."""

from serving.scenarios import replicas
from serving.test_by_hand import A, B, ms, run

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


def test_the_reservation_falls_until_the_next_request_fits():
    # After 58 decode steps, 6,800 - 68 - 8 tokens are spare, and the reservation has come down to
    # that: 4,096 + 4,096 × (0.7 - 58 × 0.602 / 600).
    outcome = sglang([(0, 8, 100, [1, 2]), (1, 8, 1, [5, 6])], replicas(capacity_blocks=1700))
    assert ms(outcome.queue) == [0, 18 + 580 - 1]


def test_the_ratio_starts_again_once_the_replica_is_idle():
    pair = [(0, 8, 100, [1, 2]), (1, 8, 1, [5, 6])]
    later = [(2000, 8, 100, [3, 4]), (2001, 8, 1, [7, 8])]
    assert ms(sglang([*pair, *later], replicas(capacity_blocks=1700)).queue) == [0, 597] * 2


def test_of_equal_outputs_the_longest_prompt_is_retracted_and_its_reply_recomputed():
    # The prefills end at 42, and the 19th decode step would need 16 blocks.
    pool = replicas(capacity_blocks=15, max_context_tokens=32)
    outcome = sglang([(0, 12, 20, [1, 2, 3]), (1, 10, 22, [5, 6])], pool)
    assert outcome.preemptions == 1
    assert ms(outcome.finish) == [42 + 210 + 10 + 19, 42 + 210]


def test_a_decode_server_keeps_512_tokens_for_each_request():
    requests = [(0, 16, 3, A), (0, 16, 3, B)]
    roomy, tight = (sglang(requests, replicas(), replicas(capacity_blocks=n)) for n in (264, 263))
    assert ms(roomy.finish.round(-3)) == [42 + 30] * 2
    assert ms(tight.finish.round(-3)) == [42 + 30, 42 + 60]


def test_a_decode_server_without_a_prefix_cache_pulls_the_whole_prompt():
    requests = [(0, 16, 3, A), (100, 20, 1, [*A, 5])]
    outcome = sglang(requests, replicas(transfer_token_s=5e-4), replicas(caches_prefixes=False))
    assert ms(outcome.transfer) == [8, 10]


def test_a_decoding_replica_looks_for_requests_only_every_few_steps():
    # Decode steps end at 24, 34, 44 and so on, and the second request comes during the first.
    requests = [(0, 4, 20, [1]), (15, 8, 1, [5, 6])]
    waits = [ms(sglang(requests, replicas(recv_interval=n), workload=EXACT).queue) for n in (1, 3)]
    assert waits == [[0, 24 - 15], [0, 44 - 15]]
