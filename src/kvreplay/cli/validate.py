"""`kvreplay validate`: the simulator against measured latencies."""

from typing import Annotated, Any

import typer

from kvreplay.cli.flags import with_options
from kvreplay.cli.output import TableOutput
from kvreplay.errors import DataError, UsageError
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.fit.calibration.options import NOT_FOR_LOGS, BenchOptions
from kvreplay.words.notices import notice


@with_options(BenchOptions, *RUN_OPTIONS, without=NOT_FOR_LOGS)
def command(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="MEASUREMENTS...",
            help="Our CSV, vLLM's or SGLang's benchmark JSON, or logs of real traffic.",
        ),
    ],
    output: TableOutput,
    cost: Annotated[
        str, typer.Option(help="calibrated, roofline, simple, or a profile file.")
    ] = "calibrated",
    **options: Any,
) -> None:
    """Simulate measured benchmarks or logs, and report how far off the latencies are.

    Example: kvreplay validate measurements.csv --plot errors.png
    """
    import polars as pl

    from kvreplay.fit.calibration.inputs import read_inputs
    from kvreplay.fit.calibration.validate import validate
    from kvreplay.report.terminal.console import progress_bar, warn
    from kvreplay.report.terminal.validation import validation_report

    inputs = read_inputs(paths, options, cost)
    if inputs.probes:
        raise UsageError("a probe's output has no latencies to validate; `calibrate` reads it")
    with progress_bar() as progress:
        result = validate(inputs.rows, cost, progress, inputs.logs)
    result.warnings[:0] = inputs.warnings
    warn(result.warnings)
    if output.csv:
        warn(notice("rows_not_modelled", count=n, why=why) for why, n in result.reasons().items())
    if result.points or not output.csv:
        output.show(
            result.to_dict, lambda: pl.DataFrame(result.point_rows()), validation_report(result)
        )
    if not result.points:
        row, reason = result.skipped[0]
        raise DataError(f"no row could be modelled; {row.id}: {reason}")
    if output.plot:
        from kvreplay.report.charts.validation import validation_plot

        output.draw(validation_plot(result))
