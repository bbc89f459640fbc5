"""`kvreplay convert`."""

import sys
from typing import Annotated, Any

import typer

from kvreplay.cli.flags import TracePaths, with_options
from kvreplay.cli.output import Replacing
from kvreplay.config.options import option_names
from kvreplay.experiment.options import OF_TURNS, RESHAPE_THE_LOAD, ReplayOptions, ServingOptions
from kvreplay.report.terminal.console import progress_bar, warn
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.tools.options import ConvertOptions
from kvreplay.words.formatting import printable

_LOAD = ReplayOptions, ServingOptions
_OUT = "A .parquet, .jsonl, .jsonl.gz or .jsonl.zst file; - is JSONL on standard output."


@with_options(*_LOAD, without=option_names(*_LOAD).difference(RESHAPE_THE_LOAD, OF_TURNS))
def command(
    traces: TracePaths,
    out: Annotated[str, typer.Option("--out", "-o", metavar="FILE", help=_OUT)],
    cutting: ConvertOptions,
    reading: TraceOptions,
    replacing: Replacing,
    **load: Any,
) -> None:
    """Write any trace as Parquet, as JSONL or for a load generator, with no prompt text in it.

    Example: kvreplay convert traces/w600.jsonl --end 5min --sample 0.5 --out part.parquet
    """
    from kvreplay.library.convert import convert

    with progress_bar() as progress:
        trace, line = convert(traces, out, reading, cutting, load, progress, replacing.force)
    warn(trace.warnings)
    blocks = f"{trace.block_size}-token blocks" if trace.block_size else "no block ids"
    print(printable(f"wrote {len(trace):,} requests with {blocks} to {out}"), file=sys.stderr)
    if line:
        print(line)
