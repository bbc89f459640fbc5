"""LLMServingSim's agent sessions: requests in a row, with a tool call after each."""

from collections.abc import Iterator

from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import Record, embedded_json, member
from kvreplay.trace.read.formats.tokens import TOKENS
from kvreplay.trace.read.formats.unpacking import Unpacking


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    calls = embedded_json(member(record, "sub_requests"))
    if calls is None:  # a lone request, which may stand among sessions
        calls = [record]
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise ValueError("sub_requests is malformed; expected a list of objects")
    timing = {"arrival_time_ns": member(record, "arrival_time_ns")}
    for call in calls:
        if call is not calls[-1] and member(call, "tool_duration_ns") is None:
            raise ValueError("tool_duration_ns is missing or null before a later request")
        yield call | timing | {"session_id": file.record_name}
        timing = {"delay_ns": member(call, "tool_duration_ns") or 0}


LLMSERVINGSIM = Format(
    "llmservingsim",
    marks=(("sub_requests",),),
    names={**TOKENS.names, "delay": ("delay_ns",)},
    unpack=_requests,
)
