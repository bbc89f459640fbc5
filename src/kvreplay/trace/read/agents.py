"""Which agent sent a request, and whether a person or a tool prompted it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvreplay.arrays import MISSING, Ints
from kvreplay.config.checking import TRUTHS
from kvreplay.trace.model import NONE
from kvreplay.trace.read.columns import Field, label
from kvreplay.trace.read.formats.records import listed, member, nested
from kvreplay.trace.read.formats.unpacking import OtelSpan
from kvreplay.trace.read.rows import Rows

# The ways in which OpenAI's, Anthropic's, Google's and OpenTelemetry's messages hold a result.
_TOOL_ROLES = ("tool", "function")
_RESULT_TYPES = ("tool_result", "function_call_output", "tool_call_response", "tool-result")


def read_prompters(fields: Mapping[str, Field]) -> Rows:
    """The keys `from_person` and `calls_tool`, each from the first of its fields that is there."""
    readers = (
        ("from_person", "from_person", _truth),
        ("calls_tool", "waits_for_tool", _truth),
        ("calls_tool", "stop_reason", _names_a_tool),
        *([("from_person", "messages", _ends_with_person)] if "session_id" in fields else []),
    )
    rows: Rows = {}
    for key, name, read in readers:
        if name in fields and key not in rows:
            rows[key] = np.array(fields[name].each(read, MISSING), dtype=np.int64)
    return rows


def _truth(value: Any) -> int:
    truth = value if value in (0, 1) else TRUTHS.get(str(value).strip().lower())
    if truth is None:
        raise ValueError("true or false")
    return int(truth)


def _names_a_tool(reason: Any) -> int:
    return int(any(word in str(reason).lower() for word in ("tool", "function")))


def _ends_with_person(messages: Any) -> int:
    if not (last := next(reversed(listed(messages)), None)):
        return MISSING
    parts = [last, *listed(nested(last, "content", "parts"))]
    has_result = any(
        member(part, "type") in _RESULT_TYPES or nested(part, "functionResponse", "toolResult")
        for part in parts
    )
    return int(not (has_result or member(last, "role") in _TOOL_ROLES))


def settle_prompters(rows: Rows, previous: Ints) -> dict[str, Ints]:
    """`Trace.from_person` and `Trace.waits_for_tool`, each of which completes the other.

    Unless some request shows a tool, nothing tells a person from an agent that writes as one.
    """
    if rows.keys().isdisjoint(("from_person", "calls_tool")):
        return {}
    unknown = np.full(len(previous), MISSING)
    person, calls = rows.get("from_person", unknown), rows.get("calls_tool", unknown).copy()
    follows = previous != NONE
    if not ((calls == 1).any() or (person[follows] == 0).any()):
        return {}
    person = np.where((person == MISSING) & follows & (calls[previous] == 0), 1, person)
    if "parent_session" in rows:  # a sub-agent's prompt is its parent's call
        has_parent = np.isin(rows["parent_session"], rows["session"][rows["session"] != MISSING])
        person = np.where(has_parent, 0, person)
    calls[previous[follows & (person == 0) & (calls[previous] == MISSING)]] = 1
    return {"from_person": np.maximum(person, 0), "waits_for_tool": np.maximum(calls, 0)}


def place_in_spans(rows: Rows, spans: Mapping[str, OtelSpan]) -> None:
    """In place: the requests in a tool's span, or in an inner agent's, are a sub-agent's."""
    if "inside" not in rows or not any(span.is_agent or span.is_tool for span in spans.values()):
        return
    names = {label(name): name for name in spans}
    paths = {key: _subagents(names.get(key), spans) for key in set(rows["inside"].tolist())}
    with_requests = {path[0] for path in paths.values() if path}
    session, parent = rows["session"].copy(), np.full(len(rows["session"]), MISSING)
    for row, key in enumerate(rows["inside"].tolist()):
        if path := paths[key]:
            outer = next((label(name) for name in path[1:] if name in with_requests), session[row])
            session[row], parent[row] = label(path[0]), outer
    rows["session"], rows["parent_session"] = session, parent


def _subagents(name: str | None, spans: Mapping[str, OtelSpan]) -> list[str]:
    """The sub-agents' spans among this span and those around it, the innermost first."""
    around: dict[str, OtelSpan] = {}
    while name is not None and name in spans and name not in around:
        around[name] = spans[name]
        name = spans[name].inside
    found = [name for name, span in around.items() if span.is_agent or span.is_tool]
    return found[:-1] if found and spans[found[-1]].is_agent else found
