"""AIPerf's `profile_export.jsonl`: what a benchmark measured of each request."""

from collections.abc import Iterator
from typing import Any

from kvreplay.tables.cells import shown
from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import Record, given, member, nested
from kvreplay.trace.read.formats.unpacking import FAILED, Unpacking, elapsed_ns


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    if member(record, "error"):
        file.left_out[FAILED] += 1
        return
    facts, metrics = member(record, "metadata"), member(record, "metrics")

    def value(*names: str) -> Any:
        return nested(metrics, *(f"{name}.value" for name in names))

    start = member(facts, "request_start_ns")
    row = given(
        timestamp_ns=start,
        # The server's counts, where it gave them, include the chat template.
        input_length=value("usage_prompt_tokens", "input_sequence_length"),
        output_length=value("usage_completion_tokens", "output_sequence_length"),
        session_id=member(facts, "x_correlation_id"),  # a conversation_id may be sent many times
        request_id=member(facts, "x_request_id"),
        cached_tokens=value("usage_prompt_cache_read_tokens"),
    )
    for field, name in (("ttft", "time_to_first_token"), ("e2e", "request_latency")):
        if value(name) is not None:
            if (unit := nested(metrics, f"{name}.unit")) not in ("ns", "us", "ms", "s"):
                raise ValueError(f"{name}'s unit is {shown(unit)}; expected ns, us, ms or s")
            row[f"{field}_{unit}"] = value(name)
    if value("request_latency") is None:
        row |= given(e2e_ns=elapsed_ns(start, member(facts, "request_end_ns"), 1))
    yield row


AIPERF_EXPORT = Format(
    "aiperf-export",
    marks=(("metadata.request_start_ns",),),
    unless=("input_length",),
    global_ids=True,
    unpack=_requests,
)
