"""What an OpenAI- or Anthropic-style API answered, streamed or not, in one shape."""

from typing import Any, NamedTuple

from kvreplay.tables.cells import shown
from kvreplay.trace.read.formats.format import Record, embedded_json, member, nested
from kvreplay.trace.read.formats.unpacking import first_given


class Reply(NamedTuple):
    """A value is None where the log does not have it, and is not yet checked."""

    prompt_tokens: Any
    output_tokens: Any  # of all the choices
    cached_tokens: Any
    choices: list[Any]  # as Chat Completions gives them
    output_items: list[Any]  # as the Responses API gives them
    created: Any
    id: Any


def read_reply(body: Any) -> Reply:
    body = embedded_json(body)
    if isinstance(body, str):  # server-sent events
        lines = (line.strip() for line in body.split("\n"))
        body = [embedded_json(line[5:]) for line in lines if line.startswith("data:")]
    if isinstance(body, list):
        body = _joined(body)
    items = _listed(member(body, "output"))
    choices = _listed(member(body, "choices"))
    content = member(body, "content") or [
        part
        for item in items
        if member(item, "type") == "message"
        for part in _listed(member(item, "content"))
    ]
    if content and not choices:
        choices = [{"message": {"content": content}}]
    created = nested(body, "created", "created_at")
    return Reply(*read_usage(member(body, "usage")), choices, items, created, member(body, "id"))


def read_usage(usage: Any) -> tuple[Any, Any, Any]:
    """Tokens of the whole prompt, of the output, and of the prompt's part that was cached."""
    prompt = nested(usage, "prompt_tokens")
    if prompt is None:
        prompt = as_count(nested(usage, "input_tokens"))
        # Anthropic's input_tokens leaves out what was read from its cache or written to it.
        for name in ("cache_creation_input_tokens", "cache_read_input_tokens"):
            if not isinstance(part := as_count(first_given(nested(usage, name), 0)), int):
                raise ValueError(f"{name} is {shown(part)}; expected a whole number")
            if part and not isinstance(prompt, int):
                raise ValueError(f"input_tokens is {shown(prompt)}; expected a whole number")
            prompt = prompt + part if part else prompt
    cached = nested(
        usage,
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "cache_read_input_tokens",
        "prompt_cache_hit_tokens",
    )
    return prompt, nested(usage, "completion_tokens", "output_tokens"), cached


def as_count(value: Any) -> Any:
    """As an integer if it is plainly one, as `8.0` and `"8"` are; otherwise as it is."""
    is_digits = isinstance(value, str) and value.strip().removesuffix(".0").isdecimal()
    if is_digits and len(value) < 16:
        return int(float(value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _joined(events: list[Any]) -> Record:
    """The body that a stream's events add up to. Counts are cumulative, so the last one holds."""
    body: Record = {}
    usage: Record = {}
    texts: dict[str, list[str]] = {}
    for event in events:
        whole = nested(event, "message", "response") or event
        for name in ("id", "created", "created_at", "output"):
            body[name] = member(whole, name) or body.get(name)
        if isinstance(counts := member(whole, "usage"), dict):
            usage |= {name: count for name, count in counts.items() if count is not None}
        for choice in _listed(member(event, "choices")):
            text = nested(choice, "delta.content", "text")
            texts.setdefault(str(member(choice, "index") or 0), []).append(str(text or ""))
        if isinstance(text := nested(event, "delta.text"), str):
            texts.setdefault("0", []).append(text)
    choices = [{"message": {"content": "".join(parts)}} for parts in texts.values()]
    return body | {"usage": usage, "choices": choices}


def _listed(value: Any) -> list[Any]:
    value = embedded_json(value)
    return value if isinstance(value, list) else []
