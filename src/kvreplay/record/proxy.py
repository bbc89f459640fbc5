"""An ASGI app that passes each request to one server, and its response back."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from yarl import URL

# These describe one connection (RFC 9110, section 7.6.1), so a proxy does not pass them on.
_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}
_CONNECT_TIMEOUT_S = 30
# Under the 5 s after which vLLM closes an idle connection, or a request could meet it closing.
_KEEP_IDLE_S = 2


def upstream_session() -> aiohttp.ClientSession:
    """A client that adds nothing, keeps nothing, and limits neither streams nor their length."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_IDLE_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        trust_env=False,
        middlewares=(_no_redirects,),
    )


class UpstreamProxy:
    def __init__(self, upstream: str, session: aiohttp.ClientSession) -> None:
        self._origin = URL(upstream).origin()
        self._session = session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
            return
        if scope["type"] == "websocket":
            return await self._relay_socket(scope, receive, send)
        with suppress(ClientDisconnect):
            body = await Request(scope, receive).body()
            async with asyncio.TaskGroup() as tasks:
                relay = tasks.create_task(self._relay(scope, body, receive, send))
                # All that is left to receive is the client's leaving, which stops the server too.
                leaving = asyncio.ensure_future(receive())
                leaving.add_done_callback(lambda _: relay.cancel())
                relay.add_done_callback(lambda _: leaving.cancel())

    async def _relay(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        if not scope["raw_path"].startswith(b"/"):
            await _error(400, "expected a path")(scope, receive, send)
            return
        url, headers = self._url(scope), _request_headers(scope)
        try:
            response = await self._session.request(
                scope["method"], url, headers=headers, data=body or None, allow_redirects=False
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = f"the upstream server did not answer ({type(error).__name__})"
            await _error(502, cause)(scope, receive, send)
            return
        # If the server breaks off, so do we: ending the body would make a cut reply look whole.
        with suppress(aiohttp.ClientError):
            async with response:
                start = {"status": response.status, "headers": _end_to_end(response.raw_headers)}
                await send({"type": "http.response.start", **start})
                is_sized = response.content_length is not None
                async for part in response.content.iter_any():
                    # A client that knows the length may leave as soon as it has the last byte.
                    is_last = is_sized and response.content.at_eof()
                    await send(
                        {"type": "http.response.body", "body": part, "more_body": not is_last}
                    )
                    if is_last:
                        return
                await send({"type": "http.response.body"})

    async def _relay_socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = WebSocket(scope, receive, send)
        if not scope["raw_path"].startswith(b"/"):
            return await client.send_denial_response(_error(400, "expected a path"))
        # These headers belong to the client's handshake, and the upstream gets its own.
        headers = [
            pair for pair in _request_headers(scope) if not pair[0].startswith("sec-websocket-")
        ]
        try:
            server = await self._session.ws_connect(
                self._url(scope), headers=headers, protocols=scope["subprotocols"], max_msg_size=0
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            status = getattr(error, "status", 0)
            cause = f"the upstream server opened no WebSocket ({type(error).__name__})"
            denial = _error(status if status >= 400 else 502, cause)
            return await client.send_denial_response(denial)
        async with server, asyncio.TaskGroup() as tasks:
            await client.accept(server.protocol)
            tasks.create_task(_to_client(server, client))
            with suppress(aiohttp.ClientError, ConnectionError):
                while (message := await client.receive())["type"] == "websocket.receive":
                    if (text := message.get("text")) is None:
                        await server.send_bytes(message["bytes"])
                    else:
                        await server.send_str(text)
            await server.close()

    def _url(self, scope: Scope) -> URL:
        """Built from parts, so that nothing in a request can name another host."""
        return URL.build(
            scheme=self._origin.scheme,
            authority=self._origin.raw_authority,
            path=scope["raw_path"].decode("latin-1"),
            query_string=scope["query_string"].decode("latin-1"),
            encoded=True,
        )


async def _to_client(server: aiohttp.ClientWebSocketResponse, client: WebSocket) -> None:
    with suppress(WebSocketDisconnect, RuntimeError, OSError):  # the client has closed its side
        async for message in server:
            if message.type == aiohttp.WSMsgType.TEXT:
                await client.send_text(message.data)
            elif message.type == aiohttp.WSMsgType.BINARY:
                await client.send_bytes(message.data)
        is_orderly = server.close_code not in (None, aiohttp.WSCloseCode.ABNORMAL_CLOSURE)
        await client.close(
            (server.close_code or 1000) if is_orderly else aiohttp.WSCloseCode.INTERNAL_ERROR
        )


async def _no_redirects(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Refuse a WebSocket's redirect: `ws_connect` would follow it, perhaps to another host."""
    response = await handler(request)
    if "sec-websocket-key" in request.headers and 300 <= response.status < 400:
        response.close()
        raise aiohttp.ClientConnectionError
    return response


def _request_headers(scope: Scope) -> list[tuple[str, str]]:
    return [
        (name.decode("latin-1"), value.decode(errors="replace"))
        for name, value in _end_to_end(scope["headers"])
        if name not in (b"host", b"expect")
    ]


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    lowered = [(name.lower(), value) for name, value in headers]
    listed = b",".join(value for name, value in lowered if name == b"connection")
    dropped = _HOP_BY_HOP | {name.strip().lower() for name in listed.split(b",")}
    return [(name, value) for name, value in lowered if name not in dropped]


def _error(status: int, cause: str) -> JSONResponse:
    error = {"type": "proxy_error", "message": f"kvreplay record: {cause}"}
    return JSONResponse({"error": error}, status)
