"""Conversions between NumPy arrays and the vectors that compiled code reads."""

# Compiled by mypyc.
import numpy as np
from librt.vecs import vec
from mypy_extensions import i32, i64

from kvreplay.arrays import Ints


def filled(length: i64, value: i64) -> vec[i64]:
    return vec[i64]([value] * length)


def as_vector(values: Ints) -> vec[i64]:
    return vec[i64](np.ascontiguousarray(values, np.int64))


def as_array(values: vec[i64]) -> Ints:
    """A read-only view, not a copy."""
    return np.frombuffer(memoryview(values), dtype=np.int64)


def filled_narrow(length: i64, value: i32) -> vec[i32]:
    return vec[i32]([value] * length)


def as_narrow_vector(values: Ints) -> vec[i32]:
    """For numbers of chains, and depths. The limits on a trace keep those within 31 bits."""
    return vec[i32](np.ascontiguousarray(values, np.int32))


def as_narrow_array(values: vec[i32]) -> Ints:
    return np.frombuffer(memoryview(values), dtype=np.int32)
