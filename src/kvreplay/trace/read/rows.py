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
| session, chat, parent | keys that are distinct across id scopes |
| reply_blocks, reply_node | as id_count and node, for the full blocks of prompt + reply |
| reply_tokens | our count of the reply's tokens |
| repeated_by, repeated_tokens | in our Parquet: as in Trace, with the request as a chat key |
| request_key | rows with the same one are parts or copies of one request |
| follows | a later turn of a whole conversation, which has no time of its own |
| tag NAME | a code for its value in the user's column of that name |
| maybe_new | the format does not say whether the row is a whole prompt |
"""

import re
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvreplay.arrays import MISSING
from kvreplay.trace.read.formats.format import Format
from kvreplay.trace.read.log import FileLog
from kvreplay.words.notices import notice

Rows: TypeAlias = dict[str, NDArray[Any]]


@dataclass
class FileRows:
    """One file's rows, and what holds for all of them. Each stage of reading adds what it finds."""

    file: FileLog
    number: int = 0  # among the trace's files
    directory: str | None = None  # that the user named, if the file was found in one
    format: Format | None = None
    unused_columns: dict[str, None] = field(default_factory=dict)  # a set, in order
    block_size: int | None = None  # that the file states, or that we hashed with
    hashes_content: bool = False  # it holds text or tokens, and we made the ids
    time_column: str | None = None
    time_units: set[str] = field(default_factory=set)  # of the columns that --time-unit applies to
    time_unit_is_usual: bool = False  # only its format's custom speaks for it
    id_owner: int | str | None = None  # the file or directory whose own ids it has; None: global
    rows: Rows = field(default_factory=dict)

    def suggest(self, field: str, likely_name: str) -> None:
        """Warn of a column that was passed over, and may hold a field that the file lacks."""
        for name in self.unused_columns:
            if re.search(likely_name, name, re.IGNORECASE):
                self.file.log.warn(notice("column_not_read", field=field, name=name[:40]))
                return


def join(pieces: list[Rows]) -> Rows:
    """One after another; absent integers are MISSING, other kinds zero. Empties the pieces."""
    if len(pieces) == 1:
        return pieces[0]
    lengths = [len(piece["input"]) for piece in pieces]
    kinds = {key: array.dtype for piece in pieces for key, array in piece.items()}
    return {
        key: np.concatenate(
            [
                piece.pop(key)
                if key in piece
                else np.full(length, MISSING if kind.kind == "i" else 0, kind)
                for piece, length in zip(pieces, lengths, strict=True)
            ]
        )
        for key, kind in kinds.items()
    }


def select(rows: Rows, which: NDArray[Any]) -> None:
    """Keep, or reorder, in place: one array at a time, to spare memory."""
    for key in rows:
        rows[key] = rows[key][which]
