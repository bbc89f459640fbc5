"""Options as a command for the shell."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from kvreplay.options import Options, flag


def not_default(options: Mapping[str, Any], *groups: type[Options]) -> dict[str, Any]:
    """Where two groups have an option, the first one's default counts."""
    defaults = {f.name: f.default for group in reversed(groups) for f in structs.fields(group)}
    return {
        name: value
        for name, value in options.items()
        if (tuple(value) if isinstance(value, list) else value) != defaults[name]
    }


def command_line(command: str, sources: list[str], options: Mapping[str, Any]) -> str:
    paths = [os.path.join(".", p) if p.startswith("-") and p != "-" else p for p in sources]
    words = ["kvreplay", command, *(paths or ["TRACE"])]
    for name, value in options.items():
        for each in value if isinstance(value, list) else [value]:
            text = repr(each).removesuffix(".0") if isinstance(each, float) else str(each)
            words += [flag(name)] if each is True else [flag(name), text]
    return shlex.join(words)
