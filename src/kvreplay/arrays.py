"""The array types that cross module boundaries."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Times and keys have 64 bits. Counts and row numbers have 32 where `narrowed` has made them so, and
# must then be `widened` before they are multiplied by anything but a block size.
Ints: TypeAlias = NDArray[np.signedinteger[Any]]
Floats: TypeAlias = NDArray[np.float64]
Bools: TypeAlias = NDArray[np.bool_]


MISSING = -(2**63)  # in an array of keys, lengths or times: the row has none
_MOST_NARROW = 2**29  # so that a sum of four still fits 32 bits
_PIECE = 2**14  # rows at a time, so that temporaries stay in the processor's cache


def narrowed(values: Ints) -> Ints:
    """In 32 bits, if they all fit."""
    if (
        values.itemsize == 4
        or max(-int(values.min(initial=0)), values.max(initial=0)) > _MOST_NARROW
    ):
        return values
    return values.astype(np.int32)


def widened(values: Ints) -> Ints:
    return values.astype(np.int64, copy=False)


def row_numbers(first: int, end: int) -> Ints:
    return np.arange(first, end, dtype=np.int32 if end <= _MOST_NARROW else np.int64)


def constant(value: int, rows: int) -> Ints:
    """A column that takes no memory, and cannot be written to."""
    return np.broadcast_to(np.int64(value), rows)


def pieces(rows: int) -> Iterator[slice]:
    return (slice(first, first + _PIECE) for first in range(0, rows, _PIECE))


class Lists(NamedTuple):
    """A list of integers for each row, laid end to end."""

    items: Ints
    counts: Ints

    def where(self, keep: Bools) -> "Lists":
        return Lists(self.items[np.repeat(keep, self.counts)], self.counts[keep])

    def first(self, most_items: int) -> "Lists":
        """A copy of its start. The last list may be cut short."""
        ends = np.minimum(np.cumsum(self.counts), most_items)
        counts = np.diff(ends, prepend=0)
        return Lists(self.items[:most_items].copy(), counts[counts > 0])

    def split(self) -> list[Ints]:
        return np.split(self.items, np.cumsum(self.counts)[:-1]) if len(self.counts) else []


class Waits(NamedTuple):
    """An element for each wait of one request for another, which is an earlier one."""

    request: Ints
    other: Ints
    delay: Ints
    from_send: Bools  # the delay counts from when the other is sent, and not from its reply's end

    @classmethod
    def of(cls, request: Ints, other: Ints, delay: Ints | int, from_send: bool = False) -> "Waits":
        delays = np.broadcast_to(delay, len(request))
        return cls(request, other, delays, np.full(len(request), from_send))

    @classmethod
    def listed(cls, waits: Iterable[tuple[int, int, int, bool]]) -> "Waits":
        request, other, delay, from_send = np.array([*waits], dtype=np.int64).reshape(-1, 4).T
        return cls(request, other, delay, from_send.astype(np.bool_))

    @classmethod
    def joined(cls, *parts: "Waits | None") -> "Waits | None":
        """In order of request. None if there is no wait."""
        if not (given := [part for part in parts if part and len(part.request)]):
            return None
        whole = cls(*map(np.concatenate, zip(*given, strict=True)))
        return whole.where(np.argsort(whole.request, kind="stable"))

    def where(self, which: Bools | Ints) -> "Waits":
        return Waits(*(column[which] for column in self))  # type: ignore[arg-type]

    def by_request(self) -> dict[int, list[tuple[int, int, bool]]]:
        found: dict[int, list[tuple[int, int, bool]]] = {}
        for request, other, delay, from_send in zip(*(c.tolist() for c in self), strict=True):
            found.setdefault(request, []).append((other, delay, from_send))
        return found


class Prompts(NamedTuple):
    """What a cache needs to know of a trace: the tree of chains, then one element a request."""

    parent: Ints
    start: Ints
    chain: Ints
    cacheable: Ints  # the blocks that its prompt leaves in a cache
    hittable: Ints  # the blocks that it looks up
    allocated: Ints  # the blocks that it takes while it runs, a partial one included
    with_reply: Ints | None = None  # `cacheable` and its reply's, if `chain` goes on through that

    @property
    def inserted(self) -> Ints:
        """The blocks that it leaves in a replayed cache."""
        return self.cacheable if self.with_reply is None else self.with_reply


def first_with(keys: Ints) -> Ints:
    """The first row with each row's key. A row without a key stands alone."""
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return np.where(keys == MISSING, np.arange(len(keys)), first[group])


def row_before(group: Ints) -> Ints:
    """The row before each one in its group, or -1."""
    order = np.argsort(group, kind="stable")
    before = np.full(len(order), -1)
    same = group[order[1:]] == group[order[:-1]]
    before[order[1:][same]] = order[:-1][same]
    return before


def counting_runs(firsts: Ints, lengths: Ints) -> Ints:
    """first, first + 1, ... for each run, end to end."""
    run_starts = np.cumsum(lengths) - lengths
    runs: Ints = np.arange(lengths.sum()) + np.repeat(firsts - run_starts, lengths)
    return runs


def times_seen(values: Ints) -> Ints:
    """How many of the values before each are equal to it."""
    order = np.argsort(values, kind="stable")
    grouped, seen = values[order], np.empty_like(order)
    seen[order] = np.arange(len(order)) - np.searchsorted(grouped, grouped)
    return seen


def numbered_by_first_row(labels: Ints) -> Ints:
    """Labels, which are small non-negative integers, as 0, 1, 2, ... in order of appearance."""
    everyone = row_numbers(0, len(labels))
    first = np.full(int(labels.max()) + 1, len(labels), everyone.dtype)
    np.minimum.at(first, labels, everyone)
    first_row = first[labels]
    numbers: Ints = (np.cumsum(first_row == everyone) - 1)[first_row]
    return numbers
