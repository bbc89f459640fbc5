"""A sweep file, or the same as a dict: traces, the options of every point, and the axes."""

from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

import msgspec
from msgspec import Meta

from kvreplay.config.checking import tidied
from kvreplay.config.options import ALIASES, Options, as_builtins, declared, field_of, option_names
from kvreplay.errors import DataError
from kvreplay.executors.options import ExecutorOptions
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.files.fields import convert_fields, read_fields
from kvreplay.plugins.loading import name_of
from kvreplay.search.plan.options import PLAN_OPTIONS

SWEEP_FILE_VERSION = 1
TRACES = "traces"
Command: TypeAlias = Literal["run", "plan"]

_FILLED = Meta(min_length=1)


def _options_struct(name: str, groups: Sequence[type[Options]], is_grid: bool) -> Any:
    """A struct of a command's options, so that the schema lists each with its type and range."""
    known = {n: f for n, f in field_of(groups).items() if n not in option_names(ExecutorOptions)}
    known |= {alias: known[own] for alias, own in ALIASES.items() if own in known}
    fields = []
    for option, field in known.items():
        value: Any = field.type
        if isinstance(field.default, tuple):  # a flag that repeats
            one = get_args(declared(field)["type"])[0]
            value = Annotated[one | list[one], get_args(field.type)[-1]]  # type: ignore[valid-type]
        kind: Any = Annotated[list[value], _FILLED] if is_grid else value
        fields.append((option, kind, msgspec.UNSET))
    return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)


if TYPE_CHECKING:
    FixedOptions: TypeAlias = msgspec.Struct
    Grid: TypeAlias = msgspec.Struct
    FixedPlanOptions: TypeAlias = msgspec.Struct
    PlanGrid: TypeAlias = msgspec.Struct
else:
    FixedOptions = _options_struct("FixedOptions", RUN_OPTIONS, is_grid=False)
    Grid = _options_struct("Grid", RUN_OPTIONS, is_grid=True)
    FixedPlanOptions = _options_struct("FixedPlanOptions", PLAN_OPTIONS, is_grid=False)
    PlanGrid = _options_struct("PlanGrid", PLAN_OPTIONS, is_grid=True)


class SweepFile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Every trace is run at every point of the grid. Paths start at the sweep file's folder."""

    version: Annotated[int, Meta(ge=1, le=SWEEP_FILE_VERSION)] = SWEEP_FILE_VERSION
    command: Command = "run"
    traces: Annotated[
        list[str | Annotated[list[str], _FILLED]],
        Meta(min_length=1, description="Each is a path or glob, or a list that is read as one."),
    ]
    options: FixedOptions = msgspec.field(default_factory=FixedOptions)
    grid: Grid = msgspec.field(default_factory=Grid)
    seeds: Annotated[
        int, Meta(ge=1, le=1000, description="Repeat each point, with its arrivals drawn anew.")
    ] = 1
    baseline: Annotated[
        dict[str, Any],
        Meta(description="Values of some axes. Each point is compared with the one that has them."),
    ] = msgspec.field(default_factory=dict)
    metrics: Annotated[
        dict[str, str],
        Meta(description="Columns of your own: each a module.function of a result and a layout."),
    ] = msgspec.field(default_factory=dict)


