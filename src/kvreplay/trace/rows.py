"""Requests on their way to a Trace: an array for each field that any of them has.

| key | what |
|---|---|
| place | where in its file (see log.py) |
| input, output | tokens |
| logged | the prompt length that the file gives for text that we tokenized |
| id_count, node | how many block ids, and the chainer's node for the last |
| time | in the file's unit, with time_fraction and time_is_ns; in nanoseconds after clock.py |
| origin, early | for a sub-agent's request: when the sub-agent began; whether `time` is before |
| unclocked | its conversation is not on the common clock |
| delay, duration | nanoseconds |
| session, chat, parent | keys that are distinct across id scopes |
| maybe_new | the format does not say whether the row is a whole prompt |
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvreplay.trace.columns import MISSING

Rows: TypeAlias = dict[str, NDArray[Any]]


def join(pieces: list[Rows]) -> Rows:
    """One after another; absent integers are MISSING, other kinds zero. Empties the pieces."""
    if len(pieces) == 1:
        return pieces[0]
    lengths = [len(piece["place"]) for piece in pieces]
    kinds = {key: array.dtype for piece in pieces for key, array in piece.items()}
    return {
        key: np.concatenate(
            [
                piece.pop(key)
                if key in piece
                else np.full(length, MISSING * (kind.kind == "i"), kind)
                for piece, length in zip(pieces, lengths, strict=True)
            ]
        )
        for key, kind in kinds.items()
    }


def select(rows: Rows, which: NDArray[Any]) -> None:
    """Keep, or reorder, in place: one array at a time, to spare memory."""
    for key in rows:
        rows[key] = rows[key][which]
