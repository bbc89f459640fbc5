"""The price of an hour and of a token. Each step takes 0.1 s."""

import pytest

from planning.tenths import requests_at, served

SHARED_SSD = "ssd:4TB:7GB/s:shared"
STEADY = requests_at(0.7 * n for n in range(100))
TARGET = {"gpus": 1, "slo_ttft": "150ms", "attainment": 0.95, "price": "h100=3.6"}


def test_a_changing_fleet_pays_for_a_shared_tier_throughout():
    # One of two replicas fails halfway through 100 s: 1.5 × 2 + 0.6 = 3.6 an hour, or 0.1 in all.
    prices = {"h100": 2, "ssd": 0.6}
    serving = served(requests_at([0, 99.9]), gpus=2, fail="50s:1", tier=SHARED_SSD, price=prices)
    assert serving.price_per_hour == pytest.approx(3.6)
    assert serving.price_per_million_tokens == pytest.approx(0.1 / 202 * 1e6)
    assert serving.price_per_million_output_tokens == pytest.approx(0.1 / 2 * 1e6)


def test_a_changing_fleet_pays_for_each_pool_at_its_own_price():
    # One of two decode replicas fails halfway through 100 s: 1 × 3 + 1.5 × 1. The last request
    # takes a step in each pool, and a transfer of under a millisecond.
    pools = {"layout": "1p2d", "gpus": 3, "decode_gpu": "h20", "price": {"h100": 3, "h20": 1}}
    serving = served(requests_at([0, 99.8]), fail="50s:2", **pools)
    assert serving.price_per_hour == pytest.approx(4.5, rel=1e-4)


def test_a_changing_fleet_is_priced_from_the_end_of_the_warm_up():
    # The measured time is from 100 s to 200 s, and one of two replicas fails at 125 s: 1.25 × 2.
    rows = requests_at([0, 100, 150, 199.9])
    serving = served(rows, warmup=0.25, gpus=2, fail="125s:1", price="h100=2")
    assert serving.price_per_hour == pytest.approx(2.5)


def test_two_pools_pay_once_for_the_tier_that_they_share():
    prices = ["h100=2", "ssd=0.25/TB"]
    serving = served(requests_at([0]), layout="1p2d", gpus=3, tier=SHARED_SSD, price=prices)
    assert serving.price_per_hour == 3 * 2 + 4 * 0.25


@pytest.mark.parametrize("size", ["8Mtok", "500000blocks"])
def test_a_tier_that_is_sized_in_tokens_or_blocks_is_priced_by_its_bytes(size):
    # A token has 32 layers × 8 heads × 128 × 2 (K and V) × 2 = 131,072 bytes. Blocks have 16.
    prices = ["h100=2", "ssd=1/TB"]
    serving = served(requests_at([0]), gpus=1, tier=f"ssd:{size}:7GB/s", price=prices)
    assert serving.price_per_hour == pytest.approx(2 + 8e6 * 131_072 / 1e12)


def test_a_token_is_priced_within_2_percent_of_the_most_load_that_the_slo_allows():
    # At a speed-up s above 7, request n waits n × (0.1 − 0.7 / s). Requests 0 to 94 may wait 50 ms.
    most = 0.7 / (0.1 - 0.05 / 94)
    serving = served(STEADY, **TARGET)
    assert most / 1.02 <= serving.priced_at_speedup <= most
    # The run lasts until the last request is served, and a second costs 0.001.
    seconds = max(99 * 0.7 / serving.priced_at_speedup + 0.1, 100 * 0.1)
    assert serving.price_per_million_tokens == pytest.approx(0.001 * seconds / (100 * 101) * 1e6)


def test_requests_that_miss_at_any_rate_count_against_the_target():
    # Two prompts take 0.2 s even alone. They are 9% of a late window, but 2 of 122 in all. Of the
    # 6 misses allowed in all, that leaves 4 to the queue, so requests 0 to 95 may wait 50 ms.
    late = requests_at(range(10_000, 10_100, 5)) + requests_at([10_105, 10_110], prompt=200)
    most = 0.7 / (0.1 - 0.05 / 95)
    assert most / 1.02 <= served(STEADY + late, **TARGET, window="none").max_load <= most
    assert served(STEADY + late, **TARGET).max_load is None
