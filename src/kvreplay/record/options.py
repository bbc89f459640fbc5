"""The options of `kvreplay record`."""

from typing import Annotated
from urllib.parse import urlsplit

from kvreplay.config.options import Options, Topic
from kvreplay.errors import UsageError
from kvreplay.trace.limits import MAX_BLOCK_SIZE


class RecordOptions(Options, frozen=True, kw_only=True):
    out: Annotated[
        str, Topic.COMMON("The JSONL trace. An earlier recording is added to.", "FILE")
    ] = ""
    block_size: Annotated[int, Topic.COMMON("Tokens a block.", ge=1, le=MAX_BLOCK_SIZE)] = 16
    key_file: Annotated[
        str | None, Topic.COMMON("A secret that keys the hashes. [default: the user's own]", "FILE")
    ] = None
    replica: Annotated[str | None, Topic.COMMON("Written as each request's replica.", "NAME")] = (
        None
    )
    ask_usage: Annotated[
        bool | None, Topic.COMMON("Ask for token counts in OpenAI streams. [default: on]")
    ] = None
    ask_token_ids: Annotated[
        bool | None, Topic.COMMON("Ask for token ids, for exact blocks. [default: on]")
    ] = None

    def __post_init__(self) -> None:
        if self.out in ("", "-"):
            raise UsageError("--out: name the file to record to")


class ProxyOptions(Options, frozen=True, kw_only=True):
    upstream: Annotated[str, Topic.COMMON("The server, as in http://127.0.0.1:8000.", "URL")] = ""
    host: Annotated[str, Topic.COMMON("The address to listen on.", "ADDRESS")] = "127.0.0.1"
    port: Annotated[
        int, Topic.COMMON("The port to listen on; 0 takes a free one.", ge=0, le=65535)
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
