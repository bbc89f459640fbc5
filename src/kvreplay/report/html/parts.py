"""What a page adds to a report's sections."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvreplay.report.charts.theme import Chart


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


class Charts(NamedTuple):
    """A section's figures, and what only their data shows."""

    figures: Sequence[Figure]
    finding: str = ""
