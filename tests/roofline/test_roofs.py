"""Times against the roofs, where ranks repeat work and where the roofs were measured."""

import pytest
from msgspec.structs import replace

from cost.builders import by_name, cost_of
from kvreplay.cost.calibration import calibrated
from kvreplay.cost.catalogue.lookup import load_gpu


@pytest.mark.parametrize("cp", [1, 4])
def test_every_rank_of_a_ring_expands_all_the_cached_latents(cp):
    new, cached, layers, heads = 512, 32_000, 61, 64
    attending = 2 * heads * (192 + 128) * (new * cached + new * (new + 1) / 2)
    expanding = 2 * 512 * heads * (128 + 128) * cached
    gpu = replace(load_gpu("h200"), gpus_per_node=32)
    attention = by_name(cost_of("kimi-k2.5", gpu, tp=8, cp=cp).operators(new, cached))["attention"]
    assert attention.flops == layers * (attending + expanding)
    assert attention.seconds == pytest.approx(layers * (attending / cp + expanding) / 8 / 989e12)


@pytest.mark.parametrize("name", ["h100", "probed-h100"])
def test_measured_roofs_are_not_derated_again_whatever_the_gpu_is_called(name):
    gpu = replace(load_gpu("h100"), name=name, bf16_flops_per_s=750e12, measured=True)
    gemm = calibrated(gpu).kernels["gemm_bf16"]
    assert (gemm.compute, gemm.bandwidth) == (1, 1)


def test_bounds_by_a_narrow_types_ridge_say_so(cli):
    assert "BF16 peak" in cli("roofline", "threshold", "--dtype", "fp8").out
    assert "BF16 peak" not in cli("roofline", "threshold").out
