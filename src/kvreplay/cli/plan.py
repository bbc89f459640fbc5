"""`kvreplay plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvreplay.analysis.plan.options import CHANGE_THE_FLEET, NOT_SEARCHED, PlanOptions
from kvreplay.cli.flags import JsonFlag, TracePaths, with_options
from kvreplay.cost.options import HardwareOptions
from kvreplay.executors.options import ExecutorOptions
from kvreplay.report.terminal.console import progress_bar, show, show_json, warn
from kvreplay.scenario.options import PoolOptions, ReplayOptions, ServingOptions
from kvreplay.trace.options import TraceOptions


@with_options(
    PlanOptions,
    ServingOptions,
    PoolOptions,
    ReplayOptions,
    HardwareOptions,
    ExecutorOptions,
    TraceOptions,
    hidden=(*NOT_SEARCHED, *CHANGE_THE_FLEET),
)
def command(
    traces: TracePaths,
    as_json: JsonFlag = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the summary and report.html.")
    ] = None,
    **options: Any,
) -> None:
    """Find the cheapest deployment that meets an SLO, over GPUs, TP, layouts, routers and tiers.

    Example: kvreplay plan traces/w600.jsonl --slo-ttft 2s --attainment 0.95 --price h20=1.5
    """
    from kvreplay.analysis.plan.plan import plan_with
    from kvreplay.analysis.plan.settings import PlanSettings
    from kvreplay.report.terminal.results import plan_report

    asked = PlanSettings.take(options)
    if out is not None:
        from kvreplay.report.files.save import check_folder, save

        check_folder(out)
    with progress_bar() as progress:
        plan = plan_with(traces, asked, progress)
    warn(plan.summary.warnings)
    if as_json:
        show_json(plan.to_dict())
    else:
        show(*plan_report(plan.summary))
        if plan.summary.winner is not None:
            print("\n" + plan.summary.winner.command)  # unwrapped, to be pasted
    if out is not None:  # last, so that a full disk does not lose a long search
        save(plan, out)
