"""Which requests waited for which, and how long they then thought. The rows are in arrival order.

What a row states comes first. Otherwise one rule reads it from the times: a request waited for
whatever had ended when it was sent, of its own agent's requests and of the sub-agents that this
agent had started, each as a whole. A sub-agent's first request waits as its parent's would have.
The think time counts from the last of these to end.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import islice
from typing import NamedTuple

import numpy as np

from kvreplay.arrays import MISSING, Bools, Ints, Waits, constant, first_with, row_before
from kvreplay.trace.model import NONE
from kvreplay.trace.read.rows import Rows

# Logs round arrivals to the millisecond, so a turn sent at once can seem to overlap the one before.
_ROUNDING_NS = 10**6
MOST_INFERRED = 64  # waits of one request; it keeps those for the requests that ended last


class Turns(NamedTuple):
    extended: Ints  # the turn whose prompt each request may go on from, or NONE
    previous: Ints  # these three are as in a Trace
    think_ns: Ints
    also_waits: Waits | None


def settle_waits(
    rows: Rows, conversation: Ints, parent: Ints | None, stated: Waits | None
) -> Turns:
    """`parent` and `stated` are the rows that each names, which come before it."""
    extended = constant(NONE, len(conversation))
    if "session" not in rows and parent is None and stated is None:
        return Turns(extended, extended, extended, None)
    names_its_turn = rows.get("states_waits", np.zeros(len(extended), np.bool_)).copy()
    if "session" in rows:
        extended = row_before(first_with(rows["session"]))
    if parent is not None:
        has_name = "parent" in rows and "chat" in rows and rows["chat"] != MISSING
        names_its_turn |= has_name | (parent != NONE)
    extended = np.where(names_its_turn, NONE if parent is None else parent, extended)
    turns = Turns(extended, *_think_times(rows, extended), None)
    if stated:
        names_its_turn[stated.request] = True
        turns = _with_stated(rows, turns, stated, NONE if parent is None else parent)
    others = [turns.also_waits]
    if "session" in rows and ("e2e" in rows or "parent_session" in rows):
        is_tangled = (turns.previous != extended) | (rows.get("parent_session", MISSING) != MISSING)
        is_tangled |= rows.get("slack", 0) > 0
        chosen = np.isin(conversation, conversation[is_tangled & ~names_its_turn])
        if chosen.any():
            others.append(_Timeline(rows, turns, names_its_turn).infer(chosen, conversation))
    if "not_before" in rows:
        first, time = first_with(conversation), rows["time"]
        late = np.flatnonzero((rows["not_before"] > 0) & (time > time[first]))
        others.append(Waits.of(late, first[late], (time - time[first])[late], from_send=True))
    return turns._replace(also_waits=Waits.joined(*others))


def _think_times(rows: Rows, previous: Ints) -> tuple[Ints, Ints]:
    """`previous` without the turns that did not wait for it, and each turn's think time."""
    think = np.full(len(previous), NONE)
    delay = rows["delay"] if "delay" in rows else np.full(len(previous), MISSING)
    if "e2e" in rows:
        duration = np.where(previous == NONE, MISSING, rows["e2e"][previous])
        known = (duration != MISSING) & (delay == MISSING) & ~rows.get("states_waits", np.False_)
        gap = rows["time"] - rows["time"][previous] - np.where(known, duration, 0)
        waited = gap > -_ROUNDING_NS
        think = np.where(known & waited, np.maximum(gap, 0), NONE)
        previous = np.where(known & ~waited, NONE, previous)
    return previous.copy(), np.where((delay != MISSING) & (previous != NONE), delay, think)


def _with_stated(rows: Rows, turns: Turns, stated: Waits, parent: Ints | int) -> Turns:
    """Add the stated waits. A parentless row follows the last, in its own session if any."""
    request, other, delay, from_send = stated
    time, e2e = rows["time"], rows.get("e2e", np.full(len(rows["time"]), MISSING))
    ready = np.zeros_like(time)
    ends = np.where(from_send, 0, e2e[other])
    np.maximum.at(ready, request, np.where(ends == MISSING, -(MISSING + 1), time[other] + ends))
    by_times = np.where(ready == -(MISSING + 1), NONE, np.maximum(time - ready, 0))
    stated = stated._replace(delay=np.where(delay == MISSING, by_times[request], delay))

    extended, previous, think = turns.extended.copy(), turns.previous, turns.think_ns
    has_parent = np.broadcast_to(parent != NONE, len(time))[request]
    extended[request[~has_parent]] = previous[request[~has_parent]] = NONE
    think[request[~has_parent]] = NONE
    session = rows.get("session", np.zeros_like(time))
    order = np.lexsort((other, session[other] == session[request], request))
    order = order[~(from_send | has_parent)[order]]
    main = order[np.diff(request[order], append=NONE) != 0]
    extended[request[main]] = previous[request[main]] = other[main]
    think[request[main]] = stated.delay[main]
    # A wait with no known think time stays among them, as the mark of a trace that states waits.
    is_other = from_send | (other != previous[request]) | (think[request] == NONE)
    rest = stated._replace(delay=np.maximum(stated.delay, 0)).where(is_other)
    return Turns(extended, previous, think, Waits.joined(rest))


