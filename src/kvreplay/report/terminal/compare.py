"""What `compare` prints."""

from collections.abc import Iterator

from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.report.compare_tables import (
    band_tables,
    error_table,
    parts_table,
    served_on,
    spread_table,
)
from kvreplay.report.terminal.console import Part
from kvreplay.words.formatting import counted, duration


def compare_report(summary: CompareSummary) -> Iterator[Part]:
    trace = summary.trace
    facts = [f"{counted(trace.requests, 'request')} over {duration(trace.duration_s)}"]
    yield "; ".join([*facts, *trace.notes])
    yield f"Simulated as {served_on(summary)}, with --cost {summary.settings['cost']}."
    for table in (
        spread_table(summary),
        error_table(summary),
        *band_tables(summary),
        parts_table(summary),
    ):
        yield from ("", table)
    yield ""
    yield summary.sentence
