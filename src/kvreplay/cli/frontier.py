"""`kvreplay frontier`."""

from typing import Any

from kvreplay.cli.flags import TracePaths, with_options
from kvreplay.cli.output import ResultOutput
from kvreplay.experiment.options import CHANGE_THE_FLEET
from kvreplay.report.terminal.console import progress_bar
from kvreplay.search.frontier.options import FrontierOptions
from kvreplay.search.plan.options import SPACE_OPTIONS


@with_options(FrontierOptions, *SPACE_OPTIONS, hidden=CHANGE_THE_FLEET)
def command(traces: TracePaths, output: ResultOutput, **options: Any) -> None:
    """Trade throughput for each GPU against speed for each user, over loads and deployments.

    Example: kvreplay frontier traces/w600.jsonl --gpus 4 --gpu h20 --gpu h100
    """
    from kvreplay.library.planning import Frontier
    from kvreplay.report.sections.frontier import frontier_report
    from kvreplay.report.sections.report import BRIEF
    from kvreplay.search.frontier.frontier import find_frontier

    output.check()
    with progress_bar(or_lines=True) as progress:
        summary = find_frontier(traces, options, progress)
    output.deliver(Frontier(summary), frontier_report(summary, BRIEF))
