"""The messages and tools of every API in one form, so that one prompt is one text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvreplay.trace.read.content import chat_pieces

_ROLES = {"developer": "system", "function": "tool"}
# Chat templates leave reasoning out of a later turn.
_REASONING = ("thinking", "redacted_thinking", "reasoning")
_CALLS = ("tool_use", "function_call", "custom_tool_call")
# The member that holds a tool's result, by the type of the part.
_RESULTS = {
    "tool_result": "content",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
}


@dataclass
class Message:
    role: str
    parts: list[Any] = field(default_factory=list)  # texts, and objects as the API has them
    calls: list[Any] = field(default_factory=list)  # each a name and its arguments, with no id

    def add_call(self, call: dict[str, Any]) -> None:
        call = call.get("function") or call.get("custom") or call
        arguments: Any = call.get("arguments", call.get("input"))
        with suppress(TypeError, ValueError):  # clients parse them, and write them anew
            arguments = json.loads(arguments)
        self.calls.append([call.get("name"), arguments or {}])

    @property
    def has_media(self) -> bool:
        return any(isinstance(part, dict) and "text" not in part for part in self.parts)

    @property
    def piece(self) -> str:
        message = {"role": self.role, "content": self.parts, "tool_calls": self.calls}
        (piece,) = chat_pieces([message])
        return piece


def messages_of(items: Any) -> list[Message]:
    """Our messages, from those of Chat or Anthropic, or from the items of Responses."""
    found: list[Message] = []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        for message in _split(item):
            if found and found[-1].role == message.role == "assistant":
                found[-1].parts += message.parts
                found[-1].calls += message.calls
            else:
                found.append(message)
    return found


def _split(item: dict[str, Any]) -> Iterator[Message]:
    """Anthropic has a tool's result inside the user's message, and Responses as an item."""
    if "role" not in item:
        is_said = item.get("type") in (*_CALLS, *_REASONING)
        item = {"role": "assistant" if is_said else "tool", "content": [item]}
    own = Message(_ROLES.get(item["role"], item["role"]))
    for part in _parts(item.get("content")):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _CALLS:
            own.add_call(part)
        elif kind in _RESULTS:
            yield Message("tool", _parts(part.get(_RESULTS[kind])))
        elif kind not in _REASONING:
            own.parts.append(part)
    for call in filter(None, [*(item.get("tool_calls") or ()), item.get("function_call")]):
        own.add_call(call)
    if own.parts or own.calls:
        yield own


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [] if content is None else [content]


def tools_of(request: dict[str, Any]) -> list[Any]:
    def plain(tool: dict[str, Any]) -> Any:
        tool = tool.get("function") or tool
        schema = tool.get("parameters") or tool.get("input_schema")
        return tool if schema is None else [tool.get("name"), tool.get("description"), schema]

    return list(map(plain, request.get("tools") or request.get("functions") or ()))
