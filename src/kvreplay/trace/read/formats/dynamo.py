"""Dynamo's request traces, in which `request_end` events are requests, and its agentic traces."""

from collections.abc import Iterator
from typing import Any

from kvreplay.tables.cells import is_null, shown
from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import Record, embedded_json, given, member, nested
from kvreplay.trace.read.formats.unpacking import SOURCES, Unpacking
from kvreplay.trace.read.formats.usage import as_count


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    event = member(record, "event") or record
    kind = member(event, "event_type")
    if not isinstance(kind, str):
        raise ValueError("event_type is missing; expected a Dynamo event")
    agent = member(event, "agent_context")
    session = str(member(agent, "session_id"))
    if kind.startswith("tool_"):
        file.memory[session] = True  # it has used a tool since its last request
    if kind != "request_end":
        return
    # Only some harnesses report their tools.
    from_person = not file.memory[session] if session in file.memory else None
    if session in file.memory:
        file.memory[session] = False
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
        "session_id": member(agent, "session_id"),
        **given(parent_session_id=member(agent, "parent_session_id"), from_person=from_person),
        **given(stop_reason=nested(request, "finish_reason_metadata.finish_reason")),
        SOURCES: (request, agent, worker, event),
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
        "replica": ("prefill_worker_id", "decode_worker_id"),  # the second if one worker did both
    },
    time_unit="ms",
    global_ids=True,
    unpack=_requests,
)


def _milliseconds(record: Any, *names: str) -> float:
    value = nested(record, *names)
    try:
        return float(value or 0)
    except (ValueError, TypeError):
        raise ValueError(f"{names[0]} is {shown(value)}; expected a number") from None


def _agentic(record: Record, file: Unpacking) -> Iterator[Record]:
    """Version 1 has `wait_for`. Version 2 has `dependencies`, and a first row about the file."""
    if member(record, "schema") is not None:
        if as_count(version := member(record, "version")) != 2:
            raise ValueError(f"version is {shown(version)}; expected 2")
        file.memory["block size"] = member(record, "block_size")
        return
    file.refuse_others(record, "wait|delay|depend|think|notbefore", _AGENTIC_WAITS)
    tool_ms = _milliseconds(record, "tool_wait_ms")
    delay_ms = _milliseconds(record, "delay", "delay_ms") + tool_ms
    waits = member(record, "wait_for") or member(record, "dependencies")
    has_waits = not is_null(waits) and embedded_json(waits) != []
    time_ms = nested(record, *_AGENTIC_TIMES)
    if time_ms is None and delay_ms and not has_waits:
        raise ValueError("it has a delay, but no time and nothing to wait for")
    session, play = nested(record, "session_id"), nested(record, "play_id")
    kept = ("input_length", "input_tokens", "output_length", "output_tokens", "hash_ids", "model")
    yield given(
        **{field: member(record, field) for field in (*kept, "stop_reason", "from_person")},
        timestamp_ms=_milliseconds(record, *_AGENTIC_TIMES) if time_ms or not has_waits else None,
        not_before=1 if nested(record, "not_before_ms") else None,
        block_size=file.memory.get("block size") or member(record, "block_size"),
        session_id=session if play is None else f"{play} {session}",
        parent_session_id=None if play is None else f"play {play}",
        chat_id=member(record, "request_id"),
        wait_for=waits if has_waits else None,
        delay_ms=delay_ms if has_waits else None,
        e2e_ms=member(record, "recorded_api_time_ms"),
    ) | ({"from_person": False} if tool_ms else {})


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
    names={"not_before": ("not_before",)},
    time_unit="ms",
    usual_block_size=512,
    states_waits=True,
    unpack=_agentic,
)
