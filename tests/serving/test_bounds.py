"""Figures that once passed their bounds. A step is 10 ms, plus 1 ms a prefill token."""

import pytest
from msgspec import structs

import kvreplay
from kvreplay.evaluate.figures import net_of_gains
from kvreplay.evaluate.summary import LostTokens
from kvreplay.serving.clock import REMEMBERED_SPELLS, Link, ReceivingLink
from kvreplay.serving.fleet.options import Failure
from serving.scenarios import MS, replicas
from serving.test_by_hand import A, B, ms, run


@pytest.fixture
def cases(shared):
    return shared / "cases" / "defaults"


def test_a_restarted_request_reuses_its_own_prompt_but_that_is_no_hit():
    outcome = run([(0, 17, 4, A)], replicas(), replicas(), failures=(Failure(0.04, 1, 0.0),))
    assert ms(outcome.prefill) == [11]  # of the one token beyond its four blocks
    assert outcome.restarted.tolist() == [0]
    assert (outcome.cached_tokens.tolist(), outcome.once_computed_tokens) == ([0], 0)


def test_a_restarted_request_keeps_the_hits_of_its_first_admission():
    requests = [(0, 9, 1, A[:2]), (100, 17, 4, A)]
    outcome = run(requests, replicas(), replicas(), failures=(Failure(0.13, 1, 0.0),))
    assert outcome.restarted.tolist() == [1]
    assert outcome.cached_tokens.tolist() == [0, 8]


def test_hits_gained_out_of_order_are_taken_off_the_other_losses():
    lost = LostTokens(routing=5, capacity=7, timing=-10, rejected=8, hit_rule=0)
    assert net_of_gains(lost) == LostTokens(routing=5, capacity=5, timing=0, rejected=0, hit_rule=0)


def test_a_failure_does_not_lift_hits_above_the_ceiling(cases):
    result = kvreplay.run(cases / "m120.jsonl.gz", layout="3p1d", gpus=4, fail="20s:3:10s")
    (serving,) = result.summary.serving
    assert serving.restarts > 0
    assert serving.hit_rate < 0.0345
    assert min(structs.astuple(serving.lost_tokens)) >= 0


def test_work_goes_on_after_the_last_token_if_its_request_is_then_shed():
    requests = [(0, 4, 1, [1]), (100, 17, 4, [5, 6, 7, 8])]
    failures = (Failure(0.11, 1, None),)
    outcome = run(requests, replicas(), replicas(), failures=failures)
    assert outcome.shed.tolist() == [False, True]
    assert ms(outcome.finish)[0] == pytest.approx(14 + 10)
    assert outcome.last_step_end == (100 + 27) * MS


KIMI = {"model": "kimi-linear-48b-a3b", "gpu": "h200", "tp": 2, "kv_pool": "30ktok", "seed": 6}


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "1p1d", "gpus": 2, "fail": "10s:1", "concurrency": 50},
        KIMI | {"layout": "2p2d", "sessions": 20, "duration": "1min", "follow_turns": True},
    ],
)
def test_no_pool_is_more_than_always_busy(cases, options):
    (serving,) = kvreplay.run(cases / "t150.jsonl.gz", **options).summary.serving
    for pool in serving.pools:
        shares = [each.busy for each in (pool, pool.load, pool.peak_load) if each]
        assert 0 <= min(shares) <= max(shares) <= 1 + 1e-9


def test_transfers_from_two_senders_queue_at_their_receiver():
    prefill, decode = replicas(2, transfer_token_s=0.001), replicas(transfer_token_s=0.001)
    outcome = run([(0, 16, 1, A), (0, 16, 1, B)], prefill, decode, router="round-robin")
    assert ms(outcome.transfer) == [16, 32]


def test_a_transfer_goes_at_the_speed_of_the_slower_end():
    prefill, decode = replicas(transfer_token_s=0.001), replicas(transfer_token_s=0.004)
    assert ms(run([(0, 16, 1, A)], prefill, decode).transfer) == [64]


def test_a_transfer_that_waits_at_its_sender_does_not_hold_up_the_receiver():
    receiver, busy = ReceivingLink(0.001), Link(0.001)
    busy.free_at = 100 * MS
    assert receiver.receive(busy, 10, 0, 0) == 110 * MS
    assert receiver.receive(Link(0.001), 30, 0, 0) == 30 * MS
    assert receiver.receive(Link(0.001), 80, 0, 0) == (110 + 80 - 70) * MS


def test_a_transfer_that_just_fills_a_gap_ends_with_it():
    receiver = ReceivingLink(0.001)
    assert receiver.receive(Link(0.0), 10, 30 * MS, 0) == 40 * MS
    assert receiver.receive(Link(0.0), 30, 0, 0) == 30 * MS
    assert receiver.receive(Link(0.0), 5, 0, 0) == 45 * MS


def test_a_receiver_forgets_only_its_distant_past():
    receiver, sender = ReceivingLink(0.001), Link(0.0)
    for now in range(0, 30_000 * MS, 10 * MS):
        assert receiver.receive(sender, 4, now, now) == now + 4 * MS
    assert len(receiver.starts) == len(receiver.ends) <= 2 * REMEMBERED_SPELLS + 1
