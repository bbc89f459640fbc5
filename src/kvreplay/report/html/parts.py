"""What a page is made of. Every string here is plain text, which the template escapes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvreplay.report.charts.theme import Chart
from kvreplay.report.tables import Table


class Tile(NamedTuple):
    """A headline figure."""

    label: str
    value: str
    note: str = ""
    is_bad: bool = False


class Key(NamedTuple):
    """An entry of a legend. Legends are HTML, so that they wrap on a narrow screen."""

    label: str
    color: str
    shape: Literal["line", "dash", "dot", "ring", "box"] = "box"


class Figure(NamedTuple):
    title: str
    chart: Chart
    legend: Sequence[Key] = ()
    caption: str = ""


class Section(NamedTuple):
    """A question, its answer in words, and the evidence."""

    title: str
    finding: str
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()


class Command(NamedTuple):
    purpose: str
    line: str


class WebPage(NamedTuple):
    kind: str
    answer: str  # its first sentence is the headline
    subject: str
    tiles: Sequence[Tile]
    warnings: Sequence[str]
    sections: Sequence[Section]
    assumptions: Sequence[tuple[str, str]]
    commands: Sequence[Command]
    settings: Sequence[tuple[str, str]]
    version: str
    caveat: str = ""  # how far to trust the headline figures
