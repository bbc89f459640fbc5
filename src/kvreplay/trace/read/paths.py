"""Paths into a page: a column, then the keys that lead into its objects."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from kvreplay.arrays import Lists
from kvreplay.tables.cells import is_null, plain_name
from kvreplay.trace.read.formats.records import embedded_json, first_given, member, plain_key
from kvreplay.trace.read.formats.usage import as_count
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
    column = page.column(path[0])
    for value in column[:100] if isinstance(column, list) else ():
        for key in path[1:]:
            value = embedded_json(value)
            value = member(value[0] if isinstance(value, list) and value else value, key)
        if value is not None:
            return True
    return False


def holds_a_prompt(page: Page, name: str) -> bool:
    """Whether the column may hold prompts: its first values are not all numbers or objects."""
    column = page.column(name) if page.names.count(name) == 1 else [""]
    if not isinstance(column, list):
        return isinstance(column, Lists)
    values = [as_count(value) for value in column[:100] if not is_null(value)]
    return not (values and all(isinstance(value, int | float | dict) for value in values))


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


def sums_among(wanted: Iterable[str], columns: Sequence[str]) -> list[str]:
    """The names such as `a+b`, whose parts are all there."""
    sums = (name for name in wanted if "+" in name and name not in columns)
    return [name for name in sums if all(find_paths(part, columns) for part in name.split("+"))]


def with_sums(page: Page, wanted: Iterable[str]) -> Page:
    """Add a column for each `a+b`: counts are added, and a date is joined to its time of day."""
    sums: dict[str, list[Any]] = {}
    for name in sums_among(wanted, page.names):
        paths = [find_paths(part, page.names)[0] for part in name.split("+")]
        parts = [as_list(column) for _, column in fetch(page, paths)] or [[None] * len(page.places)]
        sums[name] = list(map(_sum, *parts))
    if not sums:
        return page
    return replace(
        page,
        names=[*page.names, *sums],
        column=lambda name: sums[name] if name in sums else page.column(name),
        records=lambda: [
            record | {name: column[row] for name, column in sums.items()}
            for row, record in enumerate(page.records())
        ],
    )


def _sum(*values: Any) -> Any:
    parts = [as_count(value) for value in values if not is_null(value)]
    if all(type(part) is int for part in parts):
        return sum(parts) if parts else None
    return " ".join(map(str, parts))
