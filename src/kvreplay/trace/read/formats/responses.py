"""What an OpenAI- or Anthropic-style API answered, streamed or not, in one shape."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kvreplay.trace.read.formats.records import (
    Record,
    embedded_json,
    given,
    listed,
    member,
    nested,
)
from kvreplay.trace.read.formats.unpacking import Unpacking
from kvreplay.trace.read.formats.usage import Counts, as_count, read_usage, samplings, usage_fields
from kvreplay.words.notices import notice

_MOST_CHOICES = 10_000


class Reply(NamedTuple):
    """A value is None where the log does not have it, and is not yet checked."""

    usage: Any  # of all the choices
    choices: list[Any]  # as Chat Completions gives them
    output_items: list[Any]  # as the Responses API gives them
    created: Any
    id: Any


def read_reply(body: Any) -> Reply:
    body = embedded_json(body)
    if isinstance(body, str):  # server-sent events
        lines = (line.strip() for line in body.split("\n"))
        body = [embedded_json(line[5:]) for line in lines if line.startswith("data:")]
    if isinstance(body, list):
        body = _joined(body)
    items = listed(member(body, "output"))
    choices = listed(member(body, "choices"))
    content = member(body, "content") or [
        part
        for item in items
        if member(item, "type") == "message"
        for part in listed(member(item, "content"))
    ]
    if content and not choices:
        choices = [{"message": {"content": content}}]
    created = nested(body, "created", "created_at")
    usage = nested(body, "usage", "usageMetadata") or None
    return Reply(usage, choices, items, created, member(body, "id"))


def requests_of(row: Record, usage: Any, n: Any, file: Unpacking) -> Iterator[Record]:
    """One call's row, with its counts, as the requests that an engine ran for it.

    `n` is the number of choices that it asked for, and `output_text` has those that were logged.
    """
    usages, others = samplings(usage)
    if others:
        file.left_out["that a provider made of its own, for an advisor or a summary"] += others
    if len(usages) > 1:  # what was observed is true of none of them
        row = {name: value for name, value in row.items() if not name.startswith(("ttft", "e2e"))}
        row.pop("output_estimate", None)
    for index, each in enumerate(usages):
        counts = usage_fields(each, row.get("model"))
        if not file.renamed.isdisjoint(("input_length", "output_length")):
            counts.pop("total_tokens", None)  # it is the total of other columns
        own = row | {name: count for name, count in counts.items() if name not in file.renamed}
        if index and "request_key" in row:
            own["request_key"] = f"{row['request_key']} {index}"
        yield from _each_choice(own, each, as_count(n), file)


def _each_choice(row: Record, usage: Any, n: Any, file: Unpacking) -> Iterator[Record]:
    """With `n` above 1, each choice is a sequence of its own, and usage counts them all."""
    choices = listed(row.get("output_text"))
    # The log may keep only the first choice.
    count = n if len(choices) <= 1 and (usage is not None or not choices) else len(choices)
    if not isinstance(count, int) or count <= 1:
        yield row
        return
    if count > _MOST_CHOICES:
        raise ValueError(f"n is {count:,}; expected at most {_MOST_CHOICES:,}")
    prompt, total, cached, _ = read_usage(usage)
    can_split = isinstance(total, int) or (total is None and nested(row, "output_length") is None)
    if "output_length" in file.renamed or not can_split:
        file.warn(notice("choices_as_one"))
        yield row
        return
    file.warn(notice("choices_split"))
    parts = dict.fromkeys(Counts._fields[3:])  # the lengths below are whole
    row = row | parts | given(input_length=prompt, cached_tokens=cached)
    for index in range(count):
        choice = row | {"output_text": choices[index : index + 1] or None}
        if total is not None:
            choice["output_length"] = total // count + (index < total % count)
        if index:  # the choices run side by side, so only the first is a turn of its session
            name = f"{row.get('request_key') or file.record_name}, {index}"
            choice["session_id"] = name
            if "request_key" in row:
                choice["request_key"] = name
        yield choice


def _joined(events: list[Any]) -> Record:
    """The body that a stream's events add up to. Counts are cumulative, so the last one holds."""
    body: Record = {}
    usage: Record = {}
    texts: dict[str, list[str]] = {}
    for event in events:
        whole = nested(event, "message", "response") or event
        for name in ("id", "created", "created_at", "output"):
            body[name] = member(whole, name) or body.get(name)
        if isinstance(counts := member(whole, "usage"), dict):
            usage |= {name: count for name, count in counts.items() if count is not None}
        for choice in listed(member(event, "choices")):
            text = nested(choice, "delta.content", "text")
            texts.setdefault(str(member(choice, "index") or 0), []).append(str(text or ""))
        if isinstance(text := nested(event, "delta.text"), str):
            texts.setdefault("0", []).append(text)
    choices = [{"message": {"content": "".join(parts)}} for parts in texts.values()]
    return body | {"usage": usage, "choices": choices}
