"""`kvreplay gpus`."""

from typing import Annotated

import typer

from kvreplay.cli.flags import JsonFlag


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[GPU]...", help="Names or GPU files to describe.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the catalogue's GPUs, or describe the given ones.

    With --json, each entry's "gpu" is a GPU file that --gpu accepts.

    Example: kvreplay gpus h20 h100
    """
    from kvreplay.cost.catalogue.lookup import gpu_names, load_gpu
    from kvreplay.report.terminal.catalogue import gpu_summary, gpus_table
    from kvreplay.report.terminal.console import show, show_json

    gpus = [load_gpu(name) for name in names or gpu_names()]
    if as_json:
        show_json([gpu_summary(gpu) for gpu in gpus])
    else:
        show(gpus_table(gpus), "TFLOP/s are dense; the link and PCIe rates are for one direction.")
