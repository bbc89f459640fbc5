"""`kvreplay sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvreplay.cli.flags import JsonFlag, with_options
from kvreplay.errors import DataError
from kvreplay.executors.options import ExecutorOptions
from kvreplay.report.terminal.console import progress_bar, show_result


@with_options(ExecutorOptions)
def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A sweep file, in TOML.")],
    as_json: JsonFlag = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Save the table and report.html. A stopped sweep resumes from here."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Run a grid of traces and `run` options, and gather the figures in one table.

    Example: kvreplay sweep reports/example.toml --out reports/example
    """
    from kvreplay.report.terminal.results import sweep_report
    from kvreplay.search.sweep.sweep import sweep_with

    if out is not None:
        from kvreplay.files.saved import TABLE
        from kvreplay.report.files.save import check_folder, save

        check_folder(out, [TABLE])
    with progress_bar() as progress:
        sweep = sweep_with(file, out, ExecutorOptions.take(options), progress)
    if out is not None:
        save(sweep, out)
    show_result(sweep, as_json, sweep_report(sweep.summary, sweep.reused))
    if sweep.summary.failed == sweep.summary.points:
        raise DataError(f"{file}: every point failed")
