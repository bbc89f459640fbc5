"""Options as the shell command that gives them."""

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from kvreplay.options import Options, flag
from kvreplay.report.console import printable

NO_SOURCE = "TRACE"


def command_line(
    name: str,
    sources: Sequence[str],
    options: Mapping[str, Any],
    groups: Sequence[type[Options]],
    always: Collection[str] = (),
) -> str:
    """Options at their default are left out, but for those named in `always`.

    Where two groups have a field of the same name, the first has its default.
    """
    defaults = {f.name: f.default for g in reversed(groups) for f in msgspec.structs.fields(g)}
    words = []
    for option, value in options.items():
        value = tuple(value) if isinstance(value, list) else value
        if value is None or value is False or (value == defaults[option] and option not in always):
            continue
        for item in value if isinstance(value, tuple) else [value]:
            words += [flag(option)] if item is True else [flag(option), _text(item)]
    paths = list(sources) or [NO_SOURCE]
    looks_like_a_flag = any(path.startswith("-") and path != "-" for path in paths)
    words = [*words, "--", *paths] if looks_like_a_flag else [*paths, *words]
    return " ".join(["kvreplay", name, *map(quoted, words)])


def quoted(word: str) -> str:
    """One word of a shell command, with no character that a page could not show."""
    if printable(word) == word and "\n" not in word:
        return shlex.quote(word)
    plain = bytes(range(32, 127)).translate(None, b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def _text(value: object) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
