"""Replies in OpenAI's form: whole, or as server-sent events."""

import time
from typing import Any
from uuid import uuid4

import msgspec

from kvreplay.live.ask import Ask, StreamOptions
from kvreplay.live.generation import Generation
from kvreplay.live.tokens import FILLER

DONE = b"data: [DONE]\n\n"


def server_sent(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class FillerReply:
    """`lengths` are the tokens that the reply has in each choice."""

    def __init__(self, ask: Ask, model: str, choices: list[Generation], lengths: list[int]) -> None:
        self.choices, self.lengths, self.sent = choices, lengths, [0] * len(choices)
        self._is_chat, self._copies = ask.is_chat, ask.fields.n or 1
        self._options = ask.fields.stream_options or StreamOptions()
        kind = "chat.completion" + ".chunk" * bool(ask.fields.stream)
        self._head = {
            "id": f"{'chatcmpl' if ask.is_chat else 'cmpl'}-{uuid4().hex}",
            "object": kind if ask.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._usual = [self._chunk(index, 2, None) for index in range(len(choices))]

    def whole(self) -> dict[str, Any]:
        choices = []
        for index, length in enumerate(self.lengths):
            text = FILLER * length
            message = {"role": "assistant", "content": text}
            said = {"message": message} if self._is_chat else {"text": text}
            choices.append(_choice(index, said, self._end(index)))
        return self._head | {"choices": choices, "usage": self._usage(self.lengths)}

    def events(self, index: int, count: int) -> bytes:
        """The server-sent events for a choice's next `count` tokens."""
        first, self.sent[index] = self.sent[index] + 1, self.sent[index] + count
        length, has_usage = self.lengths[index], self._options.continuous_usage_stats
        if first > 1 and self.sent[index] < length and not has_usage:
            return self._usual[index] * count
        return b"".join(
            self._chunk(index, number, self._end(index) if number == length else None)
            for number in range(first, first + count)
        )

    def ending(self, extra: dict[str, Any]) -> bytes:
        if self._options.include_usage:
            extra = extra | {"usage": self._usage(self.lengths)}
        return server_sent(self._head | {"choices": []} | extra) + DONE if extra else DONE

    def _chunk(self, index: int, number: int, end: str | None) -> bytes:
        delta = ({"role": "assistant"} if number == 1 else {}) | {"content": FILLER}
        said = {"delta": delta} if self._is_chat else {"text": FILLER}
        chunk = self._head | {"choices": [_choice(index, said, end)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage([number], self.choices[index : index + 1])
        return server_sent(chunk)

    def _end(self, index: int) -> str:
        return "length" if self.choices[index].is_capped else "stop"

    def _usage(self, lengths: list[int], of: list[Generation] | None = None) -> dict[str, Any]:
        distinct = of or self.choices[:: self._copies]
        prompt = sum(len(each.prompt.tokens) for each in distinct)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": sum(lengths),
            "total_tokens": prompt + sum(lengths),
            "prompt_tokens_details": {"cached_tokens": sum(e.cached_tokens for e in distinct)},
        }


def _choice(index: int, said: dict[str, Any], end: str | None) -> dict[str, Any]:
    return {"index": index, **said, "logprobs": None, "finish_reason": end}
