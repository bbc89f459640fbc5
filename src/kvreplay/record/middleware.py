"""The ASGI middleware. On a request's path it only keeps bytes and reads the clock."""

import asyncio
import os
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvreplay.errors import KvreplayError
from kvreplay.record.asking import asking
from kvreplay.record.exchange import Api, Exchange, api_at
from kvreplay.record.listening import say
from kvreplay.record.options import RecordOptions
from kvreplay.record.recording import Recording

_ENVIRONMENT_PREFIX = "KVREPLAY_RECORD_"


class RecordMiddleware:
    """`vllm serve --middleware` passes only the app, so the options then come from the
    environment: KVREPLAY_RECORD_OUT for `--out`, and so on."""

    def __init__(self, app: ASGIApp, recording: Recording | None = None) -> None:
        self.app = app
        self.recording = recording or _recording_from_environment()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["type"] == "http" and scope["method"] == "POST"
        if self.recording and scope["type"] == "lifespan":
            await self.app(scope, _closing(self.recording, receive), send)
        elif self.recording and is_post and (api := api_at(scope["path"])):
            await self._watch(self.recording, api, scope, receive, send)
        else:
            await self.app(scope, receive, send)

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

        async def keep_and_send(message: Message) -> None:
            if not exchange.client_left:
                _keep(exchange, message, 1000 * (time.perf_counter() - start_s))
            await send(message)

        options = recording.options
        app_receive: Receive = receive_and_keep
        try:
            if api in ("chat", "completions") and (options.ask_usage or options.ask_token_ids):
                try:
                    scope, app_receive = await asking(scope, receive_and_keep, options)
                except ClientDisconnect:
                    return
            await self.app(scope, app_receive, keep_and_send)
        finally:
            recording.submit(exchange)


def _keep(exchange: Exchange, message: Message, at_ms: float) -> None:
    if message["type"] == "http.response.start":
        headers = Headers(raw=[(name.lower(), value) for name, value in message.get("headers", [])])
        exchange.status = message["status"]
        exchange.is_stream = "text/event-stream" in headers.get("content-type", "")
        exchange.response_encoding = headers.get("content-encoding", "")
    elif message["type"] == "http.response.body":
        exchange.response_parts.append((at_ms, message.get("body", b"")))
        exchange.response_ended = not message.get("more_body", False)


def _closing(recording: Recording, receive: Receive) -> Receive:
    async def receive_and_close() -> Message:
        message = await receive()
        if message["type"] == "lifespan.shutdown":
            await asyncio.to_thread(recording.close)
        return message

    return receive_and_close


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
