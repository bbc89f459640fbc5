"""Looking into a record, however its keys are spelled and its objects are held."""

import json
from functools import lru_cache
from typing import Any, TypeAlias

from kvreplay.tables.cells import is_null, plain_name

Record: TypeAlias = dict[str, Any]

plain_key = lru_cache(maxsize=4096)(plain_name)  # every record has much the same keys


def member(record: object, name: str) -> Any:
    """`record[name]` however the key is spelled, or None."""
    if not isinstance(record, dict):
        return None
    if name in record:
        return record[name]
    wanted = plain_key(name)
    return next((value for key, value in record.items() if plain_key(key) == wanted), None)


def embedded_json(value: Any) -> Any:
    """A list or object that a CSV cell or a log line holds as a string."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def nested(record: object, *paths: str) -> Any:
    """The value at the first of these dotted paths that has one, or None. -1 is a list's last."""
    for path in paths:
        value = record
        for key in path.split("."):
            if key == "-1":
                value = next(reversed(listed(value)), None)
            else:
                value = member(embedded_json(value), key)
        if value is not None and value != "":
            return value
    return None


def listed(value: Any) -> list[Any]:
    """The value as a list, which may be JSON text. Empty if it is no list."""
    value = embedded_json(value)
    return value if isinstance(value, list) else []


def objects_in(record: object, name: str) -> list[Record]:
    entries = embedded_json(member(record, name))
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"{name} is missing or malformed; expected a list of objects")
    return entries


def given(**values: Any) -> Record:
    """A row without its nulls, so that a field which no row has is absent from the file."""
    return {name: value for name, value in values.items() if value is not None}


def first_given(*values: Any) -> Any:
    return next((value for value in values if not is_null(value)), None)
