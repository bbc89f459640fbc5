"""Dynamo's request traces, in which `request_end` events are requests, and its agentic traces."""

from collections.abc import Iterator
from typing import Any

from kvreplay.tables.cells import shown
from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import Record, given, listed, member, nested
from kvreplay.trace.read.formats.unpacking import Unpacking
from kvreplay.trace.read.formats.usage import as_count
from kvreplay.words.notices import notice


def _requests(record: Record, _file: Unpacking) -> Iterator[Record]:
    event = member(record, "event") or record
    kind = member(event, "event_type")
    if not isinstance(kind, str):
        raise ValueError("event_type is missing; expected a Dynamo event")
    if kind != "request_end":
        return
    request = member(event, "request")
    replay = member(request, "replay")
    worker = member(request, "worker")
    # The hashes cover replay.input_length, so that is the length to check them against.
    length = member(replay, "input_length")
    yield {
        "request_received_ms": member(request, "request_received_ms"),
        "input_tokens": member(request, "input_tokens") if length is None else length,
        "output_tokens": member(request, "output_tokens"),
        "input_sequence_hashes": member(replay, "input_sequence_hashes"),
        "trace_block_size": member(replay, "trace_block_size"),
        "total_time_ms": member(request, "total_time_ms"),
        "ttft_ms": member(request, "ttft_ms"),
        "cached_tokens": member(request, "cached_tokens"),
        "prefill_worker_id": member(worker, "prefill_worker_id"),
        "decode_worker_id": member(worker, "decode_worker_id"),
        "session_id": member(member(event, "agent_context"), "session_id"),
        "model": member(request, "model"),
        "request_id": member(request, "request_id"),
        **{name: member(request, name) for name in ("lora_name", "cache_salt")},
    }


DYNAMO = Format(
    "dynamo",
    marks=(("event.event_type",), ("event_type", "schema")),
    names={
        "timestamp": ("request_received_ms",),
        "hash_ids": ("input_sequence_hashes",),
        "block_size": ("trace_block_size",),
        "e2e_ms": ("total_time_ms",),
        "replica": ("prefill_worker_id", "decode_worker_id"),  # the second, if it did both
    },
    time_unit="ms",
    global_ids=True,
    unpack=_requests,
)


def _milliseconds(record: Any, *names: str) -> float:
    try:
        return float(nested(record, *names) or 0)
    except (ValueError, TypeError):
        raise ValueError(
            f"{names[0]} is {shown(nested(record, *names))}; expected a number"
        ) from None


def _agentic(record: Record, file: Unpacking) -> Iterator[Record]:
    """Version 1 has `wait_for`. Version 2 has `dependencies`, and a first row about the file."""
    if member(record, "schema") is not None:
        if as_count(version := member(record, "version")) != 2:
            raise ValueError(f"version is {shown(version)}; expected 2")
        file.memory["block size"] = member(record, "block_size")
        return
    file.refuse_others(record, "wait|delay|depend|think|notbefore", _AGENTIC_WAITS)
    delay_ms = _milliseconds(record, "delay", "delay_ms") + _milliseconds(record, "tool_wait_ms")
    waits = {str(name): delay_ms for name in listed(member(record, "wait_for"))}
    for each in listed(member(record, "dependencies")):
        if member(each, "trigger") != "dispatch":
            waits[str(member(each, "request_id"))] = _milliseconds(each, "delay_ms")
    name, time_ms = str(member(record, "request_id")), nested(record, *_AGENTIC_TIMES)
    known = {other: file.memory["row", other] for other in waits if ("row", other) in file.memory}
    # It waits for the last of them.
    parent = max(
        known, key=lambda other: known[other][0] + waits[other], default=max(waits, default=None)
    )
    if time_ms is None and waits:
        if unknown := waits.keys() - known.keys():
            raise ValueError(
                f"it has no time, and waits for {shown(min(unknown))}, which no earlier row is"
            )
        file.warn(notice("delay_from_arrival"))
    elif time_ms is None and delay_ms:
        raise ValueError("it has a delay, but no time and nothing to wait for")
    time_ms = _milliseconds(record, *_AGENTIC_TIMES)
    session = nested(record, "play_id")
    if parent in known:
        time_ms = max(time_ms, known[parent][0] + waits[parent])
        session = session or known[parent][1]  # a sub-agent is part of its parent's conversation
    session = session or nested(record, "session_id") or f"request {name}"
    file.memory["row", name] = time_ms, session
    kept = ("input_length", "input_tokens", "output_length", "output_tokens", "hash_ids", "model")
    yield given(
        **{field: member(record, field) for field in kept},
        timestamp_ms=time_ms,
        block_size=file.memory.get("block size") or member(record, "block_size"),
        session_id=session,
        chat_id=member(record, "request_id"),
        parent_chat_id=parent,
        delay_ms=None if parent is None else waits[parent],
        e2e_ms=member(record, "recorded_api_time_ms"),
    )


_AGENTIC_WAITS = ("wait_for", "dependencies", "delay", "delay_ms", "tool_wait_ms", "not_before_ms")
_AGENTIC_TIMES = ("timestamp", "created_time", "not_before_ms")
DYNAMO_AGENTIC = Format(
    "dynamo-agentic",
    marks=(
        ("schema", "version", "hash_id_scope"),
        *(
            ("request_id", "hash_ids", name)
            for name in ("wait_for", "tool_wait_ms", "prefix_reset", "branches", "not_before_ms")
        ),
    ),
    time_unit="ms",
    usual_block_size=512,
    states_waits=True,
    unpack=_agentic,
)
