"""A page is some consecutive rows of a file, whatever its container, with its values unchecked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numpy.typing import NDArray

from kvreplay.arrays import Ints, Lists
from kvreplay.trace.read.formats.records import Record

# An array holds int64, float64 or datetime64[ns] and no nulls.
Column: TypeAlias = list[Any] | NDArray[Any] | Lists


@dataclass
class Page:
    names: Sequence[str]
    places: Ints
    column: Callable[[str], Column]
    records: Callable[[], list[Record]]
    # Places that held no row at all, and why.
    broken: list[tuple[int, str]] = field(default_factory=list)


def page_of_records(records: list[Record], places: Ints, broken: list[tuple[int, str]]) -> Page:
    names = list(records[0]) if records else []
    names += sorted(set().union(*records).difference(names))
    return Page(
        names,
        places,
        column=lambda name: [record.get(name) for record in records],
        records=lambda: records,
        broken=broken,
    )


def as_list(column: Column) -> list[Any]:
    if isinstance(column, list):
        return column
    if isinstance(column, Lists):
        return [row.tolist() for row in column.split()]
    values: list[Any] = (column.astype(str) if column.dtype.kind == "M" else column).tolist()
    return values
