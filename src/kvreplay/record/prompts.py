"""What a request of each API asks the model to read."""

import json
from dataclasses import dataclass, field
from typing import Any

from kvreplay.record.exchange import Api
from kvreplay.trace.read.content import Tokens, chat_pieces, read_tokens

# Requests that differ in one of these share no KV. vLLM names an adapter as a model, and has
# `cache_salt`; `extra_key` and `lora_path` are SGLang's, and `lora` is llama.cpp's.
_CACHE_SCOPE = ("model", "cache_salt", "extra_key", "lora_path", "lora")


@dataclass
class SentPrompt:
    scope: str
    opening: list[str] = field(default_factory=list)  # what comes before a stored history
    history: str | None = None  # the id of turns that the server keeps, in the Responses API
    pieces: list[str] = field(default_factory=list)
    tokens: Tokens | None = None
    has_media: bool = False


def prompts_of(api: Api, request: dict[str, Any]) -> list[SentPrompt]:
    """One prompt, except that a completions request may hold several."""
    scope = json.dumps([request.get(name) for name in _CACHE_SCOPE], sort_keys=True)
    if api == "completions":
        prompt = request["prompt"]
        is_batch = isinstance(prompt, list) and isinstance(prompt[0], str | list)
        return [
            SentPrompt(scope, pieces=[each])
            if isinstance(each, str)
            else SentPrompt(scope, tokens=read_tokens(each))
            for each in (prompt if is_batch else [prompt])
        ]
    tools = request.get("tools") or request.get("functions")
    if api == "responses":
        opening = chat_pieces([], tools, request.get("instructions"))
        history = conversation_of(request) or request.get("previous_response_id")
        return [
            SentPrompt(
                scope, opening, history, chat_pieces(_as_messages(request.get("input") or []))
            )
        ]
    messages = request["messages"]
    pieces = chat_pieces(messages, tools, request.get("system"))
    return [SentPrompt(scope, pieces=pieces, has_media=any(map(_has_media, messages)))]


def conversation_of(request: dict[str, Any]) -> str | None:
    conversation = request.get("conversation")
    return conversation.get("id") if isinstance(conversation, dict) else conversation


def _as_messages(items: Any) -> list[Any]:
    """A Responses input. Tool calls, their results and reasoning are items without a role."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    return [
        item if "role" in item else {"role": item.get("type"), "content": [item]} for item in items
    ]


def _has_media(message: dict[str, Any]) -> bool:
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return any(isinstance(part, dict) and "text" not in part for part in parts)
