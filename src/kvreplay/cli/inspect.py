"""`kvreplay inspect`."""

from typing import Any

from kvreplay.cli.flags import JsonFlag, TracePaths, with_options
from kvreplay.report.terminal.console import progress_bar, show_json, warn
from kvreplay.trace.options import TraceOptions


@with_options(TraceOptions)
def command(traces: TracePaths, as_json: JsonFlag = False, **options: Any) -> None:
    """Show how a trace is read, what it holds, and how much of it could be reused.

    Example: kvreplay inspect traces/w600.jsonl
    """
    from kvreplay.trace.read.pipeline import load_trace
    from kvreplay.trace.tools.inspect import inspect_trace

    with progress_bar() as progress:
        summary = inspect_trace(load_trace(traces, TraceOptions.take(options), progress))
    warn(summary["warnings"])
    if as_json:
        show_json(summary)
    else:
        from kvreplay.report.terminal.inspect import show_inspection

        show_inspection(summary)
