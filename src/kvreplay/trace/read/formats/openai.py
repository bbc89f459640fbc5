"""Logs and batch files of OpenAI's Chat Completions and Responses, and of Anthropic's Messages.

`max_tokens` is a cap, so it is not read.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import (
    Record,
    embedded_json,
    first_given,
    given,
    member,
    nested,
)
from kvreplay.trace.read.formats.responses import Reply, read_reply, requests_of
from kvreplay.trace.read.formats.transcripts import turns
from kvreplay.trace.read.formats.unpacking import FAILED, Unpacking
from kvreplay.trace.read.formats.usage import as_count, count_columns
from kvreplay.words.notices import notice

_BODIES = ("response.body", "response.body_raw", "response.events", "response.chunks", "response")
# A request that has one of these, and ends with the assistant, asks to go on from those words.
_OF_A_REQUEST = ("max_tokens", "max_completion_tokens", "continue_final_message", "stream")


@cache
def _in_request(*names: str) -> tuple[str, ...]:
    places = ("", "body.", "request.", "request.body.", "payload.")
    return tuple(place + name for name in names for place in places)


def _in_response(*names: str) -> tuple[str, ...]:
    places = ("", "response.", "response.body.", "body.")
    return tuple(place + name for name in names for place in places)


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    record = _as_objects(record)
    status = as_count(nested(record, "response.status_code", "status_code"))
    if isinstance(status, int) and status >= 400:
        file.left_out[FAILED] += 1
        return
    reply = _reply(record)
    usage = reply.usage or count_columns(record) or None
    row = record | given(
        model=None if "model" in file.renamed else nested(record, *_in_request("model")),
        reply_created=reply.created,
        output_text=None if "output_text" in file.renamed else reply.choices or None,
    )
    messages = embedded_json(nested(record, *_in_request("messages")))
    if messages is None and nested(record, *_in_request("prompt")) is None:
        row |= given(input_items=input_items(record, _in_request, reply, file))
    elif usage is None and _is_a_conversation(row, messages, file):
        session = first_given(member(record, "session_id"), file.record_name)
        for turn in turns(messages, session, file):
            yield row | {"turn_messages": turn.pop("messages")} | turn
        return
    yield from requests_of(row, usage, nested(record, *_in_request("n")), file)


def _as_objects(record: Record) -> Record:
    """Tables hold an object as JSON text, or as a column for each path, such as `usage.x`."""
    whole = {
        k: embedded_json(v) if k in ("request", "response", "body", "payload") else v
        for k, v in record.items()
    }
    for path, value in record.items():
        *parents, name = path.split(".")
        if parents and parents[0] not in record:
            inner = whole
            for key in parents:
                if not isinstance(inner.get(key), dict):
                    inner[key] = {}
                inner = inner[key]
            inner[name] = value
    return whole


def _reply(record: Record) -> Reply:
    """The record's reply, with each value from the first place that has it."""
    bodies = (record, *(nested(record, path) for path in (*_BODIES, "body")))
    replies = [read_reply(body) for body in bodies if body is not None]
    values: list[Any] = [
        next((value for value in found if value not in (None, [])), found[0])
        for found in zip(*replies, strict=True)
    ]
    ids = (each.id for each in [*replies[1:], replies[0]])  # the record's own id comes last
    return Reply(*values)._replace(id=first_given(*ids))


def _is_a_conversation(row: Record, messages: Any, file: Unpacking) -> bool:
    if not (isinstance(messages, list) and len(messages) > 1):
        return False
    answers = ("output_text", "response")
    lengths = ("input_length", "output_length")
    return (
        member(messages[-1], "role") == "assistant"
        and file.renamed.isdisjoint({"messages", "output_text", *lengths})
        and nested(row, *answers, *lengths, *_in_request(*_OF_A_REQUEST)) is None
    )


def input_items(
    record: Record, paths: Callable[[str], Iterable[str]], reply: Reply, file: Unpacking
) -> list[Any] | None:
    """A Responses request as messages, after those of the response that it goes on from.

    `paths` gives the places in the record where a parameter may be.
    """
    items = embedded_json(nested(record, *paths("input")))
    if items is None:
        return None
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        items = [{"role": "user", "content": items}]
    messages = list(map(_as_message, items))
    previous = nested(record, *paths("previous_response_id"))
    history = [] if previous is None else file.responses.messages_up_to(previous)
    if history is None:
        file.warn(notice("previous_response_unknown"))
    if reply.id is not None and nested(record, *paths("store")) is not False:
        file.responses.add(reply.id, previous, [*messages, *map(_as_message, reply.output_items)])
    return [*(history or ()), *messages]


def _as_message(item: Any) -> Any:
    """Items such as tool calls have no role. Their ids and sealed reasoning are not tokens."""
    if not isinstance(item, dict) or member(item, "role"):
        return item
    dropped = ("id", "status", "encrypted_content", "output")
    kept = {key: value for key, value in item.items() if key not in dropped}
    return {"role": member(item, "type"), "content": [kept, member(item, "output")]}


OPENAI = Format(
    "openai",
    marks=(
        *((name,) for name in _in_request("messages", "prompt")),
        *((name,) for name in _in_request("input")[1:]),
        *(("input", name) for name in _in_response("usage.input_tokens")),
    ),
    unless=("hash_ids",),
    names={
        "messages": ("turn_messages", *_in_request("messages"), "input_items"),
        "tools": _in_request("tools", "functions"),
        "system": _in_request("system", "instructions"),
        "text": _in_request("prompt"),
        "model": _in_request("model"),
        "cache_salt": _in_request("cache_salt", "extra_body.cache_salt", "extra_key"),
        "lora": _in_request("lora_path"),
        "timestamp": (
            "timestamp",
            "created_at",
            "request.timestamp",
            *_in_response("created"),
            "reply_created",
        ),
        "request_id": ("request_id", "custom_id", "id"),
        "follows": ("follows",),
        "cache_inside": ("cache_inside",),
        "output_text": ("output_text",),
    },
    unpack=_requests,
    also_reads=r"(n|usage.*|request|response|body|payload|turn.*|reply.*|instructions|.*response_id)$",
)

# AIPerf's rows of whole requests have Mooncake's clock.
AIPERF_PAYLOAD = OPENAI._replace(
    name="aiperf-payload",
    marks=(("payload.messages",), ("payload.prompt",), ("messages", "output_length")),
    time_unit="ms",
)
