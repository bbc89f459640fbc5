"""`kvreplay.diff`, and what it returns."""

import os
from dataclasses import dataclass
from typing import Any, TypeAlias

from kvreplay.errors import DataError, UsageError
from kvreplay.evaluate.summary import SavedSummary, Summary
from kvreplay.experiment.command import command_line
from kvreplay.library.result import Analysis
from kvreplay.report.files.folder import Saved, kind_of
from kvreplay.search.diff.diff import diff_of
from kvreplay.search.diff.summary import DiffSummary
from kvreplay.search.plan.summary import PlanSummary

Side: TypeAlias = str | os.PathLike[str] | Analysis[Any]


@dataclass(frozen=True, repr=False)
class Diff(Analysis[DiffSummary]):
    """What `kvreplay.diff` returns."""

    summary: DiffSummary

    def __repr__(self) -> str:
        return f"<Diff: {self.summary.sentence}>"

    @property
    def saved_from(self) -> list[str]:
        return self.summary.sources


def diff(old: Side, new: Side) -> Diff:
    """What changed between two runs, or two plans. Each is a folder that was saved, or a result."""
    (first, kind, before), (second, other, after) = _read(old, "old"), _read(new, "new")
    if not (
        isinstance(before, Summary | PlanSummary)
        and isinstance(after, Summary | PlanSummary)
        and kind == other
    ):
        raise DataError(
            f"{first} is a {kind} and {second} is a {other}; expected two runs or two plans"
        )
    are_folders = not any(isinstance(side, Analysis) for side in (old, new))
    command = command_line("diff", [first, second], {}) if are_folders else ""
    return Diff(diff_of(before, after, [first, second], command))


def _read(side: Side, name: str) -> tuple[str, str, SavedSummary]:
    """A side's name, the command that made it, and its summary."""
    if isinstance(side, Analysis):
        return f"the {name} result", kind_of(side.to_dict()) or "result", side.summary
    if not isinstance(side, str | os.PathLike):
        raise UsageError(f"diff: expected a folder or a result, got {type(side).__name__}")
    saved = Saved(side)
    summary = saved.summary()
    saved.command()  # a run's tables must be there, and belong with its summary
    return os.fspath(side), saved.kind, summary
