"""Warnings and assumptions as data. Code reads a notice's code; notices.toml has its words."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any

from msgspec import Struct, structs

from kvreplay.words import formatting

UNCODED = "uncoded"  # the code of a warning that was saved as words alone


class SavedNotice(Struct, frozen=True):
    """A notice as summaries and converted traces hold it. Only its words may change."""

    code: str
    message: str


class Notice(Struct, frozen=True):
    """Make one with `notice`."""

    code: str
    fields: tuple[tuple[str, Any], ...] = ()
    pool: str = ""  # the one PD pool that it is about
    subject: str = ""  # what else it is about, such as a file
    saved_words: str = ""  # the words of a notice that was read from a file

    def __str__(self) -> str:
        words = self.saved_words or _Wording(self.pool).vformat(
            _table()[self.code][1], (), dict(self.fields)
        )
        return ": ".join(filter(None, (self.subject, self.pool and f"the {self.pool} pool", words)))

    @property
    def group(self) -> str:
        """The table of notices.toml that has its code."""
        return _table()[self.code][0] if self.code in _table() else "trace"

    def about(self, subject: str) -> "Notice":
        return structs.replace(self, subject=subject)

    def saved(self) -> SavedNotice:
        return SavedNotice(self.code, str(self))


def notice(code: str, /, **fields: Any) -> Notice:
    """The fields must be hashable."""
    return Notice(code, tuple(fields.items()))


def restored(saved: SavedNotice) -> Notice:
    return Notice(saved.code, saved_words=saved.message)


def worded(notices: Iterable[Notice]) -> dict[str, Any]:
    """The fields `warnings` and `notices` of a summary."""
    saved = [each.saved() for each in notices]
    return {"warnings": [each.message for each in saved], "notices": saved}


class _Wording(Formatter):
    """The top of notices.toml says what it adds to `str.format`."""

    def __init__(self, pool: str) -> None:
        self.pool = pool

    def get_value(self, key: int | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (name := str(key)).startswith("--"):
            return formatting.flag(name[2:], self.pool)
        return kwargs[name]

    def format_field(self, value: Any, format_spec: str) -> Any:
        if format_spec.startswith("#"):
            return formatting.counted(value, format_spec[1:])
        if len(format_spec) > 1 and format_spec.isidentifier():
            return getattr(formatting, format_spec)(value)
        return format(value, format_spec)


@cache
def _table() -> dict[str, tuple[str, str]]:
    groups = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {code: (group, words) for group, each in groups.items() for code, words in each.items()}
