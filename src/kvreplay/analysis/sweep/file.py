"""The sweep file: traces, the options that every point has, and the axes of the grid."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, get_args

import msgspec
from msgspec import Meta

from kvreplay.checking import tidied
from kvreplay.errors import DataError
from kvreplay.files import convert_fields, read_fields
from kvreplay.options import ALIASES
from kvreplay.scenario.options import RUN_OPTIONS

SWEEP_FILE_VERSION = 1

_FIELDS = {field.name: field for group in RUN_OPTIONS for field in msgspec.structs.fields(group)}
_FIELDS |= {alias: _FIELDS[name] for alias, name in ALIASES.items()}
_FILLED = Meta(min_length=1)


def _options_struct(name: str, is_grid: bool) -> Any:
    """Made from the options of `run`, so that the schema lists each with its type and range."""
    fields = []
    for option, field in _FIELDS.items():
        value: Any = field.type
        if isinstance(field.default, tuple):  # a flag that repeats
            value = Annotated[str | list[str], get_args(field.type)[-1]]
        kind: Any = Annotated[list[value], _FILLED] if is_grid else value
        fields.append((option, kind, msgspec.UNSET))
    return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)


if TYPE_CHECKING:
    FixedOptions: TypeAlias = msgspec.Struct
    Grid: TypeAlias = msgspec.Struct
else:
    FixedOptions = _options_struct("FixedOptions", is_grid=False)
    Grid = _options_struct("Grid", is_grid=True)


class SweepFile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Every trace is run at every point of the grid. Paths start at the sweep file's folder."""

    version: Annotated[int, Meta(ge=1, le=SWEEP_FILE_VERSION)] = SWEEP_FILE_VERSION
    traces: Annotated[
        list[str | Annotated[list[str], _FILLED]],
        Meta(min_length=1, description="Each is a path or glob, or a list that is read as one."),
    ]
    options: FixedOptions = msgspec.field(default_factory=FixedOptions)
    grid: Grid = msgspec.field(default_factory=Grid)


def read_sweep_file(path: Path) -> tuple[list[list[str]], dict[str, Any], dict[str, list[Any]]]:
    """The paths of each trace, the fixed options, and the axes in the file's order."""
    fields = read_fields(path, "sweep")
    file = convert_fields(fields, SweepFile, SWEEP_FILE_VERSION, path, "sweep")
    options, grid = (tidied(fields, SweepFile).get(table, {}) for table in ("options", "grid"))
    if both := [name for name in grid if name in options]:
        raise DataError(f"{path}: {both[0]} is in both [options] and [grid]; keep one")
    for name, values in ({"traces": file.traces} | grid).items():
        if twice := [value for place, value in enumerate(values) if value in values[:place]]:
            raise DataError(f"{path}: {name} lists {twice[0]!r} twice")
    return [[paths] if isinstance(paths, str) else paths for paths in file.traces], options, grid
