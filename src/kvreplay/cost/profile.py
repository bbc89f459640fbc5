"""How far real kernels and engines fall short of the datasheet. Also the profile file's format."""

import msgspec

from kvreplay.cost.gpu import Gpu
from kvreplay.cost.options import COST_KINDS
from kvreplay.errors import unknown_name


class Kernel(msgspec.Struct, frozen=True, kw_only=True):
    compute: float = 1.0
    memory: float = 1.0
    latency_s: float = 0.0


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    gemm: Kernel = Kernel()
    attention: Kernel = Kernel()
    collective: Kernel = Kernel()
    layer_s: float = 0.0
    moe_layer_s: float = 0.0
    sequence_s: float = 0.0


def load_profile(gpu: Gpu, kind: str) -> Profile:
    if kind not in COST_KINDS:
        raise unknown_name("--cost", kind, COST_KINDS)
    if kind != "calibrated":
        return Profile()
    slow = gpu.name == "h20"
    return Profile(
        gemm=Kernel(compute=0.88 if slow else 0.6, memory=0.8),
        attention=Kernel(compute=0.88 if slow else 0.5, memory=0.8),
        collective=Kernel(memory=0.7, latency_s=2e-6),
        layer_s=55e-6,
        moe_layer_s=37e-6,
        sequence_s=20e-6,
    )


def profile_warnings(gpu: Gpu, kind: str) -> list[str]:
    return []
