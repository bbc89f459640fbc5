"""WEKA's agent traces: an object for each conversation, with sub-agents nested in its requests."""

from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any

from kvreplay.tables.cells import shown
from kvreplay.trace.limits import MAX_SUBAGENT_DEPTH
from kvreplay.trace.read.formats.format import CACHE_KEYS, OBSERVED, Format
from kvreplay.trace.read.formats.records import Record, given, listed, member, objects_in
from kvreplay.trace.read.formats.unpacking import SOURCES, Unpacking
from kvreplay.words.notices import notice

_COPIED = ("t", "in", "out", "hash_ids", "model", "api_time", "ttft", *OBSERVED, *CACHE_KEYS)
_AT_ONCE_S = 1.5  # requests are timed to the second


def _requests(conversation: Record, file: Unpacking) -> Iterator[Record]:
    number = file.number
    scope = str(member(conversation, "hash_id_scope") or "local").strip().lower()
    if scope not in ("local", "global"):
        raise ValueError(f"hash_id_scope is {scope[:40]!r}; expected local or global")
    common = {
        "block_size": member(conversation, "block_size"),
        "scope": number if scope == "local" else 0,
    }
    rows = _of_agent((conversation,), (), None, count(number << 32), file)
    for place, row in enumerate(rows):
        # The name tells files that are alike from copies.
        yield common | row | {"request_id": f"{member(conversation, 'id')} {place}"}


def _of_agent(
    agents: tuple[Record, ...],
    starts: tuple[float, ...],
    parent: int | None,
    sessions: Iterator[int],
    file: Unpacking,
) -> Iterator[Record]:
    """`agents` are this one and those around it, and `starts` the times of the sub-agents."""
    if len(starts) > MAX_SUBAGENT_DEPTH:
        raise ValueError(f"sub-agents are nested more than {MAX_SUBAGENT_DEPTH} deep")
    session, before, entries = next(sessions), None, objects_in(agents[0], "requests")
    if are_ends := _times_are_ends(entries):
        file.warn(notice("subagents_timed_by_end"))
    for entry in entries:
        if member(entry, "type") == "subagent":
            start = _start(entry) - (_duration_s(entry) if are_ends else 0)
            yield from _of_agent((entry, *agents), (*starts, start), session, sessions, file)
            continue
        inputs = listed(member(entry, "input_types"))
        yield {name: member(entry, name) for name in _COPIED} | {
            "origin": starts,
            "session_id": session,
            SOURCES: (entry, *agents),
            **given(
                parent_session_id=parent,
                think_time_s=before and _think_time(before, entry),
                stop_reason=member(entry, "stop"),
                from_person="tool_result" not in inputs if inputs else None,
            ),
        }
        before = entry


def _times_are_ends(entries: list[Record]) -> bool:
    """Whether a sub-agent's `t` is when its result came back, as in the files of kv-cache-tester.

    Their builder, build_minimal_traces.py, takes it from the tool's result. Then `duration_ms`
    before it is just when a reply of the parent ended, or when another sub-agent began.
    """
    subagents = [entry for entry in entries if member(entry, "type") == "subagent"]
    if not subagents or not all(map(_duration_s, subagents)):
        return False
    times = ([_seconds(member(entry, name)) for name in ("t", "api_time")] for entry in entries)
    reply_ends = [sent + took for sent, took in times if sent is not None and took is not None]

    def fits(starts: list[float]) -> int:
        after_a_reply = sum(any(0 <= s - end < _AT_ONCE_S for end in reply_ends) for s in starts)
        together = sum(abs(a - b) < 0.1 for a, b in pairwise(sorted(starts)))
        return after_a_reply + together if min(starts) >= 0 else 0

    stated = list(map(_start, subagents))
    return fits([_start(each) - _duration_s(each) for each in subagents]) > fits(stated)


def _seconds(value: Any) -> float | None:
    # --help lists the formats, and must not load numpy.
    from kvreplay.trace.read.values import read_time

    try:
        time = read_time(value)
    except ValueError:
        return None
    return None if time.is_ns else time.whole + time.fraction


def _start(subagent: Record) -> float:
    if (seconds := _seconds(start := member(subagent, "t"))) is None:
        raise ValueError(f"a sub-agent's t is {shown(start)}; expected a number of seconds")
    return seconds


def _duration_s(subagent: Record) -> float:
    return (_seconds(member(subagent, "duration_ms")) or 0) / 1000


def _think_time(before: Record, entry: Record) -> Any:
    """The logged think time. It is rounded, so it is None if the reply before has a logged end.

    Otherwise, it may count from an earlier reply, or fall below zero.
    """
    think = member(entry, "think_time")
    if think is None or member(before, "api_time") is not None:
        return None
    seconds, sent, last = map(_seconds, (think, member(entry, "t"), member(before, "t")))
    if seconds is None or sent is None or last is None:
        return think
    return max(seconds, 0) if seconds <= sent - last + _AT_ONCE_S else None


WEKA = Format(
    "weka",
    marks=(("requests", "block_size"), ("requests", "hash_id_scope"), ("requests.in",)),
    names={
        "timestamp": ("t",),
        "input_length": ("in",),
        "output_length": ("out",),
        "delay": ("think_time_s",),
        "ttft_ms": ("ttft",),
        "e2e_ms": ("api_time",),
        "origin": ("origin",),
        "scope": ("scope",),
    },
    time_unit="s",
    span_units={"ttft": "s", "api_time": "s"},
    clock_step_ns=10**9,
    short_ids=True,
    usual_block_size=64,
    common_clock=False,
    unpack=_requests,
)
