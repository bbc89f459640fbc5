"""Packs plain integers and integer lists into arrays. Any other value gives None."""

# Compiled by mypyc.

from typing import Any, Final

from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.arrays import Ints
from kvreplay.cache.vectors import as_array

# An id from 2^63 up is stored as a negative number. The mask keeps 2^64 − 1 apart from −1.
LARGE_ID_MASK: Final = 0x5851F42D4C957F2D


def pack_ints(values: list[Any], least: int, most: int, null: i64) -> Ints | None:
    """The values, if each is None or an integer within these 64-bit bounds."""
    packed = vec[i64](capacity=len(values))
    for value in values:
        if value is None:
            packed = append(packed, null)
        elif isinstance(value, int) and not isinstance(value, bool) and least <= value <= most:
            packed = append(packed, value)
        else:
            return None
    return as_array(packed).copy()


def pack_ids(rows: list[Any]) -> tuple[Ints, Ints] | None:
    """The ids end to end and each row's count, if all rows are lists of 64-bit integers."""
    counts = vec[i64](capacity=len(rows))
    total: i64 = 0
    for row in rows:
        if not isinstance(row, list):
            return None
        counts = append(counts, len(row))
        total += len(row)
    ids = vec[i64](capacity=total)
    for row in rows:
        values: list[object] = row
        for value in values:
            if isinstance(value, bool) or not isinstance(value, int):
                return None
            if 0 <= value < 2**61 or -(2**63) <= value < 2**63:  # the first test is much cheaper
                ids = append(ids, value)
            elif 0 < value < 2**64:
                ids = append(ids, i64(value - 2**64) ^ LARGE_ID_MASK)
            else:
                return None
    return as_array(ids).copy(), as_array(counts).copy()
