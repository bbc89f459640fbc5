"""`kvreplay calibrate`: a cost profile from the user's own measurements."""

import os
from typing import Annotated, Any

import typer

from kvreplay.cli.flags import JsonFlag, with_options
from kvreplay.cli.output import Replacing
from kvreplay.errors import UsageError
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.fit.calibration.options import NOT_FOR_LOGS, BenchOptions
from kvreplay.fit.compare.options import SentOptions

_MARK = rb'"format": "kvreplay-profile"'


@with_options(BenchOptions, SentOptions, *RUN_OPTIONS, without=NOT_FOR_LOGS)
def command(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="MEASUREMENTS...",
            help="Logs of real traffic, our CSV, vLLM's or SGLang's benchmark JSON, or the output "
            "of `kvreplay probe --json`.",
        ),
    ],
    replacing: Replacing,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="Where to write the profile, as JSON.")
    ] = "profile.json",
    json: JsonFlag = False,
    **options: Any,
) -> None:
    """Fit the cost model to a log of your traffic, or to a few measurements.

    Three points of one deployment, from light to heavy load, are enough. A log takes the options of
    `compare`.

    Example: kvreplay calibrate c1.json c16.json c64.json --gpu h100 --tp 2 --out mine.json
    """
    import msgspec

    from kvreplay.files.outputs import check_output, write_output
    from kvreplay.fit.calibration.calibrate import calibrate
    from kvreplay.fit.calibration.inputs import read_inputs
    from kvreplay.report.terminal.console import progress_bar, show, show_json, warn
    from kvreplay.report.terminal.validation import calibration_report

    if os.path.realpath(out) in map(os.path.realpath, paths):
        raise UsageError(f"--out {out} is one of the measurements, and would be overwritten")
    if not replacing.force:
        check_output(out, _MARK)
    with progress_bar() as progress:
        result = calibrate(read_inputs(paths, options, None, progress), options["gpu"], progress)
    warn(result.warnings)
    content = msgspec.json.format(msgspec.json.encode(result.profile)) + b"\n"
    write_output(out, content, _MARK, replacing.force)
    if json:
        show_json(msgspec.to_builtins(result.profile))
    else:
        show(*calibration_report(result, out))
