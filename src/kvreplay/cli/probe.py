"""`kvreplay probe`: this machine's own roofline."""

from typing import Annotated, Any

import typer

from kvreplay.cli.flags import CsvFlag, JsonFlag, PlotFlag, check_outputs, with_options
from kvreplay.probe.options import ProbeOptions


@with_options(ProbeOptions)
def command(
    save: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a GPU file that --gpu accepts.")
    ] = None,
    json: JsonFlag = False,
    csv: CsvFlag = False,
    plot: PlotFlag = None,
    **options: Any,
) -> None:
    """Measure this machine's roofs, and how near operations come.

    Example: kvreplay probe --save my-machine.toml --plot probe.png
    """
    from kvreplay.probe.measure import probe
    from kvreplay.report.files.csv import to_csv
    from kvreplay.report.probe_tables import probe_frame
    from kvreplay.report.terminal.console import progress_bar, show, show_json, warn
    from kvreplay.report.terminal.probe import probe_report

    check_outputs(json, csv, plot)
    with progress_bar() as progress:
        result = probe(progress, **options)
    warn(result.warnings)
    try:
        if save is not None:
            result.save_gpu(save)
        if plot is not None:
            from kvreplay.report.charts.probe import probe_plot
            from kvreplay.report.charts.theme import save_chart

            save_chart(probe_plot(result), plot)
    finally:
        # A path that cannot be written should not cost the measurements.
        if json:
            show_json(result.to_dict())
        elif csv:
            print(to_csv(probe_frame(result)), end="")
        else:
            hints = [] if save else ["--save FILE keeps these roofs as a GPU file for --gpu."]
            show(*probe_report(result), *hints)
