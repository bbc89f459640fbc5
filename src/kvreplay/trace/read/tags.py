"""The user's own columns. Each ends up of one type: whole numbers, numbers, truths or text."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.config.checking import TRUTHS
from kvreplay.plugins.facts import Tag
from kvreplay.tables.cells import is_null
from kvreplay.trace.read.columns import Field
from kvreplay.trace.read.pages import as_list
from kvreplay.trace.read.rows import FileRows, Rows

TAG = "tag "  # before a column's name, among fields and rows' keys
# With a leading zero it is a name, such as a postal code.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][+-]?\d{1,2})?", re.ASCII)

# A value's type is part of its key, or 1 would be True. A CSV's cell has no type yet.
_Key = tuple[type | None, Any]
_UNKNOWN: _Key = (type(None), None)


class TagReader:
    """Reads all of a trace's files: a value has the same code in each."""

    def __init__(self) -> None:
        self._codes: dict[str, dict[_Key, int]] = {}

    def read(self, source: FileRows, fields: Mapping[str, Field]) -> Rows:
        rows: Rows = {}
        key_of = _cell_key if source.file.container == "CSV" else _value_key
        for name, field in fields.items():
            if name.startswith(TAG):
                codes = self._codes.setdefault(name, {_UNKNOWN: 0})
                keys = map(key_of, as_list(field.column))
                rows[name] = np.array([codes.setdefault(key, len(codes)) for key in keys], np.int64)
        return rows

    def tags(self, rows: Rows) -> dict[str, Tag]:
        return {
            name.removeprefix(TAG): _tag(list(codes), np.maximum(rows[name], 0))
            for name, codes in self._codes.items()
        }


def tag_of(values: list[Any]) -> Tag:
    codes = {_UNKNOWN: 0}
    rows = np.array([codes.setdefault(_value_key(each), len(codes)) for each in values])
    return _tag(list(codes), rows)


def _tag(keys: list[_Key], rows: Ints) -> Tag:
    values = _of_one_type(keys)
    distinct = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return Tag(np.array([distinct[value] for value in values])[rows], tuple(distinct))


def _cell_key(cell: str | None) -> _Key:
    return (None, _sound(cell.strip())) if cell and cell.strip() else _UNKNOWN


def _value_key(value: Any) -> _Key:
    kind = type(value)
    if kind is str:
        return (str, _sound(value)) if value else _UNKNOWN
    if value is None or (kind is float and not math.isfinite(value)):
        return _UNKNOWN
    if kind in (bool, float) or (kind is int and -(2**63) <= value < 2**63):
        return kind, value
    if isinstance(value, np.generic):
        return _value_key(value.item())
    return str, json.dumps(value, default=str) if kind in (list, dict) else str(value)


def _sound(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def _of_one_type(keys: list[_Key]) -> list[Any]:
    values = [_typed(value) if kind is None else value for kind, value in keys]
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int, float}:
        values, kinds = [value if value is None else float(value) for value in values], {float}
    cells = [v for (kind, _), v in zip(keys, values, strict=True) if kind is None and v is not None]
    merges_cells = kinds != {bool} and len(set(cells)) < len(cells)  # as 1.1 and 1.10 would
    if len(kinds) <= 1 and kinds != {str} and not merges_cells:
        return values
    return [v if v is None or isinstance(v, str) else json.dumps(v) for _, v in keys]


def _typed(cell: str) -> Any:
    if is_null(cell):
        return None
    return json.loads(cell) if _NUMBER.fullmatch(cell) else TRUTHS.get(cell.lower(), cell)
