"""The figures of `diff`: `--json`, summary.json and `Diff.to_dict()`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from kvreplay.evaluate.summary import Figures, SavedSummary


class Change(Figures, frozen=True, kw_only=True):
    """One figure or setting. It is null on a side that lacks it."""

    name: str
    model: Annotated[str | None, Meta(description="Where it is one of several models'.")] = None
    old: Any
    new: Any


class DiffSummary(SavedSummary, frozen=True, kw_only=True):
    """`sources` are the old and the new. `settings` is empty."""

    of: Literal["run", "plan"]
    command: str
    sentence: str
    traffic: list[Change]
    changed_settings: list[Change]
    answer: list[Change]
