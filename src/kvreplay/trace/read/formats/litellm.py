"""LiteLLM's standard logging payloads, and the rows of its spend log."""

from collections.abc import Iterator
from typing import Any

from kvreplay.trace.read.formats.format import Format, Record, embedded_json, member, nested
from kvreplay.trace.read.formats.responses import read_reply, read_usage
from kvreplay.trace.read.formats.unpacking import (
    OWN_NAMES,
    Unpacking,
    elapsed_ns,
    first_given,
    given,
)
from kvreplay.words.notices import notice

_REDACTED = "redacted-by-litellm"
_CUT = "litellm_truncated"


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    if reason := _why_left_out(record):
        file.left_out[reason] += 1
        return
    start, end = member(record, "startTime"), member(record, "endTime")
    reply = read_reply(member(record, "response"))
    e2e_ns = elapsed_ns(start, end)
    ttft_ns = elapsed_ns(start, member(record, "completionStartTime"))
    _, _, cached = read_usage(nested(record, "metadata.usage_object"))
    row = given(
        timestamp=start,
        input_length=member(record, "prompt_tokens"),
        output_length=member(record, "completion_tokens"),
        session_id=nested(record, "session_id"),
        model=nested(record, "model"),
        ttft_ns=None if ttft_ns == e2e_ns else ttft_ns,  # it is the end, unless streamed
        e2e_ns=e2e_ns,
        cached_tokens=first_given(reply.cached_tokens, cached),
    )
    if len(reply.choices) > 1:
        file.warn(notice("choices_summed"))
    yield row | _prompt(record, reply.choices, file)


def _why_left_out(record: Record) -> str | None:
    if str(member(record, "status")).lower() == "failure":
        return "that failed"
    if str(member(record, "cache_hit")).lower() == "true":
        return "that LiteLLM answered from its own cache"
    call = str(nested(record, "call_type") or "completion").lower()
    if not any(
        word in call for word in ("completion", "responses", "messages", "generate", "pass")
    ):
        return "of other calls than generation"
    return None


def _prompt(record: Record, choices: list[Any], file: Unpacking) -> Record:
    """Nothing where prompts are not stored: the spend log then has `{}`."""

    def parameter(name: str) -> Any:
        places = ("", "proxy_server_request.", "model_parameters.", "model_parameters.extra_body.")
        found = (embedded_json(nested(record, place + name)) for place in places)
        return next(filter(None, found), None)

    messages = parameter("messages")
    if not messages or _REDACTED in (text := str(messages)):
        return {}
    if _CUT in text:
        file.warn(notice("prompts_cut_short"))
    return given(
        messages=[{"role": "user", "content": messages}] if isinstance(messages, str) else messages,
        tools=parameter("tools"),
        system=parameter("system"),
        cache_salt=parameter("cache_salt"),
        output_text=choices or None,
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
