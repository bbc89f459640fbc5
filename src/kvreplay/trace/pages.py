"""A page is some consecutive rows of a file, whatever its container, with its values unchecked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvreplay.arrays import Bools, Ints
from kvreplay.trace.formats.layout import Record


class Lists(NamedTuple):
    """A list of integers for each row, laid end to end."""

    items: Ints
    counts: Ints

    def where(self, keep: Bools) -> "Lists":
        return Lists(self.items[np.repeat(keep, self.counts)], self.counts[keep])

    def split(self) -> list[Ints]:
        return np.split(self.items, np.cumsum(self.counts)[:-1]) if len(self.counts) else []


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
    decimal_comma: bool = False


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
