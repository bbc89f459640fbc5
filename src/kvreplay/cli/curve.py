"""`kvreplay curve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvreplay.cli.flags import JsonFlag, TracePaths, with_options
from kvreplay.cost.options import HardwareOptions
from kvreplay.experiment.options import ReplayOptions
from kvreplay.report.terminal.console import progress_bar, show_result
from kvreplay.search.curve.options import CurveOptions
from kvreplay.trace.options import TraceOptions


@with_options(CurveOptions, ReplayOptions, HardwareOptions, TraceOptions)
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
    from kvreplay.report.terminal.results import curve_report
    from kvreplay.search.curve.curve import curve_with

    if out is not None:
        from kvreplay.files.saved import CURVE
        from kvreplay.report.files.save import check_folder, save_with

        check_folder(out, [CURVE])
    with progress_bar() as progress:
        curve = curve_with(traces, options, progress)
        if out is not None:
            save_with(curve, out, progress)
    show_result(curve, as_json, curve_report(curve.summary))
