"""Codex's session files: a `token_count` event follows each request."""

from collections.abc import Iterator
from typing import Any

from kvreplay.trace.read.formats.format import Format, Record, member, nested
from kvreplay.trace.read.formats.unpacking import OWN_NAMES, Unpacking, elapsed_ns, given
from kvreplay.words.notices import notice


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    kind, payload = member(record, "type"), member(record, "payload")
    time, memory = member(record, "timestamp"), file.memory
    if kind == "session_meta":  # a fork's own comes before the copy of its parent's
        memory.setdefault("session", member(payload, "id"))
        memory.setdefault("origin", nested(payload, "forked_from_id", "id"))
    elif kind == "turn_context":
        memory["model"] = member(payload, "model")
    elif kind == "response_item":
        _follow(payload, time, memory)
    elif member(payload, "type") == "token_count":
        usage = nested(payload, "info.last_token_usage")
        total = nested(payload, "info.total_token_usage")
        # The event is also sent, with the counts unchanged, when only the rate limits change.
        if (
            usage is None
            or member(usage, "input_tokens") == 0
            or (total and total == memory.get("total"))
        ):
            return
        memory["total"] = total
        sent = memory.pop("sent", None) or memory.pop("input", None)
        ended = memory.pop("ended", None) or time
        if sent is None:
            file.warn(notice("timed_by_reply"))
        # A fork copies its parent's events. Unrelated sessions may well begin with equal counts.
        key = f"{memory.get('origin') if total == usage else ''} {total} {usage}"
        yield given(
            timestamp=sent or time,
            input_length=member(usage, "input_tokens"),
            output_length=member(usage, "output_tokens"),  # with the reasoning
            session_id=memory.get("session") or f"file {file.file_number}",
            request_key=key if total else None,
            model=memory.get("model"),
            e2e_ns=elapsed_ns(sent, ended),
            cached_tokens=member(usage, "cached_input_tokens"),
        )


def _follow(item: Any, time: Any, memory: dict[Any, Any]) -> None:
    """A request leaves with the last input before the model's first item, and ends at its last."""
    if member(item, "role") in ("user", "developer", "system"):
        memory |= {"input": time, "sent": None, "ended": None}  # the last may have been cancelled
    elif str(member(item, "type")).endswith("_output"):
        memory["input"] = time
    elif memory.get("sent"):
        memory["ended"] = time
    elif "input" in memory:
        memory["sent"], memory["ended"] = memory.pop("input"), time


CODEX = Format(
    "codex",
    marks=(("timestamp", "type", "payload.type"), ("timestamp", "type", "payload.cli_version")),
    unless=("input_length", "input_tokens", "messages", "text", "token_ids"),
    names=OWN_NAMES,
    global_ids=True,
    unpack=_requests,
)
