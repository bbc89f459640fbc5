"""Asks the server for its usage and token ids, where the client did not."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from kvreplay.record.options import RecordOptions

Members = dict[str, msgspec.Raw]
UNREADABLE = (ValueError, TypeError, AttributeError, RecursionError, msgspec.MsgspecError)


class Questions(NamedTuple):
    usage: bool = False
    token_ids: bool = False


class Asker:
    """Adds our questions to requests, and stops asking those that a model's server rejects."""

    _MOST_MODELS = 1000

    def __init__(self, options: RecordOptions) -> None:
        self._wanted = Questions(options.ask_usage is not False, options.ask_token_ids is not False)
        self._accepted: dict[tuple[bytes, bool], Questions] = {}  # by model, and streaming

    def attempts(self, body: bytes) -> Iterator[tuple[bytes, Questions]]:
        """Bodies that ask less and less, down to the client's. Other members keep their bytes."""
        try:
            request = msgspec.json.decode(body, type=Members)
            kind, options = _kind(request), _value(request, "stream_options") or {}
            most = self._accepted.get(kind, self._wanted)
            usage = most.usage and kind[1] and not options.get("include_usage")
            token_ids = most.token_ids and not _value(request, "return_token_ids")
        except UNREADABLE:  # the server decides what is wrong with the body
            usage = token_ids = False
        for asked in dict.fromkeys([Questions(usage, token_ids), Questions(usage), Questions()]):
            added: dict[str, object] = {"return_token_ids": True} if asked.token_ids else {}
            added |= {"stream_options": options | {"include_usage": True}} if asked.usage else {}
            yield msgspec.json.encode(request | added) if added else body, asked

    def learn(self, body: bytes, rejected: Questions, accepted: Questions) -> None:
        """Note that the server refused the `rejected` questions, and answered the `accepted`."""
        if len(self._accepted) < self._MOST_MODELS:
            kind = _kind(msgspec.json.decode(body, type=Members))
            each = zip(self._accepted.get(kind, self._wanted), rejected, accepted, strict=True)
            self._accepted[kind] = Questions(*(now and was == still for now, was, still in each))


def _kind(request: Members) -> tuple[bytes, bool]:
    return bytes(request.get("model", b""))[:200], bool(_value(request, "stream"))


def _value(request: Members, name: str) -> Any:
    return msgspec.json.decode(request.get(name, b"null"))
