"""Measurements from the rows of a CSV file, and the check of their values from any file."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.inspect import (
    BoolType,
    FloatType,
    IntType,
    LiteralType,
    StrType,
    Type,
    UnionType,
    type_info,
)

from kvreplay.config.checking import TRUTHS, converted
from kvreplay.errors import DataError
from kvreplay.fit.calibration.measurement import METRICS, Measurement, Measurements
from kvreplay.tables.cells import is_null
from kvreplay.tables.streams import Stream
from kvreplay.tables.table import TableKind, TableRow, read_table
from kvreplay.words.notices import notice

_REQUIRED = ("model", "gpu", "isl", "osl")
_REMARKS = ("tier", "date", "notes", "prefill_gpus", "gpus_total", "assumed_kv_dtype")
_KEYWORDS = ("mode", "load", "prefix_cache", "spec_decode", "moe_kernel")
_TRUTHS = TRUTHS | {"yes": True, "on": True, "1.0": True, "no": False, "off": False, "0.0": False}
_FIELDS = {field.name: field.type for field in msgspec.structs.fields(Measurement)}


def _kind(annotation: Any) -> Type:
    kind = type_info(annotation)
    return kind.types[0] if isinstance(kind, UnionType) else kind


_KINDS = {name: _kind(annotation) for name, annotation in _FIELDS.items()}


def from_csv(text: Stream) -> Measurements:
    def named(*kinds: type) -> list[str]:
        return [name for name, kind in _KINDS.items() if isinstance(kind, kinds)]

    texts = (*named(StrType, BoolType, LiteralType), *_REMARKS)
    table = read_table(text, TableKind(texts, named(IntType), named(FloatType), _complaint))
    if not table.rows:
        raise text.error("it has a header and no measurements")
    if table.unknown_columns:
        table.warnings.append(
            notice("unknown_columns", names=", ".join(table.unknown_columns)).about(text.name)
        )
    return Measurements(list(map(_measurement, table.rows)), table.warnings)


def _complaint(columns: Sequence[str]) -> str:
    missing = [name for name in _REQUIRED if name not in columns]
    if not any(metric in columns for metric in METRICS):
        missing.append("a figure such as tpot_mean_ms")
    return f"the header lacks {', '.join(missing)}; see docs/accuracy.md" if missing else ""


def _measurement(row: TableRow) -> Measurement:
    given = {name: cell for name, cell in row.cells.items() if not _is_blank(name, cell)}
    values = {"id": row.place, "kv_dtype": given.get("assumed_kv_dtype")}
    values |= {name: _value(row, name) for name in given if name in _KINDS}
    return checked(row.place, values)


def _is_blank(name: str, cell: str) -> bool:
    """`none` is a value where a column holds names: it need not mean the default."""
    is_name = cell.lower() == "none" and isinstance(_KINDS.get(name), StrType)
    return is_null(cell.strip("-\u2013\u2014")) and not is_name


def _value(row: TableRow, name: str) -> Any:
    """The cell in its column's type. One that does not parse stays text, and is then refused."""
    cell, kind = row.cells[name], _KINDS[name]
    if isinstance(kind, BoolType):
        return _TRUTHS.get(cell.lower(), cell)
    if isinstance(kind, IntType | FloatType):
        number = row.number(name, is_whole=isinstance(kind, IntType))
        return cell if number is None else number
    return cell.lower() if name in _KEYWORDS else cell


def checked(place: str, values: Mapping[str, Any]) -> Measurement:
    try:
        row: Measurement = converted({**dict.fromkeys(_REQUIRED), **values}, Measurement)
    except ValueError as error:
        raise DataError(f"{place}: {error}") from None
    return row
