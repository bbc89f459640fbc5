"""Options are declared once, as frozen structs. Flags, keywords and sweep files follow from them.

A field is `name: Annotated[type, Topic.LOAD(description)] = default`. A tuple field is a flag that
repeats. Modules that declare options import nothing heavy: `--help` loads them all.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from itertools import chain, product
from typing import Annotated, Any, Self, cast, get_args

import msgspec

from kvreplay.config.checking import converted
from kvreplay.errors import UsageError, unknown_name
from kvreplay.words.formatting import flag

# vLLM's name for an option that means just the same here, and a name that Python reserves.
ALIASES = {"tensor_parallel_size": "tp", "class": "class_"}
PD_ROLES = ("prefill", "decode")


class Topic(Enum):
    """The headings of `--help`, in their order."""

    COMMON = "Common options"
    SERVER = "The server"
    OUTPUT = "Output"
    LAUNCH = "Launching, and sending a load"
    LOAD = "Load"
    TARGET = "The target, and prices"
    CLASSES = "Classes of request"
    FLEET = "Routers, failures and scaling"
    CACHES = "Caches"
    MODEL = "Model and parallelism"
    ENGINE = "Engine"
    PD = "Prefill and decode split"
    PREFILL = "The prefill pool"
    DECODE = "The decode pool"
    READING = "Reading the trace"
    FILES = "Several files, and copies"
    WORKERS = "Where the work runs"

    def __call__(
        self,
        description: str,
        metavar: str | None = None,
        *,
        per_pool: bool = False,
        keyword: str | None = None,
        **limits: Any,
    ) -> msgspec.Meta:
        """Declares an option of this topic. `metavar` is what `--help` calls its value.

        With `per_pool`, each PD pool has an option of its own too. `keyword` is its type in the
        library, where that takes more than text and numbers.
        """
        extra = {"topic": self, "metavar": metavar, "per_pool": per_pool, "keyword": keyword}
        return msgspec.Meta(description=description, extra=extra, **limits)


def declared(field: msgspec.structs.FieldInfo) -> dict[str, Any]:
    """An option's `type` and `description`, and what else its `Topic` was told."""
    kind, *_, meta = get_args(field.type)
    return {"type": kind, "description": meta.description, **meta.extra}


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of options. Checks across fields go in `__post_init__` and raise `UsageError`."""

    @classmethod
    def take(cls, given: Mapping[str, Any]) -> Self:
        """Validate this group's share of `given`. `None` means the default."""
        values = {
            field.name: _convert(field, given[field.name])
            for field in msgspec.structs.fields(cls)
            if given.get(field.name) is not None
        }
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)


def per_pool(name: str, group: type[Options], module: str) -> type[Options]:
    """A group with `--prefill-X` and `--decode-X` for each option X that is `per_pool`."""
    fields = []
    for role, field in product(PD_ROLES, msgspec.structs.fields(group)):
        if (about := declared(field))["per_pool"]:
            repeats = isinstance(field.default, tuple)
            description = f"{flag(field.name)} of {role} replicas.{' Repeatable.' * repeats}"
            meta = Topic[role.upper()](description, about["metavar"], keyword=about["keyword"])
            kind = about["type"] if repeats else about["type"] | None
            fields.append((f"{role}_{field.name}", Annotated[kind, meta], () if repeats else None))
    made = msgspec.defstruct(name, fields, bases=(Options,), module=module, kw_only=True)
    return cast(type[Options], made)


def of_pool(options: Options, role: str) -> dict[str, Any]:
    """The values that a `per_pool` group sets for one pool, without the role's prefix."""
    fields = msgspec.structs.fields(options)
    names = (field.name for field in fields if declared(field)["topic"] is Topic[role.upper()])
    given = {name.removeprefix(f"{role}_"): getattr(options, name) for name in names}
    return {name: value for name, value in given.items() if value not in (None, ())}


def field_of(groups: Iterable[type[Options]]) -> dict[str, msgspec.structs.FieldInfo]:
    """The groups' fields by name. Where two groups share a name, the first declares it."""
    fields: dict[str, msgspec.structs.FieldInfo] = {}
    for field in chain.from_iterable(map(msgspec.structs.fields, groups)):
        fields.setdefault(field.name, field)
    return fields


def option_names(*groups: type[Options]) -> set[str]:
    return {name for group in groups for name in group.__struct_fields__}


def known_options(given: Mapping[str, Any], *groups: type[Options]) -> dict[str, Any]:
    """The options under their own names, not their aliases. One that no group has is an error."""
    known = option_names(*groups)
    options = dict(given)
    for alias, name in ALIASES.items():
        if name in known and alias in options and (value := options.pop(alias)) is not None:
            if options.get(name) is not None:
                raise UsageError(f"{flag(alias)} is another name for {flag(name)}; give one")
            options[name] = value
    for name in options:
        if name not in known:
            raise unknown_name("option", name, known)
    return options


def key_values(
    text: str, owner: str, known: Collection[str], keeps_case: bool = False
) -> dict[str, str]:
    """The pairs of `KEY=VALUE,KEY=VALUE`. `owner` names the flag in an error."""
    values: dict[str, str] = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = map(str.strip, (pair if keeps_case else pair.lower()).partition("="))
        key = key.lower().replace("-", "_")
        if not equals:
            raise UsageError(f"{owner}: expected KEY=VALUE,KEY=VALUE, got {text!r}")
        if key not in known:
            raise unknown_name(f"option of {owner}", key, known)
        if key in values:
            raise UsageError(f"{owner}: {key} is given twice")
        values[key] = value
    return values


def settings_of(*groups: Options) -> dict[str, Any]:
    """All the groups' options in one dict, as JSON holds them."""
    options = {name: value for group in groups for name, value in group.to_dict().items()}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in options.items()}


def _convert(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    value = as_builtins(value)
    if isinstance(field.default, tuple) and isinstance(value, Mapping):
        value = tuple(f"{key}={item}" for key, item in value.items())
    if isinstance(field.default, tuple) and not isinstance(value, tuple):
        value = (value,)
    try:
        return converted(value, field.type)
    except ValueError as error:
        raise UsageError(f"{flag(field.name)}: {error}") from None


def as_builtins(value: Any) -> Any:
    """Paths, sequences and NumPy values as the built-in types that msgspec knows."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(as_builtins(item) for item in value)
    return value
