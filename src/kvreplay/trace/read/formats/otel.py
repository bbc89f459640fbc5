"""OpenTelemetry's GenAI spans, vLLM's and SGLang's among them: in OTLP's JSON, or plain."""

from collections.abc import Iterator
from typing import Any

from kvreplay.trace.read.formats.format import Format, Record, embedded_json, member, nested
from kvreplay.trace.read.formats.unpacking import (
    OWN_NAMES,
    Unpacking,
    elapsed_ns,
    first_given,
    given,
)
from kvreplay.words.notices import notice

_NESTING = ("resourceSpans", "scopeSpans", "spans")
# These report the sum of the requests within them.
_ENCLOSING = ("invoke_agent", "create_agent", "invoke_workflow", "execute_tool")
_GENERATION = (None, "chat", "text_completion", "generate_content")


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

    operation, length = value("operation.name"), value("usage.input_tokens", "usage.prompt_tokens")
    if operation not in _GENERATION:
        if length is not None and operation not in _ENCLOSING:
            file.left_out["of other operations than generation"] += 1
        return
    if length is None:
        if operation is not None:
            file.left_out["whose span has no token counts"] += 1
        return
    if str(value("request.n", "request.choice.count") or 1) != "1":
        file.warn(notice("span_choices_as_one"))
    if (output := value("usage.output_tokens", "usage.completion_tokens")) is None:
        file.warn(notice("span_has_no_output"))
    start = nested(span, "startTimeUnixNano", "start_time")
    end = nested(span, "endTimeUnixNano", "end_time")
    e2e_s, elapsed = value("latency.e2e"), elapsed_ns(start, end, 1)
    row = given(
        timestamp=start,
        input_length=length,
        output_length=first_given(output, 0),
        session_id=value("conversation.id"),
        model=value("request.model", "response.model"),
        ttft_s=value("latency.time_to_first_token", "response.time_to_first_chunk"),
        e2e_s=elapsed / 1e9 if e2e_s is None and elapsed is not None else e2e_s,
        cached_tokens=value("usage.cache_read.input_tokens", "usage.cached_tokens"),
    )
    if messages := value("input.messages"):
        row |= given(
            messages=_messages(messages),
            system=_parts(value("system_instructions")),
            tools=value("tool.definitions"),
            output_text=_messages(value("output.messages")),
        )
    yield row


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


def _messages(messages: Any) -> Any:
    if not isinstance(messages := embedded_json(messages), list):
        return messages
    return [
        {"role": member(one, "role"), "content": _parts(parts)}
        if (parts := member(one, "parts"))
        else one
        for one in messages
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
    names=OWN_NAMES,
    time_unit="ns",
    global_ids=True,
    unpack=_requests,
)
