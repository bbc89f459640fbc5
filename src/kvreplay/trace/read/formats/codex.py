"""Codex's session files: a `token_count` event follows each request."""

from collections.abc import Iterator
from typing import Any

from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import Record, given, member, nested
from kvreplay.trace.read.formats.responses import requests_of
from kvreplay.trace.read.formats.unpacking import (
    COPIED_BY_FORK,
    OWN_NAMES,
    SOURCES,
    Unpacking,
    elapsed_ns,
)
from kvreplay.trace.read.formats.usage import read_usage
from kvreplay.words.notices import notice

_COPYING_NS = 500 * 10**6  # a fork writes its parent's lines within milliseconds of each other


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    kind, payload = member(record, "type"), member(record, "payload")
    time, memory = member(record, "timestamp"), file.memory
    is_copied = _is_copied(record, memory)
    if kind == "turn_context":
        memory["model"] = member(payload, "model")
    elif kind == "response_item":
        _follow(payload, time, memory)
    elif (usage := _new_usage(kind, payload, memory)) is not None:
        sent = memory.pop("sent", None) or memory.pop("input", None)
        ended = memory.pop("ended", None) or time
        if is_copied:
            file.left_out[COPIED_BY_FORK] += 1
            return
        if sent is None:
            file.warn(notice("timed_by_reply"))
        row = given(
            timestamp=sent or time,
            session_id=nested(memory, "meta.id") or f"file {file.file_number}",
            parent_session_id=nested(memory, "meta.source.subagent.thread_spawn.parent_thread_id"),
            from_person=memory.pop("heard a person", False),
            model=memory.get("model"),
            e2e_ns=elapsed_ns(sent, ended),
            cache_inside=1,
        )
        yield from requests_of(row | {SOURCES: (payload, memory.get("meta"))}, usage, 1, file)


def _is_copied(record: Record, memory: dict[Any, Any]) -> bool:
    """A fork has its own session_meta, then its parent's lines, stamped with the fork's time."""
    time, ordinal = member(record, "timestamp"), member(record, "ordinal")
    if "meta" not in memory and member(record, "type") == "session_meta":
        memory["meta"] = member(record, "payload")
        memory["copied_at"] = nested(memory, "meta.forked_from_id") and time
    first_own = nested(memory, "meta.subagent_history_start_ordinal")
    if isinstance(first_own, int) and isinstance(ordinal, int):
        return ordinal < first_own
    gap_ns = elapsed_ns(memory.get("copied_at"), time)
    memory["copied_at"] = time if gap_ns is not None and gap_ns < _COPYING_NS else None
    return memory["copied_at"] is not None


def _new_usage(kind: Any, payload: Any, memory: dict[Any, Any]) -> Any:
    """Newer releases log a request in two ways, and a compaction only in the second."""
    if member(payload, "type") == "token_count":
        usage, total = (nested(payload, f"info.{name}_token_usage") for name in ("last", "total"))
        # The event is also sent, with the counts unchanged, when only the rate limits change.
        if total and total == memory.get("total"):
            return None
        memory["total"] = total or memory.get("total")
    else:
        usage = member(payload, "usage") if kind == "token_usage_record" else None
    if usage is None or (counts := read_usage(usage)).prompt == 0:
        return None
    last_kind, last_counts = memory.get("last", (kind, ()))
    if last_kind != kind and last_counts[:2] == counts[:2]:
        return None
    memory["last"] = kind, counts
    return usage


def _follow(item: Any, time: Any, memory: dict[Any, Any]) -> None:
    """A request leaves with the last input before the model's first item, and ends at its last."""
    if member(item, "role") in ("user", "developer", "system"):
        memory |= {"input": time, "sent": None, "ended": None}  # the last may have been cancelled
        memory["heard a person"] = memory.get("heard a person") or member(item, "role") == "user"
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
