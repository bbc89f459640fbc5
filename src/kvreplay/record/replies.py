"""What the response of each API says: token counts, the first token's time, and how it ended."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from kvreplay.record.exchange import Exchange
from kvreplay.record.messages import Message, messages_of
from kvreplay.trace.read.formats.records import nested
from kvreplay.trace.read.formats.usage import read_usage

# The members of a message, a delta or a content block that hold no generated text.
_NOT_GENERATED = {"role", "type", "id", "index", "signature", "status", "call_id"}


@dataclass
class SeenChoice:
    text_bytes: int = 0  # with its reasoning and calls
    token_ids: list[int] = field(default_factory=list)
    texts: list[Any] = field(default_factory=list)
    calls: defaultdict[Any, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    prompt_token_ids: list[int] | None = None
    is_finished: bool = False

    def add_to_call(self, index: Any, name: str | None, arguments: str | None) -> None:
        call = self.calls[index]
        call["name"] = call.get("name", "") + (name or "")
        call["arguments"] = call.get("arguments", "") + (arguments or "")

    @property
    def message(self) -> Message:
        """The reply, as a next turn's prompt would repeat it."""
        said = {"role": "assistant", "content": self.texts, "tool_calls": [*self.calls.values()]}
        return next(iter(messages_of([said])), Message("assistant"))


@dataclass
class SeenReply:
    choices: defaultdict[int, SeenChoice] = field(default_factory=lambda: defaultdict(SeenChoice))
    id: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None  # of all choices together
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    shows_reasoning: bool = False
    hides_reasoning: bool = False
    opens_with_call: bool = False  # of a tool, whose first tokens a parser holds back
    first_token_ms: float | None = None
    end_ms: float = 0.0
    timings: dict[str, Any] = field(default_factory=dict)  # vLLM's `metrics`
    has_error: bool = False
    refusal: str | None = None  # the status of an error in the stream, before any work

    def milliseconds(self, name: str) -> float | None:
        value = self.timings.get(name) if isinstance(self.timings, dict) else None
        return value if isinstance(value, int | float) and 0 <= value < 1e9 else None

    @property
    def has_reasoning(self) -> bool:
        return bool(self.shows_reasoning or self.hides_reasoning or self.reasoning_tokens)

    @property
    def is_finished(self) -> bool:
        return bool(self.choices) and all(each.is_finished for each in self.choices.values())


def reply_of(exchange: Exchange) -> SeenReply:
    reply = SeenReply()
    read = {"responses": _read_responses, "messages": _read_messages}.get(exchange.api, _read_chat)
    for at_ms, event in exchange.events():
        reply.end_ms = at_ms
        if event.get("error") or "error" in (event.get("type"), event.get("object")):
            reply.has_error = True
            codes = str(event.get("status")), str(nested(event, "error.code", "code"))
            refusal = next((code for code in codes if re.fullmatch(r"4\d\d", code)), None)
            reply.refusal = refusal if reply.first_token_ms is None else None
            break
        read(reply, event)
        reply.timings = (event.get("response") or event).get("metrics") or reply.timings
        if reply.first_token_ms is None and any(
            choice.text_bytes or choice.token_ids for choice in reply.choices.values()
        ):
            reply.first_token_ms = at_ms
            has_ids = any(choice.token_ids for choice in reply.choices.values())
            reply.opens_with_call = not has_ids and _is_call(event)
    # After hidden reasoning, the first text that is sent is far from the first token.
    is_hidden = reply.hides_reasoning or (reply.reasoning_tokens and not reply.shows_reasoning)
    has_every_id = sum(len(c.token_ids) for c in reply.choices.values()) == reply.output_tokens
    if not exchange.is_stream or (is_hidden and not has_every_id) or reply.opens_with_call:
        # The server's own TTFT leaves out its queue and its front end, which a client waits for.
        decode_ms = reply.milliseconds("generation_time_ms")
        is_timed = decode_ms is not None and decode_ms < reply.end_ms
        reply.first_token_ms = reply.end_ms - (decode_ms or 0) if is_timed else None
    return reply


def _is_call(event: dict[str, Any]) -> bool:
    """Whether the event is part of a tool call, in any of the APIs."""
    deltas = [event.get("delta"), *(part.get("delta") for part in event.get("choices") or [])]
    return event.get("type") == "response.function_call_arguments.delta" or any(
        isinstance(each, dict) and (each.get("tool_calls") or "partial_json" in each)
        for each in deltas
    )


