"""A list of dicts as pages."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kvreplay.tables.cells import shown
from kvreplay.trace.read.pages import Page, page_of_records

_PAGE_ROWS = 4096


def record_pages(items: list[Any]) -> Iterator[Page]:
    for first in range(0, len(items), _PAGE_ROWS):
        records, places, broken = [], [], []
        for place, item in enumerate(items[first : first + _PAGE_ROWS], first + 1):
            if isinstance(item, Mapping):
                records.append({str(key): _plain(value) for key, value in item.items()})
                places.append(place)
            else:
                broken.append((place, f"expected a dict, found {shown(item)}"))
        yield page_of_records(records, np.array(places, dtype=np.int64), broken)


def _plain(value: Any) -> Any:
    """As JSON would give it."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [each.item() if isinstance(each, np.number) else each for each in value]
    return value
