"""A user's timings of GEMM kernels, from a CSV file."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from kvreplay.errors import DataError
from kvreplay.roofline.options import LARGEST_COUNT
from kvreplay.tables.cells import is_null
from kvreplay.tables.table import TableKind, TableRow, open_text, read_table
from kvreplay.words.notices import Notice

_TIME_COLUMNS = {
    f"{word}_{unit}": scale
    for word in ("latency", "time")
    for unit, scale in (("us", 1e-6), ("ms", 1e-3), ("s", 1.0))
} | {"seconds": 1.0}
_NO_TIME = re.compile(
    r"[-\u2013\u2014]+|[+-]?(nan|inf|infinity)|oom|timeout|unsupported|(fail|err|skip).*"
)
_GOOD_STATUS = ("", "ok", "pass", "passed", "success")
_EXPECTED = "kernel, m, n, k and one of latency_us, latency_ms or seconds"


class GemmTiming(NamedTuple):
    kernel: str
    m: int
    n: int
    k: int
    seconds: float | None  # None where the run failed
    name: str  # this and the rest are empty where the file does not say
    gpu: str
    dtype: str


def read_measurements(path: str) -> tuple[list[GemmTiming], list[Notice]]:
    """The timings, and any warnings."""
    labels = ("kernel", "name", "gpu", "dtype", "status")
    with open_text(path) as text:
        table = read_table(text, TableKind(labels, ("m", "n", "k"), _TIME_COLUMNS, _complaint))
    if not table.rows:
        raise DataError(f"{path}: it has a header and no timings")
    (time_column,) = _TIME_COLUMNS.keys() & table.columns
    return [_timing(row, time_column) for row in table.rows], table.warnings


def _complaint(columns: Sequence[str]) -> str:
    if len(_TIME_COLUMNS.keys() & columns) == 1 and {"m", "n", "k"}.issubset(columns):
        return ""
    return f"no timings: expected the columns {_EXPECTED}; found {', '.join(columns) or 'none'}"


def _timing(row: TableRow, time_column: str) -> GemmTiming:
    m, n, k = (_size(row, column) for column in "mnk")
    name, gpu, dtype, status = (
        row.cells.get(key, "") for key in ("name", "gpu", "dtype", "status")
    )
    seconds = _seconds(row, time_column) if status.lower() in _GOOD_STATUS else None
    return GemmTiming(row.cells.get("kernel", "measured"), m, n, k, seconds, name, gpu, dtype)


def _size(row: TableRow, column: str) -> int:
    size = row.number(column, is_whole=True)
    if not (isinstance(size, int) and 1 <= size <= LARGEST_COUNT):
        raise row.error(column, f"a whole number from 1 to {LARGEST_COUNT:,}")
    return size


def _seconds(row: TableRow, column: str) -> float | None:
    """Benchmark scripts mark a failure with a word, NaN, infinity, 0 or -1."""
    if is_null(row.cells.get(column)) or _NO_TIME.fullmatch(row.cells[column].lower()):
        return None
    if (time := row.number(column)) is None:
        raise row.error(column, "a number or N/A")
    seconds = time * _TIME_COLUMNS[column]
    return seconds if math.isfinite(seconds) and seconds > 1e-15 else None