def _read_chat(reply: SeenReply, event: dict[str, Any]) -> None:
    """OpenAI's chat and completions."""
    for part in event.get("choices") or []:
        choice = reply.choices[part.get("index") or 0]
        said = part.get("delta") or part.get("message") or {"text": part.get("text")}
        choice.text_bytes += _text_bytes(said)
        choice.token_ids += part.get("token_ids") or []
        choice.texts += [said["content"]] if said.get("content") else []
        for place, call in enumerate(said.get("tool_calls") or []):
            named = call.get("function") or call.get("custom") or {}
            choice.add_to_call(
                call.get("index", place),
                named.get("name"),
                named.get("arguments") or named.get("input"),
            )
        choice.prompt_token_ids = choice.prompt_token_ids or part.get("prompt_token_ids")
        choice.is_finished |= bool(part.get("finish_reason"))
        reply.has_error |= part.get("finish_reason") in ("abort", "error")
        reply.shows_reasoning |= bool(said.get("reasoning") or said.get("reasoning_content"))
    if event.get("prompt_token_ids"):
        reply.choices[0].prompt_token_ids = event["prompt_token_ids"]
    if usage := event.get("usage"):
        _take_usage(reply, usage)


def _read_responses(reply: SeenReply, event: dict[str, Any]) -> None:
    choice, kind = reply.choices[0], event.get("type") or ""
    if kind.endswith(".delta"):
        choice.text_bytes += _text_bytes(event.get("delta"))
        reply.shows_reasoning |= kind == "response.reasoning_text.delta"
    response = event.get("response") or (event if "output" in event else {})
    reply.has_error |= response.get("status") in ("failed", "cancelled")
    if response.get("status") in ("completed", "incomplete"):  # incomplete: cut at max tokens
        reply.id, choice.is_finished = response.get("id"), True
        kinds = [item.get("type") for item in response.get("output") or []]
        reply.hides_reasoning |= "reasoning" in kinds and not reply.shows_reasoning
        for message in messages_of(response.get("output") or []):
            choice.texts += message.parts
            for name, arguments in message.calls:
                choice.calls[len(choice.calls)] = {"name": name, "input": arguments}
        if response is event:
            choice.text_bytes = _text_bytes(response["output"])
        _take_usage(reply, response.get("usage") or {})


def _take_usage(reply: SeenReply, usage: dict[str, Any]) -> None:
    found = read_usage(usage)
    reply.input_tokens, reply.output_tokens, reply.cached_tokens, reply.reasoning_tokens = found


def _read_messages(reply: SeenReply, event: dict[str, Any]) -> None:
    """Anthropic's Messages."""
    choice, kind = reply.choices[0], event.get("type")
    if kind == "content_block_delta":
        delta = event["delta"]
        choice.text_bytes += _text_bytes(delta)
        choice.texts += [delta["text"]] if delta.get("text") else []
        reply.shows_reasoning |= bool(delta.get("thinking"))
        reply.hides_reasoning |= "signature" in delta and not reply.shows_reasoning
        if "partial_json" in delta:
            choice.add_to_call(event.get("index"), None, delta["partial_json"])
    elif kind == "content_block_start":
        block = event.get("content_block") or {}
        reply.hides_reasoning |= block.get("type") == "redacted_thinking"
        if block.get("type") == "tool_use":
            choice.add_to_call(event.get("index"), block.get("name"), None)
    elif kind == "message":
        choice.texts = event.get("content") or []
        choice.text_bytes = _text_bytes(choice.texts)
        reply.shows_reasoning = any("thinking" in str(part.get("type")) for part in choice.texts)
    choice.is_finished |= kind in ("message", "message_stop")
    prompt, output, cached, _ = read_usage((event.get("message") or event).get("usage"))
    if kind != "message_start" and output is not None:  # the first count is a placeholder
        reply.output_tokens = output
    # A stream's last event may repeat the cache's counts, or give only the tokens beyond them.
    if prompt and (cached is not None or reply.cached_tokens is None):
        reply.input_tokens, reply.cached_tokens = prompt, cached


def _text_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(_text_bytes(part) for key, part in value.items() if key not in _NOT_GENERATED)
    if isinstance(value, list):
        return sum(map(_text_bytes, value))
    return len(value.encode(errors="surrogatepass")) if isinstance(value, str) else 0
