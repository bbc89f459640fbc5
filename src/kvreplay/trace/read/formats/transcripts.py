"""Whole conversations, as in ShareGPT or an agent's trajectory. Each reply in one was a request."""

from collections.abc import Iterator
from typing import Any

from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import (
    Record,
    embedded_json,
    first_given,
    given,
    member,
    nested,
    objects_in,
)
from kvreplay.trace.read.formats.responses import read_reply, requests_of
from kvreplay.trace.read.formats.unpacking import OWN_NAMES, Unpacking

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
}


class _Transcript:
    """Takes a conversation's messages in order."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.messages: list[Any] = []
        self.time: Any = None  # of the latest message that has one
        self.has_reply = False

    def add(self, message: Any, file: Unpacking) -> Iterator[Record]:
        # mini-swe-agent keeps a reply that it could not parse on its own complaint about it.
        usage = read_reply(nested(message, "extra.response") or message).usage
        is_reply = member(message, "role") == "assistant" and not member(message, "is_demo")
        time = nested(message, "timestamp", "extra.timestamp")
        if self.messages and (is_reply or usage):
            sent = time and (self.time or time)  # it left when the message before was complete
            row = given(
                messages=self.messages.copy(),
                output_text=[{"message": message}] if is_reply else None,
                session_id=self.session,
                timestamp=sent,
                follows=1 if self.has_reply and sent is None else None,
            )
            yield from requests_of(row, usage, 1, file)
            self.has_reply = True
        self.messages.append(message)
        self.time = time or self.time


def turns(messages: list[Any], session: Any, file: Unpacking) -> Iterator[Record]:
    """A turn that has no time of its own `follows` the one before."""
    transcript = _Transcript(session)
    for message in messages:
        yield from transcript.add(message, file)
    if not transcript.has_reply:
        file.left_out["in a conversation that has no reply"] += 1


def _sharegpt(record: Record, file: Unpacking) -> Iterator[Record]:
    entries = embedded_json(nested(record, "conversations", "conversation"))
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("conversations is missing or malformed; expected a list of messages")
    messages = []
    for entry in entries:
        role = str(nested(entry, "from", "role")).lower()
        content = member(entry, "content" if member(entry, "value") is None else "value")
        messages.append(given(role=_ROLES.get(role, role), content=content))
    names = ("timestamp", "model", "system", "tools")
    common = given(**{name: nested(record, name) for name in names})
    return (common | turn for turn in turns(messages, file.record_name, file))


def _trajectory(record: Record, file: Unpacking) -> Iterator[Record]:
    """SWE-agent's `history`, of each attempt, or mini-swe-agent's `messages`."""
    for number, attempt in enumerate(member(record, "attempts") or [record]):
        messages = objects_in(attempt, "history" if member(attempt, "history") else "messages")
        yield from turns(messages, f"{file.record_name}, {number}", file)


def _message(record: Record, file: Unpacking) -> Iterator[Record]:
    if member(record, "role") is None and member(record, "usage") is None:
        raise ValueError("role is missing or null")
    named = nested(record, "session_id", "conversation_id", "thread_id", "chat_id")
    session = str(first_given(named, f"file {file.file_number}"))
    transcript: _Transcript = file.memory.setdefault(session, _Transcript(session))
    return transcript.add(record, file)


_TRANSCRIPT = Format("", (), unless=("input_length", "prompt"), names=OWN_NAMES, global_ids=True)
SHAREGPT = _TRANSCRIPT._replace(
    name="sharegpt",
    marks=(("conversations.from",), ("conversations.role",), ("conversation.role",)),
    unless=("input_length", "messages", "prompt"),
    unpack=_sharegpt,
)
SWE_AGENT = _TRANSCRIPT._replace(
    name="swe-agent",
    marks=(
        ("history.role", "trajectory"),
        ("history.role", "history.agent"),
        ("attempts.history",),
        ("messages", "trajectory_format"),
    ),
    unpack=_trajectory,
)
MESSAGES = _TRANSCRIPT._replace(
    name="messages",
    marks=(("role", "content"),),
    unless=("input_length", "input_tokens", "prompt_tokens", "messages", "prompt"),
    unpack=_message,
)
