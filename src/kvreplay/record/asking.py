"""Changes a request so that the server reports its usage or its token ids."""

import msgspec
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from kvreplay.record.options import RecordOptions


async def asking(scope: Scope, receive: Receive, options: RecordOptions) -> tuple[Scope, Receive]:
    """The changed request. Raises `ClientDisconnect` if its body does not arrive."""
    original = await Request(scope, receive).body()
    body = _with_questions(original, options)
    if body is not original:
        scope = dict(scope)
        headers = MutableHeaders(scope=scope)
        del headers["transfer-encoding"]
        headers["content-length"] = str(len(body))
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_changed() -> Message:
        return waiting.pop() if waiting else await receive()

    return scope, receive_changed


def _with_questions(body: bytes, options: RecordOptions) -> bytes:
    """Other members keep their bytes. A body that we cannot read is left for the server."""
    try:
        request = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        added: dict[str, object] = {}
        if options.ask_usage and msgspec.json.decode(request.get("stream", b"false")):
            given = msgspec.json.decode(request.get("stream_options", b"null"))
            added["stream_options"] = (given or {}) | {"include_usage": True}
        if options.ask_token_ids:
            added["return_token_ids"] = True
        return msgspec.json.encode(request | added) if added else body
    except (ValueError, TypeError, RecursionError, msgspec.MsgspecError):
        return body
