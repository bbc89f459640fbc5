"""The sizes that `--spare`, `--headroom` and `--window` ask for. Each step takes 0.1 s."""

import pytest

from planning.tenths import planned, requests_at

BOTH_SEARCHES = pytest.mark.parametrize("exhaustive", [False, True], ids=["guided", "exhaustive"])


@BOTH_SEARCHES
@pytest.mark.parametrize(("spare", "gpus"), [(0, 4), (1, 5), (3, 7)])
def test_each_spare_is_a_replica_beyond_those_that_the_peak_needs(spare, gpus, exhaustive):
    # Four requests come at once and none may wait, so four replicas must be left.
    rows = requests_at(range(0, 50, 10), each=4)
    assert planned(rows, spare=spare, exhaustive=exhaustive).winner.gpus == gpus


@BOTH_SEARCHES
@pytest.mark.parametrize(("spare", "layout"), [(0, "2p4d"), (1, "3p5d"), (3, "5p7d")])
def test_under_pd_each_pool_must_survive_the_loss_of_the_spares(spare, layout, exhaustive):
    # Four requests come at once. A TTFT of 0.35 s allows two prefill steps and a decode step, so
    # two can share a prefill replica. A reply holds its decode replica for 1 s, so none can share.
    rows = requests_at(range(0, 50, 10), each=4, output=10)
    summary = planned(rows, layout="pd", slo_ttft="350ms", spare=spare, exhaustive=exhaustive)
    assert summary.winner.layout == layout


def test_with_headroom_the_spare_is_lost_when_the_faster_peak_begins():
    # At twice the rate, the bursts of four come from 50 s to 65 s. They need 4 + 1 replicas. A
    # replica lost at 100 s, the peak's time in the trace, would not be missed.
    rows = requests_at(range(0, 100, 10)) + requests_at(range(100, 140, 10), each=4)
    assert planned(rows, spare=1, headroom=2).winner.gpus == 5


@BOTH_SEARCHES
def test_each_class_must_meet_the_target_in_each_window(exhaustive):
    # On one replica, only the second of two paid requests that come together misses, twice. That
    # leaves 28 of 30 in its class and in its minute, but 8 of 10 in its class in that minute.
    rows = requests_at([0, 1], each=2, tenant="paid") + requests_at(range(2, 8), tenant="paid")
    rows += requests_at(range(10, 30), tenant="free") + requests_at(range(60, 80), tenant="paid")

    def winner(**options):
        found = planned(rows, attainment=0.9, exhaustive=exhaustive, **options).winner
        return found.gpus, found.slo_attainment, found.worst_attainment

    assert winner(class_by="tenant") == (1, 28 / 30, 28 / 30)
    assert winner(window="1min") == (1, 48 / 50, 28 / 30)
    assert winner(class_by="tenant", window="1min") == (2, 1, 1)


def test_past_48_windows_a_period_spans_several():
    # 495 s make 50 windows of 10 s, so a period is two. Only those with requests are listed.
    rows = requests_at([0]) + requests_at([250], each=3) + requests_at([485, 495])
    periods = planned(rows, window="10s").periods
    assert [(each.start_s, each.end_s, each.requests, each.gpus) for each in periods] == [
        (0, 20, 1, 1),
        (240, 260, 3, 3),
        (480, 495, 2, 1),
    ]
