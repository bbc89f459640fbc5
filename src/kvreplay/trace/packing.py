"""Python lists to arrays, for the values that need no thought. Anything else gives None."""

# Compiled by mypyc.

from typing import Any

import numpy as np
from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.arrays import Ints


def pack_ints(values: list[Any]) -> Ints | None:
    """The values, if all are integers that fit a signed 64 bits."""
    try:
        return np.array(memoryview(_extend(vec[i64](capacity=len(values)), values)), dtype=np.int64)
    except (OverflowError, ValueError):
        return None


def pack_lists(rows: list[Any]) -> tuple[Ints, Ints] | None:
    """The items end to end and each row's count, if all rows are lists of such integers."""
    counts = vec[i64](capacity=len(rows))
    total: i64 = 0
    for row in rows:
        if not isinstance(row, list):
            return None
        counts = append(counts, len(row))
        total += len(row)
    items = vec[i64](capacity=total)
    try:
        for row in rows:
            items = _extend(items, row)
    except (OverflowError, ValueError):
        return None
    return np.array(memoryview(items), dtype=np.int64), np.array(memoryview(counts), dtype=np.int64)


def _extend(packed: vec[i64], values: list[Any]) -> vec[i64]:
    for value in values:
        if isinstance(value, bool) or not isinstance(value, int):
            raise ValueError
        packed = append(packed, value)
    return packed
