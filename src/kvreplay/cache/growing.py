"""A block tree for prompts that come one at a time. A whole trace's is made by `Chainer`."""

# Compiled by mypyc.
from collections.abc import Hashable
from numbers import Real
from typing import Any, Final

import numpy as np
from librt.vecs import append, vec
from mypy_extensions import i64, mypyc_attr

from kvreplay.cache.extent import NONE
from kvreplay.errors import DataError

LARGEST_ID: Final = (1 << 63) - 1


def is_count(value: Any, least: int, most: int = 1 << 60) -> bool:
    is_number = type(value) is int or (isinstance(value, Real) and not isinstance(value, bool))
    return is_number and bool(least <= value <= most and value % 1 == 0)


@mypyc_attr(acyclic=True)
class Run:
    """The ids of one chain."""

    def __init__(self) -> None:
        self.ids = vec[i64]()


UNKNOWN: Final = Run()


class GrowingTree:
    """A prompt that goes on from the end of a chain lengthens it, and any other starts a chain."""

    def __init__(self) -> None:
        self.parent = vec[i64]()
        self.start = vec[i64]()
        self.runs: list[Run] = []  # by chain; UNKNOWN once it is forgotten
        self.forks: dict[int, int] = {}  # by `_fork`
        self.blocks: i64 = 0  # in `runs`
        # An id that is no whole number from 0 to LARGEST_ID is numbered from -1 down.
        self.numbers: dict[Hashable, int] = {}
        self.others: list[Hashable] = []

    def of_prompt(self, ids: Any, tokens: Any, block_size: int, request: int) -> vec[i64]:
        """Its ids as numbers, with or without that of a partial last block."""
        numbers = self.numbered(ids, request)
        self.check_count(len(numbers), tokens, block_size, request)
        return numbers

    def check_count(self, count: int, tokens: Any, block_size: int, request: int) -> None:
        if not (is_count(tokens, 1) and -block_size < count * block_size - tokens < block_size):
            raise DataError(
                f"request {request}: {count} ids do not fit {tokens!r} tokens "
                f"in blocks of {block_size}"
            )

    def joined(self, ids: vec[i64], length: i64, more: vec[i64]) -> vec[i64]:
        return vec[i64]([ids[place] for place in range(length)] + list(more))

    def numbered(self, ids: Any, request: int) -> vec[i64]:
        try:
            listed: list[Any] = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
            numbers = _if_plain(listed)
            is_plain = len(numbers) == len(listed)
            return numbers if is_plain else vec[i64]([self._number(each) for each in listed])
        except TypeError as error:
            raise DataError(f"request {request}: expected hashable ids: {error}") from None

    def walk(self, ids: vec[i64], length: i64) -> tuple[i64, i64]:
        """The chain and depth of the longest known prefix of the first `length` ids."""
        chain: i64 = NONE
        depth: i64 = 0
        while depth < length:
            child = self.forks.get(_fork(chain, depth, ids[depth]))
            if child is None:
                break
            chain, start, own = child, depth, self.runs[child].ids
            end = min(length, start + len(own))
            while depth < end and ids[depth] == own[depth - start]:
                depth += 1
        return chain, depth

    def add(self, ids: vec[i64], length: i64) -> i64:
        """Returns the chain that holds the last of so many ids."""
        chain, depth = self.walk(ids, length)
        if depth == length:
            return chain
        if chain == NONE or self.start[chain] + len(self.runs[chain].ids) != depth:
            child = self.add_unknown(chain, depth)
            self.forks[_fork(chain, depth, ids[depth])] = child
            chain, self.runs[child] = child, Run()
        run = self.runs[chain]
        own = run.ids if len(run.ids) > 0 else vec[i64](capacity=length - depth)
        for place in range(depth, length):
            own = append(own, ids[place])
        run.ids = own
        self.blocks += length - depth
        return chain

    def add_unknown(self, parent: i64, start: i64) -> i64:
        """A chain that no later prompt can match."""
        self.parent = append(self.parent, parent)
        self.start = append(self.start, start)
        self.runs.append(UNKNOWN)
        return len(self.start) - 1

    def ids_of(self, chain: i64, start: i64, end: i64) -> list[Hashable]:
        own, first = self.runs[chain].ids, self.start[chain]
        numbers = [own[depth - first] for depth in range(start, end)]
        return [each if each >= 0 else self.others[-1 - each] for each in numbers]

    def forget_all_but(self, needed: list[int]) -> None:
        """The ids of these chains and their ancestors stay. Other prefixes will count as new."""
        kept: set[int] = set()
        for chain in needed:
            while chain != NONE and chain not in kept:
                kept.add(chain)
                chain = self.parent[chain]
        for chain in self.forks.values():
            if chain not in kept:
                self.blocks -= len(self.runs[chain].ids)
                self.runs[chain] = UNKNOWN
        self.forks = {key: chain for key, chain in self.forks.items() if chain in kept}

    def _number(self, given: Any) -> i64:
        if is_count(given, 0, LARGEST_ID):
            return i64(int(given))
        if given not in self.numbers:
            self.others.append(given)
            self.numbers[given] = -len(self.others)
        return self.numbers[given]


def _if_plain(ids: list[Any]) -> vec[i64]:
    """Empty unless each is its own number."""
    try:
        numbers = vec[i64](ids)
    except (TypeError, ValueError, OverflowError):
        return vec[i64]()
    for each in numbers:
        if each < 0:
            return vec[i64]()
    return numbers


def _fork(parent: i64, start: i64, first_id: i64) -> int:
    """As one number, which takes a third of a tuple's room."""
    return int(first_id) << 64 | int(parent + 1) << 32 | int(start)