class PlanSweepFile(SweepFile, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """With `command = "plan"`, each point is a plan, and the options are those of `plan`."""

    options: FixedPlanOptions = msgspec.field(default_factory=FixedPlanOptions)
    grid: PlanGrid = msgspec.field(default_factory=PlanGrid)


class Study(NamedTuple):
    """A sweep as it was given. An object stands in it as its label."""

    name: str  # for errors
    folder: Path  # at which its paths start
    traces: list[list[str]]
    fixed: dict[str, Any]
    axes: dict[str, list[Any]]  # in the given order
    seeds: int
    baseline: dict[str, Any]
    metrics: dict[str, Any]  # functions, or their dotted names
    command: Command
    objects: dict[tuple[str, str], Any] = {}  # noqa: RUF012 - by option, or TRACES, and label


def read_sweep_file(path: Path) -> Study:
    return _study(read_fields(path, "sweep"), str(path), path.parent)


def study_of(given: Mapping[str, Any]) -> Study:
    """Read a sweep from a dict. Traces and axes may be dicts, whose keys are labels."""
    objects: dict[tuple[str, str], Any] = {}

    def plain(option: str, value: Any, label: object = None) -> Any:
        if option == "shared" and not isinstance(value, str | None):
            parts: tuple[Any, ...] = (type(value),)
        else:
            value = as_builtins(value)
            parts = value if isinstance(value, tuple) else (value,)
        if label is None and all(isinstance(part, str | int | float | None) for part in parts):
            return list(value) if isinstance(value, tuple) else value
        if label is None:
            label = "trace" if option == TRACES else _label(parts)
            free = (f"{label} {number}" for number in count(2))
            label = next(name for name in chain([label], free) if (option, name) not in objects)
        elif (option, str(label)) in objects:
            raise DataError(f"the sweep: {option} has the label {str(label)!r} twice")
        objects[option, str(label)] = value
        return str(label)

    def listed(option: str, values: Any) -> Any:
        if isinstance(values, Mapping):
            return [plain(option, value, label) for label, value in values.items()]
        is_many = isinstance(values := as_builtins(values), tuple)
        if option == TRACES and not (is_many and not (values and isinstance(values[0], Mapping))):
            return [plain(option, values)]
        return [plain(option, value) for value in values] if is_many else values

    fields = {name: value for name, value in given.items() if value is not None}
    if TRACES in fields:
        fields[TRACES] = listed(TRACES, fields[TRACES])
    for table, convert in (("options", plain), ("grid", listed)):
        if isinstance(options := fields.get(table), Mapping):
            named = {str(name).strip().lower(): value for name, value in options.items()}
            fields[table] = {name: convert(name, value) for name, value in named.items()}
    metrics = fields.pop("metrics") if isinstance(fields.get("metrics"), Mapping) else {}
    if isinstance(chosen := fields.get("baseline"), Mapping):
        labels = {(option, id(value)): label for (option, label), value in objects.items()}
        fields["baseline"] = {n: labels.get((n, id(v))) or _listed(v) for n, v in chosen.items()}
    # A label is no valid value, so an axis that has any is checked only as it is resolved.
    labelled = {name: fields["grid"][name] for name, _ in objects if name in fields.get("grid", ())}
    order = list(fields.get("grid") or ())
    if labelled:
        fields["grid"] = {name: v for name, v in fields["grid"].items() if name not in labelled}
    study = _study(fields, "the sweep", Path())
    if metrics and study.command == "plan":
        raise DataError("the sweep: a sweep of plans takes no metrics")
    axes = study.axes | labelled
    if both := labelled.keys() & study.fixed:
        raise DataError(f"the sweep: {min(both)} is in both options and grid; keep one")
    return study._replace(
        axes={name: axes[name] for name in order}, objects=objects, metrics=dict(metrics)
    )


def _listed(value: Any) -> Any:
    return list(plain) if isinstance(plain := as_builtins(value), tuple) else plain


def _label(parts: tuple[Any, ...]) -> str:
    return ":".join(p if isinstance(p, str) else name_of(p).rpartition(".")[2] for p in parts)


def _study(fields: Any, name: str, folder: Path) -> Study:
    named = {str(key).strip().lower(): value for key, value in fields.items()}
    kind = PlanSweepFile if str(named.get("command")).strip().lower() == "plan" else SweepFile
    file = convert_fields(fields, kind, SWEEP_FILE_VERSION, Path(name), "sweep")
    if file.command == "plan" and (file.seeds > 1 or named.get("metrics")):
        raise DataError(
            f"{name}: a sweep of plans takes no metrics, and has `seeds` under [options]"
        )
    options, grid = (tidied(fields, kind).get(table, {}) for table in ("options", "grid"))
    if both := [option for option in grid if option in options]:
        raise DataError(f"{name}: {both[0]} is in both [options] and [grid]; keep one")
    if file.seeds > 1 and "seed" in grid:
        raise DataError(f"{name}: `seeds` varies the seed, so leave `seed` out of [grid]")
    for option, values in ({TRACES: file.traces} | grid).items():
        if twice := [value for place, value in enumerate(values) if value in values[:place]]:
            raise DataError(f"{name}: {option} lists {twice[0]!r} twice")
    traces = [[paths] if isinstance(paths, str) else paths for paths in file.traces]
    return Study(
        name, folder, traces, options, grid, file.seeds, file.baseline, file.metrics, file.command
    )
