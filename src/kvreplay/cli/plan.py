"""`kvreplay plan`."""

from typing import Any

from kvreplay.cli.flags import TracePaths, with_options
from kvreplay.cli.output import ResultOutput
from kvreplay.experiment.options import CHANGE_THE_FLEET
from kvreplay.report.terminal.console import note, progress_bar, show
from kvreplay.search.plan.options import SPACE_OPTIONS, PlanOptions


@with_options(PlanOptions, *SPACE_OPTIONS, hidden=CHANGE_THE_FLEET)
def command(traces: TracePaths, output: ResultOutput, **options: Any) -> None:
    """Find the cheapest deployment that meets an SLO, over GPUs, parallelism, layouts and routers.

    Example: kvreplay plan traces/w600.jsonl --slo-ttft 2s --attainment 0.95 --price h20=1.5
    """
    from kvreplay.experiment.pools import Catalogue
    from kvreplay.files.saved import COMMANDS, MANIFEST
    from kvreplay.launch.abilities import ENGINES
    from kvreplay.library.planning import Plan
    from kvreplay.report.sections.plan import plan_report, risk
    from kvreplay.report.sections.report import BRIEF
    from kvreplay.search.plan.fleet import plan_fleet, plan_parts

    stack = (PlanOptions.take(options).emit or "").lower()
    files = [COMMANDS if stack in ENGINES else MANIFEST] if stack else []
    output.check(*files)
    with progress_bar(or_lines=True) as progress:
        parts = plan_parts(traces, options, Catalogue(), progress)
        summary = plan_fleet(parts, options, progress, note if output.json else show)
    report = plan_report(summary, BRIEF)
    if not summary.models:  # a winner was announced as soon as it was known
        report = report._replace(answer=risk(summary) if summary.winner else summary.sentence)
    output.deliver(Plan(summary), report)
