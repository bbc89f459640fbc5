"""Runs the proxy inside the middleware until it is stopped."""

import asyncio
import socket
from contextlib import closing

import uvicorn

from kvreplay.errors import UsageError
from kvreplay.record.middleware import RecordMiddleware
from kvreplay.record.options import ProxyOptions, RecordOptions
from kvreplay.record.proxy import UpstreamProxy, upstream_session
from kvreplay.record.recording import Recording, say

_KEEP_IDLE_S = 120  # longer than clients keep a connection, so that they close it and not we


def serve(proxy: ProxyOptions, options: RecordOptions) -> None:
    with _listen(proxy) as listener, closing(Recording(options)) as recording:
        host = f"[{proxy.host}]" if ":" in proxy.host else proxy.host
        address = f"http://{host}:{listener.getsockname()[1]}"
        say(f"listening on {address} for {proxy.upstream}; Ctrl-C stops")
        asyncio.run(_run(listener, proxy.upstream, recording))


async def _run(listener: socket.socket, upstream: str, recording: Recording) -> None:
    async with upstream_session() as session:
        config = uvicorn.Config(
            RecordMiddleware(UpstreamProxy(upstream, session), recording),
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_KEEP_IDLE_S,
        )
        await uvicorn.Server(config).serve([listener])


def _listen(proxy: ProxyOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in proxy.host else socket.AF_INET
    try:
        listener = socket.create_server((proxy.host, proxy.port), family=family)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {proxy.host}, port {proxy.port}: {error.strerror}; "
            "--host and --port choose another"
        ) from None
    # Connections inherit this. Without it, a small event can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
