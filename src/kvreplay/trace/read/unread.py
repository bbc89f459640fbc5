"""Columns that no field is read from, and that could change the counts, prefixes or times.

A column is suspect only by its name and its values together, and only while the file lacks the
fields that would make it harmless. Any other extra column is passed over.
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from kvreplay.tables.cells import is_null
from kvreplay.tables.dates import date_ns
from kvreplay.trace.limits import EPOCH_NS
from kvreplay.trace.read.formats.format import CONTENT
from kvreplay.trace.read.formats.records import embedded_json, nested
from kvreplay.trace.read.formats.usage import as_count
from kvreplay.trace.read.pages import Page, as_list
from kvreplay.trace.read.paths import fetch, find_paths, paths_in

_Values = list[Any]  # a column's, without the nulls


def _counts(values: _Values) -> list[int]:
    return [count for count in map(as_count, values) if type(count) is int]


def _has_counts(values: _Values) -> bool:
    return any(count > 0 for count in _counts(values))


def _has_several(values: _Values) -> bool:
    counts = _counts(values)
    is_numbering = len(counts) > 2 and counts == list(range(counts[0], counts[0] + len(counts)))
    return max(counts, default=0) > 1 and not is_numbering


def _has_lists(values: _Values) -> bool:
    return any(isinstance(v, list) or re.match(r"\W*\w+\W*[ ,;|]\W*\w", str(v)) for v in values)


def _has_objects(values: _Values) -> bool:
    return any(isinstance(each := embedded_json(v), dict) and each for v in values)


def _has_names(values: _Values) -> bool:
    return any(str(value).lower() not in ("0", "false", "true", "base") for value in values)


def _asks_for_several(values: _Values) -> bool:
    return max(_counts([nested(value, "n") for value in values]), default=0) > 1


class _Suspect(NamedTuple):
    name: str  # a pattern for the column's words, in lower case and with spaces between
    changes: str
    field: str | None  # that it may hold
    has_effect: Callable[[_Values], bool]
    unless: tuple[str, ...] = ()  # fields that make it harmless
    only_with: tuple[str, ...] = ()  # one of these must be there for it to matter


_PROMPTS = ("hash_ids", *CONTENT)
_CHECKED = ("hash_ids", "token_ids", "total_tokens")  # these confirm the prompt's length
_LENGTH = r"\b(tok(en)?s?|len(gth)?)\b"
_SUSPECTS = (
    _Suspect(
        r"cache.*read|read.*cache", "prompts' lengths", "cache_read_tokens", _has_counts, _CHECKED
    ),
    _Suspect(
        r"cache.*(creat|writ)|(creat|writ).*cache",
        "prompts' lengths",
        "cache_write_tokens",
        _has_counts,
        _CHECKED,
    ),
    _Suspect(
        rf"\b(prefix|history|system|shared)\b.*{_LENGTH}",
        "prompts' lengths",
        "prefix_length",
        _has_counts,
        (*_CHECKED, *CONTENT),
    ),
    _Suspect(
        rf"\b(input|prompt)\b.*{_LENGTH}|^isl$", "prompts' lengths", "input_length", _has_counts
    ),
    _Suspect(
        rf"(reason|think|thought).*{_LENGTH}",
        "outputs' lengths",
        "thought_tokens",
        _has_counts,
        ("total_tokens", "reasoning_tokens"),
    ),
    _Suspect(
        rf"(output|completion|generat|decode|response).*{_LENGTH}|^osl$",
        "outputs' lengths",
        "output_length",
        _has_counts,
    ),
    _Suspect(r"usage|^tokens$", "lengths", "input_length", _has_objects),
    _Suspect(
        r"^(n|best of|count|requests|calls|(request|call) count"
        r"|(n|num|number of) (choices|samples|return sequences|calls|(model )?requests))$",
        "number of requests",
        None,
        _has_several,
    ),
    _Suspect(
        r"\bcache tokens$",
        "prompts' lengths",
        "cache_read_tokens",
        _has_counts,
        (*_CHECKED, "cached_tokens"),
    ),
    _Suspect(r"param", "number of requests", None, _asks_for_several),
    _Suspect(
        r"hash(es| ?ids?)|block ?ids|^(blocks|ids)$", "prefixes", "hash_ids", _has_lists, _PROMPTS
    ),
    _Suspect(r"(tok(en)?|input|prompt) ?ids", "prefixes", "token_ids", _has_lists, _PROMPTS),
    _Suspect(r"prefix (id|group|key|hash|name)", "prefixes", "prefix_group", bool, _PROMPTS),
    _Suspect(r"\b(lora|adapter)\b", "prefixes", "lora", _has_names, only_with=_PROMPTS),
    _Suspect(r"\bsalt\b", "prefixes", "cache_salt", _has_names, only_with=_PROMPTS),
    _Suspect(
        r"^(instruction|system( prompt)?|context|history)$",
        "prompts",
        None,
        _has_lists,
        ("input_length", "messages"),
        ("text",),
    ),
)
_LEFT_OUT: dict[str | None, str] = {
    "cache_read_tokens": "the prompt's count leaves these tokens out",
    "cache_write_tokens": "the prompt's count leaves these tokens out",
    "prefix_length": "the prompt's count leaves these tokens out",
    "thought_tokens": "the output's count leaves these tokens out",
}
_HARMLESS = re.compile(
    r"\b(max|min|limit|budget|cost|price|usd|time|latency|disk|ms|s"
    r"|sec|seconds|per|rate|ratio|rank|bytes|hit|cached|details)\b"
)
_OBJECTS_TO_JUDGE = 20
_WAIT = _Suspect(r"\b(wait|think|sleep|delay|dependencies|depends)\b", "times", "delay", bool)
_LIKE_A_TIME = re.compile(r"time(?!out)|arriv|^(t|ts|date|sent|start|created|received)\b| at$")


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    words = re.findall(r"[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+|[A-Z]|\d+", name.replace("LoRA", "Lora"))
    return " ".join(words).lower()


def _suspects_for(name: str) -> list[_Suspect]:
    words = _words(name)
    fitting = _SUSPECTS if not _HARMLESS.search(words) else ()
    return [each for each in (*fitting, _WAIT) if re.search(each.name, words)]


def suspects_in(page: Page, columns: Iterable[str], read: Collection[str]) -> list[str]:
    """The columns, and paths into their first objects, that are not `read` and look suspect."""
    names: dict[str, None] = {}
    for name in columns:
        names[name] = None
        if page.names.count(name) == 1 and isinstance(values := page.column(name), list):
            names |= dict.fromkeys(paths_in(values[:_OBJECTS_TO_JUDGE], f"{name}."))
    return [
        name
        for name in names
        if _suspects_for(name) and not any(f"{path}.".startswith(f"{name}.") for path in read)
    ]


def is_a_name(column: str) -> bool:
    """Whether rows that differ in it are of different requests."""
    return re.search(r"\b(id|uuid|guid)$", _words(column)) is not None


def why_unsure(
    page: Page, unread: Iterable[str], fields: Collection[str], has_all_times: bool, name: str
) -> str | None:
    """An error about an unread column that matters, if any. `fields` are settled already."""
    for column in unread:
        for suspect in _suspects_for(column):
            if suspect is _WAIT and (has_all_times or "session_id" not in fields):
                continue
            is_settled = suspect is not _WAIT and suspect.field in fields
            if is_settled or any(field in fields for field in suspect.unless):
                continue
            applies = not suspect.only_with or any(field in fields for field in suspect.only_with)
            if applies and suspect.has_effect(_values(page, column)):
                shown = column[:80]
                case = _LEFT_OUT.get(suspect.field, f"it is the {suspect.field}")
                others = " (A+B adds two columns)" if suspect.field in _LEFT_OUT else ""
                read = f"If {case}, give --column {suspect.field}={shown}{others}. "
                return (
                    f"{shown!r} is not read, and could change the {suspect.changes}. "
                    f"{read if suspect.field else ''}If it changes nothing, give --format {name}"
                )
    return None


def likely_time(page: Page, unread: Collection[str]) -> str | None:
    """The column that looks most like the arrivals: by its values, or else by its name."""
    dated = [name for name in unread if any(map(_is_date, _values(page, name)[:1]))]
    named = [name for name in dated or unread if _LIKE_A_TIME.search(_words(name))]
    first = [name for name in named if re.search(r"start|arriv|sent|receiv", name, re.IGNORECASE)]
    if not first and {"date", "time"} <= set(words := {_words(name): name for name in unread}):
        return f"{words['date']}+{words['time']}"
    return next(iter(first or named or dated), None)


def _is_date(value: Any) -> bool:
    try:
        return any(EPOCH_NS[0] <= float(value) * 1000**step < EPOCH_NS[1] for step in range(4))
    except (ValueError, TypeError, OverflowError):
        try:
            return date_ns(str(value)[:64], day_first=True) > 0
        except ValueError:
            return False


def _values(page: Page, name: str) -> _Values:
    paths = [path for path in find_paths(name, page.names)[:1] if page.names.count(path[0]) == 1]
    values = (value for _, column in fetch(page, paths) for value in as_list(column))
    return [value for value in values if not is_null(value) and value != []]
