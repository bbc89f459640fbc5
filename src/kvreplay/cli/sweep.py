"""`kvreplay sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from kvreplay.cli.flags import with_options
from kvreplay.cli.output import ResultOutput
from kvreplay.errors import DataError
from kvreplay.executors.options import ExecutorOptions
from kvreplay.files.saved import TABLE
from kvreplay.report.terminal.console import progress_bar


@with_options()
def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A sweep file, in TOML.")],
    output: ResultOutput,
    executor: ExecutorOptions,
) -> None:
    """Run a grid of traces and options, of `run` or `plan`, and gather the figures in one table.

    A stopped sweep resumes from its --out.

    Example: kvreplay sweep reports/example.toml --out reports/example
    """
    from kvreplay.library.run import Result
    from kvreplay.library.sweep import Sweep
    from kvreplay.report.sections.report import BRIEF
    from kvreplay.report.sections.sweep import sweep_report
    from kvreplay.search.sweep.sweep import run_sweep

    output.check(TABLE)
    with progress_bar() as progress:
        summary, reused = run_sweep(
            file, Path(output.out) if output.out else None, executor, Result, progress
        )
    output.deliver(Sweep(summary, reused), sweep_report(summary, BRIEF, reused))
    if summary.failed == summary.points:
        raise DataError(f"{file}: every point failed")
