"""`kvreplay diff`."""

from typing import Annotated

import typer

from kvreplay.cli.flags import with_options
from kvreplay.cli.output import ResultOutput


@with_options()
def command(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The --out of a run or of a plan.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="That of another of the same kind.")],
    output: ResultOutput,
) -> None:
    """Say what changed between two saved runs or plans: the traffic, the settings and the answer.

    Example: kvreplay diff reports/last-week reports/this-week --out reports/change
    """
    from kvreplay.library.diff import diff
    from kvreplay.report.sections.diff import diff_report
    from kvreplay.report.sections.report import BRIEF

    found = diff(old, new)
    output.check()
    output.deliver(found, diff_report(found.summary, BRIEF))
