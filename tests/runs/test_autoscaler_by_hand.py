"""What `--autoscale` decides at its first tick. Each step takes 0.1 s."""

import pytest

from planning.tenths import requests_at, served

AUTOSCALE = "max=8,every=15s,startup=5s,target=0.5"


def growth(before, after):
    """(time, serving, on): the decision at 15 s, and the end of the start-up."""
    return [(0, before, before), (15, before, after), (20, after, after)]


@pytest.mark.parametrize(
    ("slo_ttft", "slo_tpot", "prefill", "decode"),
    [("250ms", "1s", growth(1, 2), []), ("2s", "125ms", [], growth(1, 2))],
)
def test_ttft_grows_the_prefill_pool_and_tpot_the_decode_pool(slo_ttft, slo_tpot, prefill, decode):
    # TTFT is a step in each pool, 0.2 s, and TPOT is 0.1 s. The tight limit gives a pressure of
    # 0.8, which asks for ceil(0.8 / 0.5) = 2 replicas. The loose one gives 0.1.
    slo = {"slo_ttft": slo_ttft, "slo_tpot": slo_tpot}
    serving = served(
        requests_at(range(25), output=3), layout="1p1d", gpus=2, autoscale=AUTOSCALE, **slo
    )
    assert [pool.replicas_over_time for pool in serving.pools] == [prefill, decode]


def test_a_pool_grows_in_proportion_to_the_p90_latency():
    # Of eleven TTFTs, the p90 is the tenth: 0.7 s. So 4 replicas become ceil(4 × 0.7 / 0.5) = 6.
    # The median or the p80 would leave 4, and the maximum would ask for 8.
    steps = [1, 1, 1, 1, 1, 1, 1, 1, 4, 7, 9]
    rows = [row for t, n in enumerate(steps) for row in requests_at([t], prompt=100 * n)]
    serving = served(rows + requests_at([25]), gpus=4, slo_ttft="1s", autoscale=AUTOSCALE)
    assert serving.pools[0].replicas_over_time == growth(4, 6)
