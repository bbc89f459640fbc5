"""Logs and batch files of OpenAI's Chat Completions and Responses, and of Anthropic's Messages.

`max_tokens` is a cap, so it is not read.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from kvreplay.trace.read.formats.format import Format, Record, embedded_json, member, nested
from kvreplay.trace.read.formats.responses import Reply, as_count, read_reply
from kvreplay.trace.read.formats.sharegpt import turns
from kvreplay.trace.read.formats.unpacking import Unpacking, first_given, given
from kvreplay.words.notices import notice

_MOST_CHOICES = 10_000
_RESPONSES_KEPT = 2000  # each with its whole conversation, in memory
_BODIES = ("response.body", "response.body_raw", "response.events", "response.chunks", "response")
# A request that has one of these, and ends with the assistant, asks to go on from those words.
_OF_A_REQUEST = ("max_tokens", "max_completion_tokens", "continue_final_message", "stream")


@cache
def _in_request(*names: str) -> tuple[str, ...]:
    places = ("", "body.", "request.", "request.body.")
    return tuple(place + name for name in names for place in places)


def _in_response(*names: str) -> tuple[str, ...]:
    places = ("", "response.", "response.body.", "body.")
    return tuple(place + name for name in names for place in places)


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    record = _as_objects(record)
    status = as_count(nested(record, "response.status_code", "status_code"))
    if isinstance(status, int) and status >= 400:
        file.left_out["that failed"] += 1
        return
    reply = _reply(record)
    row = record | given(
        logged_prompt_tokens=reply.prompt_tokens,
        logged_output_tokens=reply.output_tokens,
        logged_cached_tokens=reply.cached_tokens,
        reply_created=reply.created,
        reply_choices=reply.choices or None,
    )
    messages = embedded_json(nested(record, *_in_request("messages")))
    if messages is None and nested(record, *_in_request("prompt")) is None:
        row |= given(input_items=_input_items(record, reply, file))
    elif _is_a_conversation(row, messages, file):
        for turn in turns(messages, {}, file):
            session = first_given(member(record, "session_id"), turn.pop("session_id"))
            yield (
                row | {"turn_" + name: value for name, value in turn.items()} | {"turn_of": session}
            )
        return
    yield from _each_choice(row, reply, file)


def _as_objects(record: Record) -> Record:
    """Tables hold an object as JSON text, or as a column for each path, such as `usage.x`."""
    whole = {
        k: embedded_json(v) if k in ("request", "response", "body") else v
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
    """Each value from the first place that has it."""
    bodies = (record, *(nested(record, path) for path in (*_BODIES, "body")))
    replies = [read_reply(body) for body in bodies if body is not None]
    values: list[Any] = [
        next((value for value in found if value not in (None, [])), found[0])
        for found in zip(*replies, strict=True)
    ]
    return Reply(*values)._replace(
        id=first_given(*(each.id for each in [*replies[1:], replies[0]]))
    )


def _is_a_conversation(row: Record, messages: Any, file: Unpacking) -> bool:
    if not (isinstance(messages, list) and len(messages) > 1):
        return False
    answers = ("logged_prompt_tokens", "logged_output_tokens", "reply_choices", "response")
    lengths = ("input_length", "input_tokens", "output_length", "output_tokens")
    return (
        member(messages[-1], "role") == "assistant"
        and file.renamed.isdisjoint({"messages", "output_text", *lengths})
        and nested(row, *answers, *lengths, *_in_request(*_OF_A_REQUEST)) is None
    )


def _input_items(record: Record, reply: Reply, file: Unpacking) -> list[Any] | None:
    """A Responses request as messages, after those of the response that it goes on from."""
    items = embedded_json(nested(record, *_in_request("input")))
    if items is None:
        return None
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        items = [{"role": "user", "content": items}]
    messages = list(map(_as_message, items))
    if (previous := nested(record, *_in_request("previous_response_id"))) is not None:
        if str(previous) not in file.memory:
            file.warn(notice("previous_response_unknown", kept=_RESPONSES_KEPT))
        messages = [*file.memory.get(str(previous), ()), *messages]
    if reply.id is not None and nested(record, *_in_request("store")) is not False:
        file.memory[str(reply.id)] = [*messages, *map(_as_message, reply.output_items)]
        if len(file.memory) > _RESPONSES_KEPT:
            del file.memory[next(iter(file.memory))]
    return messages


def _as_message(item: Any) -> Any:
    """Items such as tool calls have no role. Their ids and sealed reasoning are not tokens."""
    if not isinstance(item, dict) or member(item, "role"):
        return item
    kept = {
        k: v for k, v in item.items() if k not in ("id", "status", "encrypted_content", "output")
    }
    return {"role": member(item, "type"), "content": [kept, member(item, "output")]}


def _each_choice(row: Record, reply: Reply, file: Unpacking) -> Iterator[Record]:
    """With `n` above 1, each choice is a sequence of its own, and usage counts them all."""
    count = len(reply.choices) or as_count(nested(row, *_in_request("n")))
    if reply.output_tokens is not None and len(reply.choices) == 1:
        count = as_count(nested(row, *_in_request("n")))  # the log may keep only the first choice
    if not isinstance(count, int) or count <= 1:
        yield row
        return
    if count > _MOST_CHOICES:
        raise ValueError(f"n is {count:,}; expected at most {_MOST_CHOICES:,}")
    total = as_count(reply.output_tokens)
    own_length = nested(row, "output_length", "output_tokens") is not None
    if "output_length" in file.renamed or not (
        isinstance(total, int) or (total is None and not own_length)
    ):
        file.warn(notice("choices_as_one"))
        yield row
        return
    file.warn(notice("choices_split"))
    for index in range(count):
        choice = row | given(reply_choices=reply.choices[index : index + 1] or None)
        if total is not None:
            choice["logged_output_tokens"] = total // count + (index < total % count)
        # The choices run side by side, so only the first is a turn of its session.
        yield choice | {"turn_of": f"{file.record_name}, {index}"} if index else choice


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
        "cache_salt": _in_request("cache_salt", "extra_body.cache_salt"),
        "lora": _in_request("lora_path"),
        "timestamp": (
            "timestamp",
            "created_at",
            "request.timestamp",
            *_in_response("created"),
            "reply_created",
        ),
        "session_id": ("turn_of",),
        "follows": ("turn_follows",),
        "input_length": ("logged_prompt_tokens",),
        "output_length": ("logged_output_tokens",),
        "cached_tokens": ("logged_cached_tokens",),
        "output_text": ("turn_choices", "reply_choices", *_in_response("choices")),
    },
    unpack=_requests,
)
