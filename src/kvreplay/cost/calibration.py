"""The fitted values that ship with the package, and the profile that `--cost` selects."""

import os
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.options import COST_KINDS
from kvreplay.cost.profile import (
    LAUNCH_FIELDS,
    PROFILE_FILE_VERSION,
    TILE_ROWS,
    Errors,
    Kernel,
    KernelName,
    Overheads,
    Profile,
)
from kvreplay.errors import MismatchError, unknown_name
from kvreplay.files.fields import convert_fields, read_fields

CALIBRATION_FILE = Path(__file__).with_name("calibration.json")
_BEST_COMPUTE = 0.95  # the best share of its peak that any timed GEMM sustains
# A GPU with less than this share of its family's best peak never reaches the power limit.
_BELOW_POWER_LIMIT = 0.5

Kernels = dict[KernelName, Kernel]


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    """What the scripts in calibration/ write."""

    kernels: dict[str, Kernels]  # by GPU: those that were timed on it
    families: dict[str, str]  # of those GPUs
    bf16_flops_per_s: dict[str, float]  # the same
    engine: Overheads  # of vLLM, with an x86 host, on a GPU that reaches its power limit
    engine_latency: dict[str, float] = {}  # as in a profile
    engine_launch: dict[str, float] = {}
    blackwell_latency: float = 1.0  # there a kernel can start before the last one has ended
    grace_launch: float = 1.0
    validated_gpus: tuple[str, ...] = ()  # those with end-to-end measurements
    fitted_sources: tuple[str, ...] = ()
    errors: dict[str, Errors] = {}  # new-model, new-gpu, one-run, three-points, roofline, simple

    def profile(self, gpu: Gpu) -> Profile:
        engine = self._engine(gpu)
        # The rows that only pad a tile draw little power, so they are not slowed down.
        tile_rows = round(TILE_ROWS / engine.compute_scale)
        may_be_cpu = gpu.measured and gpu.family is None
        return Profile(
            gpu=gpu.name,
            kernels=self._kernels(gpu),
            tile_rows=1 if may_be_cpu else tile_rows,
            # FlashAttention 3, the engines' default there, has no smaller tile.
            attention_tile_rows=TILE_ROWS if gpu.family == "hopper" else 0,
            engine=engine,
            engine_latency=self.engine_latency,
            engine_launch=self.engine_launch,
            errors=self.errors.get("new-model" if gpu.name in self.validated_gpus else "new-gpu"),
        )

    def _engine(self, gpu: Gpu) -> Overheads:
        engine = self.engine
        peaks = (
            peak for n, peak in self.bf16_flops_per_s.items() if self.families[n] == gpu.family
        )
        if gpu.bf16_flops_per_s < _BELOW_POWER_LIMIT * max(peaks, default=0.0):
            engine = replace(engine, compute_scale=1.0)
        if gpu.links_are_pcie:  # their rate was measured under an engine's load
            engine = replace(engine, link_scale=1.0)
        if gpu.family == "blackwell":
            engine = engine.scaled(("latency_scale", "layer_s"), self.blackwell_latency)
        return engine.scaled(LAUNCH_FIELDS, self.grace_launch) if gpu.grace_host else engine

    def _kernels(self, gpu: Gpu) -> Kernels:
        """A kernel that was not timed on this GPU takes its family's mean, else that of all."""
        # Timed efficiencies are shares of the datasheet's roofs, so they do not fit measured ones.
        own = {} if gpu.measured else self.kernels.get(gpu.name, {})
        kin = [
            _cut_down(kernels, self.bf16_flops_per_s[name] / gpu.bf16_flops_per_s)
            for name, kernels in self.kernels.items()
            if self.families[name] == gpu.family
        ]
        # Only some families have a kernel of their own for MXFP4.
        borrowed = _mxfp4_as_other_types(_mean(list(self.kernels.values()))) | _mean(kin)
        if not own:  # it may be a timed GPU with other memory or links, as H800 is an H100
            peak, families = gpu.bf16_flops_per_s, self.families
            twins = [n for n, other in self.bf16_flops_per_s.items() if other == peak]
            timed = [n for n in twins if n in self.kernels and families[n] == gpu.family]
            borrowed |= _mean([self.kernels[n] for n in timed])
        if gpu.measured:
            borrowed = {
                n: _at_measured_roofs(n, kernel, borrowed) for n, kernel in borrowed.items()
            }
        return {name: _adapted(name, borrowed, own) for name in borrowed} | own


