"""What a request of each API asks the model to read."""

import json
from dataclasses import dataclass, field
from typing import Any

from kvreplay.record.exchange import Api
from kvreplay.record.messages import messages_of, tools_of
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
    from_person: bool | None = None  # False after a tool's result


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
    opening = chat_pieces([], tools_of(request), request.get("system", request.get("instructions")))
    is_stored = api == "responses"
    messages = messages_of((request.get("input") or []) if is_stored else request["messages"])
    history = conversation_of(request) or request.get("previous_response_id")
    return [
        SentPrompt(
            scope,
            opening,
            history if is_stored else None,
            [message.piece for message in messages],
            has_media=any(message.has_media for message in messages),
            from_person=messages[-1].role != "tool" if messages else None,
        )
    ]


def conversation_of(request: dict[str, Any]) -> str | None:
    conversation = request.get("conversation")
    return conversation.get("id") if isinstance(conversation, dict) else conversation
