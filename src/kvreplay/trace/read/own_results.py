"""Tells the results that kvreplay saved from traces, by their content."""

import re
from pathlib import Path

_TABLES = ("requests.parquet", "latencies.parquet", "curve.parquet", "table.parquet")
# A file's name, and how it begins. The last is a sweep's finished point.
_BEGINNINGS = {
    r".*\.json": rb'\{\s*"schema_version": \d+,\s*"version": "[^"]*",\s*"(sources|trace)": ',
    r"timeline\.json": rb'\{"otherData":\{"kvreplay\.schema_version":',
    r"table\.csv": rb"point,trace,",
    r"[0-9a-f]{32}\.json": rb'\{"schema_version":\d+,"rows":',
}


def is_own_result(path: Path) -> bool:
    """A file that cannot be read is not one, so that the reader says what is wrong with it."""
    beginnings = [start for name, start in _BEGINNINGS.items() if re.fullmatch(name, path.name)]
    try:
        if path.name == "report.html":
            return is_own_result(path.with_name("summary.json"))
        if not (beginnings or path.name in _TABLES) or not path.is_file():
            return False
        with path.open("rb") as file:
            if beginnings:
                return re.match(b"|".join(beginnings), file.read(256)) is not None
            import pyarrow.parquet as pq

            return b"kvreplay.schema_version" in (pq.read_metadata(file).metadata or {})
    except (OSError, ValueError, NotImplementedError):
        return False
