"""`kvreplay run`."""

from typing import TYPE_CHECKING, Annotated, Any

from kvreplay.cli.flags import TracePaths, with_options
from kvreplay.cli.output import ResultOutput
from kvreplay.config.options import Topic
from kvreplay.errors import UsageError
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.files.saved import REQUESTS, TIMELINE
from kvreplay.report.terminal.console import progress_bar

if TYPE_CHECKING:
    from kvreplay.library.run import Result

_SCREEN_COLUMNS = 100


class RunOutput(ResultOutput, frozen=True, kw_only=True):
    details: Annotated[bool, Topic.OUTPUT("Also show where hits, latency and GPU time went.")] = (
        False
    )
    timeline: Annotated[
        str | None,
        Topic.OUTPUT("With --out: save this window, as in 60s:70s, for Perfetto.", "FROM:UNTIL"),
    ] = None

    def check_run(self) -> None:
        if self.timeline is not None and self.out is None:
            raise UsageError("--timeline needs --out DIR to save it in")
        self.check(REQUESTS, *([] if self.timeline is None else [TIMELINE]))

    def deliver_run(self, result: "Result") -> None:
        from kvreplay.report.sections.report import BRIEF, IN_FULL
        from kvreplay.report.sections.run import run_report

        report = run_report(result.summary, IN_FULL if self.details else BRIEF)
        self.deliver(result, report, None if self.details else _SCREEN_COLUMNS)


@with_options(*RUN_OPTIONS)
def command(traces: TracePaths, output: RunOutput, **options: Any) -> None:
    """Replay a trace through prefix caches, and project latency colocated and split (PD).

    Example: kvreplay run traces/w600.jsonl --cache lru:64GB
    """
    from kvreplay.library.run import run_with

    output.check_run()
    with progress_bar() as progress:
        result = run_with(traces, options, output.timeline, progress, output.out is None)
    output.deliver_run(result)
