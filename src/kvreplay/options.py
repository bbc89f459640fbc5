"""Options are declared once, as frozen structs, for the command line, the library and sweep files.

A field is `name: Annotated[type, Meta(description=..., constraints)] = default`. A tuple field is
a flag that repeats. Modules that declare options import nothing heavy: `--help` loads them all.
"""

import math
import os
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from kvreplay.errors import UsageError, unknown_name


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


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


def reject_unknown(given: Mapping[str, Any], *groups: type[Options]) -> None:
    known = [name for group in groups for name in group.__struct_fields__]
    for name in given:
        if name not in known:
            raise unknown_name("option", name, known)


def _convert(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    value = _plain(value)
    if isinstance(field.default, tuple) and not isinstance(value, tuple):
        value = (value,)
    try:
        converted = msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{flag(field.name)}: {value!r} is not valid. {error}") from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise UsageError(f"{flag(field.name)}: expected a finite number, got {value!r}")
    return converted


def _plain(value: Any) -> Any:
    """Paths, sequences and NumPy values as the built-in types that msgspec knows."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(_plain(item) for item in value)
    return value
