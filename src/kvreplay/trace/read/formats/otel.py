"""OpenTelemetry's GenAI spans, vLLM's and SGLang's among them: in OTLP's JSON, or plain."""

import re
from collections.abc import Iterator
from typing import Any

from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import (
    Record,
    embedded_json,
    first_given,
    given,
    listed,
    member,
    nested,
)
from kvreplay.trace.read.formats.responses import requests_of
from kvreplay.trace.read.formats.unpacking import (
    FAILED,
    OWN_NAMES,
    SOURCES,
    OtelSpan,
    Unpacking,
    elapsed_ns,
)
from kvreplay.trace.read.formats.usage import read_usage

_NESTING = ("resourceSpans", "scopeSpans", "spans")
# Prefixes of token counts: in the conventions, OpenLLMetry, OpenInference and Vercel's SDK.
_USAGE = ("gen_ai.usage.", "llm.usage.", "llm.token_count.", "ai.usage.")
# These report the sum of the requests within them.
_ENCLOSING = re.compile(r"agent|workflow|tool|chain|^ai\.(generate|stream)[a-z]+$")
_GENERATION = re.compile(r"chat|completion|generate|messages|responses|llm|dostream")
_INDEXED = r"{}\.(\d+)\.(?:message\.)?(.+)"


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    spans = [record]
    for key in _NESTING:
        spans = [inner for outer in spans for inner in _within(outer, key)]
    for span in spans:
        yield from _request(span, file)


def _within(outer: Any, key: str) -> list[Any]:
    inner = member(outer, key)
    return inner if isinstance(inner, list) else [outer]


def _request(span: Any, file: Unpacking) -> Iterator[Record]:
    attributes = _attributes(embedded_json(member(span, "attributes")))

    def value(*names: str) -> Any:
        return first_given(*(attributes.get(f"gen_ai.{name}") for name in names))

    def other(*names: str) -> Any:
        return first_given(*map(attributes.get, names))

    usage = {
        name.removeprefix(start): count
        for name, count in attributes.items()
        for start in _USAGE
        if name.startswith(start)
    }
    usage |= given(prompt_tokens=usage.pop("prompt", None))
    messages = value("input.messages", "prompt") or other("ai.prompt.messages")
    messages = messages or _indexed(attributes, r"(?:gen_ai\.prompt|llm\.input_messages)")
    operation = value("operation.name") or other("openinference.span.kind", "ai.operationId")
    operation, has_counts = str(operation or "").lower(), read_usage(usage).prompt is not None
    trace = nested(span, "traceId", "context.trace_id")
    own, parent = (
        trace and (name := nested(span, *paths)) and f"{trace} {name}"
        for paths in (("spanId", "context.span_id"), ("parentSpanId", "parent_id"))
    )
    if own:
        file.spans[own] = OtelSpan(parent or None, "agent" in operation, "tool" in operation)
    if _ENCLOSING.search(operation):
        return
    if operation and not _GENERATION.search(operation):
        file.left_out["of other operations than generation"] += has_counts
        return
    if not (has_counts or messages):
        file.left_out["whose span has no token counts or messages"] += bool(operation)
        return
    status = str(nested(span, "status.code", "status.status_code"))
    if other("error.type") or status.endswith(("2", "ERROR")):
        file.left_out[FAILED] += 1
        return
    start = nested(span, "startTimeUnixNano", "start_time")
    end = nested(span, "endTimeUnixNano", "end_time")
    e2e_s, elapsed = value("latency.e2e"), elapsed_ns(start, end, 1)
    row = given(
        timestamp=start,
        session_id=value("conversation.id") or other("session.id") or (trace and f"trace {trace}"),
        stop_reason=value("response.finish_reasons") or other("ai.response.finishReason"),
        model=value("request.model", "response.model") or other("llm.model_name", "ai.model.id"),
        ttft_s=value("latency.time_to_first_token", "response.time_to_first_chunk"),
        e2e_s=elapsed / 1e9 if e2e_s is None and elapsed is not None else e2e_s,
        request_id=own,
        inside=parent,
        cache_inside=1,  # as the conventions ask
    )
    if messages:
        reply = value("output.messages", "output.text", "completion", "output")
        reply = reply or _indexed(attributes, r"(?:gen_ai\.completion|llm\.output_messages)")
        row |= given(
            messages=_messages(messages),
            system=_parts(value("system_instructions")),
            tools=value("tool.definitions"),
            output_text=_messages(reply)[0] if reply else None,
        )
    row[SOURCES] = attributes, span
    yield from requests_of(row, usage, value("request.n", "request.choice.count"), file)


def _indexed(attributes: Record, start: str) -> list[Record]:
    """Messages that are spread over attributes, such as `gen_ai.prompt.0.content`."""
    messages: dict[int, Record] = {}
    for name, part in sorted(attributes.items()):
        if match := re.fullmatch(_INDEXED.format(start), name):
            message = messages.setdefault(int(match[1]), {"content": []})
            if match[2] == "role":
                message["role"] = part
            elif not match[2].endswith(("type", "finish_reason")):
                message["content"].append(part)
    return [messages[index] for index in sorted(messages)]


def _attributes(attributes: Any) -> Record:
    if isinstance(attributes, list):
        return {str(member(each, "key")): _plain(member(each, "value")) for each in attributes}
    return attributes if isinstance(attributes, dict) else {}


def _plain(value: Any) -> Any:
    """OTLP wraps a value in an object whose one key names its type."""
    if not isinstance(value, dict) or len(value) != 1:
        return value
    ((kind, inner),) = value.items()
    if kind == "arrayValue":
        return [_plain(each) for each in _within(inner, "values")]
    return _attributes(member(inner, "values")) if kind == "kvlistValue" else inner


def _messages(messages: Any) -> list[Any]:
    """Bare text is one message."""
    if not (found := listed(messages)):
        return [{"role": "user", "content": messages}]
    return [
        {"role": member(one, "role"), "content": _parts(parts)}
        if (parts := member(one, "parts"))
        else one
        for one in found
    ]


def _parts(parts: Any) -> Any:
    if not isinstance(parts := embedded_json(parts), list):
        return parts
    return [member(part, "content") if member(part, "type") == "text" else part for part in parts]


OTEL = Format(
    "otel",
    marks=(
        ("resourceSpans",),
        ("spans.attributes",),
        *(("attributes", name) for name in ("span_id", "context.span_id")),
    ),
    unless=("input_length", "input_tokens", "messages"),
    names=OWN_NAMES | {"inside": ("inside",)},
    time_unit="ns",
    global_ids=True,
    unpack=_requests,
)
