"""`kvreplay frontier`."""

from typing import Any

from kvreplay.cli.flags import JsonFlag, SummaryFolder, TracePaths, with_options
from kvreplay.executors.options import ExecutorOptions
from kvreplay.experiment.options import CHANGE_THE_FLEET, RUN_OPTIONS
from kvreplay.report.terminal.console import progress_bar, show_result
from kvreplay.search.frontier.options import FrontierOptions
from kvreplay.search.plan.options import SpaceOptions


@with_options(FrontierOptions, SpaceOptions, ExecutorOptions, *RUN_OPTIONS, hidden=CHANGE_THE_FLEET)
def command(
    traces: TracePaths,
    as_json: JsonFlag = False,
    out: SummaryFolder = None,
    **options: Any,
) -> None:
    """Trade throughput for each GPU against speed for each user, over loads and deployments.

    Example: kvreplay frontier traces/w600.jsonl --gpus 4 --gpu h20 --gpu h100
    """
    from kvreplay.report.terminal.planning import frontier_report
    from kvreplay.search.frontier.frontier import frontier_with

    if out is not None:
        from kvreplay.report.files.save import check_folder, save

        check_folder(out)
    with progress_bar(or_lines=True) as progress:
        frontier = frontier_with(traces, options, progress)
    show_result(frontier, as_json, frontier_report(frontier.summary))
    if out is not None:
        save(frontier, out)
