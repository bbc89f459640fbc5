"""Coding agents' session files: an entry for each message, with usage on those of the model."""

import json
from collections.abc import Iterator

from kvreplay.trace.limits import BYTES_PER_TOKEN, MAX_SUBAGENT_DEPTH
from kvreplay.trace.read.formats.calls import Calls
from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.records import Record, listed, member, nested, objects_in
from kvreplay.trace.read.formats.unpacking import (
    COPIED_BY_FORK,
    FAILED,
    OWN_NAMES,
    Unpacking,
    elapsed_ns,
)
from kvreplay.trace.read.formats.usage import as_count

_AGENT = Format("", (), unless=("input_length",), names=OWN_NAMES, global_ids=True)


def _claude_entries(record: Record, file: Unpacking) -> Iterator[Record]:
    """A reply has a line for each of its parts, and a sub-agent has a history of its own."""
    agent = member(record, "agentId") if member(record, "isSidechain") else ""
    session = member(record, "sessionId")
    if nested(record, "data.type") == "agent_progress":  # it repeats a line of a sub-agent's file
        agent, record = nested(record, "data.agentId"), nested(record, "data.message")
    if member(record, "type") in ("user", "assistant"):
        key = nested(record, "message.id", "requestId")
        last_key, size = file.memory.get("reply", (None, 0))
        size = _generated_bytes(record) + (size if key is not None and key == last_key else 0)
        if key is not None:
            file.memory["reply"] = key, size
        names = {
            "own_session": f"{session} {agent}",
            "parent_session": None if agent == "" else f"{session} ",
        }
        yield record | names | {"estimate": size // BYTES_PER_TOKEN}


def _is_typed(entry: Record) -> bool:
    """The client writes tools' results, summaries and reminders in the user's name."""
    kinds = [member(part, "type") for part in listed(nested(entry, "message.content"))]
    is_ours = member(entry, "isMeta") or member(entry, "isCompactSummary") or "tool_result" in kinds
    return member(entry, "type") == "user" and not is_ours


def _generated_bytes(record: Record) -> int:
    parts = (
        nested(part, "text", "thinking", "input")
        for part in listed(nested(record, "message.content"))
    )
    return sum(len(json.dumps(part, ensure_ascii=False, default=str)) for part in parts if part)


CLAUDE_CODE = _AGENT._replace(
    name="claude-code",
    marks=(
        ("sessionId", "uuid", "type", "message.role"),
        ("parentUuid", "isSidechain"),
        # A file may begin with, or hold only, lines that are no message.
        ("type", "leafUuid"),
        ("type", "messageId", "snapshot"),
        *(
            ("type", "sessionId", name)
            for name in ("operation", "aiTitle", "customTitle", "lastPrompt", "permissionMode")
        ),
        ("agentType",),
    ),
    unless=("input_length", "input_tokens", "prompt_tokens", "messages"),
    unpack=Calls(
        usage="message.usage",
        entries=_claude_entries,
        # The client's own words, such as an error, have the model <synthetic>.
        is_call=lambda entry: (
            member(entry, "type") == "assistant" and nested(entry, "message.model") != "<synthetic>"
        ),
        is_person=_is_typed,
        end="timestamp",
        session="own_session",
        key="message.id requestId",
        fields="model=message.model output_estimate=estimate parent_session_id=parent_session "
        "stop_reason=message.stop_reason",
    ),
)


def _gemini_entries(record: Record, file: Unpacking) -> Iterator[Record]:
    """The older file is one object. The newer has a line for each change to a message."""
    session = file.memory["session"] = member(record, "sessionId") or file.memory.get("session")
    for entry in listed(nested(record, "messages", "$set.messages")) or [record]:
        if member(entry, "type") not in (None, "info", "warning", "error"):
            name = member(entry, "id")
            yield entry | {"sessionId": session, "key": name and f"{session} {name}"}


GEMINI_CLI = _AGENT._replace(
    name="gemini-cli",
    marks=(("sessionId", "projectHash"),),
    unpack=Calls(
        usage="tokens",
        entries=_gemini_entries,
        is_call=lambda entry: member(entry, "tokens"),
        is_person=lambda entry: member(entry, "type") == "user",
        end="timestamp",
        complete="toolCalls.-1.timestamp",
        session="sessionId",
        key="key",
        fields="model=model",
    ),
)


def _pi_entries(record: Record, file: Unpacking) -> Iterator[Record]:
    if member(record, "type") == "session":
        file.memory["header"] = record
    elif nested(record, "message", "usage"):
        yield record | {"header": file.memory.get("header")}


def _pi_left_out(entry: Record) -> str | None:
    age_ns = elapsed_ns(nested(entry, "header.timestamp"), member(entry, "timestamp"))
    if nested(entry, "header.parentSession", "header.branchedFrom") and (age_ns or 0) < 0:
        return COPIED_BY_FORK
    return FAILED if nested(entry, "message.stopReason") == "error" else None


PI = _AGENT._replace(
    name="pi",
    marks=(("type", "id", "timestamp", "cwd"), ("type", "parentId", "message.role")),
    unless=("input_length", "input_tokens", "prompt_tokens", "messages"),
    unpack=Calls(
        usage="message.usage usage",
        entries=_pi_entries,
        is_call=lambda entry: (
            nested(entry, "message.role") == "assistant" or member(entry, "usage")
        ),
        is_person=lambda entry: nested(entry, "message.role") == "user",
        why_left_out=_pi_left_out,
        start="message.timestamp",
        end="timestamp",
        session="header.id",
        fields="model=message.model stop_reason=message.stopReason",
    ),
)


def _atif_steps(record: Record, file: Unpacking, place: tuple[int, ...] = ()) -> Iterator[Record]:
    if len(place) > MAX_SUBAGENT_DEPTH:
        raise ValueError(f"sub-agents are nested more than {MAX_SUBAGENT_DEPTH} deep")
    # Sub-agents may share their parent's session_id.
    own = {"session": f"{file.record_name} {place}", "model": nested(record, "agent.model_name")}
    own |= {"parent_session": f"{file.record_name} {place[:-1]}"} if place else {}
    for step in objects_in(record, "steps"):
        if isinstance(calls := as_count(member(step, "llm_call_count")), int) and calls > 1:
            raise ValueError(f"a step sums {calls:,} calls, so their lengths are unknown")
        if calls != 0 and not member(step, "is_copied_context"):
            yield step | own
    for number, inner in enumerate(listed(member(record, "subagent_trajectories"))):
        yield from _atif_steps(inner, file, (*place, number))


# Harbor's Agent Trajectory Interchange Format.
ATIF = _AGENT._replace(
    name="atif",
    marks=(("schema_version", "steps.source"),),
    unpack=Calls(
        usage="metrics",
        entries=_atif_steps,
        is_call=lambda step: member(step, "source") == "agent",
        is_person=lambda step: member(step, "source") == "user",
        end="timestamp",
        session="session",
        fields="model=model_name model=model parent_session_id=parent_session",
    ),
)
