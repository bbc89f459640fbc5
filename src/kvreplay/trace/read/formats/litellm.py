"""LiteLLM's standard logging payloads, and the rows of its spend log."""

import re
from collections.abc import Iterator
from typing import Any

from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.openai import input_items
from kvreplay.trace.read.formats.records import (
    Record,
    embedded_json,
    first_given,
    given,
    member,
    nested,
)
from kvreplay.trace.read.formats.responses import Reply, read_reply, requests_of
from kvreplay.trace.read.formats.unpacking import (
    FAILED,
    NOT_GENERATION,
    OWN_NAMES,
    Unpacking,
    elapsed_ns,
)
from kvreplay.trace.read.formats.usage import count_columns
from kvreplay.words.notices import notice

_REDACTED = "redacted-by-litellm"
_CUT = ("litellm_truncated", "truncated by litellm")
_GENERATES = re.compile(r"completion|responses|messages|generate|interaction|pass")
_LOOKS_UP = re.compile(r"a?(get|delete|cancel|list)_")


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    if reason := _why_left_out(record):
        file.left_out[reason] += 1
        return
    start, end = member(record, "startTime"), member(record, "endTime")
    reply = read_reply(member(record, "response"))
    e2e_ns = elapsed_ns(start, end)
    ttft_ns = elapsed_ns(start, member(record, "completionStartTime"))
    row = given(
        timestamp=start,
        session_id=nested(record, "session_id", "trace_id"),  # a payload's session is its trace
        request_id=nested(record, "request_id", "id"),
        model=nested(record, "model"),
        ttft_ns=None if ttft_ns == e2e_ns else ttft_ns,  # unless streamed, it equals the e2e
        e2e_ns=e2e_ns,
        output_text=reply.choices or None,
    )
    details = embedded_json(first_given(reply.usage, nested(record, "metadata.usage_object")))
    usage = (details if isinstance(details, dict) else {}) | count_columns(record)
    n = nested(record, *_in_request("n"))
    yield from requests_of(row | _prompt(record, reply, file), usage, n, file)


def _in_request(name: str) -> list[str]:
    places = ("", "proxy_server_request.", "model_parameters.", "model_parameters.extra_body.")
    return [place + name for place in places]


def _why_left_out(record: Record) -> str | None:
    if str(member(record, "status")).lower() == "failure":
        return FAILED
    if str(member(record, "cache_hit")).lower() == "true":
        return "that LiteLLM answered from its own cache"
    call = str(nested(record, "call_type") or "completion").lower()
    if _LOOKS_UP.match(call) or not _GENERATES.search(call):
        return NOT_GENERATION
    return None


def _prompt(record: Record, reply: Reply, file: Unpacking) -> Record:
    """The prompt's fields. Empty where prompts are not stored: the spend log then has `{}`."""

    def parameter(name: str) -> Any:
        found = (embedded_json(nested(record, path)) for path in _in_request(name))
        return next(filter(None, found), None)

    messages = parameter("messages") or input_items(record, _in_request, reply, file)
    if not messages or _REDACTED in (text := str(messages)):
        return {}
    if any(mark in text for mark in _CUT):
        file.warn(notice("prompts_cut_short"))
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    # A payload has the system prompt among its messages, and again among its parameters.
    has_system = isinstance(messages, list) and member(messages[0], "role") == "system"
    return given(
        messages=messages,
        tools=parameter("tools"),
        system=None if has_system else parameter("system") or parameter("instructions"),
        cache_salt=parameter("cache_salt"),
    )


LITELLM = Format(
    "litellm",
    marks=(("startTime", "call_type", "prompt_tokens"),),
    unless=("input_length",),
    names=OWN_NAMES,
    time_unit="s",
    global_ids=True,
    unpack=_requests,
)
