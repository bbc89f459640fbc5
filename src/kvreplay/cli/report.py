"""`kvreplay report`."""

from pathlib import Path
from typing import Annotated

import typer

from kvreplay.cli.flags import with_options
from kvreplay.cli.output import Replacing
from kvreplay.words.formatting import printable


@with_options()
def command(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out of a command that saves results.")
    ],
    replacing: Replacing,
) -> None:
    """Draw report.html again from saved results, without the trace.

    Example: kvreplay report reports/w600
    """
    from kvreplay.report.html.page import write_report

    print(printable(str(write_report(folder, replacing.force))))
