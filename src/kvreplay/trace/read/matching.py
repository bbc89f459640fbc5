"""Matches a file's column names against each format's."""

from collections.abc import Mapping, Sequence

from kvreplay.tables.cells import plain_name
from kvreplay.trace.read.formats.format import CONTENT, FIELDS, Format
from kvreplay.trace.read.formats.mooncake import CUSTOM
from kvreplay.trace.read.formats.table import FORMATS
from kvreplay.trace.read.pages import Page
from kvreplay.trace.read.paths import Path, find_paths, holds_a_prompt, leads_somewhere


def detect(
    columns: Sequence[str], renamed: Mapping[str, str], page: Page | None = None
) -> tuple[Format, str] | None:
    """The format and the evidence for it. Without a page, nothing is known of nested objects."""
    free = _free_columns(columns, renamed)

    def has(name: str) -> bool:
        paths = find_paths(name, free)
        if page and name in ("messages", "prompt"):  # and not a count of them, or a template's id
            return any(holds_a_prompt(page, path[0]) for path in paths)
        return any(len(path) == 1 or (page and leads_somewhere(page, path)) for path in paths)

    for candidate in FORMATS.values():
        if any(has(name) or name in renamed for name in candidate.unless):
            continue
        for mark in candidate.marks:
            if all(map(has, mark)):
                return candidate, f"it has {' and '.join(mark)}"
    prompt_columns = [renamed[field] for field in ("input_length", *CONTENT) if field in renamed]
    if any(find_paths(name, columns) for name in prompt_columns):
        return CUSTOM, "from --column"
    return None


def locate_fields(
    layout: Format, columns: Sequence[str], renamed: Mapping[str, str]
) -> dict[str, list[Path]]:
    """Where to look for each field, best place first."""
    free = _free_columns(columns, renamed)
    places = {}
    for field in dict.fromkeys([*FIELDS, *layout.names]):
        if field in renamed:
            paths = find_paths(renamed[field], columns)
        else:
            paths = [path for name in layout.columns(field) for path in find_paths(name, free)]
        if paths:
            places[field] = list(dict.fromkeys(paths))
    return places


def _free_columns(columns: Sequence[str], renamed: Mapping[str, str]) -> list[str]:
    """The columns that --column does not name."""
    taken = set(map(plain_name, renamed.values()))
    return [column for column in columns if plain_name(column) not in taken]
