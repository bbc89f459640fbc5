"""Which format a page is in, and which of its columns holds each field."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from kvreplay.trace.formats import custom
from kvreplay.trace.formats.layout import CONTENT, FIELDS, Format, member, plain_name
from kvreplay.trace.formats.table import FORMATS
from kvreplay.trace.pages import Column, Page, as_list
from kvreplay.trace.values import embedded_json, is_null

# Where a field is found: a column, then the keys that lead into its objects.
Path = tuple[str, ...]


def find(name: str, columns: Sequence[str]) -> list[Path]:
    """The columns that `name` could mean, the exact spelling first."""
    parts = name.split(".")
    paths = [
        (column, *parts[end:])
        for end in range(len(parts), 0, -1)
        for column in columns
        if plain_name(column) == plain_name(".".join(parts[:end]))
    ]
    return sorted(paths, key=lambda path: ".".join(path) != name)


def detect(
    columns: Sequence[str], renamed: Mapping[str, str], page: Page | None = None
) -> tuple[Format, str] | None:
    """The format and the evidence for it. Without a page, nothing is known of nested objects."""
    taken = set(map(plain_name, renamed.values()))
    free = [column for column in columns if plain_name(column) not in taken]

    def has(name: str) -> bool:
        return any(len(path) == 1 or (page and _leads(page, path)) for path in find(name, free))

    for candidate in FORMATS.values():
        if any(has(name) or name in renamed for name in candidate.unless):
            continue
        for mark in candidate.marks:
            if all(map(has, mark)):
                return candidate, f"it has {' and '.join(mark)}"
    if any(
        find(renamed[field], columns) for field in ("input_length", *CONTENT) if field in renamed
    ):
        return custom.FORMAT, "from --column"
    return None


def _leads(page: Page, path: Path) -> bool:
    """Whether an early row has something at the end of the path, through lists too."""
    for value in as_list(page.column(path[0]))[:100]:
        for key in path[1:]:
            value = embedded_json(value)
            value = member(value[0] if isinstance(value, list) and value else value, key)
        if value is not None:
            return True
    return False


def bind(
    layout: Format, columns: Sequence[str], renamed: Mapping[str, str]
) -> dict[str, list[Path]]:
    """Where to look for each field, best place first."""
    taken = set(map(plain_name, renamed.values()))
    free = [column for column in columns if plain_name(column) not in taken]
    places = {}
    for field in dict.fromkeys([*FIELDS, *layout.names]):
        if field in renamed:
            paths = find(renamed[field], columns)
        else:
            paths = [path for name in layout.columns(field) for path in find(name, free)]
        if paths:
            places[field] = list(dict.fromkeys(paths))
    return places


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


def first_given(columns: list[Column]) -> Column:
    """Row by row, the first value that is not null."""
    if len(columns) == 1:
        return columns[0]

    def first(values: tuple[Any, ...]) -> Any:
        return next((value for value in values if not is_null(value)), None)

    return list(map(first, zip(*map(as_list, columns), strict=True)))
