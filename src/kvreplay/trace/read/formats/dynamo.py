"""Dynamo's request traces: a stream of events, of which `request_end` describes a request."""

from collections.abc import Iterator

from kvreplay.trace.read.formats.format import Format, Record, member
from kvreplay.trace.read.formats.unpacking import Unpacking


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
