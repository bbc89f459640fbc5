"""`kvreplay report`."""

from pathlib import Path
from typing import Annotated

import typer

from kvreplay.words.formatting import printable


def command(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out of a command that saves results.")
    ],
) -> None:
    """Draw report.html again from saved results, without the trace.

    Example: kvreplay report reports/w600
    """
    from kvreplay.report.html.page import write_report

    print(printable(str(write_report(folder))))
