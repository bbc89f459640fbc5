"""The `kvreplay` program: the table of commands, and errors as exit statuses."""

import gc
import io
import os
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

from kvreplay.cli.help import Commands, GroupedHelp
from kvreplay.errors import KvreplayError, UsageError
from kvreplay.version import VERSION, is_compiled

# Each is a module here whose `command` is a function or a group of subcommands.
COMMANDS = (
    "run",
    "curve",
    "plan",
    "frontier",
    "sweep",
    "report",
    "diff",
    "inspect",
    "convert",
    "synth",
    "record",
    "serve",
    "roofline",
    "probe",
    "models",
    "gpus",
    "compare",
    "validate",
    "calibrate",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kvreplay {VERSION} ({'compiled' if is_compiled() else 'interpreted'})")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show version and build."
        ),
    ] = False,
) -> None:
    """Replay LLM serving traces through prefix caches, a roofline and a cluster simulator.

    Example: kvreplay run traces/w600.jsonl --cache lru:64GB
    """


def build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=Commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    # Declaring a command's flags takes time, so only the one asked for is loaded.
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        command = import_module(f"kvreplay.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            summary = command.__doc__.partition("\n")[0]  # or it would be cut to one line
            app.command(name, cls=GroupedHelp, short_help=summary)(command)
    return app


def program() -> None:
    """The entry point: settings that suit a process of our own, then `main`."""
    # Most collections would only walk the modules being imported, and find nothing.
    gc.set_threshold(50_000)
    if "probe" not in sys.argv[1:2]:  # idle BLAS threads spin, and only the probe has work for them
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Unwinding removes unfinished outputs and stops the workers, as after Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        main()
    finally:
        gc.freeze()  # or the interpreter would search all that it holds for cycles as it ends


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if sys.stdout is None:
        sys.exit("error: standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            build_app(arguments)(arguments, prog_name="kvreplay")
        finally:
            sys.stdout.flush()
    except OSError as error:  # files are reported by name where they are opened
        # Or Python would try to flush again, and fail again, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: {error}")
    except MemoryError:
        sys.exit(
            "error: out of memory. Use less load (--growth, --sessions), fewer layouts or "
            "workers, or a part of the trace (`kvreplay convert --end` or `--sample`)"
        )
    except KvreplayError as error:
        from kvreplay.words.formatting import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
