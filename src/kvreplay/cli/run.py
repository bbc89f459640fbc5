"""`kvreplay run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvreplay.analysis.options import ReplayOptions, ServingOptions
from kvreplay.cli.flags import JsonFlag, TracePaths, with_options
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import UsageError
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
        Path | None,
        typer.Option(metavar="DIR", help="Save report.html, the summary and a row a request."),
    ] = None,
    timeline: Annotated[
        str | None,
        typer.Option(
            metavar="FROM:UNTIL", help="With --out: save this window, as in 60s:70s, for Perfetto."
        ),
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
    if timeline is not None and (out is None or settings.layouts == ("none",)):
        raise UsageError("--timeline needs --out DIR to save it in, and a --layout to simulate")
    with progress_bar() as bar:
        progress = bar or ignore_progress
        if out is None:
            result = run_with(traces, settings, progress)
        else:
            from kvreplay.report.out import run_and_save

            result = run_and_save(traces, settings, out, timeline, progress)
    warn(result.summary.warnings)
    if as_json:
        show_json(result.to_dict())
    else:
        show(*run_report(result.summary, details))
