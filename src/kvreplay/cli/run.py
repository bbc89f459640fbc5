"""`kvreplay run`."""

from typing import Annotated, Any

from kvreplay.cli.flags import TracePaths, with_options
from kvreplay.cli.output import ResultOutput
from kvreplay.config.options import Topic
from kvreplay.errors import UsageError
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.files.saved import REQUESTS, TIMELINE
from kvreplay.report.terminal.console import progress_bar

_SCREEN_COLUMNS = 100


class RunOutput(ResultOutput, frozen=True, kw_only=True):
    details: Annotated[bool, Topic.OUTPUT("Also show where hits, latency and GPU time went.")] = (
        False
    )
    timeline: Annotated[
        str | None,
        Topic.OUTPUT("With --out: save this window, as in 60s:70s, for Perfetto.", "FROM:UNTIL"),
    ] = None


@with_options(*RUN_OPTIONS)
def command(traces: TracePaths, output: RunOutput, **options: Any) -> None:
    """Replay a trace through prefix caches, and project latency colocated and split (PD).

    Example: kvreplay run traces/w600.jsonl --cache lru:64GB
    """
    from kvreplay.evaluate.run import evaluate
    from kvreplay.experiment.resolve import resolve
    from kvreplay.library.run import Result, timeline_window
    from kvreplay.report.sections.report import BRIEF, IN_FULL
    from kvreplay.report.sections.run import run_report

    experiment = resolve(options)
    if output.timeline is not None and output.out is None:
        raise UsageError("--timeline needs --out DIR to save it in")
    window = timeline_window(output.timeline, experiment)
    output.check(REQUESTS, *([TIMELINE] if window else []))
    with progress_bar() as progress:
        found = evaluate(traces, experiment, progress, window or (0.0, 0.0))
    report = run_report(found.summary, IN_FULL if output.details else BRIEF)
    output.deliver(Result(found, window), report, None if output.details else _SCREEN_COLUMNS)
