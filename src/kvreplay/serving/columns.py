"""Columns with an element a request, which compiled code reads or writes without holding all."""

# Compiled by mypyc.
from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

from kvreplay.arrays import Ints, constant
from kvreplay.cache.vectors import as_array, as_vector

WINDOW: Final = 4096  # rows


class InputColumn:
    """If its rows are read about in order, only a window on them is copied for compiled code."""

    def __init__(self, values: Ints, is_in_order: bool) -> None:
        self.values = values
        self.size: i64 = len(values)
        self.first: i64 = 0
        self.window = as_vector(values[:WINDOW] if is_in_order else values)

    def at(self, row: i64) -> i64:
        if not 0 <= row - self.first < len(self.window):
            self.first = max(0, row - WINDOW // 8)
            self.window = as_vector(self.values[self.first : self.first + WINDOW])
        return self.window[row - self.first]

    def add(self, value: i64) -> None:
        """An open cluster's columns begin empty, and are held whole."""
        self.window = append(self.window, value)
        self.size += 1


class OutputColumn:
    """A column of results, which takes no memory until some value differs from `usual`."""

    def __init__(self, rows: i64, usual: i64) -> None:
        self.expected_rows = rows
        self.usual = usual
        self.values = vec[i64]()

    def at(self, row: i64) -> i64:
        return self.values[row] if row < len(self.values) else self.usual

    def put(self, row: i64, value: i64) -> None:
        if row < len(self.values):
            self.values[row] = value
        elif value != self.usual:
            if len(self.values) == 0:
                self.values = vec[i64](capacity=self.expected_rows)
            self._fill(row)
            self.values = append(self.values, value)

    def add(self, row: i64, value: i64) -> None:
        self.put(row, self.at(row) + value)

    def array(self, rows: i64) -> Ints:
        if len(self.values) == 0:
            return constant(self.usual, rows)
        self._fill(rows)
        return as_array(self.values)

    def _fill(self, rows: i64) -> None:
        while len(self.values) < rows:
            self.values = append(self.values, self.usual)
