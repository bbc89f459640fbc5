"""The few kernels that the probe times, and the choice of who runs them."""

import re
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from kvreplay.arrays import Floats
from kvreplay.errors import UsageError, unknown_name
from kvreplay.probe.options import ProbeOptions

Array: TypeAlias = Any  # a NumPy array or a torch tensor
Shape: TypeAlias = tuple[int, ...]

VALUE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


class Backend(Protocol):
    """A kernel returns its result, and may use `out` for it."""

    library: str
    device: str
    device_name: str
    dtype: str
    memory_bytes: int

    def random(self, shape: Shape, limit: float) -> Array:
        """Uniform between -limit and limit."""

    def blank(self, shape: Shape) -> Array:
        """All NaN, so that a value left unwritten fails the check."""

    def to_float64(self, array: Array) -> Floats: ...

    def seconds(self, call: Callable[[], object]) -> float:
        """How long the device takes to finish `call`."""

    def copy(self, out: Array, x: Array) -> Array: ...

    def add(self, out: Array, x: Array, y: Array) -> Array: ...

    def linear(self, out: Array, x: Array, weight: Array) -> Array:
        """x · weightᵀ."""

    def gated(self, out: Array, x: Array, gate: Array, up: Array) -> Array:
        """SiLU(x · gateᵀ) × (x · upᵀ)."""

    def attention(self, out: Array, q: Array, k: Array, v: Array) -> Array:
        """Causal, on (batch, head, token, value). There is one query, or one for each key."""


def open_backend(options: ProbeOptions) -> Backend:
    device = options.device.lower()
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", device):
        raise UsageError(f"--device: expected cpu, cuda or cuda:N, got {options.device!r}")
    library = (options.backend or ("numpy" if device == "cpu" else "torch")).lower()
    dtype = (options.dtype or ("fp32" if device == "cpu" else "bf16")).lower()
    if library not in ("numpy", "torch"):
        raise unknown_name("--backend", library, ("numpy", "torch"))
    if dtype not in VALUE_BYTES:
        raise unknown_name("--dtype", dtype, VALUE_BYTES)
    if library == "numpy":
        if (device, dtype) != ("cpu", "fp32"):
            raise UsageError(
                f"NumPy runs fp32 on cpu, not {dtype} on {device}. Use --backend torch"
            )
        from kvreplay.probe.numpy_backend import NumpyBackend

        return NumpyBackend()
    try:
        from kvreplay.probe.torch_backend import TorchBackend
    except (ImportError, OSError) as error:
        raise UsageError(
            f"--device {device} with --backend torch needs PyTorch, which did not load ({error}). "
            "Install it with: pip install 'kvreplay[torch]'"
        ) from None
    return TorchBackend(device, dtype)
