"""Options are declared once, as frozen structs, for the command line, the library and sweep files.

A field is `name: Annotated[type, Meta(description=..., constraints)] = default`. A tuple field is
a flag that repeats. Modules that declare options import nothing heavy: `--help` loads them all.
"""

import os
from collections.abc import Collection, Mapping
from typing import Any, Self

import msgspec

from kvreplay.config.checking import converted
from kvreplay.errors import UsageError, unknown_name

# vLLM's name for an option that means just the same here, and a name that Python reserves.
ALIASES = {"tensor_parallel_size": "tp", "class": "class_"}


def flag(name: str) -> str:
    return "--" + name.removesuffix("_").replace("_", "-")


def named(metavar: str, description: str) -> msgspec.Meta:
    """A field's description, and what `--help` calls its value."""
    return msgspec.Meta(description=description, extra={"metavar": metavar})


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


def key_values(text: str, owner: str, known: Collection[str]) -> dict[str, str]:
    """The pairs of `KEY=VALUE,KEY=VALUE`. `owner` names the flag in an error."""
    values: dict[str, str] = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in pair.lower().partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise UsageError(f"{owner}: expected KEY=VALUE,KEY=VALUE, got {text!r}")
        if key not in known:
            raise unknown_name(f"option of {owner}", key, known)
        if key in values:
            raise UsageError(f"{owner}: {key} is given twice")
        values[key] = value
    return values


def settings_of(*groups: Options) -> dict[str, Any]:
    """Their options together, as JSON holds them."""
    options = {name: value for group in groups for name, value in group.to_dict().items()}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in options.items()}


def _convert(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    value = as_builtins(value)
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
