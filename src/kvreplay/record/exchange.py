"""One request and its response, as the bytes that passed, and the JSON in them."""

import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import zstandard

Api = Literal["chat", "completions", "responses", "messages"]

_APIS: dict[str, Api] = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/responses": "responses",
    "/v1/messages": "messages",
}
_LINE_END = re.compile(rb"\r?\n")


def api_at(path: str) -> Api | None:
    """Gateways put the APIs under prefixes of their own, so only the path's end counts."""
    return next((api for end, api in _APIS.items() if path.rstrip("/").endswith(end)), None)


@dataclass
class Exchange:
    api: Api
    arrival_epoch_ms: int
    request_encoding: str
    request_parts: list[bytes] = field(default_factory=list)
    status: int | None = None
    response_encoding: str = ""
    is_stream: bool = False
    response_parts: list[tuple[float, bytes]] = field(default_factory=list)  # ms after arrival
    response_ended: bool = False
    client_left: bool = False
    was_cut: bool = False  # by the recorder's shutdown
    ended_ms: float = 0.0  # after arrival, however it ended

    def size_bytes(self) -> int:
        return sum(map(len, self.request_parts)) + sum(len(p) for _, p in self.response_parts)

    def request(self) -> Any:
        return json.loads(_decompressor(self.request_encoding)(b"".join(self.request_parts)))

    def events(self) -> Iterator[tuple[float, Any]]:
        """Each whole server-sent event, or else the whole body, and when its last byte passed."""
        decompress = _decompressor(self.response_encoding)
        parts = [(at_ms, decompress(part)) for at_ms, part in self.response_parts if part]
        if self.is_stream:
            yield from _server_sent(parts)
        elif self.response_ended and parts:
            yield parts[-1][0], json.loads(b"".join(part for _, part in parts))


def _server_sent(parts: list[tuple[float, bytes]]) -> Iterator[tuple[float, Any]]:
    unfinished = b""
    data: list[bytes] = []
    for at_ms, part in parts:
        *lines, unfinished = _LINE_END.split(unfinished + part)
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line.removeprefix(b"data:"))
            elif not line:
                text, data = b"\n".join(data).strip(), []
                if text and text != b"[DONE]":
                    yield at_ms, json.loads(text)


def _decompressor(encoding: str) -> Callable[[bytes], bytes]:
    match encoding.lower():
        case "" | "identity":
            return bytes
        case "gzip" | "deflate":
            return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress  # 32: either header
        case "zstd":
            return zstandard.ZstdDecompressor().decompressobj().decompress
        case "br":
            import brotli

            process: Callable[[bytes], bytes] = brotli.Decompressor().process
            return process
    raise ValueError("an unknown Content-Encoding")
