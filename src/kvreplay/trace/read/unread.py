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
from kvreplay.trace.read.formats.records import embedded_json
from kvreplay.trace.read.formats.usage import as_count
from kvreplay.trace.read.pages import Page, as_list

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


def _differs(values: _Values) -> bool:
    return len(set(map(str, values))) > 1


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
        r"^(n|best of|(n|num|number of) (choices|requests|model requests)|request count)$",
        "number of requests",
        None,
        _has_several,
    ),
    _Suspect(
        r"hash(es| ?ids?)|block ?ids|^(blocks|ids)$", "prefixes", "hash_ids", _has_lists, _PROMPTS
    ),
    _Suspect(r"(tok(en)?|input|prompt) ?ids", "prefixes", "token_ids", _has_lists, _PROMPTS),
    _Suspect(r"prefix (id|group|key|hash|name)", "prefixes", "prefix_group", bool, _PROMPTS),
    _Suspect(r"\b(lora|adapter)\b", "prefixes", "lora", _differs, only_with=_PROMPTS),
    _Suspect(r"\bsalt\b", "prefixes", "cache_salt", _differs, only_with=_PROMPTS),
    _Suspect(
        r"^(instruction|system( prompt)?|context|history)$",
        "prompts",
        None,
        _has_lists,
        ("input_length", "messages"),
        ("text",),
    ),
)
_HARMLESS = re.compile(
    r"\b(max|min|limit|budget|cost|price|usd|time|ms|s|sec|seconds|per|rate|ratio|rank|bytes|hit|cached)\b"
)
_WAIT = _Suspect(r"\b(wait|think|sleep|delay|dependencies|depends)\b", "times", "delay", bool)
_LIKE_A_TIME = re.compile(r"time(?!out)|arriv|^(t|ts|date|sent|start|created|received)\b| at$")


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return " ".join(
        re.findall(r"[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+|[A-Z]|\d+", name.replace("LoRA", "Lora"))
    ).lower()


def _suspects_for(name: str) -> list[_Suspect]:
    words = _words(name)
    fitting = _SUSPECTS if not _HARMLESS.search(words) else ()
    return [each for each in (*fitting, _WAIT) if re.search(each.name, words)]


def is_suspect(name: str) -> bool:
    """By its name alone."""
    return bool(_suspects_for(name))


def why_unsure(
    page: Page, unread: Iterable[str], fields: Collection[str], has_all_times: bool, name: str
) -> str | None:
    """`fields` are those that it has, or that the user said it lacks. `name` is its format's."""
    for column in unread:
        for suspect in _suspects_for(column):
            if suspect is _WAIT and (has_all_times or "session_id" not in fields):
                continue
            is_settled = suspect is not _WAIT and suspect.field in fields
            if is_settled or any(field in fields for field in suspect.unless):
                continue
            applies = not suspect.only_with or any(field in fields for field in suspect.only_with)
            if applies and suspect.has_effect(_values(page, column)):
                shown = column[:40]
                read = f"If it is the {suspect.field}, give --column {suspect.field}={shown}. "
                return (
                    f"{shown!r} is not read, and could change the {suspect.changes}. "
                    f"{read if suspect.field else ''}If it changes nothing, give --format {name}"
                )
    return None


def likely_time(page: Page, unread: Collection[str]) -> str | None:
    """The column that looks most like the arrivals: by its values, or else by its name."""
    dated = [name for name in unread if any(map(_is_date, _values(page, name)[:1]))]
    named = [name for name in dated or unread if _LIKE_A_TIME.search(_words(name))]
    return next(iter(named or dated), None)


def _is_date(value: Any) -> bool:
    try:
        return any(EPOCH_NS[0] <= float(value) * 1000**step < EPOCH_NS[1] for step in range(4))
    except (ValueError, TypeError, OverflowError):
        try:
            return date_ns(str(value)[:64], day_first=True) > 0
        except ValueError:
            return False


def _values(page: Page, name: str) -> _Values:
    if page.names.count(name) > 1:
        return []
    return [value for value in as_list(page.column(name)) if not is_null(value) and value != []]
