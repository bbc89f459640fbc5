"""`kvreplay curve`."""

from typing import Any

from kvreplay.cli.flags import TracePaths, with_options
from kvreplay.cli.output import ResultOutput
from kvreplay.files.saved import CURVE
from kvreplay.report.terminal.console import progress_bar
from kvreplay.search.curve.options import CURVE_OPTIONS


@with_options(*CURVE_OPTIONS)
def command(traces: TracePaths, output: ResultOutput, **options: Any) -> None:
    """Give the exact LRU hit rate at every capacity, and the least that reaches a target.

    Example: kvreplay curve traces/w600.jsonl --target 0.9 --cache optimal:64GB
    """
    from kvreplay.library.curve import Curve
    from kvreplay.report.sections.curve import curve_report
    from kvreplay.report.sections.report import BRIEF
    from kvreplay.search.curve.curve import find_curve

    output.check(CURVE)
    with progress_bar() as progress:
        curve = Curve(find_curve(traces, options, progress))
    output.deliver(curve, curve_report(curve.summary, BRIEF))
