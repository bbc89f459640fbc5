"""Known figures for Qwen3-Coder-30B-A3B on H20."""

import numpy as np
import pytest

from cost.builders import cost_of


@pytest.mark.parametrize(
    ("context", "new", "flops", "moved"),
    [
        (4_000, 4_000, 2.814e13, 6.40e10),
        (32_000, 32_000, 5.774e14, 8.88e10),
        (32_000, 64, 1.959e12, 6.27e10),
        (32_000, 1, 3.125e10, 9.23e9),
    ],
)
@pytest.mark.parametrize("kind", ["calibrated", "roofline"])
def test_prefill_counts(kind, context, new, flops, moved):
    phase = cost_of(kind=kind).prefill(context, context - new)
    assert phase.flops == pytest.approx(flops, rel=0.001)
    assert phase.bytes == pytest.approx(moved, rel=0.04)


def test_the_memory_bound_threshold():
    cost = cost_of()
    assert cost.deployment.ridge == 37
    assert [cost.memory_bound_below(n) for n in (4_000, 32_000, 128_000)] == [266, 77, 20]


@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "llama-3.1-8b", "deepseek-r1", "gpt-oss-20b"])
@pytest.mark.parametrize("gpu", ["h20", "b200"])
@pytest.mark.parametrize("context", [1, 50, 3_000, 40_000])
def test_the_solved_threshold_is_what_a_scan_finds(model, gpu, context):
    cost = cost_of(model, gpu)
    new = np.arange(1, context + 1)
    work = cost.prefill(context, context - new)
    bound = new[work.bf16_flops <= cost.deployment.gpu.ridge() * work.bytes]
    assert cost.memory_bound_below(context) == bound.max(initial=0) + 1


def test_the_simple_form_to_the_last_digit():
    cost = cost_of("qwen3-coder-30b-a3b-ffn6144", kind="simple")
    decode = cost.decode([1_000, 128_000], 2)
    assert decode.flops.tolist() == [30_390_878_208, 80_329_310_208]
    assert decode.bytes.tolist() == [30_096_850_944, 42_581_458_944]
    prefill = cost.prefill([4_000, 64_000, 128_000, 1_000], [0, 57_600, 121_600, 1_000])
    assert prefill.flops.tolist() == [
        126_282_104_832_000,
        353_046_311_731_200,
        514_107_585_331_200,
        30_390_878_208,
    ]
    assert prefill.bytes.tolist() == [
        33_536_606_208,
        41_322_283_008,
        47_613_739_008,
        30_096_850_944,
    ]
