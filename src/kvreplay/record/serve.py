"""Runs the proxy inside the middleware until it is stopped."""

import asyncio
import logging
import socket
from contextlib import closing

import uvicorn

from kvreplay.record.listening import address, listen, say, server_config
from kvreplay.record.middleware import RecordMiddleware
from kvreplay.record.options import ProxyOptions, RecordOptions
from kvreplay.record.proxy import UpstreamProxy, upstream_session
from kvreplay.record.recording import Recording

_GRACE_S = 10  # after Ctrl-C, for the replies under way


def serve(proxy: ProxyOptions, options: RecordOptions) -> None:
    with listen(proxy.host, proxy.port) as listener, closing(Recording(options)) as recording:
        own = address(proxy.host, listener.getsockname()[1])
        say(f"listening on {own} for {proxy.upstream}; Ctrl-C stops")
        asyncio.run(_run(listener, proxy.upstream, recording))


async def _run(listener: socket.socket, upstream: str, recording: Recording) -> None:
    async with upstream_session() as session:
        app = RecordMiddleware(UpstreamProxy(upstream, session), recording)
        config = server_config(
            app, ws="wsproto", ws_max_size=2**28, timeout_graceful_shutdown=_GRACE_S
        )
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
        await uvicorn.Server(config).serve([listener])


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
