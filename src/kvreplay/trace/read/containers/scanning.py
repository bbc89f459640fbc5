"""Reads JSON lines that differ only in their values, without making a Python object of each id.

Large traces are written by programs, so their lines share a shape: the same bytes between their
values. This reads the plainest values only. At any surprise it gives up, and the lines go to a
real JSON parser, which alone decides what is an error.
"""

# Compiled by mypyc.

from typing import Any, Final

from librt.strings import read_i64_le
from librt.vecs import append, extend, vec
from mypy_extensions import i64

from kvreplay.cache.vectors import as_array, filled

GIVE_UP: Final[i64] = -1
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
        # The first `size` are in use. Writing in place is several times as fast as `append`.
        self.integers = filled(2**16 if self.is_lists else 2**11, 0)
        self.size: i64 = 0
        self.counts = vec[i64](capacity=2**11)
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
        integers = as_array(self.integers)[: self.size]
        return (integers, as_array(self.counts).copy()) if self.is_lists else integers.copy()

    def _read_list(self, data: bytes, at: i64) -> i64:
        before = self.size
        more = data[at] != CLOSE_LIST
        while more:
            start = self._read_same_width(data, at) if 2 <= self.width <= 8 else at
            value, at = _digits(data, start)
            if at == GIVE_UP:
                return GIVE_UP
            self._add(value)
            self.width = at - start
            more = data[at] == COMMA
            if more:
                at += 2 if data[at + 1] == SPACE else 1
        self.counts = append(self.counts, self.size - before)
        return at

    def _read_same_width(self, data: bytes, at: i64) -> i64:
        """Take numbers for as long as each has `width` digits and then a comma.

        Each is read with one load, and its digits are joined in pairs, fours and eights. No product
        passes 63 bits.
        """
        integers, size, width = self.integers, self.size, self.width
        own: i64 = 0x7FFFFFFFFFFFFFFF
        own >>= 63 - min(8 * width, i64(63))
        while size < len(integers) and at + 9 < len(data) and data[at + width] == COMMA:
            word = read_i64_le(data, at)
            digits = (word ^ 0x3030303030303030) & own
            carried = (digits & 0x0F0F0F0F0F0F0F0F) + 0x0606060606060606  # those over 9 carry
            if word < 0 or (digits | carried) & 0x70F0F0F0F0F0F0F0 != 0 or digits & 0xFF == 0:
                break
            digits <<= 64 - 8 * width
            pairs = (10 * digits + (digits >> 8)) & 0x00FF00FF00FF00FF
            fours = (100 * pairs + (pairs >> 16)) & 0x0000FFFF0000FFFF
            integers[size] = (10000 * fours + (fours >> 32)) & 0xFFFFFFFF
            size += 1
            at += width + 1
            if data[at] == SPACE:
                at += 1
        self.size = size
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
            self._add(-value if is_negative else value)
        return at

    def _read_text(self, data: bytes, start: i64) -> i64:
        at = start
        while (byte := i64(data[at])) != QUOTE:
            if byte < SPACE or byte > TILDE or byte == BACKSLASH:
                return GIVE_UP
            at += 1
        self._add_mixed(data[start:at].decode())
        return at + 1

    def _add(self, integer: i64) -> None:
        if self.size == len(self.integers):
            self.integers = extend(self.integers, filled(self.size, 0))
        self.integers[self.size] = integer
        self.size += 1

    def _add_mixed(self, value: object) -> None:
        if not self.mixed:
            self.mixed = as_array(self.integers)[: self.size].tolist()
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
