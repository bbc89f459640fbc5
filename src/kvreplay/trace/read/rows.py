"""Requests on their way to a Trace: an array for each field that any of them has.

| key | what |
|---|---|
| place | where in its file (see log.py) |
| source_row | its number among the requests of all files, from 0 |
| input, output | tokens |
| logged | the prompt length that the file gives for text that we tokenized |
| id_count, node | how many block ids, and the chainer's node for the last |
| time | in the file's unit, with time_fraction and time_is_ns; in nanoseconds after clock.py |
| origin, early | for a sub-agent's request: when the sub-agent began; whether `time` is before |
| unclocked | its conversation is not on the common clock |
| delay | nanoseconds |
| ttft, e2e, cached, replica | what was observed: nanoseconds, tokens, and a number for each name |
| states_waits | its format says which turns waited, so `e2e` does not |
| slack | nanoseconds by which its time may be too early |
| session, parent_session, chat, parent | keys, which are equal only for the same thing |
| waits | its place in the reader's `stated_waits` |
| not_before | it is sent no earlier in its conversation than its time |
| from_person, calls_tool | 1 or 0 |
| model | a number for the name of its model |
| pictures, picture_tokens, pictures_start, pictures_end | as in Trace |
| salt | a number for its adapter and cache salt |
| prefix, prefix_group | how many of its first tokens it shares with the others of its group |
| padded | its ids or its prompt were not all there, and ids of its own fill it up |
| request_id, inside | numbers for its name and, for a span, for that of the one around it |
| names | a number for its other ids, which only tell it from a copy |
| output_estimate | tokens, from the text of a reply whose count may be a placeholder |
| owner | the number of the file whose own ids it has, where each has its own |
| reply_blocks, reply_node | as id_count and node, for the full blocks of prompt + reply |
| reply_tokens | our count of the reply's tokens |
| repeated_by, repeated_tokens | in our Parquet: as in Trace, with the request as a chat key |
| line | in a recording: its place in the reader's `recorded`, which adds keys of its own |
| request_key | rows with the same one are parts or copies of one request |
| follows | a later turn of a whole conversation, which has no time of its own |
| tag NAME | a code for its value in the user's column of that name |
| maybe_new | the format does not say whether the row is a whole prompt |
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvreplay.arrays import MISSING, Ints, Lists, narrowed
from kvreplay.errors import DataError
from kvreplay.trace.limits import MAX_BLOCK_SIZE
from kvreplay.trace.model import Start
from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.formats.unpacking import OtelSpan
from kvreplay.trace.read.log import FileLog
from kvreplay.trace.read.values import hash_bytes

Rows: TypeAlias = dict[str, NDArray[Any]]
_NARROW_KEYS = {"place", "input", "output", "id_count"}
NAMING_KEYS = ("session", "parent_session", "chat", "parent")


@dataclass
class FileRows:
    """One file's rows, and what holds for all of them. Each stage of reading adds what it finds."""

    file: FileLog
    number: int = 0  # among the trace's files
    share_read: float = 0.0  # so far; it stays 0 for a pipe
    format: Format | None = None
    unused_columns: dict[str, None] = field(default_factory=dict)  # a set, in order
    block_size: int | None = None  # that the file states, or that we hashed with
    hashes_content: bool = False  # it holds text or tokens, and we made the ids
    time_column: str | None = None
    time_units: set[str] = field(default_factory=set)  # of the columns that --time-unit applies to
    likely_time: str | None = None  # an unread column that looks like the times it lacks
    time_unit_is_usual: bool = False  # only the format's custom says what the unit is
    start: Start | None = None  # of a converted trace: what its time 0 stands for
    latency_columns: dict[str, str] = field(default_factory=dict)  # their names, by key of `rows`
    assumed_units: dict[str, str] = field(default_factory=dict)  # of durations, by column
    has_own_ids: bool = False  # another file's may or may not mean the same
    first_ids: list[Lists] = field(default_factory=list)  # of its first requests
    spans: dict[str, OtelSpan] = field(default_factory=dict)  # OpenTelemetry's, by name
    unseen_tags: dict[str, DataError] = field(default_factory=dict)  # by key of `rows`
    rows: Rows = field(default_factory=dict)


class RowFaults:
    """Names the places of rows that have been joined."""

    def __init__(self, files: list[FileRows]) -> None:
        """Make it before the files' rows are joined."""
        self._files = [source.file for source in files]
        self._firsts = [int(source.rows["source_row"][0]) for source in files]
        self.log = self._files[0].log
        self.rows: Rows = {}

    def within(self, row: int) -> str:
        return self._file(row).within(self.rows["place"][row])

    def error(self, row: int, cause: str) -> DataError:
        return self._file(row).error(cause, self.rows["place"][row])

    def _file(self, row: int) -> FileLog:
        return self._files[bisect_right(self._firsts, self.rows["source_row"][row]) - 1]


def join(pieces: Iterable[Rows]) -> Rows:
    """Concatenate the pieces, and empty them. Absent integers are MISSING, other kinds zero.

    Each is added as it comes, to buffers that grow in place, so no column is ever held twice.
    """
    buffers: dict[str, bytearray] = {}
    kinds: dict[str, np.dtype[Any]] = {}
    length = 0

    def add(key: str, values: NDArray[Any]) -> None:
        kind = np.promote_types(kinds.setdefault(key, values.dtype), values.dtype)
        if kind != kinds[key]:
            buffers[key] = bytearray(np.frombuffer(buffers[key], kinds[key]).astype(kind).data)
            kinds[key] = kind
        buffers.setdefault(key, bytearray()).extend(np.ascontiguousarray(values, kind).data)

    for piece in pieces:
        count = len(piece["input"])
        for key in [key for key in kinds if key not in piece]:
            add(key, _absent(kinds[key], count))
        for key in list(piece):
            values = piece.pop(key)
            if key not in kinds and length:
                add(key, _absent(values.dtype, length))
            add(key, narrowed(values) if key in _NARROW_KEYS else values)
        length += count
    return {key: np.frombuffer(buffer, kinds[key]) for key, buffer in buffers.items()}


def _absent(kind: np.dtype[Any], count: int) -> NDArray[Any]:
    return np.full(count, MISSING) if kind.kind == "i" else np.zeros(count, kind)


def rekey(rows: Rows, owner: str) -> None:
    """In place: make its sessions and chats differ from those of the same names of other owners."""
    mask = hash_bytes(owner.encode())
    for name in rows.keys() & {*NAMING_KEYS, "repeated_by"}:
        rows[name] = np.where(rows[name] == MISSING, MISSING, rows[name] ^ mask)


def select(rows: Rows, which: NDArray[Any]) -> None:
    """Keep, or reorder, in place: one array at a time, to spare memory."""
    for key in rows:
        rows[key] = rows[key][which]


def column_list(rows: Rows, key: str) -> list[int]:
    """A column as a list, or all MISSING if no row has it."""
    return rows[key].tolist() if key in rows else [MISSING] * len(rows["input"])


def sizes_that_fit(tokens: Ints, ids: Ints) -> tuple[Ints, Ints]:
    """The least and the greatest block size for each row."""
    least = tokens // (ids + 1) + 1
    greatest = np.where(ids > 1, (tokens - 1) // np.maximum(ids - 1, 1), MAX_BLOCK_SIZE)
    return least, greatest
