"""What a format says about itself, and the field names that all formats understand."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from kvreplay.tables.cells import plain_name
from kvreplay.trace.read.formats.unpacking import Unpacking

Record: TypeAlias = dict[str, Any]

# The fields that --column can name, each with the other names that are taken for it unasked.
FIELDS: dict[str, tuple[str, ...]] = {
    "timestamp": ("timestamp_ns", "timestamp_us", "timestamp_ms", "timestamp_s", "created_time"),
    "input_length": ("input_tokens",),
    "output_length": ("output_tokens",),
    "hash_ids": (),
    "block_size": (),
    "session_id": (),
    "chat_id": (),  # of one request
    "parent_chat_id": (),  # the request that this one follows
    "delay": ("delay_ms",),  # from the previous turn's reply to this request
    "ttft_ms": ("ttft_ns", "ttft_us", "ttft_s"),
    "e2e_ms": ("duration_ms", "e2e_ns", "e2e_us", "e2e_s"),  # from the request to its reply's end
    "cached_tokens": (),
    "replica": (),  # that prefilled the request
    "model": (),
    "cache_salt": (),
    "lora": ("lora_name", "lora_path"),
    "token_ids": (),
    "output_token_ids": (),
    "text": (),
    "output_text": (),
    "messages": (),
    "tools": (),
    "system": (),
}
FIELD_SYNONYMS = {"duration": "e2e_ms"}
# What happened to a request. A replay does not need it, so a bad value here does not stop a read.
OBSERVED = ("ttft_ms", "e2e_ms", "cached_tokens", "replica")
# Where we hash the prompts, requests that differ in one of these share no prefix.
CACHE_KEYS = ("model", "lora", "cache_salt")
# Fields that hold the prompt itself, from which we make block ids.
CONTENT = ("token_ids", "messages", "text")


class Format(NamedTuple):
    name: str
    # A file is in this format if it has every column of any one of these groups.
    marks: tuple[tuple[str, ...], ...]
    unless: tuple[str, ...] = ()  # and none of these
    # Its names for the fields, best first, tried before the common ones. A dot goes into an object.
    names: Mapping[str, tuple[str, ...]] = {}
    time_unit: str | None = None  # None: nobody has said
    span_units: Mapping[str, str] = {}  # of its columns of durations whose names give no unit
    from_epoch: bool = False  # so a small time is not this format's, and its unit is a guess
    usual_block_size: int | None = None
    global_ids: bool = False  # its ids mean the same in every file, as those that we hash do
    common_clock: bool = True  # False: each conversation counts time from its own start
    whole_prompts: bool = True  # False: a session's later rows may hold only their new tokens
    turns_extend: bool = True  # without prompts or ids, a turn is taken to extend the one before
    states_waits: bool = False  # it says which turn waited for which, whatever the durations imply
    # Turns one record into any number of flat rows.
    unpack: Callable[[Record, Unpacking], Iterable[Record]] | None = None

    def columns(self, field: str) -> tuple[str, ...]:
        """The names that a field may have."""
        # Names such as `text` and `system` are too common to be trusted where a format is silent.
        plain = () if field in _ONLY_IF_NAMED else (field,)
        return (*self.names.get(field, ()), *plain, *FIELDS.get(field, ()))


_ONLY_IF_NAMED = {*CONTENT, "output_text", "tools", "system", "origin", "scope"}


def member(record: object, name: str) -> Any:
    """`record[name]` however the key is spelled, or None."""
    if not isinstance(record, dict):
        return None
    if name in record:
        return record[name]
    wanted = _plain_key(name)
    return next((value for key, value in record.items() if _plain_key(key) == wanted), None)


_plain_key = lru_cache(maxsize=4096)(plain_name)  # every record has much the same keys


def embedded_json(value: Any) -> Any:
    """A list or object that a CSV cell or a log line holds as a string."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def nested(record: object, *paths: str) -> Any:
    """The value at the first of these dotted paths that has one, or None."""
    for path in paths:
        value = record
        for key in path.split("."):
            value = member(embedded_json(value), key)
        if value is not None and value != "":
            return value
    return None


_UNIT_SUFFIX = re.compile(r"(?:[_ (\[-](?i:(ns|us|ms|s|sec|secs|seconds))|[a-z](Ns|Us|Ms))[)\]]?$")


def unit_in_name(name: str) -> str | None:
    """The unit that a column's name ends in, as in `delay_ms` or `Time (s)`."""
    match = _UNIT_SUFFIX.search(name)
    unit = (match[1] or match[2]).lower() if match else None
    return "s" if unit and unit.startswith("sec") else unit
