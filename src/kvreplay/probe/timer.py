"""Times one operation from cold caches, and checks its result."""

from math import ceil, isfinite, sqrt
from time import monotonic
from typing import Literal

import numpy as np
from msgspec.structs import replace

from kvreplay.probe.backend import VALUE_BYTES, Array, Backend, Shape
from kvreplay.probe.operations import Operation
from kvreplay.probe.result import Timing

LEAST_REPEATS = 3
# Several roundings of the type. A missing term, row or mask gives 0.1 and more.
TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 4e-2}
_REFERENCE_FLOPS = 2e10  # of a larger operation, evenly spaced rows worth this much are checked
_PIECE_VALUES = 2**22  # checked at a time


class OperationTimer:
    def __init__(self, backend: Backend, stream: Shape, repeats: int) -> None:
        self._backend = backend
        self._repeats = repeats
        rows, columns = stream
        self._flush = (
            backend.blank((rows, 1)),
            backend.random(stream, 1),
            backend.random((1, columns), 1),
        )

    def untimed(
        self, operation: Operation, status: Literal["failed", "skipped"], reason: str | None
    ) -> Timing:
        return Timing(
            kind=operation.kind,
            shape=operation.shape,
            dtype=self._backend.dtype,
            flops=operation.flops,
            bytes=operation.values * VALUE_BYTES[self._backend.dtype],
            status=status,
            reason=reason,
        )

    def time(self, operation: Operation, allowance_s: float) -> Timing:
        """After a warm-up, the median of the repeats that fit the allowance, three at least."""
        try:
            return self._time(operation, monotonic() + allowance_s)
        except (MemoryError, RuntimeError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            return self.untimed(operation, "failed", reason)

    def _time(self, operation: Operation, stop_at: float) -> Timing:
        backend = self._backend
        # Inputs have a variance of 1, and weights keep it so, as in a trained model.
        inputs = [backend.random(shape, sqrt(3)) for shape in operation.inputs]
        weights = [backend.random(shape, sqrt(3 / shape[1])) for shape in operation.weights]
        result = backend.blank(operation.output)
        kernel = getattr(backend, operation.kernel)

        def call() -> None:
            nonlocal result
            result = kernel(result, *inputs, *weights)

        backend.seconds(call)
        times_s: list[float] = []
        while len(times_s) < (self._repeats if monotonic() < stop_at else LEAST_REPEATS):
            # In a model, the other layers push a layer's data out of the caches between calls.
            backend.linear(*self._flush)
            times_s.append(backend.seconds(call))

        error, checked = self._check(operation, result, inputs, weights)
        failed = replace(self.untimed(operation, "failed", None), checked=checked)
        if not isfinite(error):
            return replace(failed, reason="the result holds NaN or infinity")
        if error > (tolerance := TOLERANCES[backend.dtype]):
            reason = f"the result is off by {error:.1e}, and {tolerance:.0e} is allowed"
            return replace(failed, max_error=error, reason=reason)
        low_s, median_s, high_s = map(float, np.percentile(times_s, (25, 50, 75)))
        if median_s <= 0:
            return replace(failed, max_error=error, reason="too quick for the clock")
        return replace(
            failed,
            status="ok",
            max_error=error,
            seconds=median_s,
            repeats=len(times_s),
            spread=(high_s - low_s) / median_s,
        )

    def _check(
        self, operation: Operation, result: Array, inputs: list[Array], weights: list[Array]
    ) -> tuple[float, float]:
        """The largest error over the largest true value, and the share of rows compared."""
        to_float64 = self._backend.to_float64
        exact_weights = [to_float64(weight) for weight in weights]
        rows = operation.output[0]
        stride = max(1, ceil(operation.flops / _REFERENCE_FLOPS))
        row_values = (operation.values - sum(weight.size for weight in exact_weights)) // rows
        piece_rows = stride * max(1, _PIECE_VALUES // row_values)
        errors, scales = [], []
        for start in range(0, rows, piece_rows):
            piece = slice(start, start + piece_rows, stride)
            true = operation.reference(*(to_float64(x[piece]) for x in inputs), *exact_weights)
            errors.append(np.abs(to_float64(result[piece]) - true).max())
            scales.append(np.abs(true).max())
        return float(np.max(errors) / np.max(scales)), ceil(rows / stride) / rows
