"""Paths into a page: a column, then the keys that lead into its objects."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

from kvreplay.tables.cells import is_null, plain_name
from kvreplay.trace.read.formats.records import embedded_json, first_given, member, plain_key
from kvreplay.trace.read.pages import Column, Page, as_list

Path = tuple[str, ...]


def find_paths(name: str, columns: Sequence[str]) -> list[Path]:
    """The columns that `name` could mean, the exact spelling first."""
    parts = name.split(".")
    paths = [
        (column, *parts[end:])
        for end in range(len(parts), 0, -1)
        for column in columns
        if plain_key(column) == plain_key(".".join(parts[:end]))
    ]
    return sorted(paths, key=lambda path: ".".join(path) != name)


def paths_in(records: Iterable[Any], prefix: str = "") -> Iterator[str]:
    """Every name that --column could give, down to a few levels."""
    for record in map(embedded_json, records):
        for key, value in record.items() if isinstance(record, dict) else ():
            yield f"{prefix}{key}"
            if prefix.count(".") < 8:
                yield from paths_in([value], f"{prefix}{key}.")


def leads_somewhere(page: Page, path: Path) -> bool:
    """Whether an early row has something at the end of the path, through lists too."""
    for value in as_list(page.column(path[0]))[:100]:
        for key in path[1:]:
            value = embedded_json(value)
            value = member(value[0] if isinstance(value, list) and value else value, key)
        if value is not None:
            return True
    return False


def fetch(page: Page, paths: list[Path]) -> list[tuple[str, Column]]:
    """The name and values of each of these places that the page has anything in."""
    found = []
    for name, *keys in paths:
        column = page.column(name)
        for key in keys:
            column = [member(embedded_json(value), key) for value in as_list(column)]
        if not keys or any(value is not None for value in column):
            found.append((".".join([name, *keys]), column))
    return found


def conflicts(found: list[tuple[str, Column]]) -> Iterator[tuple[int, str]]:
    """The rows in which two spellings of one name hold different values."""
    for (name, column), (other_name, other) in combinations(found, 2):
        if plain_name(name) == plain_name(other_name):
            for row, pair in enumerate(zip(as_list(column), as_list(other), strict=True)):
                if pair[0] != pair[1] and not any(map(is_null, pair)):
                    yield row, f"{name} and {other_name} differ"


def merged(columns: list[Column]) -> Column:
    """Row by row, the first value that is not null."""
    if len(columns) == 1:
        return columns[0]
    return list(map(first_given, *map(as_list, columns)))
