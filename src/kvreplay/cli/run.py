"""`kvreplay run`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from kvreplay.cli.flags import JsonFlag, TracePaths, with_options
from kvreplay.errors import UsageError
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.report.terminal.console import progress_bar, show_result


@with_options(*RUN_OPTIONS)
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
    from kvreplay.evaluate.run import run_with
    from kvreplay.experiment.settings import Settings
    from kvreplay.report.terminal.results import run_report

    settings = Settings.take(options)
    if timeline is not None and (out is None or settings.layouts == ("none",)):
        raise UsageError("--timeline needs --out DIR to save it in, and a --layout to simulate")
    window = None
    if out is not None:
        from kvreplay.files.saved import REQUESTS, TIMELINE
        from kvreplay.report.files.save import check_folder, save_with
        from kvreplay.report.files.timeline import TimeWindow, write_timeline

        window = None if timeline is None else TimeWindow.parse(timeline)
        check_folder(out, [REQUESTS, *([TIMELINE] if window else [])])
    with progress_bar() as progress:
        result = run_with(traces, settings, progress, window or (0.0, 0.0))
        if out is not None:
            save_with(result, out, progress, window and partial(write_timeline, result, window))
    show_result(result, as_json, run_report(result.summary, details))
