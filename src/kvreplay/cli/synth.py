"""`kvreplay synth`."""

from typing import Annotated

import typer

from kvreplay.cli.flags import with_options
from kvreplay.cli.output import Replacing
from kvreplay.errors import UsageError
from kvreplay.trace.tools.options import SynthOptions


@with_options()
def command(
    options: SynthOptions,
    replacing: Replacing,
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="FILE", help="JSONL file; - is standard output.")
    ] = "-",
) -> None:
    """Generate a seeded synthetic trace of agents, chats or shared prefixes.

    Example: kvreplay synth --workload chat --conversations 2000 --out chat.jsonl
    """
    from kvreplay.trace.tools.synth import synthetic_lines
    from kvreplay.trace.tools.write import write_lines

    if out.lower().endswith((".parquet", ".pq", ".csv")):
        raise UsageError(
            "--out: synth writes JSONL; for Parquet, pipe it to `kvreplay convert - --out FILE`"
        )
    write_lines(synthetic_lines(options), out, replacing.force)
