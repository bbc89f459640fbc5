"""What a report is made of. Every string here is plain text."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvreplay.report.tables import Table

SIMULATED = "These figures are simulated, not measured on GPUs."


class Room(NamedTuple):
    """How much a medium shows."""

    details: bool
    layouts: int  # in the table that compares them
    featured: int  # in the other tables
    points: int  # of a sweep


BRIEF, PAGE = Room(False, 3, 2, 60), Room(True, 64, 4, 200)
IN_FULL = Room(True, sys.maxsize, sys.maxsize, sys.maxsize)


class Tile(NamedTuple):
    """A headline figure."""

    label: str
    value: str
    note: str = ""
    is_bad: bool = False


class Section(NamedTuple):
    """A question, its answer in words, and the evidence. A page adds charts, by the title."""

    title: str
    findings: Sequence[str] = ()
    tables: Sequence[Table] = ()


class ShellCommand(NamedTuple):
    purpose: str
    line: str = ""  # none for a remark on the commands before it


class Report(NamedTuple):
    kind: str
    answer: str  # its first sentence is the headline
    subject: str
    tiles: Sequence[Tile]
    assumptions: Sequence[tuple[str, str]]
    sections: Sequence[Section]
    settings: Mapping[str, Any]
    caveat: str = ""  # how far to trust the headline figures
    commands: Sequence[ShellCommand] = ()
