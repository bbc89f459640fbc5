"""The array types that cross module boundaries."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Bools: TypeAlias = NDArray[np.bool_]


MISSING = -(2**63)  # in an array of keys, lengths or times: the row has none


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


def times_seen(values: Ints) -> Ints:
    """How many of the values before each are equal to it."""
    order = np.argsort(values, kind="stable")
    grouped, seen = values[order], np.empty_like(order)
    seen[order] = np.arange(len(order)) - np.searchsorted(grouped, grouped)
    return seen


def numbered_by_first_row(labels: Ints) -> Ints:
    """Labels, which are small non-negative integers, as 0, 1, 2, ... in order of appearance."""
    everyone = np.arange(len(labels))
    first = np.full(int(labels.max()) + 1, len(labels))
    np.minimum.at(first, labels, everyone)
    first_row = first[labels]
    numbers: Ints = (np.cumsum(first_row == everyone) - 1)[first_row]
    return numbers
