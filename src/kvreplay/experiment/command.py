"""Options as the shell command that gives them."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvreplay.config.options import Options, as_builtins, field_of
from kvreplay.engines.rules import DEFAULT_ENGINE, engine_rules
from kvreplay.plugins.loading import is_loadable, name_of
from kvreplay.words.formatting import flag

NO_SOURCE = "TRACE"
# A command names these even at their defaults: a reader looks for them, and defaults can change.
ALWAYS_NAMED = ("model", "gpu", "gpus")
_TAKE_PLUGINS = ("router", "queue", "cost", "cache", "scheduler", "shared")


def worth_naming(
    options: Mapping[str, Any], *groups: type[Options], always: Sequence[str] = ()
) -> dict[str, Any]:
    """The options in `always`, then those that differ from their defaults."""
    defaults = {name: field.default for name, field in field_of(groups).items()}
    engine = engine_rules(options.get("engine", DEFAULT_ENGINE))
    if defaults.get("cache"):
        defaults["cache"] = (engine.cache.policy,)
    if scheduler := options.get("scheduler"):
        defaults["scheduler"] = engine.scheduler
        if scheduler != defaults["scheduler"] and "." not in scheduler:
            defaults["engine"] = None  # without --engine, the scheduler would imply its own
    return {name: options[name] for name in always if name in options} | {
        name: value
        for name, value in options.items()
        if (tuple(value) if isinstance(value, list) else value) != defaults[name]
    }


def as_given(options: Mapping[str, Any], *groups: type[Options]) -> dict[str, Any]:
    """The options that were given, as lists of flag values. An object becomes its class's name."""
    fields, named = field_of(groups), {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        items = value if isinstance(value := as_builtins(value), tuple) else (value,)
        if value is not None and (value is not False or fields[name].default is None):
            named[name] = [e if isinstance(e, str | int | float) else name_of(e) for e in items]
    return named


def command_line(
    command: str, sources: Sequence[str], options: Mapping[str, Any], objects: Sequence[str] = ()
) -> str:
    """The shell command or, if no command can pass a plug-in, a comment with the options.

    `objects` names plug-ins that were given as Python objects, where their names do not show it.
    """
    words, unloadable = [], list(objects)
    for name, value in options.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, bool):  # off is worth naming only where it is not the default
                words.append(flag(name if item else f"no_{name}"))
            elif item is not None:
                words += [flag(name), item]
                if name in _TAKE_PLUGINS and not is_loadable(str(item)):
                    unloadable.append(str(item).partition(":")[0])
    paths = list(sources) or [NO_SOURCE]
    looks_like_a_flag = any(path.startswith("-") and path != "-" for path in paths)
    words = [*words, "--", *paths] if looks_like_a_flag else [*paths, *words]
    line = shell_line(["kvreplay", command, *words])
    if not unloadable:
        return line
    names = ", ".join(map(_quoted, dict.fromkeys(unloadable)))
    return f"# No command can pass what was given from Python as {names}. The options: {line}"


def shell_line(words: Iterable[object]) -> str:
    return " ".join(_quoted(word_of(word)) for word in words)


def word_of(value: object) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _quoted(word: str) -> str:
    """Quote for a shell, with unprintable characters escaped."""
    if word.isprintable():
        return shlex.quote(word)
    plain = bytes(range(32, 127)).translate(None, b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"
