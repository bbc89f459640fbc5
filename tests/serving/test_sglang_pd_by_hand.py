"""SGLang's PD. A step is 10 ms, plus 1 ms a prefill token, and a block is 4 tokens.

The prefill replica hears of the room a tick after it is kept, so times are rounded.
"""

import pytest

from kvreplay.serving.fleet.options import Failure
from serving.scenarios import replicas
from serving.test_by_hand import A, B, ms, run
from serving.test_sglang_by_hand import sglang

LINKED = replicas(transfer_token_s=5e-4)


def rounded(ticks):
    return ms(ticks.round(-3))


def test_the_prefill_samples_the_first_token_which_vllm_computes_again():
    ours, vllms = (serve([(0, 16, 3, A)], LINKED, replicas()) for serve in (sglang, run))
    assert rounded(ours.first_token) == [26 + 8]
    assert rounded(ours.finish) == [26 + 8 + 20]
    assert rounded(vllms.first_token) == [26 + 8 + 10]


def test_a_reply_of_one_token_takes_no_decode_step():
    outcome = sglang([(0, 16, 1, A)], LINKED, replicas())
    assert rounded(outcome.finish) == [26 + 8]
    assert (outcome.memory_bound + outcome.compute_bound)[1] == 0


def test_the_prefill_waits_until_the_decode_server_has_512_tokens_for_each_request():
    requests = [(0, 16, 3, A), (0, 16, 3, B)]
    roomy, tight = (sglang(requests, replicas(), replicas(capacity_blocks=n)) for n in (264, 263))
    assert rounded(roomy.finish) == [42 + 20] * 2
    assert rounded(tight.queue) == [0, 26 + 20]
    assert rounded(tight.finish) == [26 + 20, 46 + 26 + 20]


def test_a_busy_decode_server_keeps_room_and_sends_a_first_token_only_between_steps():
    # Its steps end at 36, 46, 56 and so on. The second prefill runs from 36 to 62.
    outcome = sglang([(0, 16, 9, A), (30, 16, 2, B)], replicas(), replicas())
    assert rounded(outcome.first_token) == [26, 66]
    assert rounded(outcome.queue) == [0, 6 + 4]
    assert rounded(outcome.finish) == [106, 76]


@pytest.mark.parametrize(("failed", "first_token"), [(0, 15 + 26), (1, 26 + 26)])
def test_a_failure_of_either_server_during_the_prefill_restarts_the_request(failed, first_token):
    # If it is the decode server that fails, the prefill step in flight runs to its end.
    outcome = sglang(
        [(0, 16, 1, A)], replicas(), replicas(), failures=(Failure(0.01, failed, 0.005),)
    )
    assert (outcome.restarted.tolist(), rounded(outcome.first_token)) == ([0], [first_token])


def test_a_decode_server_without_a_prefix_cache_pulls_the_whole_prompt():
    requests = [(0, 16, 3, A), (100, 20, 1, [*A, 5])]
    assert rounded(sglang(requests, LINKED, replicas(caches_prefixes=False)).transfer) == [8, 10]
