"""The options of `kvreplay record`."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from kvreplay.config.options import Options, named
from kvreplay.errors import UsageError
from kvreplay.trace.limits import MAX_BLOCK_SIZE


class RecordOptions(Options, frozen=True, kw_only=True):
    out: Annotated[str, named("FILE", "The JSONL trace. An earlier recording is added to.")] = ""
    block_size: Annotated[int, Meta(ge=1, le=MAX_BLOCK_SIZE, description="Tokens a block.")] = 16
    key_file: Annotated[
        str | None, named("FILE", "A secret that keys the hashes. [default: a random key]")
    ] = None
    replica: Annotated[str | None, named("NAME", "Written as each request's replica.")] = None
    ask_usage: Annotated[
        bool, Meta(description="Ask for token counts in OpenAI streams. Clients see them too.")
    ] = False
    ask_token_ids: Annotated[
        bool, Meta(description="Ask vLLM for token ids, for exact blocks. Clients see them too.")
    ] = False

    def __post_init__(self) -> None:
        if self.out in ("", "-"):
            raise UsageError("--out: name the file to record to")


class ProxyOptions(Options, frozen=True, kw_only=True):
    upstream: Annotated[str, named("URL", "The server, as in http://127.0.0.1:8000.")] = ""
    host: Annotated[str, named("ADDRESS", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, Meta(ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    ] = 8100

    def __post_init__(self) -> None:
        if not _is_origin(self.upstream):  # not quoted, as it may hold a password
            raise UsageError(
                "--upstream: expected http://HOST[:PORT] or https://HOST[:PORT] and nothing more; "
                "a path such as /v1 belongs in the client's base URL"
            )


def _is_origin(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    has_more = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
    return parts.scheme in ("http", "https") and has_address and not has_more
