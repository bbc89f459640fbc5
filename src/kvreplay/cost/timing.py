"""The time of one rank's kernels, from their shapes. The kernel fits use these same laws."""

from collections.abc import Sequence

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.layers import Attention, CompressedAttention
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.collectives import Links
from kvreplay.cost.dtypes import Dtype, weight_bytes
from kvreplay.cost.profile import Kernel, KernelName, Overheads, Profile
from kvreplay.engines.rules import GraphSizes

ACTIVATION_BYTES = 2
PARTIAL_BYTES = 4  # unfinished attention outputs and their log-sum-exp are merged in FP32
# What an all-reduce achieved in a serving log on PCIe 5, where the kernel alone reaches 38 GB/s.
PCIE_COLLECTIVE_BYTES_PER_S = 17e9

Size = Floats | float

_GEMMS: dict[Dtype, KernelName] = {"fp8": "gemm_fp8", "nvfp4": "gemm_fp4", "mxfp4": "gemm_fp4"}
_EXPERTS: dict[Dtype, KernelName] = {
    "fp8": "experts_fp8",
    "nvfp4": "experts_nvfp4",
    "mxfp4": "experts_mxfp4",
}


def gemm_kernel(gpu: Gpu, dtype: Dtype) -> KernelName:
    return _GEMMS.get(gpu.compute_dtype(dtype), "gemm_bf16")


def experts_kernel(gpu: Gpu, dtype: Dtype) -> KernelName:
    if dtype in ("bf16", "fp16"):
        return "experts_bf16"
    unpacked: KernelName = "experts_unpacked_mxfp4" if dtype == "mxfp4" else "experts_unpacked"
    return _EXPERTS.get(gpu.compute_dtype(dtype), unpacked)


def prefill_kernel(multiplied_in: Dtype) -> KernelName:
    return "prefill_attention_fp8" if multiplied_in == "fp8" else "prefill_attention"


def decode_kernel(latent: bool, kv_dtype: Dtype) -> KernelName:
    if latent:
        return "latent_attention_fp8" if kv_dtype == "fp8" else "latent_attention"
    return "decode_attention_bf16" if kv_dtype in ("bf16", "fp16") else "decode_attention_fp8"


def attention_peak(name: KernelName) -> Dtype:
    """The peak of which that kernel's `compute` is a share."""
    return "fp8" if name in ("prefill_attention_fp8", "latent_attention_fp8") else "bf16"


def eager_launch_s(model: Model, engine: Overheads) -> float:
    """The host's time for what depends on each chunk's length, and so stays outside any graph."""
    launches = sum(model.recurrent.values())
    for kind, layers in model.attention.items():
        indexes = kind.indexer is not None and not kind.indexer.reuses_choice
        launches += layers * (indexes + (isinstance(kind, CompressedAttention) and kind.ratio > 0))
    return launches * engine.launch_eager_s


def launch_s(model: Model, engine: Overheads) -> float:
    """The host's time to launch a prefill's kernels one by one, outside a CUDA graph."""
    other_mixers = sum(n for mixer, n in model.mixers.items() if not isinstance(mixer, Attention))
    layers_s = model.depth * engine.launch_layer_s + model.moe_layers * engine.launch_moe_layer_s
    return layers_s + other_mixers * engine.launch_mixer_s + eager_launch_s(model, engine)


class KernelTimes:
    """Without a profile, every kernel runs at the datasheet's rates and overlaps them perfectly."""

    def __init__(
        self,
        gpu: Gpu,
        profile: Profile | None,
        link_bytes_per_s: float | None = None,
        graph_sizes: Sequence[GraphSizes] = (),
    ) -> None:
        """`link_bytes_per_s` is what collectives are known to achieve within a node."""
        self.gpu, self.profile, self.link_bytes_per_s = gpu, profile, link_bytes_per_s
        self.engine = profile.engine if profile else Overheads()
        self.graph_sizes = graph_sizes if profile else ()

    def padded(self, decodes: Floats) -> Floats:
        """The size of the CUDA graph that runs so many."""
        sizes = decodes
        for up_to, step in reversed(self.graph_sizes):
            sizes = np.where(decodes <= up_to, np.ceil(decodes / step) * step, sizes)
        return sizes

    def links(self, name: KernelName) -> Links:
        links = Links.of(self.gpu, self.kernel(name))
        near = links.near_bytes_per_s
        if self.profile and self.gpu.links_are_pcie:
            near = min(near, PCIE_COLLECTIVE_BYTES_PER_S / self.engine.link_scale)
        return links._replace(near_bytes_per_s=self.link_bytes_per_s or near)

    def bf16_share(self, dtype: Dtype) -> float:
        """The time of a FLOP in this type, against one in BF16."""
        return self.gpu.bf16_flops_per_s / self.gpu.peak_flops_per_s(dtype)

    def attention_s(self, name: KernelName, flops: float, multiplied_in: Dtype) -> float:
        if self.profile is None:
            return self.compute_s(flops, multiplied_in)
        return self.compute_s(flops, attention_peak(name)) / self.kernel(name).compute

    def kernel(self, name: KernelName) -> Kernel:
        return self.profile.kernel(name) if self.profile else Kernel()

    def compute_s(self, flops: float, dtype: Dtype = "bf16") -> float:
        return flops / self.gpu.peak_flops_per_s(dtype)

    def memory_s(self, moved_bytes: float) -> float:
        return moved_bytes / self.gpu.memory_bytes_per_s

    def gemm_s(
        self,
        dtype: Dtype,
        calls: int,
        rows: Floats,
        inputs: Size,
        outputs: Size,
        least_bytes: Floats,
    ) -> Floats:
        """`least_bytes` is the weights and the activations that even a fused kernel moves."""
        row_s = inputs * outputs * self.compute_s(2 * calls, dtype)
        memory_s = least_bytes * self.memory_s(1)
        if self.profile is None:
            return np.maximum(rows * row_s, memory_s)
        activation_s = rows * ((inputs + outputs) * self.memory_s(calls * ACTIVATION_BYTES))
        name = gemm_kernel(self.gpu, dtype)
        tile_scale = self.engine.bf16_tile_scale if name == "gemm_bf16" else 1.0
        tiled = np.maximum(rows, self.profile.tile_rows * tile_scale)
        return self.kernel(name).seconds(calls, tiled * row_s, memory_s, activation_s)

    def experts_s(
        self, dtype: Dtype, calls: int, rows: Floats, touched: Floats, hidden: Size, width: Size
    ) -> Floats:
        """`rows` pairs of a token and an expert, over `touched` experts of that width."""
        parameters = calls * 3 * hidden * width
        # A row is gathered, multiplied, gated, multiplied and added back, a read and a write each.
        row_values = calls * (4 * hidden + 6 * width)
        return self.kernel(experts_kernel(self.gpu, dtype)).seconds(
            calls,
            rows * (parameters * self.compute_s(2, dtype)),
            touched * (parameters * self.memory_s(weight_bytes(dtype))),
            rows * (row_values * self.memory_s(ACTIVATION_BYTES)),
        )
