"""Turns groups of options into a command's flags."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, TypeAlias, Union, get_args, get_origin

import msgspec
import typer

from kvreplay.config.options import ALIASES, Options, declared, field_of, option_names
from kvreplay.words.formatting import flag

Callback: TypeAlias = Callable[..., None]

TracePaths = Annotated[
    list[str],
    typer.Argument(metavar="TRACE...", help="Files, directories or globs; - reads standard input."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of the report.")]


def with_options(
    *groups: type[Options], without: Collection[str] = (), hidden: Collection[str] = ()
) -> Callable[[Callback], Callback]:
    """Give a command a flag for each option. Its `**options` gets them, `None` where not given.

    A parameter whose type is a group gets that group's options, checked. `--help` leaves out the
    `hidden` flags, which the command takes only to say why it refuses them.
    """

    def decorate(command: Callback) -> Callback:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        taken = {p.name: p.annotation for p in own if isinstance(p.annotation, type(Options))}
        fields = field_of([*taken.values(), *groups])
        added = [_parameter(f, name in hidden) for name, f in fields.items() if name not in without]
        parameters = [*(p for p in own if p.name not in taken), *added]

        @wraps(command)
        def with_groups(**given: Any) -> None:
            checked = {name: group.take(given) for name, group in taken.items()}
            apart = option_names(*taken.values())
            command(**checked, **{k: v for k, v in given.items() if k not in apart})

        with_groups.__dict__["__signature__"] = signature.replace(parameters=parameters)
        with_groups.__annotations__ = {p.name: p.annotation for p in parameters}
        return with_groups

    return decorate


def _parameter(field: msgspec.structs.FieldInfo, is_hidden: bool) -> inspect.Parameter:
    about, repeats = declared(field), isinstance(field.default, tuple)
    default = ", ".join(map(str, field.default)) if repeats else field.default
    shown = "" if default is None or default is False or default == "" else f" [default: {default}]"
    names = [field.name, *(alias for alias, name in ALIASES.items() if name == field.name)]
    kind: Any = list[str] if repeats else _scalar(about["type"])
    metavar = about["metavar"]
    if kind in (int, float):  # `Options.take` reads it, as it does a number from any other source
        kind, metavar = str, metavar or ("INTEGER" if kind is int else "NUMBER")
    flags = list(dict.fromkeys(map(flag, names)))
    if kind is bool and default is None:  # it follows another option, so it can also be turned off
        flags = [f"{flag(field.name)}/{flag('no_' + field.name)}"]
    option = typer.Option(
        *flags,
        help=about["description"] + shown,
        metavar=metavar or (None if kind is bool else "TEXT"),
        hidden=is_hidden,
        rich_help_panel=about["topic"].value,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _scalar(kind: Any) -> type:
    """The type that the shell's text is first read as. `Options.take` does the real check."""
    if get_origin(kind) is Annotated:
        return _scalar(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        members = {_scalar(member) for member in get_args(kind) if member is not NoneType}
        return members.pop() if len(members) == 1 else str
    return kind if kind in (bool, int, float) else str
