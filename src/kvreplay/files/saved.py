"""The names of the files that `--out` saves, and what tells each from a user's file."""

import re
from pathlib import Path

from kvreplay.files.outputs import has_mark

SUMMARY, REPORT, TIMELINE = "summary.json", "report.html", "timeline.json"
REQUESTS, LATENCIES, CURVE = "requests.parquet", "latencies.parquet", "curve.parquet"
TASKS = "tasks.parquet"
SERVED = "served.parquet"  # a trace, and so not among the results below
SEEDS, DIFFERENCES = "seeds.parquet", "differences.parquet"
TABLE, TABLE_CSV = "table.parquet", "table.csv"
TIMELINE_START = '{"otherData":{"kvreplay.schema_version":'
MANIFEST, COMMANDS = "manifest.yaml", "commands.txt"
MANIFEST_START = "# Written by kvreplay plan"  # it starts COMMANDS too
VERSION_KEY = "kvreplay.schema_version"  # of a Parquet file's metadata

MARKS = {
    SUMMARY: rb'\A\{\s*"schema_version": \d+,\s*"version": "[^"]*",\s*"sources"',
    REPORT: rb"<footer>Computed by kvreplay ",
    TIMELINE: rb"\A" + re.escape(TIMELINE_START.encode()),
    **dict.fromkeys((MANIFEST, COMMANDS), rb"\A" + re.escape(MANIFEST_START.encode())),
    TABLE_CSV: rb"\Apoint,trace,",
    **dict.fromkeys(
        (REQUESTS, LATENCIES, TASKS, CURVE, TABLE, SEEDS, DIFFERENCES),
        re.escape(VERSION_KEY.encode()),
    ),
}
# Under any name: what `--json` printed, and a sweep's finished point.
_JSON_MARK = rb'\A\{\s*"schema_version": ?\d+,\s*("version": "[^"]*",\s*"(sources|trace)"|"rows"):'


def is_own_result(path: Path) -> bool:
    """Whether kvreplay saved this result. False if unreadable, so that the reader says why."""
    mark = MARKS.get(path.name, _JSON_MARK if path.suffix == ".json" else b"")
    return bool(mark) and path.is_file() and has_mark(path, mark)
