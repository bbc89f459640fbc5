"""Turns groups of options into a command's flags."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec
import typer

from kvreplay.config.options import ALIASES, Options, flag
from kvreplay.errors import UsageError

Command = TypeVar("Command", bound=Callable[..., None])

TracePaths = Annotated[
    list[str],
    typer.Argument(metavar="TRACE...", help="Files, directories or globs; - reads standard input."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of the report.")]
CsvFlag = Annotated[bool, typer.Option("--csv", help="Print CSV instead of the report.")]
SummaryFolder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Save the summary and report.html.")
]
PlotFlag = Annotated[
    str | None, typer.Option("--plot", metavar="FILE", help="Also draw a .png or .svg file.")
]


def with_options(
    *groups: type[Options], without: Collection[str] = (), hidden: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command a flag for each field. Its `**options` gets them, `None` where not given.

    Where two groups have a field of the same name, the first describes it. `--help` leaves out the
    `hidden` flags, which the command takes only to say why it refuses them.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        fields: dict[str, msgspec.structs.FieldInfo] = {}
        for group in groups:
            for field in msgspec.structs.fields(group):
                fields.setdefault(field.name, field)
        added = [
            _parameter(field, name in hidden)
            for name, field in fields.items()
            if name not in without
        ]
        command.__dict__["__signature__"] = signature.replace(parameters=[*own, *added])
        command.__annotations__ = {p.name: p.annotation for p in [*own, *added]}
        return command

    return decorate


def _parameter(field: msgspec.structs.FieldInfo, is_hidden: bool) -> inspect.Parameter:
    declared, *_, meta = get_args(field.type)
    repeats = isinstance(field.default, tuple)
    default = ", ".join(map(str, field.default)) if repeats else field.default
    shown = "" if default is None or default is False or default == "" else f" [default: {default}]"
    metavar = (meta.extra or {}).get("metavar")
    names = [field.name, *(alias for alias, name in ALIASES.items() if name == field.name)]
    kind: Any = list[str] if repeats else _scalar(declared)
    if kind in (int, float):  # `Options.take` reads it, as it does a number from any other source
        kind, metavar = str, metavar or ("INTEGER" if kind is int else "NUMBER")
    flags = list(dict.fromkeys(map(flag, names)))
    if kind is bool and default is None:  # it follows another option, so it can also be turned off
        flags = [f"{flag(field.name)}/{flag('no_' + field.name)}"]
    option = typer.Option(*flags, help=meta.description + shown, metavar=metavar, hidden=is_hidden)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def _scalar(declared: Any) -> type:
    """The type that the shell's text is first read as. `Options.take` does the real check."""
    if get_origin(declared) is Annotated:
        return _scalar(get_args(declared)[0])
    if get_origin(declared) in (Union, UnionType):
        kinds = {_scalar(member) for member in get_args(declared) if member is not NoneType}
        return kinds.pop() if len(kinds) == 1 else str
    return declared if declared in (bool, int, float) else str


def check_outputs(json: bool, csv: bool, plot: str | None) -> None:
    if json and csv:
        raise UsageError("--json and --csv both print to standard output; choose one")
    if plot is not None:
        from kvreplay.report.charts.theme import image_format

        image_format(plot)
