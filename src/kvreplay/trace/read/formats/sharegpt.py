"""Whole conversations, such as ShareGPT's: each of the assistant's messages was a request."""

from collections.abc import Iterator
from typing import Any

from kvreplay.tables.cells import plain_name
from kvreplay.trace.read.formats.format import Format, Record, embedded_json, member, nested
from kvreplay.trace.read.formats.unpacking import OWN_NAMES, Unpacking, first_given, given

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
}
TURN_NAMES = {"messages": ("messages",), "output_text": ("choices",), "follows": ("follows",)}


def turns(messages: list[Any], common: Record, file: Unpacking) -> Iterator[Record]:
    """Rows for `TURN_NAMES`. A time in `common` is the first turn's."""
    session = first_given(member(common, "session_id"), file.record_name)
    common = {key: value for key, value in common.items() if plain_name(key) != "sessionid"}
    ends = [end for end, one in enumerate(messages) if end and member(one, "role") == "assistant"]
    if not ends:
        file.left_out["in a conversation that has no reply"] += 1
    for end in ends:
        row = {"messages": messages[:end], "choices": [{"message": messages[end]}]}
        yield common | row | given(session_id=session, follows=None if end == ends[0] else 1)


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    entries = embedded_json(nested(record, "conversations", "conversation"))
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("conversations is missing or malformed; expected a list of messages")
    messages = []
    for entry in entries:
        role = str(nested(entry, "from", "role")).lower()
        content = nested(entry, "value", "content")
        messages.append({"role": _ROLES.get(role, role), "content": content})
    names = ("timestamp", "model", "system", "tools")
    return turns(messages, given(**{name: nested(record, name) for name in names}), file)


SHAREGPT = Format(
    "sharegpt",
    marks=(("conversations.from",), ("conversations.role",), ("conversation.role",)),
    unless=("input_length", "messages", "prompt"),
    names=OWN_NAMES | TURN_NAMES,
    unpack=_requests,
)
