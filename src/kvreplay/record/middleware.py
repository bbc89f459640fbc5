"""The ASGI middleware. While a request runs, it only adds questions, keeps bytes and times."""

import asyncio
import os
import time
from contextlib import closing

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvreplay.errors import KvreplayError
from kvreplay.record.asking import Asker, Questions
from kvreplay.record.exchange import Api, Exchange, api_at
from kvreplay.record.hiding import Hiding
from kvreplay.record.listening import say
from kvreplay.record.options import RecordOptions
from kvreplay.record.recording import Recording
from kvreplay.record.sockets import SocketWatcher

_ENVIRONMENT_PREFIX = "KVREPLAY_RECORD_"
_CLIENT_CLOSED = 499  # as nginx logs it
_REJECTIONS = (400, 422, 500)  # with which servers and gateways refuse a member that they lack


class RecordMiddleware:
    """`vllm serve --middleware` passes only the app, so the options then come from the
    environment: KVREPLAY_RECORD_OUT for `--out`, and so on."""

    def __init__(self, app: ASGIApp, recording: Recording | None = None) -> None:
        self.app = app
        self._open = 0  # exchanges
        self.recording = recording or _recording_from_environment()
        if self.recording:
            self._asker = Asker(self.recording.options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["type"] == "http" and scope["method"] == "POST"
        if self.recording and scope["type"] == "lifespan":
            await self.app(scope, self._closing(self.recording, receive), send)
        elif self.recording and is_post and (api := api_at(scope["path"])):
            await self._watch(self.recording, api, scope, receive, send)
        elif self.recording and scope["type"] == "websocket" and api_at(scope["path"]):
            with closing(SocketWatcher(self.recording, receive, send)) as watcher:
                await self.app(scope, watcher.receive, watcher.send)
        else:
            await self.app(scope, receive, send)

    def _closing(self, recording: Recording, receive: Receive) -> Receive:
        async def receive_and_close() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                # The server has just cancelled the open exchanges. Let them be submitted.
                deadline_s = time.monotonic() + 1
                while self._open and time.monotonic() < deadline_s:
                    await asyncio.sleep(0.01)
                await asyncio.to_thread(recording.close)
            return message

        return receive_and_close

    async def _watch(
        self, recording: Recording, api: Api, scope: Scope, receive: Receive, send: Send
    ) -> None:
        start_s = time.perf_counter()
        encoding = Headers(raw=list(scope["headers"])).get("content-encoding", "")
        exchange = Exchange(api, time.time_ns() // 10**6, encoding)

        async def receive_and_keep() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                exchange.request_parts.append(message.get("body", b""))
            elif not exchange.response_ended:  # servers also report the normal end in this way
                exchange.client_left = True
            return message

        def keeping(onward: Send) -> Send:
            async def keep_and_send(message: Message) -> None:
                if not exchange.client_left:
                    _keep(exchange, message, 1000 * (time.perf_counter() - start_s))
                await onward(message)

            return keep_and_send

        self._open += 1
        try:
            if api not in ("chat", "completions") or encoding:
                return await self.app(scope, receive_and_keep, keeping(send))
            original, rejected = await Request(scope, receive_and_keep).body(), None
            for body, asked in self._asker.attempts(original):
                shown = keeping(Hiding(send, asked) if any(asked) else send)
                if not (status := await self._ask(scope, body, asked, receive_and_keep, shown)):
                    break
                if status != 500:  # a 500 may be transient, so learn nothing from it
                    rejected = rejected or asked
            if rejected and exchange.status == 200:
                self._asker.learn(original, rejected, asked)
        except ClientDisconnect:  # before its request was whole, so the server had no work
            exchange.status = _CLIENT_CLOSED
        except asyncio.CancelledError:
            exchange.was_cut = True
            raise
        finally:
            self._open -= 1
            exchange.ended_ms = 1000 * (time.perf_counter() - start_s)
            recording.submit(exchange)

    async def _ask(
        self, scope: Scope, body: bytes, asked: Questions, receive: Receive, send: Send
    ) -> int | None:
        """Send one attempt. Returns a status that may reject our questions, and hides it."""
        waiting: list[Message] = [{"type": "http.request", "body": body}]
        rejection: int | None = None
        if any(asked):
            scope = dict(scope)
            headers = MutableHeaders(scope=scope)
            del headers["transfer-encoding"], headers["accept-encoding"]  # Hiding needs plain bytes
            headers["content-length"] = str(len(body))

        async def receive_again() -> Message:
            return waiting.pop() if waiting else await receive()

        async def send_unless_rejected(message: Message) -> None:
            nonlocal rejection
            if any(asked) and message.get("status") in _REJECTIONS:
                rejection = message["status"]
            if rejection is None:
                await send(message)

        await self.app(scope, receive_again, send_unless_rejected)
        return rejection


def _keep(exchange: Exchange, message: Message, at_ms: float) -> None:
    if message["type"] == "http.response.start":
        headers = Headers(raw=[(name.lower(), value) for name, value in message.get("headers", [])])
        exchange.status = message["status"]
        exchange.is_stream = "text/event-stream" in headers.get("content-type", "")
        exchange.response_encoding = headers.get("content-encoding", "")
    elif message["type"] == "http.response.body":
        exchange.response_parts.append((at_ms, message.get("body", b"")))
        exchange.response_ended = not message.get("more_body", False)


def _recording_from_environment() -> Recording | None:
    given = {
        name: os.environ.get(_ENVIRONMENT_PREFIX + name.upper()) or None
        for name in RecordOptions.__struct_fields__
    }
    try:
        return Recording(RecordOptions.take(given))
    except KvreplayError as error:  # raised here, it would fail each of the server's requests
        say(
            f"error: kvreplay is not recording: {error} "
            f"(here --out is {_ENVIRONMENT_PREFIX}OUT, and so on)"
        )
        return None
