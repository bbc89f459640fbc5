"""`kvreplay compare`."""

from typing import Any

from kvreplay.cli.flags import TracePaths, with_options
from kvreplay.cli.output import ResultOutput
from kvreplay.experiment.options import RESHAPE_THE_LOAD, RUN_OPTIONS
from kvreplay.files.saved import REQUESTS
from kvreplay.fit.compare.options import TARGETS, SentOptions
from kvreplay.report.terminal.console import progress_bar


@with_options(SentOptions, *RUN_OPTIONS, hidden=(*RESHAPE_THE_LOAD, *TARGETS))
def command(traces: TracePaths, output: ResultOutput, **options: Any) -> None:
    """Simulate a log of real traffic, and set the prediction beside what the log observed.

    The options describe the one deployment that served it; the layout is colocated unless given.

    Example: kvreplay compare traffic.jsonl --model qwen3-32b --gpu h100 --gpus 2 --tp 2
    """
    from kvreplay.fit.compare.log import ServedLog
    from kvreplay.library.compare import LogComparison
    from kvreplay.report.sections.compare import compare_report
    from kvreplay.report.sections.report import BRIEF

    output.check(REQUESTS)
    with progress_bar() as progress:
        result = LogComparison(ServedLog(traces, options, progress), progress)
    output.deliver(result, compare_report(result.summary, BRIEF))
