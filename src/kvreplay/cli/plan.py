"""`kvreplay plan`."""

from typing import Any

from kvreplay.analysis.plan.options import PlanOptions, SpaceOptions
from kvreplay.cli.flags import JsonFlag, SummaryFolder, TracePaths, with_options
from kvreplay.executors.options import ExecutorOptions
from kvreplay.report.terminal.console import note, progress_bar, show, show_result
from kvreplay.scenario.options import CHANGE_THE_FLEET, RUN_OPTIONS


@with_options(SpaceOptions, PlanOptions, ExecutorOptions, *RUN_OPTIONS, hidden=CHANGE_THE_FLEET)
def command(
    traces: TracePaths,
    as_json: JsonFlag = False,
    out: SummaryFolder = None,
    **options: Any,
) -> None:
    """Find the cheapest deployment that meets an SLO, over GPUs, parallelism, layouts and routers.

    Example: kvreplay plan traces/w600.jsonl --slo-ttft 2s --attainment 0.95 --price h20=1.5
    """
    from kvreplay.analysis.plan.plan import plan_with
    from kvreplay.analysis.plan.settings import plan_settings
    from kvreplay.report.terminal.planning import plan_report

    asked, own = plan_settings(options)
    if out is not None:
        from kvreplay.report.files.save import check_folder, save

        check_folder(out)
    with progress_bar(or_lines=True) as progress:
        plan = plan_with(traces, asked, own, progress, note if as_json else show)
    show_result(plan, as_json, plan_report(plan.summary))
    if out is not None:  # last, so that a full disk does not lose a long search
        save(plan, out)
