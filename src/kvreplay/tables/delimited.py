"""Delimited text as rows. The header is the first line whose names the caller knows."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from kvreplay.tables.streams import MAX_RECORD_BYTES, Lines
from kvreplay.words.formatting import counted

MAX_TITLE_LINES = 100
SUMS = {"total", "totals", "grand total", "sum", "average"}  # label a last row that is no data
_DELIMITERS = ",;\t|"


class Delimited:
    """Finds the header at once. If there is none, `names` are those of the widest line."""

    def __init__(self, lines: Lines, is_header: Callable[[Sequence[str]], bool]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        self._lines = lines
        self._texts = self._decoded()
        self.bytes_read = 0
        self.names: list[str] = []
        self.delimiter = ","
        self.header_line = 1
        self.has_header = self._find_header(is_header)
        self.limit_note = ""  # to end a message about the header with
        if not self.has_header and any(map(str.strip, self._texts)):
            self.limit_note = f" (at most {MAX_TITLE_LINES} lines may be above the header)"

    def rows(self, reject: Callable[[int, str], None]) -> Iterator[tuple[int, list[str]]]:
        """Each row's line and cells. `reject` is told of the lines that are no row, and why."""
        lines, names, width = self._lines, self.names, len(self.names)
        reader = csv.reader(
            self._texts, delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        header_again = names[1:] or None  # where files were joined; the first may follow a BOM
        while True:
            start = lines.number
            try:
                for row in reader:
                    if not "".join(row).strip(" \t\x1a") or row[1:width] == header_again:
                        pass
                    elif len(row) == width or (row[width:] and not "".join(row[width:]).strip()):
                        yield start, row
                    else:
                        reject(start, f"found {counted(len(row), 'field')}; the header has {width}")
                    start = lines.number
                return
            except csv.Error as error:
                # A quote that was left open has swallowed an unknown number of rows.
                if lines.number > start + 1:
                    raise lines.text.error("a quote is not closed", start) from None
                reject(start, f"not valid CSV: {error}")

    def _decoded(self) -> Iterator[str]:
        for block in self._lines.blocks():
            self.bytes_read += len(block)
            for line in io.StringIO(block.decode(errors="surrogateescape"), newline=""):
                self._lines.number += 1
                yield line

    def _find_header(self, is_header: Callable[[Sequence[str]], bool]) -> bool:
        for line in islice(filter(str.strip, self._texts), MAX_TITLE_LINES + 1):
            for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
                row = next(csv.reader([line[: 2**16]], delimiter=delimiter, skipinitialspace=True))
                names = [name.strip().removeprefix("#").strip() for name in row]
                while names and not names[-1]:
                    names.pop()
                found = len(names) > 1 and is_header(names)
                if found or len(names) > len(self.names):
                    self.names, self.delimiter = names, delimiter
                    self.header_line = self._lines.number - 1
                if found:
                    return True
        return bool(self.names) and is_header(self.names)
