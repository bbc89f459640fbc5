"""The probe's kernels in NumPy: float32 on the CPU, with as many threads as its BLAS takes."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.config.memory import memory_bytes
from kvreplay.probe import host
from kvreplay.probe.backend import Array, Shape


class NumpyBackend:
    def __init__(self) -> None:
        self.library = f"numpy {np.__version__}"
        self.device = "cpu"
        self.device_name = host.processor_name()
        self.dtype = "fp32"
        self.memory_bytes = memory_bytes()
        self._generator = np.random.default_rng(0)

    def random(self, shape: Shape, limit: float) -> Array:
        values = self._generator.random(shape, dtype=np.float32)
        values -= 0.5
        values *= 2 * limit
        return values

    def blank(self, shape: Shape) -> Array:
        return np.full(shape, np.nan, dtype=np.float32)

    def to_float64(self, array: Array) -> Floats:
        return np.asarray(array, dtype=np.float64)

    def seconds(self, call: Callable[[], object]) -> float:
        start = perf_counter()
        call()
        return perf_counter() - start

    def copy(self, out: Array, x: Array) -> Array:
        np.copyto(out, x)
        return out

    def add(self, out: Array, x: Array, y: Array) -> Array:
        return np.add(x, y, out=out)

    def linear(self, out: Array, x: Array, weight: Array) -> Array:
        return np.matmul(x, weight.T, out=out)

    def gated(self, out: Array, x: Array, gate: Array, up: Array) -> Array:
        gates = x @ gate.T
        np.matmul(x, up.T, out=out)
        out *= gates
        np.exp(np.negative(gates, out=gates), out=gates)
        gates += 1
        out /= gates
        return out

    def attention(self, out: Array, q: Array, k: Array, v: Array) -> Array:
        queries, head_dim = q.shape[-2:]
        scores = q @ k.swapaxes(-1, -2)
        scores *= head_dim**-0.5
        if queries > 1:
            scores += np.triu(np.full((queries, queries), -np.inf, dtype=np.float32), 1)
        scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        np.matmul(scores, v, out=out)
        out /= scores.sum(axis=-1, keepdims=True)
        return out
