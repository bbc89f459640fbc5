"""Conversions between NumPy arrays and the vectors that compiled code reads."""

import numpy as np
from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.arrays import Ints

# Compiled by mypyc.


def filled(length: i64, value: i64) -> vec[i64]:
    return vec[i64]([value] * length)


def enlarged(values: vec[i64], capacity: i64) -> vec[i64]:
    """A copy with room to append. Room that is never written to takes no memory."""
    return vec[i64](memoryview(values), capacity=capacity)


def as_array(values: vec[i64]) -> Ints:
    """A read-only view, not a copy."""
    return np.frombuffer(memoryview(values), dtype=np.int64)
