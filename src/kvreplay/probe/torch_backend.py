"""The probe's kernels in PyTorch, on its CPU device or on a CUDA or ROCm GPU."""

from collections.abc import Callable
from time import perf_counter

import torch

from kvreplay.arrays import Floats
from kvreplay.config.memory import memory_bytes
from kvreplay.errors import DeploymentError
from kvreplay.probe import host
from kvreplay.probe.backend import Array, Shape

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class TorchBackend:
    def __init__(self, device: str, dtype: str) -> None:
        self.library = f"torch {torch.__version__}"
        self.device = device
        self.dtype = dtype
        if device == "cpu":
            self.device_name = host.processor_name()
            self.memory_bytes = memory_bytes()
        else:
            index = int(device.partition(":")[2] or 0)
            if index >= (found := torch.cuda.device_count()):
                raise DeploymentError(
                    f"--device {device}: {self.library} sees {found} GPUs. "
                    "Use --device cpu to measure the processor"
                )
            self.device = f"cuda:{index}"
            properties = torch.cuda.get_device_properties(index)
            self.device_name = properties.name
            self.memory_bytes = properties.total_memory
        self._generator = torch.Generator(self.device).manual_seed(0)

    def random(self, shape: Shape, limit: float) -> Array:
        return self.blank(shape).uniform_(-limit, limit, generator=self._generator)

    def blank(self, shape: Shape) -> Array:
        return torch.full(shape, torch.nan, dtype=_TYPES[self.dtype], device=self.device)

    def to_float64(self, array: Array) -> Floats:
        values: Floats = array.cpu().double().numpy()
        return values

    def seconds(self, call: Callable[[], object]) -> float:
        if self.device == "cpu":
            start_s = perf_counter()
            call()
            return perf_counter() - start_s
        # A call only queues work. Events time it on the GPU, without the wait for the host.
        with torch.cuda.device(self.device):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            call()
            end.record()
            end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def copy(self, out: Array, x: Array) -> Array:
        return out.copy_(x)

    def add(self, out: Array, x: Array, y: Array) -> Array:
        return torch.add(x, y, out=out)

    def linear(self, out: Array, x: Array, weight: Array) -> Array:
        return torch.matmul(x, weight.T, out=out)

    def gated(self, out: Array, x: Array, gate: Array, up: Array) -> Array:
        gates = torch.nn.functional.silu(x @ gate.T, inplace=True)
        return torch.matmul(x, up.T, out=out).mul_(gates)

    def attention(self, out: Array, q: Array, k: Array, v: Array) -> Array:
        # torch lines its mask up with the first key, so a lone query must go without one.
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[-2] > 1)
