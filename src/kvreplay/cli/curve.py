"""`kvreplay curve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvreplay.analysis.options import CurveOptions, ReplayOptions
from kvreplay.cli.flags import JsonFlag, TracePaths, with_options
from kvreplay.cost.options import HardwareOptions
from kvreplay.report.console import progress_bar, show, show_json, warn
from kvreplay.trace.options import TraceOptions


@with_options(CurveOptions, ReplayOptions, HardwareOptions, TraceOptions, without=["ttl"])
def command(
    traces: TracePaths,
    as_json: JsonFlag = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save report.html, the summary and the whole curve."),
    ] = None,
    **options: Any,
) -> None:
    """Give the exact LRU hit rate at every capacity, and the least that reaches a target.

    Example: kvreplay curve traces/w600.jsonl --target 0.9 --cache optimal:64GB
    """
    from kvreplay.analysis.curve import curve_with
    from kvreplay.progress import ignore_progress
    from kvreplay.report.curve import curve_report

    with progress_bar() as bar:
        progress = bar or ignore_progress
        if out is None:
            curve = curve_with(traces, options, progress)
        else:
            from kvreplay.report.out import curve_and_save

            curve = curve_and_save(traces, options, out, progress)
    warn(curve.summary.warnings)
    if as_json:
        show_json(curve.to_dict())
    else:
        show(*curve_report(curve.summary))
