"""Experts spread over many data-parallel ranks."""

import numpy as np
import pytest

from cost.builders import by_name, cost_of, deployment_of

HIDDEN, MOE_LAYERS, EXPERT_BYTES = 7168, 58, 3 * 7168 * 2048 * (1 + 4 / 128**2)
SENT_BYTES = HIDDEN * (1 + 4 / 128) + HIDDEN * 2  # FP8 with its scales, and back in 16 bits

# DeepSeek-V3, from the SGLang team's posts of 2025-05-05 and 2025-09-25, and DeepSeek's profile.
# (GPU, GPUs, options), then one GPU's (new tokens, cached tokens, sequences), and its tokens/s.
PUBLISHED = [
    (("h100", 32, {}), (1024, 0, 16), 7209),
    (("h100", 32, {}), (4096, 0, 4), 6288),
    (("h100", 72, {}), (1, 2000, 256), 2785),
    (("h800", 128, {}), (1, 4096, 128), 2325),
    (("gb200", 48, {"dtype": "nvfp4", "kv_dtype": "fp8"}), (1, 2000, 1408), 13_386),
    (("gb200", 4, {}), (2000, 0, 8), 18_471),
]


def wide(gpus):
    return {"tp": gpus, "ep": gpus, "attention_dp": True}


def step(gpu, gpus, new, cached, batch, kind="roofline", **options):
    cost = cost_of("deepseek-v3", gpu, kind, **wide(gpus), **options)
    return by_name(cost.operators(new, cached, batch * gpus))


def seconds(operators):
    return sum(operator.seconds for operator in operators.values())


@pytest.mark.parametrize(("deployment", "sizes", "tokens_per_s"), PUBLISHED)
def test_published_deployments_are_matched_and_none_beats_the_roofline(
    deployment, sizes, tokens_per_s
):
    (gpu, gpus, options), (new, _, batch) = deployment, sizes
    likely, most = (
        new * batch / seconds(step(gpu, gpus, *sizes, kind, **options))
        for kind in ("calibrated", "roofline")
    )
    assert likely == pytest.approx(tokens_per_s, rel=0.25)
    assert most > tokens_per_s


def test_a_token_crosses_the_network_once_for_each_other_node_that_it_needs():
    nodes = np.random.default_rng(0).random((20000, 256)).argsort(1)[:, :8] // 64
    other_nodes = sum((nodes == node).any(1).mean() for node in (1, 2, 3))
    sent = MOE_LAYERS * 4096 * other_nodes * SENT_BYTES
    exchange = step("h100", 32, 4096, 0, 1, no_ep_overlap=True)["all-to-all"]
    assert exchange.seconds == pytest.approx(sent / 50e9, rel=0.01)


def test_an_nvl72_rack_needs_no_network():
    def exchange_s(gpu):
        return step(gpu, 32, 4096, 0, 1, no_ep_overlap=True)["all-to-all"].seconds

    ranks_reached = 32 * (1 - (31 / 32) ** 8)
    sent = MOE_LAYERS * 4096 * ranks_reached * 31 / 32 * SENT_BYTES
    assert exchange_s("gb200") == pytest.approx(sent / 900e9)
    assert exchange_s("b200") > 5 * exchange_s("gb200")


@pytest.mark.parametrize(("gpu", "sizes"), [("h100", (4096, 0, 1)), ("h20", (1, 4000, 64))])
def test_the_roofline_takes_the_longer_of_the_exchange_and_the_rest(gpu, sizes):
    apart = step(gpu, 32, *sizes, no_ep_overlap=True)
    exchange_s = apart["all-to-all"].seconds
    expected = max(exchange_s, seconds(apart) - exchange_s)
    assert seconds(step(gpu, 32, *sizes)) == pytest.approx(expected)


def test_up_to_eight_ranks_only_the_shared_experts_hide_the_exchange():
    apart, together = (step("h200", 8, 4096, 0, 1, no_ep_overlap=off) for off in (True, False))
    shared_s = apart["shared experts up"].seconds + apart["shared experts down"].seconds
    assert seconds(apart) - seconds(together) == pytest.approx(shared_s)


@pytest.mark.parametrize("batch", [1, 4, 32, 256])
def test_overlap_never_slows_a_step(batch):
    apart, together = (
        step("h100", 32, 1, 2000, batch, "calibrated", no_ep_overlap=off) for off in (True, False)
    )
    assert seconds(together) < seconds(apart)


@pytest.mark.parametrize(
    ("gpus", "redundant", "slots"), [(32, 0, 8), (32, 32, 9), (72, 0, 4), (320, 0, 1)]
)
def test_every_rank_has_whole_slots_and_redundant_experts_take_memory(gpus, redundant, slots):
    def weights(gpus, **options):
        return deployment_of(
            "deepseek-v3", "h200", **wide(gpus), **options
        ).sharding.rank_weight_bytes

    more = weights(gpus, redundant_experts=redundant) - weights(256)
    assert more == pytest.approx((slots - 1) * MOE_LAYERS * EXPERT_BYTES, abs=1)
