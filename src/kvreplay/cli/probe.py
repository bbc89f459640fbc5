"""`kvreplay probe`: this machine's own roofline."""

from typing import Annotated, Any

import typer

from kvreplay.cli.flags import with_options
from kvreplay.cli.output import TableOutput
from kvreplay.files.outputs import check_output
from kvreplay.probe.options import ProbeOptions


@with_options(ProbeOptions)
def command(
    output: TableOutput,
    save: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a GPU file that --gpu accepts.")
    ] = None,
    **options: Any,
) -> None:
    """Measure this machine's roofs, and how near operations come.

    Example: kvreplay probe --save my-machine.toml --plot probe.png
    """
    from kvreplay.probe.measure import probe
    from kvreplay.report.probe_tables import probe_frame
    from kvreplay.report.terminal.console import progress_bar, warn
    from kvreplay.report.terminal.probe import probe_report

    if save is not None and not output.force:
        check_output(save, b"")
    with progress_bar() as progress:
        result = probe(progress, **options)
    warn(result.warnings)
    hints = [] if save else ["--save FILE keeps these roofs as a GPU file for --gpu."]
    output.show(result.to_dict, lambda: probe_frame(result), [*probe_report(result), *hints])
    if save is not None:
        result.save_gpu(save, output.force)
    if output.plot:
        from kvreplay.report.charts.probe import probe_plot

        output.draw(probe_plot(result))
