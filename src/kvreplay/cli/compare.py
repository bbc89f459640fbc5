"""`kvreplay compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvreplay.cli.flags import JsonFlag, TracePaths, with_options
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.fit.compare.options import OTHER_TRAFFIC, TARGETS
from kvreplay.report.terminal.console import progress_bar, show_result


@with_options(*RUN_OPTIONS, hidden=(*OTHER_TRAFFIC, *TARGETS))
def command(
    traces: TracePaths,
    as_json: JsonFlag = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save report.html, the summary and a row a request."),
    ] = None,
    **options: Any,
) -> None:
    """Simulate a log of real traffic, and set the prediction beside what the log observed.

    The options describe the one deployment that served it; the layout is colocated unless given.

    Example: kvreplay compare traffic.jsonl --model qwen3-32b --gpu h100 --gpus 2 --tp 2
    """
    from kvreplay.fit.compare.compare import compare_log
    from kvreplay.fit.compare.log import ServedLog
    from kvreplay.report.terminal.compare import compare_report

    if out is not None:
        from kvreplay.files.saved import REQUESTS
        from kvreplay.report.files.save import check_folder, save_with

        check_folder(out, [REQUESTS])
    with progress_bar() as progress:
        result = compare_log(ServedLog(traces, options, progress), progress)
        if out is not None:
            save_with(result, out, progress)
    show_result(result, as_json, compare_report(result.summary))
