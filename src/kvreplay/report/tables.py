"""A table, as the terminal, report.html and notebooks take it.

Every cell is plain text. A line break in a header is where a terminal may wrap it.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from kvreplay.words.formatting import UNKNOWN, latency, share


class Meter(NamedTuple):
    """A cell with a bar beside its text."""

    text: str
    fraction: float


class Row(NamedTuple):
    cells: Sequence[str | Meter]
    tag: str = ""  # a word beside the first cell
    tone: Literal["", "good", "bad"] = ""


class Table(NamedTuple):
    """The first `labels` columns are words, and the others figures."""

    header: Sequence[str]
    rows: Sequence[Row]
    caption: str = ""
    labels: int = 1
    best_column: int | None = None

    def without(self, *titles: str) -> "Table":
        """The table without these columns."""
        kept = [place for place, title in enumerate(self.header) if title not in titles]
        rows = [row._replace(cells=[row.cells[place] for place in kept]) for row in self.rows]
        return self._replace(header=[self.header[place] for place in kept], rows=rows)


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1, caption: str = ""
) -> Table:
    """A table of plain rows, with no tags or meters."""
    return Table(header, [Row(cells) for cells in rows], caption, labels)


def store_name(name: str) -> str:
    return "HBM" if name == "hbm" else name


def meter(fraction: float | None) -> Meter | str:
    return UNKNOWN if fraction is None else Meter(share(fraction), fraction)


def latencies(*milliseconds: float | None) -> str:
    return UNKNOWN if None in milliseconds else " / ".join(map(latency, milliseconds))
