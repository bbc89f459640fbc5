"""Logs that differ only in what they call things: a `Calls` says where each keeps what."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kvreplay.tables.cells import is_null
from kvreplay.trace.read.formats.records import Record, embedded_json, given, nested
from kvreplay.trace.read.formats.responses import read_reply, requests_of
from kvreplay.trace.read.formats.unpacking import SOURCES, Unpacking, elapsed_ns
from kvreplay.trace.read.formats.usage import read_usage

_UNCOUNTED = "that have no token counts"


def _itself(record: Record, _file: Unpacking) -> Iterable[Record]:
    return [record]


@dataclass(frozen=True)
class Calls:
    """Each string is some dotted paths into an entry, the best first, with spaces between."""

    usage: str | Callable[[Record], Any]
    entries: Callable[[Record, Unpacking], Iterable[Record]] = _itself  # of one record, in order
    is_call: Callable[[Record], object] = lambda entry: True
    is_person: Callable[[Record], object] | None = None  # of an entry that is no call
    why_left_out: Callable[[Record], str | None] = lambda entry: None
    start: str = ""  # without one, a request left when the entry before it was complete
    first_token: str = ""
    end: str = ""
    complete: str = ""  # when what followed the reply, such as a tool, was done
    unit_ns: int = 10**9  # of the times above, where they are numbers and not since the epoch
    session: str = ""
    key: str = ""  # entries with the same one are parts or copies of one request
    request: str = ""  # its body, as an API takes it
    reply: str = ""
    needs: str = ""  # fields that its owner always writes, and that change the counts
    fields: str = ""  # others, as in model=message.model

    def __call__(self, record: Record, file: Unpacking) -> Iterator[Record]:
        for entry in self.entries(record, file):
            session, key, end = (_at(entry, each) for each in (self.session, self.key, self.end))
            before = None if self.start and _at(entry, self.start) else self._before(entry, file)
            heard = "a person in", str(session)
            if not self.is_call(entry):
                if self.is_person and self.is_person(entry):
                    file.memory[heard] = True
                continue
            if lacking := [path for path in self.needs.split() if is_null(nested(entry, path))]:
                raise ValueError(f"{lacking[0]} is missing or null")
            usage = self.usage(entry) if callable(self.usage) else _at(entry, self.usage)
            request = _prompt(embedded_json(_at(entry, self.request)))
            why, counts = self.why_left_out(entry), read_usage(usage)
            if why or not (request or counts.prompt is not None or counts.output):
                file.left_out[why or _UNCOUNTED] += 1
                continue
            start = before if (own := _at(entry, self.start)) is None else own
            reply = _at(entry, self.reply)
            row = given(
                timestamp=end if start is None else start,
                ttft_ns=elapsed_ns(start, _at(entry, self.first_token), self.unit_ns),
                e2e_ns=elapsed_ns(start, end, self.unit_ns),
                session_id=session,
                request_key=key,
                from_person=self.is_person and file.memory.pop(heard, False),
                output_text=reply and (read_reply(reply).choices or embedded_json(reply)),
            )
            for name, _, path in (pair.partition("=") for pair in self.fields.split()):
                row = given(**{name: nested(entry, path)}) | row
            yield from requests_of(row | request | {SOURCES: (entry,)}, usage, 1, file)

    def _before(self, entry: Record, file: Unpacking) -> Any:
        """When the entry before it in its session was complete."""
        place, key = ("before", str(_at(entry, self.session))), _at(entry, self.key)
        last_key, before, latest = file.memory.get(place, (None, None, None))
        if key is None or key != last_key:
            before = latest
        file.memory[place] = key, before, _at(entry, f"{self.complete} {self.end}") or latest
        return before


def _at(entry: Record, paths: str) -> Any:
    return nested(entry, *paths.split())


def _prompt(body: Any) -> Record:
    """The prompt's fields, from a request's body or its messages. Empty for any other shape."""
    messages = body if isinstance(body, list) else nested(body, "messages", "contents")
    is_chat = isinstance(messages, list) and all(isinstance(m, dict) for m in messages)
    if is_chat and any(nested(each, "content", "parts") for each in messages):
        return given(
            messages=messages,
            system=nested(body, "system"),
            tools=nested(body, "tools", "toolConfig"),
        )
    text = body if isinstance(body, str) else nested(body, "prompt", "inputText")
    return {"text": text} if text and isinstance(text, str) else {}
