"""What a format says about itself, and the field names that all formats understand."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from kvreplay.trace.read.formats.records import Record
from kvreplay.trace.read.formats.unpacking import Unpacking
from kvreplay.trace.read.formats.usage import USAGE_NAMES

# The fields that --column can name, each with the other names that are taken for it unasked.
FIELDS: dict[str, tuple[str, ...]] = {
    "timestamp": ("timestamp_ns", "timestamp_us", "timestamp_ms", "timestamp_s", "created_time"),
    "input_length": ("input_tokens",),
    "output_length": ("output_tokens",),
    "cache_read_tokens": (),  # input_length leaves out these and the writes
    "cache_write_tokens": (),
    "reasoning_tokens": (),  # part of output_length
    "thought_tokens": (),  # reasoning that output_length leaves out
    "total_tokens": (),
    "prefix_length": (),  # tokens before those of input_length
    "prefix_group": (),  # requests of one group have the same such tokens
    "hash_ids": (),
    "block_size": (),
    "session_id": (),
    "request_id": (),  # it tells a copy of a row from a request that is alike
    "chat_id": (),  # of one request
    "parent_chat_id": (),  # the request that this one follows
    "wait_for": (),  # all the requests that it waits for, by chat_id or else request_id
    "parent_session_id": (),  # the session that started this one, as its sub-agent
    "delay": ("delay_ms",),  # from the last reply that it waits for to this request
    "stop_reason": ("finish_reason",),  # it says whether the reply calls a tool
    "waits_for_tool": (),  # the same, as true or false
    "from_person": (),  # true if it brings a person's input, and false for a tool's result
    "ttft_ms": ("ttft_ns", "ttft_us", "ttft_s"),
    "e2e_ms": ("duration_ms", "e2e_ns", "e2e_us", "e2e_s"),  # from the request to its reply's end
    "cached_tokens": (),
    "replica": (),  # that prefilled the request
    "status": ("status_code", "http_status"),  # a call that failed is skipped
    "endpoint": ("path", "url", "route"),  # and so is one for an embedding
    "model": (),
    "cache_salt": ("extra_key", "cache_namespace"),
    "lora": ("lora_name", "lora_path", "lora_id", "adapter", "adapter_name", "adapter_id"),
    "pictures": (),  # how many the prompt has
    "picture_tokens": (),  # its tokens that are theirs
    "pictures_start": (),  # the tokens before the first, and up to the end of the last
    "pictures_end": (),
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
# Requests that differ in one of these share no prefix.
CACHE_KEYS = ("lora", "cache_salt")
NO_COLUMN = "none"  # as in --column total_tokens=none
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
    prompts: str | None = "whole"  # as --prompts; None: a session's later rows may hold either
    short_ids: bool = False  # a prompt's ids may cover only its start
    also_reads: str | None = None  # if `unpack` keeps a row's columns: a pattern of those it reads
    turns_extend: bool = True  # without prompts or ids, a turn is taken to extend the one before
    states_waits: bool = False  # it says which turn waited for which, whatever the durations imply
    clock_step_ns: int = 0  # its arrivals are rounded down to this, and its durations are not
    # Turns one record into any number of flat rows.
    unpack: Callable[[Record, Unpacking], Iterable[Record]] | None = None

    def columns(self, field: str) -> tuple[str, ...]:
        """The names that a field may have."""
        # Names such as `text` and `system` are too common to be trusted where a format is silent.
        plain = () if field in _ONLY_IF_NAMED else (field,)
        # A format that unpacks its records has read their counts itself.
        counts = () if self.unpack else USAGE_NAMES.get(field, ())
        within = (place + name for place in ("", "usage.", "usageMetadata.") for name in counts)
        return (*self.names.get(field, ()), *plain, *FIELDS.get(field, ()), *within)


_ONLY_IF_NAMED = {*CONTENT, "output_text", "tools", "system", "origin", "scope"}
_ONLY_IF_NAMED |= {"prefix_length", "prefix_group", "not_before"}


_UNIT_SUFFIX = re.compile(r"(?:[_ (\[-](?i:(ns|us|ms|s|sec|secs|seconds))|[a-z](Ns|Us|Ms))[)\]]?$")


def unit_in_name(name: str) -> str | None:
    """The unit that a column's name ends in, as in `delay_ms` or `Time (s)`."""
    match = _UNIT_SUFFIX.search(name)
    unit = (match[1] or match[2]).lower() if match else None
    return "s" if unit and unit.startswith("sec") else unit
