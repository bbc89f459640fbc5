"""The few kernels that the probe times."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from kvreplay.arrays import Floats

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