@dataclass
class _Agent:
    parent: "_Agent | None" = None
    left: int = 0  # its requests and sub-agents that have not ended
    last_sent: tuple[int, int] | None = None  # its request, and when
    latest: int = NONE  # of its own requests that have ended
    began_after: list[int] = field(default_factory=list)  # what its first request waited for
    ended: dict[int, None] = field(default_factory=dict)  # requests that no ended one waited for

    def finish(self) -> Iterator["_Agent"]:
        """Count one request as ended. Yields the sub-agents that it ends, innermost first."""
        agent = self
        agent.left -= 1
        while agent.left == 0 and agent.parent:
            yield agent
            agent = agent.parent
            agent.left -= 1


class _Timeline:
    """Applies the rule to the conversations that are more than one turn after another."""

    def __init__(self, rows: Rows, turns: Turns, is_settled: Bools) -> None:
        self._rows, self._turns = rows, turns
        self._is_settled = is_settled | (rows.get("delay", MISSING) != MISSING)

    def infer(self, chosen: Bools, conversation: Ints) -> Waits:
        """The chosen rows' other waits. Also changes `previous` and `think_ns`, in place."""
        which = np.flatnonzero(chosen)
        which = which[np.argsort(conversation[which], kind="stable")]
        groups = np.split(which, np.flatnonzero(np.diff(conversation[which])) + 1)
        return Waits.listed(wait for group in groups for wait in self._conversation(group))

    def _column(self, key: str, group: Ints) -> list[int]:
        return self._rows[key][group].tolist() if key in self._rows else [MISSING] * len(group)

    def _agents(self, group: Ints) -> list[_Agent]:
        """The agent of each request in the group."""
        agents: dict[int, _Agent] = {}
        sessions = self._column("session", group)
        for name, above in zip(sessions, self._column("parent_session", group), strict=True):
            agent = agents.setdefault(name, _Agent())
            agent.left += 1
            if above not in (MISSING, name) and agent.parent is None:
                agent.parent = agents.setdefault(above, _Agent())
                agent.parent.left += 1
        return [agents[name] for name in sessions]

    def _conversation(self, group: Ints) -> Iterator[tuple[int, int, int, bool]]:
        previous, think = self._turns.previous, self._turns.think_ns
        columns = (self._column(key, group) for key in ("time", "e2e", "slack"))
        running: list[tuple[int, int, list[int], _Agent]] = []
        # A request that the log times a little before the end of what it waited for starts at that
        # end here. So the think times add up to the logged times, and rounding does not drift.
        ends: dict[int, int | None] = {}
        for row, agent, time, e2e, slack in zip(
            group.tolist(), self._agents(group), *columns, strict=True
        ):
            while running and running[0][0] < time + max(slack, _ROUNDING_NS):
                _end(*heappop(running)[1:])
            waited, start = [int(previous[row])], time
            if not self._is_settled[row]:
                seen = agent if agent.latest != NONE or not agent.parent else agent.parent
                waited = [*islice(reversed(seen.ended), MOST_INFERRED)][::-1]
                main = seen.latest if seen.latest != NONE else next(reversed(waited), NONE)
                known = [end for other in waited if (end := ends[other]) is not None]
                start = max([time, *known])
                pause = start - max(known) if waited and len(known) == len(waited) else NONE
                previous[row], think[row] = main, pause
                yield from ((row, other, max(pause, 0), False) for other in waited if other != main)
                if not waited and seen is not agent and seen.last_sent:  # started in mid-reply
                    yield row, seen.last_sent[0], max(time - seen.last_sent[1], 0), True
            agent.began_after = agent.began_after if agent.last_sent else waited
            agent.last_sent = row, start
            ends[row] = None if e2e == MISSING else start + e2e
            heappush(running, (time + max(e2e, 0), row, waited, agent))


def _end(row: int, waited: list[int], agent: _Agent) -> None:
    for other in waited:
        agent.ended.pop(other, None)
    agent.ended[row], agent.latest = None, row
    for done in agent.finish():
        assert done.parent is not None
        for other in done.began_after:
            done.parent.ended.pop(other, None)
        done.parent.ended |= done.ended
