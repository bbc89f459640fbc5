"""A small CSV file, read whole, with its columns under the names that the caller knows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

from kvreplay.errors import DataError
from kvreplay.tables.cells import plain_name, shown
from kvreplay.tables.delimited import SUMS, Delimited
from kvreplay.tables.notation import Notation
from kvreplay.tables.streams import BrokenStream, Lines, Stream, as_text, unpacked
from kvreplay.words.notices import Notice


class TableKind(NamedTuple):
    """What a kind of table has."""

    texts: Collection[str]
    counts: Collection[str]
    numbers: Collection[str]
    # What is wrong with a header that has these of the columns; empty if nothing is.
    complaint: Callable[[Sequence[str]], str]


class TableRow(NamedTuple):
    place: str
    cells: dict[str, str]  # that are not blank
    notation: Notation

    def number(self, column: str, is_whole: bool = False) -> int | float | None:
        """None for what is no number. `8.0` and `8e3` are integers."""
        try:
            number = self.notation.number(self.cells.get(column), is_whole)
        except ValueError as error:
            raise self.error(column, str(error)) from None
        return int(number) if isinstance(number, float) and number.is_integer() else number

    def error(self, column: str, expected: str) -> DataError:
        found = shown(self.cells.get(column))
        return DataError(f"{self.place}: {column} is {found}; expected {expected}")


class SmallTable(NamedTuple):
    rows: list[TableRow]
    columns: list[str]  # that are known
    unknown_columns: list[str]
    warnings: list[Notice]


@contextmanager
def open_text(path: str | Path) -> Iterator[Stream]:
    try:
        with open(path, "rb") as file:
            yield as_text(unpacked(str(path), file))
    except BrokenStream as error:
        raise DataError(f"{path}: {error}") from None
    except OSError as error:
        raise DataError(f"{path}: cannot read: {error.strerror}") from None


def read_table(text: Stream, kind: TableKind) -> SmallTable:
    def reject(line: int, cause: str) -> NoReturn:
        raise text.error(cause, line)

    ours = {plain_name(name): name for name in (*kind.texts, *kind.counts, *kind.numbers)}

    def known(names: Sequence[str]) -> list[str]:
        return [ours[plain] for plain in map(plain_name, names) if plain in ours]

    file = Delimited(Lines(text, reject), lambda names: not kind.complaint(known(names)))
    columns = known(file.names)
    if not file.has_header:
        reject(file.header_line, kind.complaint(columns) + file.limit_note)
    if twice := sorted({name for name in columns if columns.count(name) > 1}):
        reject(file.header_line, f"the header repeats {', '.join(twice)}")
    names = [ours.get(plain_name(name)) for name in file.names]
    rows = {}
    for line, cells in file.rows(reject):
        given = zip(names, map(_tidied, cells), strict=False)
        rows[f"line {line}"] = {name: cell for name, cell in given if name and cell}
    notation, lines = Notation(file.delimiter), list(rows)
    try:
        for name in (*kind.counts, *kind.numbers):
            column = [row.get(name) for row in rows.values()]
            notation.observe(column, lines.__getitem__, are_whole=name in kind.counts)
    except ValueError as error:
        raise text.error(str(error)) from None
    placed = [TableRow(f"{text.name}, {line}", row, notation) for line, row in rows.items()]
    unknown = [_tidied(name) for name in file.names if name and not known([name])]
    warnings = [warning.about(text.name) for warning in notation.warnings()]
    if placed and SUMS.intersection(cell.lower() for cell in placed[-1].cells.values()):
        raise DataError(f"{placed[-1].place}: this is a row of totals; delete it")
    return SmallTable(placed, columns, unknown, warnings)


def _tidied(cell: str) -> str:
    """A cell that can be shown and saved, even if the file is not UTF-8."""
    return cell.strip().encode(errors="surrogateescape").decode(errors="backslashreplace")
