"""The waits that rows state by name, in `wait_for`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvreplay.arrays import MISSING, Ints, Waits
from kvreplay.errors import DataError
from kvreplay.tables.cells import shown
from kvreplay.tables.notation import Notation
from kvreplay.trace.limits import MAX_DELAY_NS
from kvreplay.trace.read.columns import Field
from kvreplay.trace.read.formats.records import embedded_json, member
from kvreplay.trace.read.rows import Rows, column_list
from kvreplay.trace.read.values import read_id, read_ids

_TRIGGERS = {"completion": False, "dispatch": True}  # whether the delay counts from the send


class _NamedWait(NamedTuple):
    name: Any
    key: int
    delay_ns: int  # MISSING to use the row's own delay
    from_send: bool


class StatedWaits:
    """The stated waits of all a trace's files. A row's `waits` is its index here."""

    def __init__(self) -> None:
        # Each row's own chat key, as it was read, and its waits.
        self._stated: list[tuple[int, list[_NamedWait]]] = []
        self._left_out: dict[int, list[_NamedWait]] = {}  # by chat key, in the file being read

    def read(self, field: Field, chat: Ints) -> Ints:
        places = []
        lists = field.each(partial(_waits, field.notation), list[_NamedWait]())
        for own, waits in zip(chat.tolist(), lists, strict=True):
            places.append(len(self._stated) if waits else MISSING)
            if waits:
                self._stated.append((own, waits))
        return np.array(places, dtype=np.int64)

    def leave_out(self, chat: Ints, places: Ints) -> None:
        for own, place in zip(chat.tolist(), places.tolist(), strict=True):
            self._left_out[own] = [] if place == MISSING else self._stated[place][1]

    def end_file(self, rows: Rows) -> None:
        """A request that waits for a skipped one waits for what that one did."""
        skipped, self._left_out = self._left_out, {}
        if skipped and "waits" in rows:
            for key in rows["chat"].tolist():  # a retry may have the name of a call that failed
                skipped.pop(key, None)
            for place in rows["waits"][rows["waits"] != MISSING].tolist():
                own, waits = self._stated[place]
                self._stated[place] = own, list(_bridged(waits, skipped))

    def resolve(self, rows: Rows, fault: Callable[[int, str], DataError]) -> Waits | None:
        """The waits, by row number. A delay is MISSING where the row's time must give it."""
        if (places := rows.pop("waits", None)) is None:
            return None
        chats, found = rows["chat"].tolist(), []
        sessions, delays = column_list(rows, "session"), column_list(rows, "delay")
        named: dict[object, list[int]] = {}  # by chat, and by chat and session
        for row, chat in enumerate(chats):
            named.setdefault(chat, []).append(row)
            named.setdefault((chat, sessions[row]), []).append(row)
        for row in np.flatnonzero(places != MISSING).tolist():
            own, waits = self._stated[places[row]]
            if own == MISSING:
                raise fault(row, "it has wait_for, but no chat_id or request_id of its own")
            if not waits and rows["time"][row] == MISSING:
                raise fault(row, "it has no time, and all that it waits for was skipped")
            usual_ns = max(delays[row], 0) if rows["time"][row] == MISSING else delays[row]
            for name, key, delay_ns, from_send in waits:
                key ^= own ^ chats[row]  # `rekey` may have changed all the file's by one mask
                others = named.get((key, sessions[row])) or named.get(key, [])
                if len(others) != 1:
                    have = f"{len(others):,} requests have" if others else "no request has"
                    raise fault(row, f"it waits for {shown(name)}, and {have} that id")
                wait_ns = usual_ns if delay_ns == MISSING else delay_ns
                found.append((row, others[0], wait_ns, from_send))
        return Waits.joined(Waits.listed(found))


def _bridged(
    waits: list[_NamedWait], skipped: Mapping[int, list[_NamedWait]]
) -> Iterator[_NamedWait]:
    left, seen = waits[::-1], set[int]()
    while left:
        if (wait := left.pop()).key not in skipped:
            yield wait
        elif wait.key not in seen:
            seen.add(wait.key)
            left += [each._replace(delay_ns=wait.delay_ns) for each in skipped[wait.key]]


def _waits(notation: Notation, value: Any) -> list[_NamedWait]:
    """Ids, or objects as in Dynamo's `dependencies`."""
    items = embedded_json(value)
    if isinstance(items, str):
        return [_NamedWait(items, key, MISSING, False) for key in read_ids(items)]
    return [_wait(item, notation) for item in (items if isinstance(items, list) else [items])]


def _wait(item: Any, notation: Notation) -> _NamedWait:
    if not isinstance(item, dict):
        return _NamedWait(item, read_id(item), MISSING, False)
    trigger = str(member(item, "trigger") or "completion").lower()
    if trigger not in _TRIGGERS:
        raise ValueError("each trigger to be completion or dispatch")
    delay_ns = MISSING
    for name, unit_ns in (("delay_ns", 1), ("delay_ms", 10**6)):
        if member(item, name) is not None:
            number = notation.number(member(item, name))
            if number is None or not 0 <= number * unit_ns < MAX_DELAY_NS:
                raise ValueError(f"each {name} to be from 0 to 2 years")
            delay_ns = round(number * unit_ns)
    name = member(item, "request_id")
    return _NamedWait(name, read_id(name), delay_ns, _TRIGGERS[trigger])
