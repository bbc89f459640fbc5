"""The Responses API over a WebSocket, where each `response.create` is a request."""

import time
from collections import deque

import msgspec
from starlette.types import Message, Receive, Send

from kvreplay.record.asking import UNREADABLE
from kvreplay.record.exchange import Exchange
from kvreplay.record.recording import Recording

_ENDS = ("response.completed", "response.incomplete", "response.failed", "error")


class _SocketEvent(msgspec.Struct):
    type: str = ""


class SocketWatcher:
    """The server answers one request at a time, with the events of a stream."""

    def __init__(self, recording: Recording, receive: Receive, send: Send) -> None:
        self._recording, self._receive, self._send = recording, receive, send
        self._open: deque[tuple[float, Exchange]] = deque()  # with the clock at each one's arrival

    async def receive(self) -> Message:
        message = await self._receive()
        kind, data = _read(message)
        if kind == "response.create":
            now_ms = time.time_ns() // 10**6
            exchange = Exchange("responses", now_ms, "", [data], status=200, is_stream=True)
            self._open.append((time.perf_counter(), exchange))
        elif message["type"] == "websocket.disconnect":
            for _, exchange in self._open:
                exchange.client_left = True
        return message

    async def send(self, message: Message) -> None:
        kind, data = _read(message)
        if kind and self._open:
            start_s, exchange = self._open[0]
            event = b"data:" + data.replace(b"\n", b" ") + b"\n\n"
            exchange.response_parts.append((1000 * (time.perf_counter() - start_s), event))
            if kind in _ENDS:
                exchange.response_ended = True
                self._recording.submit(self._open.popleft()[1])
        await self._send(message)

    def close(self) -> None:
        for _, exchange in self._open:
            self._recording.submit(exchange)


def _read(message: Message) -> tuple[str, bytes]:
    data = (message.get("text") or "").encode(errors="replace")
    try:
        return msgspec.json.decode(data, type=_SocketEvent).type, data
    except UNREADABLE:
        return "", data
