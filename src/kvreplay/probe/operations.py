"""What the probe runs: each operation's shapes, its FLOPs and its answer in float64."""

from collections.abc import Callable
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.probe.backend import Shape
from kvreplay.probe.result import Kind

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
BATCHES = (1, 2, 4, 8, 16, 32)
HEADS = 8


class Sizes(NamedTuple):
    stream: Shape  # an array far larger than any cache
    squares: tuple[int, ...]
    weight: int  # the side of the weight matrix
    context: int  # tokens of KV a user, and of the long prefill
    gated: tuple[tuple[int, int], ...]  # N and K
    gated_m: tuple[int, ...] = (256, 512, 1024, 2048, 4096)
    tokens: int = 128  # of a sequence in the attention batch sweep
    head_dim: int = 128


# The larger gated shape takes 1.1 TFLOP a call, which is beyond the time limit on most CPUs.
CPU_SIZES = Sizes((16384, 4096), (512, 1024, 2048, 4096), 4096, 1024, ((512, 2048),))
GPU_SIZES = Sizes((65536, 8192), (2048, 4096, 8192), 8192, 8192, ((512, 2048), (4096, 16384)))


class Operation(NamedTuple):
    """kernel(out, *inputs, *weights). Row i of the output depends on row i of each input."""

    kind: Kind
    shape: dict[str, int]
    flops: int
    kernel: Literal["copy", "add", "linear", "gated", "attention"]
    reference: Callable[..., Floats]
    output: Shape
    inputs: tuple[Shape, ...]
    weights: tuple[Shape, ...] = ()

    @property
    def values(self) -> int:
        """The least that any kernel must move: each input and the output, once."""
        return sum(map(prod, (self.output, *self.inputs, *self.weights)))


def memory_roof_operations(sizes: Sizes) -> list[Operation]:
    """NumPy copies on one thread, so a read through the threaded BLAS often gets further."""
    rows, columns = stream = sizes.stream
    copy = Operation("copy", {"values": rows * columns}, 0, "copy", np.copy, stream, (stream,))
    return [copy, linear("read", rows, 1, columns)]


def compute_roof_operations(sizes: Sizes) -> list[Operation]:
    return [linear("square_gemm", side, side, side) for side in sizes.squares]


def serving_operations(sizes: Sizes) -> list[Operation]:
    half = (sizes.stream[0] // 2, sizes.stream[1])
    return [
        *(linear("weights", tokens, sizes.weight, sizes.weight) for tokens in TOKENS),
        *(attention("kv_read", users, 1, sizes.context, sizes.head_dim) for users in BATCHES),
        Operation("add", {"values": prod(half)}, prod(half), "add", np.add, half, (half, half)),
        *(attention("attention", b, sizes.tokens, sizes.tokens, sizes.head_dim) for b in BATCHES),
        attention("prefill", 1, sizes.context, sizes.context, sizes.head_dim),
        *(gated(m, n, k) for n, k in sizes.gated for m in sizes.gated_m),
    ]


def linear(kind: Kind, m: int, n: int, k: int) -> Operation:
    shape = {"m": m, "n": n, "k": k}
    return Operation(kind, shape, 2 * m * n * k, "linear", _linear, (m, n), ((m, k),), ((n, k),))


def gated(m: int, n: int, k: int) -> Operation:
    shape = {"m": m, "n": n, "k": k}
    weights = ((n, k), (n, k))
    return Operation(
        "gated_gemm", shape, 4 * m * n * k, "gated", _gated, (m, n), ((m, k),), weights
    )


def attention(kind: Kind, batch: int, new: int, context: int, head_dim: int) -> Operation:
    causal_pairs = new * (context - new) + new * (new + 1) // 2
    flops = 4 * batch * HEADS * causal_pairs * head_dim
    queries = (batch, HEADS, new, head_dim)
    keys = (batch, HEADS, context, head_dim)
    shape = {"batch": batch, "new": new, "context": context, "heads": HEADS, "head_dim": head_dim}
    return Operation(kind, shape, flops, "attention", _attention, queries, (queries, keys, keys))


def _linear(x: Floats, weight: Floats) -> Floats:
    return x @ weight.T


def _gated(x: Floats, gate: Floats, up: Floats) -> Floats:
    gates = x @ gate.T
    sigmoid = (1 + np.tanh(gates / 2)) / 2
    return np.asarray(gates * sigmoid * (x @ up.T))


def _attention(q: Floats, k: Floats, v: Floats) -> Floats:
    """A head at a time, so that one matrix of scores is held."""
    new, head_dim = q.shape[-2:]
    context = k.shape[-2]
    visible = np.tri(new, context, context - new, dtype=bool)
    out = np.empty_like(q)
    for head in np.ndindex(q.shape[:2]):
        weights = np.exp(q[head] @ k[head].T / np.sqrt(head_dim)) * visible
        out[head] = weights @ v[head] / weights.sum(axis=1, keepdims=True)
    return out
