"""Reads JSON lines that differ only in their values, without making a Python object of each id.

Large traces are written by programs, so their lines share a shape: the same bytes between their
values. This reads the plainest values only. At any surprise it gives up, and the lines go to a
real JSON parser, which alone decides what is an error.
"""

# Compiled by mypyc.

from typing import Any, Final

import numpy as np
from librt.strings import read_i64_le
from librt.vecs import append, vec
from mypy_extensions import i64

GIVE_UP: Final = -1
MOST_DIGITS: Final = 18  # these always fit 63 bits

SPACE: Final = 32
QUOTE: Final = 34
COMMA: Final = 44
MINUS: Final = 45
POINT: Final = 46
ZERO: Final = 48
OPEN_LIST: Final = 91
BACKSLASH: Final = 92
CLOSE_LIST: Final = 93
TILDE: Final = 126


def scan(data: bytes, befores: list[bytes], ending: bytes) -> list[Any] | None:
    """A column for each of `befores`, the bytes ahead of a value; None if a line has others.

    A column is an array of integers, a list of mixed values, or, where its bytes end in `[`, the
    integers of all its lists with each one's count. `data` and `ending` end in a line feed, which
    stops every loop.
    """
    columns = [_Column(before) for before in befores]
    at: i64 = 0
    while at < len(data):
        for column in columns:
            at = column.read(data, at)
            if at == GIVE_UP:
                return None
        at = _skip(data, at, ending)
        if at == GIVE_UP:
            return None
    return [column.result() for column in columns]


class _Column:
    def __init__(self, before: bytes) -> None:
        self.before = before
        self.is_lists = before[-1] == OPEN_LIST
        self.integers = vec[i64](capacity=2**16 if self.is_lists else 2**10)
        self.counts = vec[i64]()
        self.width: i64 = 0  # of the last number in a list, which the next is likely to have
        self.mixed: list[object] = []  # takes over from `integers` at the first other value

    def read(self, data: bytes, at: i64) -> i64:
        """Take the expected bytes and the value after them. Returns where it ends."""
        at = _skip(data, at, self.before)
        if at == GIVE_UP:
            return GIVE_UP
        if self.is_lists:
            return self._read_list(data, at)
        return self._read_text(data, at + 1) if data[at] == QUOTE else self._read_number(data, at)

    def result(self) -> object:
        if self.mixed:
            return self.mixed
        integers = np.array(memoryview(self.integers), dtype=np.int64)
        if self.is_lists:
            return integers, np.array(memoryview(self.counts), dtype=np.int64)
        return integers

    def _read_list(self, data: bytes, at: i64) -> i64:
        items = self.integers
        before = len(items)
        more = data[at] != CLOSE_LIST
        width = self.width
        while more:
            value = _digits_at_once(data, at, width)
            if value == GIVE_UP:
                value, end = _digits(data, at)
                if end == GIVE_UP:
                    return GIVE_UP
                width = end - at
            at += width
            items = append(items, value)
            more = data[at] == COMMA
            if more:
                at += 2 if data[at + 1] == SPACE else 1
        self.integers, self.width = items, width
        self.counts = append(self.counts, len(items) - before)
        return at

    def _read_number(self, data: bytes, start: i64) -> i64:
        is_negative = data[start] == MINUS
        value, at = _digits(data, start + 1 if is_negative else start)
        if at == GIVE_UP:
            self._add_mixed(None)
            return _skip(data, start, b"null")
        if data[at] == POINT:
            point = at
            at += 1
            while 0 <= i64(data[at]) - ZERO <= 9:
                at += 1
            if at == point + 1:
                return GIVE_UP
            self._add_mixed(float(data[start:at]))
        elif self.mixed:
            self._add_mixed(-value if is_negative else value)
        else:
            self.integers = append(self.integers, -value if is_negative else value)
        return at

    def _read_text(self, data: bytes, start: i64) -> i64:
        at = start
        while (byte := i64(data[at])) != QUOTE:
            if byte < SPACE or byte > TILDE or byte == BACKSLASH:
                return GIVE_UP
            at += 1
        self._add_mixed(data[start:at].decode())
        return at + 1

    def _add_mixed(self, value: object) -> None:
        if not self.mixed:
            for integer in self.integers:
                self.mixed.append(integer)
        self.mixed.append(value)


def _skip(data: bytes, at: i64, expected: bytes) -> i64:
    size: i64 = len(expected)
    if size >= 8 and at + size <= len(data):  # eight bytes at a time; the last eight may overlap
        for start in range(i64(0), size - 8, 8):
            if read_i64_le(data, at + start) != read_i64_le(expected, start):
                return GIVE_UP
        is_same = read_i64_le(data, at + size - 8) == read_i64_le(expected, size - 8)
        return at + size if is_same else GIVE_UP
    for index in range(size):
        if i64(data[at + index]) != i64(expected[index]):
            return GIVE_UP
    return at + size


def _digits_at_once(data: bytes, at: i64, width: i64) -> i64:
    """A number of exactly so many digits, up to 8, from one load; else GIVE_UP.

    The digits are joined in pairs, fours and eights. No product passes 63 bits.
    """
    if width < 2 or width > 8 or at + 8 >= len(data):
        return GIVE_UP
    word = read_i64_le(data, at) ^ 0x3030303030303030
    own: i64 = 0x7FFFFFFFFFFFFFFF
    own >>= 63 - min(8 * width, i64(63))
    digits = word & own & 0x0F0F0F0F0F0F0F0F
    is_over_nine = (digits + 0x0606060606060606) & 0x1010101010101010 != 0
    if word < 0 or word & own != digits or is_over_nine or digits & 0xFF == 0:
        return GIVE_UP
    if 0 <= i64(data[at + width]) - ZERO <= 9:
        return GIVE_UP
    digits <<= 64 - 8 * width
    pairs = (10 * digits + (digits >> 8)) & 0x00FF00FF00FF00FF
    fours = (100 * pairs + (pairs >> 16)) & 0x0000FFFF0000FFFF
    return (10000 * fours + (fours >> 32)) & 0xFFFFFFFF


def _digits(data: bytes, start: i64) -> tuple[i64, i64]:
    """A number without a sign or a leading zero, and where it ends."""
    value: i64 = 0
    at = start
    while 0 <= (digit := i64(data[at]) - ZERO) <= 9:
        if at - start == MOST_DIGITS:
            return 0, GIVE_UP
        value = 10 * value + digit
        at += 1
    if at == start or (at > start + 1 and data[start] == ZERO):
        return 0, GIVE_UP
    return value, at
