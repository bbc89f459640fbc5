"""How `record` and `serve` listen."""

import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kvreplay.errors import UsageError
from kvreplay.words.formatting import printable

if TYPE_CHECKING:
    import uvicorn

_KEEP_IDLE_S = 120  # longer than clients keep a connection, so that they close it and not we


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # standard error may be on the disk that is full
        print(printable(message), file=sys.stderr, flush=True)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}; "
            "--host and --port choose another"
        ) from None
    # Connections inherit this. Without it, a small event can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address(host: str, port: int | str, scheme: str = "http") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def server_config(app: Any, **settings: Any) -> "uvicorn.Config":
    import uvicorn

    settings.setdefault("ws", "none")
    return uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_KEEP_IDLE_S,
        **settings,
    )
