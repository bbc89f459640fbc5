"""Takes the answers to the recorder's own questions out of a response."""

import re

import msgspec
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from kvreplay.record.asking import UNREADABLE, Members, Questions

_EVENT_END = re.compile(rb"(\r?\n\r?\n)")
_IDS = ("token_ids", "prompt_token_ids")


class Hiding:
    """Wraps ASGI's `send`. An event that answers none of our questions keeps its bytes."""

    def __init__(self, send: Send, asked: Questions) -> None:
        self._send, self._asked = send, asked
        self._start: Message | None = None  # of a whole body, whose length is not yet known
        self._is_stream = self._passes = False
        self._unsent = bytearray()

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self._begin(message)
        elif message["type"] != "http.response.body" or self._passes:
            await self._send(message)
        else:
            self._unsent += message.get("body", b"")
            is_last = not message.get("more_body", False)
            if self._is_stream:
                await self._send({**message, "body": self._whole_events(is_last)})
            elif is_last and self._start:
                body = self._without_answers(bytes(self._unsent)) or bytes(self._unsent)
                MutableHeaders(scope=self._start)["content-length"] = str(len(body))
                await self._send(self._start)
                await self._send({**message, "body": body})

    async def _begin(self, message: Message) -> None:
        start = {**message, "headers": [(k.lower(), v) for k, v in message.get("headers", ())]}
        headers = MutableHeaders(scope=start)
        self._is_stream = "text/event-stream" in headers.get("content-type", "")
        self._passes = start["status"] != 200 or "content-encoding" in headers
        if self._passes:
            await self._send(message)
        elif self._is_stream:
            del headers["content-length"]
            await self._send(start)
        else:
            self._start = start

    def _whole_events(self, is_last: bool) -> bytes:
        *parts, rest = _EVENT_END.split(self._unsent)
        shown = bytearray()
        for event, end in zip(parts[::2], parts[1::2], strict=True):
            name, _, data = bytes(event).partition(b"data:")
            if (kept := self._without_answers(data)) is data:
                shown += event + end
            elif kept:
                shown += name + b"data: " + kept + end
        self._unsent = bytearray(rest)
        return bytes(shown + rest if is_last else shown)

    def _without_answers(self, data: bytes) -> bytes:
        """The JSON without our usage and token ids; empty if it held nothing else."""
        has_ids = self._asked.token_ids and b'token_ids"' in data
        if not (has_ids or (self._asked.usage and b'"usage"' in data)):
            return data
        try:
            reply = msgspec.json.decode(data, type=Members)
            choices = msgspec.json.decode(reply["choices"], type=list[Members])
        except (*UNREADABLE, KeyError):
            return data
        if self._asked.usage and not choices and "usage" in reply:
            return b""
        dropped = [_drop_ids(each) for each in (reply, *choices)] if has_ids else []
        if not any(dropped):
            return data
        # Asked for ids, vLLM also sends the tokens that a tool parser holds back.
        if self._is_stream and choices and all(map(_says_nothing, choices)):
            return b""
        return msgspec.json.encode({**reply, "choices": choices})


def _drop_ids(members: Members) -> bool:
    names = [name for name in _IDS if bytes(members.get(name, b"null")) != b"null"]
    for name in names:
        del members[name]
    return bool(names)


def _says_nothing(choice: Members) -> bool:
    rest = (bytes(value) for name, value in choice.items() if name != "index")
    return "delta" in choice and all(value in (b"null", b"{}") for value in rest)
