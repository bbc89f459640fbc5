"""`kvreplay plan`."""

from typing import Any

from kvreplay.cli.flags import JsonFlag, SummaryFolder, TracePaths, with_options
from kvreplay.executors.options import ExecutorOptions
from kvreplay.experiment.options import CHANGE_THE_FLEET, RUN_OPTIONS
from kvreplay.report.terminal.console import note, progress_bar, show, show_result
from kvreplay.search.plan.options import PlanOptions, SpaceOptions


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
    from kvreplay.report.terminal.planning import plan_report
    from kvreplay.search.plan.plan import plan_with
    from kvreplay.search.plan.settings import plan_settings

    asked, own = plan_settings(options)
    if out is not None:
        from kvreplay.report.files.save import check_folder, save

        check_folder(out)
    with progress_bar(or_lines=True) as progress:
        plan = plan_with(traces, asked, own, progress, note if as_json else show)
    show_result(plan, as_json, plan_report(plan.summary))
    if out is not None:  # last, so that a full disk does not lose a long search
        save(plan, out)
