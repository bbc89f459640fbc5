"""WEKA's agent traces: an object for each conversation, with sub-agents nested in its requests."""

from typing import Any

from kvreplay.tables.cells import shown
from kvreplay.trace.limits import MAX_SUBAGENT_DEPTH
from kvreplay.trace.read.formats.format import CACHE_KEYS, OBSERVED, Format
from kvreplay.trace.read.formats.records import Record, member, objects_in
from kvreplay.trace.read.formats.unpacking import Unpacking

_COPIED = ("t", "in", "out", "hash_ids", "model", "api_time", "ttft", *OBSERVED, *CACHE_KEYS)


def _requests(conversation: Record, file: Unpacking) -> list[Record]:
    number = file.number
    scope = str(member(conversation, "hash_id_scope") or "local").strip().lower()
    if scope not in ("local", "global"):
        raise ValueError(f"hash_id_scope is {scope[:40]!r}; expected local or global")
    common = {
        "block_size": member(conversation, "block_size"),
        "session_id": number,
        "name": member(conversation, "id"),
        "scope": number if scope == "local" else 0,
    }
    rows: list[Record] = []
    _add_agent(rows, common, conversation, (), None)
    return rows


def _add_agent(
    rows: list[Record],
    common: Record,
    agent: Record,
    starts: tuple[float, ...],
    previous: int | None,
) -> None:
    """`starts` are the times of the sub-agent entries that enclose these requests."""
    if len(starts) > MAX_SUBAGENT_DEPTH:
        raise ValueError(f"sub-agents are nested more than {MAX_SUBAGENT_DEPTH} deep")
    is_first = True
    for entry in objects_in(agent, "requests"):
        if member(entry, "type") == "subagent":
            _add_agent(rows, common, entry, (*starts, _start(entry)), previous)
            continue
        row = common | {name: member(entry, name) for name in _COPIED}
        row["origin"] = starts
        row["request_id"] = f"{row.pop('name')} {len(rows)}"  # it tells files alike from copies
        # An agent's first request answers nothing, whatever its think_time says.
        row["think_time_s"] = None if is_first else _think_time(entry)
        row["parent_chat_id"] = previous
        row["chat_id"] = previous = (common["session_id"] << 32) + len(rows)
        rows.append(row)
        is_first = False


def _start(subagent: Record) -> float:
    # --help lists the formats, and must not load numpy.
    from kvreplay.trace.read.values import read_time

    start = member(subagent, "t")
    try:
        time = read_time(start)
        if not time.is_ns:
            return time.whole + time.fraction
    except ValueError:
        pass
    raise ValueError(f"a sub-agent's t is {shown(start)}; expected a number of seconds")


def _think_time(entry: Record) -> Any:
    """It is a difference of rounded times, so it can fall below zero."""
    seconds = member(entry, "think_time")
    return 0 if isinstance(seconds, int | float) and seconds < 0 else seconds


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
    states_waits=True,
    short_ids=True,
    usual_block_size=64,
    common_clock=False,
    unpack=_requests,
)
