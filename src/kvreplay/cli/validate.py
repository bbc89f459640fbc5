"""`kvreplay validate`: the simulator against measured latencies."""

from typing import Annotated, Any

import typer

from kvreplay.cli.flags import CsvFlag, JsonFlag, PlotFlag, check_outputs, with_options
from kvreplay.errors import DataError, UsageError
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.fit.calibration.options import NOT_FOR_LOGS, BenchOptions


@with_options(BenchOptions, *RUN_OPTIONS, without=NOT_FOR_LOGS)
def command(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="MEASUREMENTS...",
            help="Our CSV, vLLM's or SGLang's benchmark JSON, or logs of real traffic.",
        ),
    ],
    cost: Annotated[
        str, typer.Option(help="calibrated, roofline, simple, or a profile file.")
    ] = "calibrated",
    json: JsonFlag = False,
    csv: CsvFlag = False,
    plot: PlotFlag = None,
    **options: Any,
) -> None:
    """Simulate measured benchmarks or logs, and report how far off the latencies are.

    Example: kvreplay validate measurements.csv --plot errors.png
    """
    from kvreplay.fit.calibration.inputs import read_inputs
    from kvreplay.fit.calibration.validate import validate
    from kvreplay.report.terminal.console import progress_bar, show, show_json, warn
    from kvreplay.report.terminal.validation import validation_report

    check_outputs(json, csv, plot)
    inputs = read_inputs(paths, options, cost)
    if inputs.probes:
        raise UsageError("a probe's output has no latencies to validate; `calibrate` reads it")
    with progress_bar() as progress:
        result = validate(inputs.rows, cost, progress, inputs.logs)
    result.warnings[:0] = inputs.warnings
    warn(result.warnings)
    if json:
        show_json(result.to_dict())
    elif csv and result.points:
        import polars as pl

        from kvreplay.report.files.csv import to_csv

        warn(f"{rows:,} rows not modelled: {reason}" for reason, rows in result.reasons().items())
        print(to_csv(pl.DataFrame(result.point_rows())), end="")
    elif not csv:
        show(*validation_report(result))
    if not result.points:
        row, reason = result.skipped[0]
        raise DataError(f"no row could be modelled; {row.id}: {reason}")
    if plot is not None:
        from kvreplay.report.charts.theme import save_chart
        from kvreplay.report.charts.validation import validation_plot

        save_chart(validation_plot(result), plot)
