"""What the results of all the analyses have in common."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from kvreplay.evaluate.summary import SavedSummary
from kvreplay.progress import Progress, ignore_progress

if TYPE_CHECKING:
    import polars as pl

SummaryType = TypeVar("SummaryType", bound=SavedSummary)


class Analysis(Generic[SummaryType]):
    summary: SummaryType

    @property
    def command(self) -> str:
        """The shell command that gives this result, or a shell comment that says why none does."""
        return str(getattr(self.summary, "command", ""))

    @property
    def saved_from(self) -> list[str]:
        """The folders of results that this was made from."""
        return []

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        figures: dict[str, Any] = msgspec.to_builtins(self.summary)
        return figures

    def saved_tables(self, progress: Progress = ignore_progress) -> "dict[str, pl.DataFrame]":
        """What `--out` saves beside the summary, by the name of its file."""
        return {}

    def saved_texts(self) -> dict[str, Iterable[str]]:
        """The text files that `--out` saves, by name, each in pieces."""
        return {}

    def _repr_html_(self) -> str:

        from kvreplay.report.html.page import notebook_html

        return notebook_html(self.summary)


def in_64_bits(frame: "pl.DataFrame") -> "pl.DataFrame":
    """A frame for users, whose types must not depend on which columns were held narrow."""
    import polars as pl

    return frame.cast({pl.Int32: pl.Int64})