@cache
def shipped() -> Calibration:
    return msgspec.json.decode(CALIBRATION_FILE.read_bytes(), type=Calibration)


@cache
def calibrated(gpu: Gpu) -> Profile:
    return shipped().profile(gpu)


def load_profile(gpu: Gpu, kind: str) -> Profile | None:
    """None for the costs that take the datasheet at its word."""
    if kind.lower() in COST_KINDS:
        return calibrated(gpu) if kind.lower() == "calibrated" else None
    profile = read_profile(kind)
    if profile.gpu.lower() != gpu.name.lower():
        raise MismatchError(
            f"--cost {kind} was made for {profile.gpu}, and cannot time {gpu.name}: use it with "
            f"--gpu {profile.gpu} in every pool, or leave it out"
        )
    kernels = _mxfp4_as_other_types(profile.kernels) | profile.kernels  # as version 1 has them
    return replace(profile, kernels=calibrated(gpu).kernels | kernels)


def read_profile(file: str) -> Profile:
    path = Path(file).expanduser()
    if not os.path.exists(path) and path.suffix.lower() not in (".json", ".toml"):
        raise unknown_name("--cost", file, COST_KINDS)
    fields = read_fields(path, "profile")
    return convert_fields(fields, Profile, PROFILE_FILE_VERSION, path, "profile")


def _mxfp4_as_other_types(kernels: Kernels) -> Kernels:
    unpacked = kernels.get("experts_unpacked")
    return kernels | {"experts_unpacked_mxfp4": unpacked} if unpacked else kernels


def _mean(gpus: list[Kernels]) -> Kernels:
    timed: dict[KernelName, list[Kernel]] = {}
    for kernels in gpus:
        for name, kernel in kernels.items():
            timed.setdefault(name, []).append(kernel)
    fields = Kernel.__struct_fields__
    return {
        name: Kernel(**{f: sum(getattr(k, f) for k in found) / len(found) for f in fields})
        for name, found in timed.items()
    }


def _cut_down(kernels: Kernels, peak_ratio: float) -> Kernels:
    """The same silicon under a lower peak reaches more of it, as H20 does beside H100."""
    if peak_ratio <= 1:
        return kernels
    return {
        name: replace(kernel, compute=min(_BEST_COMPUTE, kernel.compute * peak_ratio))
        for name, kernel in kernels.items()
    }


def _adapted(name: KernelName, borrowed: Kernels, own: Kernels) -> Kernel:
    """A borrowed kernel, as much better or worse as the GPU's own are for other number types.

    Experts are grouped GEMMs, so those stand in where no experts were timed.
    """
    kernel, operator = borrowed[name], _operator(name)
    twins = [other for other in own if _operator(other) == operator]
    if not twins and operator == "experts":
        twins = [other for other in own if _operator(other) == "gemm"]
    if not twins:
        return kernel
    compute = sum(own[t].compute / borrowed[t].compute for t in twins) / len(twins)
    bandwidth = sum(own[t].bandwidth / borrowed[t].bandwidth for t in twins) / len(twins)
    best = max(k.compute for k in own.values())
    return replace(
        kernel,
        compute=min(best, kernel.compute * compute),
        bandwidth=min(1.0, kernel.bandwidth * bandwidth),
    )


def _operator(name: KernelName) -> str:
    return "experts" if name.startswith("experts") else name.rpartition("_")[0]


def _at_measured_roofs(name: KernelName, kernel: Kernel, kernels: Kernels) -> Kernel:
    """A measured roof is what a plain GEMM reaches, so efficiencies count from there."""
    if name.startswith("all_"):
        return kernel
    gemm = kernels["gemm_bf16"]
    return replace(
        kernel,
        compute=min(1.0, kernel.compute / gemm.compute),
        bandwidth=min(1.0, kernel.bandwidth / gemm.bandwidth),
    )
