"""A user's timings of GEMM kernels, from a CSV file."""

import codecs
import csv
import io
import math
import re
from pathlib import Path
from typing import NamedTuple

from kvreplay.analysis.roofline.options import LARGEST_COUNT
from kvreplay.errors import DataError

_TIME_COLUMNS = {
    f"{word}_{unit}": scale
    for word in ("latency", "time")
    for unit, scale in (("us", 1e-6), ("ms", 1e-3), ("s", 1.0))
} | {"seconds": 1.0}
_NO_TIME = re.compile(r"|-+|n/?a|none|null|oom|timeout|unsupported|(fail|err|skip).*")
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


def read_measurements(path: str) -> list[GemmTiming]:
    text = _read_text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise DataError(f"{path}:{reader.line_num}: not valid CSV: {error}") from None
    if len(lines) < 2:
        raise DataError(f"{path}: found no timings. Expected a header of {_EXPECTED}, then rows")

    header = [name.strip().lower() for name in lines[0][1]]
    times = [name for name in header if name in _TIME_COLUMNS]
    if len(times) != 1 or any(header.count(name) != 1 for name in "mnk"):
        raise DataError(f"{path}: expected the columns {_EXPECTED}, found {', '.join(header)}")
    measurements = []
    for number, cells in lines[1:]:
        place = f"{path}:{number}"
        if len(cells) != len(header):
            raise DataError(f"{place}: expected {len(header)} cells, found {len(cells)}")
        row = dict(zip(header, map(str.strip, cells), strict=True))
        succeeded = row.get("status", "").lower() in _GOOD_STATUS
        measurements.append(
            GemmTiming(
                row.get("kernel") or "measured",
                _size(row, "m", place),
                _size(row, "n", place),
                _size(row, "k", place),
                _seconds(row, times[0], place) if succeeded else None,
                name=row.get("name", ""),
                gpu=row.get("gpu", ""),
                dtype=row.get("dtype", ""),
            )
        )
    return measurements


def _read_text(path: str) -> str:
    try:
        content = Path(path).read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise DataError(f"{path}: cannot read: {error.strerror}") from None
    except UnicodeError:
        raise DataError(f"{path}: expected CSV text in UTF-8 or UTF-16") from None


def _size(row: dict[str, str], column: str, place: str) -> int:
    match = re.fullmatch(r"(\d{1,12})(\.0*)?", row[column])
    if match is None or not 1 <= int(match[1]) <= LARGEST_COUNT:
        raise DataError(
            f"{place}: expected {column} to be a whole number from 1 to {LARGEST_COUNT:,}, "
            f"found {row[column]!r}"
        )
    return int(match[1])


def _seconds(row: dict[str, str], column: str, place: str) -> float | None:
    """Benchmark scripts mark a failure with a word, NaN, infinity, 0 or -1."""
    if _NO_TIME.fullmatch(row[column].lower()):
        return None
    try:
        seconds = float(row[column]) * _TIME_COLUMNS[column]
    except ValueError:
        raise DataError(
            f"{place}: expected {column} to be a number or N/A, found {row[column]!r}"
        ) from None
    return seconds if math.isfinite(seconds) and seconds > 1e-15 else None
