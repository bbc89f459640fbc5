"""`kvreplay run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvreplay.analysis.options import ReplayOptions, ServingOptions
from kvreplay.cli.flags import JsonFlag, TracePaths, with_options
from kvreplay.cost.options import HardwareOptions
from kvreplay.progress import ignore_progress
from kvreplay.report.console import progress_bar, show, show_json, warn
from kvreplay.trace.options import TraceOptions


@with_options(ReplayOptions, HardwareOptions, ServingOptions, TraceOptions)
def command(
    traces: TracePaths,
    as_json: JsonFlag = False,
    details: Annotated[
        bool, typer.Option("--details", help="Also show where hits, latency and GPU time went.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the summary and a row a request.")
    ] = None,
    **options: Any,
) -> None:
    """Replay a trace through prefix caches, and project latency colocated and split (PD).

    Example: kvreplay run traces/w600.jsonl --cache lru:64GB
    """
    from kvreplay.analysis.run import run_with
    from kvreplay.analysis.settings import Settings
    from kvreplay.report.run import run_report

    settings = Settings.take(options)
    with progress_bar() as progress:
        result = run_with(traces, settings, progress or ignore_progress)
    if out is not None:
        from kvreplay.report.saved import save_run

        save_run(result, out)
    warn(result.summary.warnings)
    if as_json:
        show_json(result.to_dict())
    else:
        show(*run_report(result.summary, details))
