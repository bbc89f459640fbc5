"""A GPU, as its datasheet describes it. This struct is also the format of a GPU file."""

from difflib import get_close_matches
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from kvreplay.cost.dtypes import Dtype
from kvreplay.errors import unknown_name

GPU_FILE_VERSION = 1
FAMILIES = ("ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna")

_Rate = Annotated[float, Meta(ge=1, le=1e24)]


class Gpu(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """FLOP/s are dense, without sparsity. Link rates are for one direction."""

    version: Annotated[int, Meta(ge=1, le=GPU_FILE_VERSION)] = GPU_FILE_VERSION
    name: Annotated[str, Meta(min_length=1)]
    family: Annotated[
        str | None, Meta(description="Whose efficiencies to use, if this GPU has none of its own.")
    ] = None
    bf16_flops_per_s: _Rate
    fp8_flops_per_s: _Rate | None = None
    fp4_flops_per_s: _Rate | None = None
    memory_bytes: Annotated[int, Meta(gt=0, description="As the driver reports it.")]
    memory_bytes_per_s: _Rate
    link_bytes_per_s: Annotated[_Rate, Meta(description="To the other GPUs of its node.")] = 32e9
    pcie_bytes_per_s: Annotated[_Rate, Meta(description="To host memory.")] = 32e9
    gpus_per_node: Annotated[int, Meta(ge=1, description="GPUs that the link joins.")] = 8
    network_bytes_per_s: Annotated[_Rate, Meta(description="To other nodes, a GPU.")] = 50e9
    node_memory_bytes: Annotated[
        Annotated[int, Meta(gt=0)] | None, Meta(description="The RAM of one host.")
    ] = None
    grace_host: Annotated[
        bool, Meta(description="Its host is a Grace CPU, which launches kernels more slowly.")
    ] = False
    measured: Annotated[
        bool, Meta(description="The roofs are measured, so calibration does not derate them.")
    ] = False
    source: str = ""

    def __post_init__(self) -> None:
        """A family that is nothing like a known one may be newer than this release."""
        family = self.family and self.family.strip().lower()
        force_setattr(self, "family", family)
        if family and family not in FAMILIES and get_close_matches(family, FAMILIES, cutoff=0.75):
            raise ValueError(str(unknown_name("family", family, FAMILIES)))

    @property
    def links_are_pcie(self) -> bool:
        return self.link_bytes_per_s <= self.pcie_bytes_per_s

    def compute_dtype(self, dtype: Dtype) -> Dtype:
        """The type that multiplies such weights: BF16 where they have to be unpacked first."""
        if dtype == "fp8" and self.fp8_flops_per_s:
            return "fp8"
        if dtype in ("nvfp4", "mxfp4") and self.fp4_flops_per_s:
            return dtype
        return "bf16"

    def peak_flops_per_s(self, dtype: Dtype = "bf16") -> float:
        if dtype == "fp8":
            return self.fp8_flops_per_s or self.bf16_flops_per_s
        if dtype in ("nvfp4", "mxfp4"):
            return self.fp4_flops_per_s or self.bf16_flops_per_s
        return self.bf16_flops_per_s

    @property
    def gpus_per_host(self) -> int:
        """A rack's link joins many GPUs, but a Grace host has four of them."""
        return min(self.gpus_per_node, 4 if self.grace_host else 8)

    def ridge(self, dtype: Dtype = "bf16") -> float:
        """The FLOPs a byte above which work is compute-bound."""
        return self.peak_flops_per_s(dtype) / self.memory_bytes_per_s
