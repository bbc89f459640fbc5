"""`kvreplay calibrate`: a cost profile from the user's own measurements."""

import os
from typing import Annotated, Any

import typer

from kvreplay.analysis.calibration.options import BenchOptions
from kvreplay.cli.flags import JsonFlag, with_options
from kvreplay.errors import UsageError

_MARK = rb'"format": "kvreplay-profile"'


@with_options(BenchOptions)
def command(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="MEASUREMENTS...",
            help="Our CSV, vLLM's or SGLang's benchmark JSON, or `kvreplay probe --json` output.",
        ),
    ],
    out: Annotated[
        str, typer.Option(metavar="FILE", help="Where to write the profile, as JSON.")
    ] = "profile.json",
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Fit the cost model to a few of your own measurements.

    Three points of one deployment, from light to heavy load, are enough.

    Example: kvreplay calibrate c1.json c16.json c64.json --gpu h100 --tp 2 --out mine.json
    """
    import msgspec

    from kvreplay.analysis.calibration.calibrate import calibrate
    from kvreplay.analysis.calibration.inputs import read_inputs
    from kvreplay.cost.calibration import shipped
    from kvreplay.outputs import check_output, write_output
    from kvreplay.report.terminal.console import progress_bar, show, show_json, warn
    from kvreplay.report.terminal.validation import calibration_report

    if os.path.realpath(out) in map(os.path.realpath, paths):
        raise UsageError(f"--out {out} is one of the measurements, and would be overwritten")
    check_output(out, _MARK)
    bench = BenchOptions.take(options)
    with progress_bar() as progress:
        result = calibrate(read_inputs(paths, bench), bench.gpu, progress)
    warn(result.warnings)
    write_output(out, msgspec.json.format(msgspec.json.encode(result.profile)) + b"\n", _MARK)
    if json:
        show_json(msgspec.to_builtins(result.profile))
    else:
        show(*calibration_report(result, shipped().engine, out))
