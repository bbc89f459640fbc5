"""Finds users' classes, makes fresh instances of them, and blames them by name."""

import copy
import math
import os
import re
import sys
import traceback
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from importlib import import_module
from inspect import isabstract, isfunction
from numbers import Real
from operator import index
from typing import Any, Generic, TypeVar

from kvreplay.errors import PluginError, UsageError, unknown_name

T = TypeVar("T")

ENTRY_POINT_GROUP = "kvreplay.plugins"

# After the name of an object that loading its class by that name would not give.
_MADE_IN_PYTHON = "(...)"
_UNLOADABLE = re.compile(rf"^__main__\.|\.<locals>\.|{re.escape(_MADE_IN_PYTHON)}")


@dataclass(frozen=True)
class Plugin(Generic[T]):
    name: str
    source: Any  # a class or an instance
    is_by_name: bool = field(default=False, compare=False)  # as the command line gives it

    def __str__(self) -> str:
        return self.name

    def fresh(self) -> T:
        """An instance that shares no state with any other."""
        try:
            made: T = self.source() if isinstance(self.source, type) else copy.deepcopy(self.source)
        except Exception as error:
            raise PluginError(f"{self.name}: cannot make an instance: {error!r}") from error
        return made


def choose(given: object, base: type, built_in: Collection[str]) -> str | Plugin[Any]:
    """A built-in name, or a plug-in from a dotted name, an entry point, a class or an instance."""
    if isinstance(given, str) and given.lower() in built_in:
        return given.lower()
    name = name_of(given)
    source = _load(given, base, built_in) if isinstance(given, str) else given
    if not (isinstance(source, base) or (isinstance(source, type) and issubclass(source, base))):
        raise UsageError(f"{name} is not a kvreplay.{base.__name__}: write a subclass of that")
    methods = [each for each, value in vars(base).items() if isfunction(value)]
    if not (isabstract(base) or any(overrides(source, base, each) for each in methods)):
        raise PluginError(f"{name}: cannot make an instance: it has none of {', '.join(methods)}")
    if not isinstance(given, str) and (_has_state(source) or _is_misnamed(source)):
        name += _MADE_IN_PYTHON
    return Plugin(name, source, isinstance(given, str))


def is_loadable(name: str) -> bool:
    """Whether another process can load a plug-in by this name, which a cache's size may follow."""
    return not _UNLOADABLE.search(name)


def _has_state(source: object) -> bool:
    """Whether it is an instance that may differ from what its class makes with no arguments."""
    if isinstance(source, type):
        return False
    has_constructor = any(
        {"__init__", "__new__"} & vars(k).keys() for k in type(source).__mro__[:-1]
    )
    return has_constructor or bool(object.__getstate__(source))


def _is_misnamed(source: object) -> bool:
    """Whether its class's name looks loadable, but leads to no file or to another class."""
    kind = source if isinstance(source, type) else type(source)
    module = sys.modules.get(kind.__module__)
    is_there = hasattr(module, "__file__") and getattr(module, kind.__qualname__, None) is kind
    return is_loadable(name_of(kind)) and not is_there


def overrides(plugin: object, base: type, method: str) -> bool:
    """Whether a class or an instance has its own version of one of its base's methods."""
    own = getattr(plugin, method)
    return callable(own) and getattr(own, "__func__", own) is not getattr(base, method)


def _load(name: str, base: type, built_in: Collection[str]) -> object:
    from importlib.metadata import entry_points

    points = {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}
    module, _, attribute = name.rpartition(".")
    if name.lower() not in points and not module:
        raise unknown_name(base.__name__, name, [*built_in, *points, "module.Class"])
    # As with `python -m`, a module in the working directory can be named; it shadows nothing.
    sys.path.append(os.getcwd())
    try:
        if name.lower() in points:
            return points[name.lower()].load()
        return getattr(import_module(module), attribute)
    except Exception as error:
        raise UsageError(
            f"cannot load the {base.__name__} {name}, expected as module.Class: {error!r}"
        ) from error
    finally:
        sys.path.reverse()
        sys.path.remove(os.getcwd())
        sys.path.reverse()


def is_object(value: object) -> bool:
    """Whether an option's value may be a plug-in's class or instance, and is no plain data."""
    is_plain = type(value).__module__ == "builtins" and not callable(value)
    return not (is_plain or isinstance(value, str | os.PathLike))


def told_apart(choices: Iterable[str | Plugin[T]]) -> list[str | Plugin[T]]:
    """With a number after the name of each plug-in that has another one's."""
    named: dict[str, str | Plugin[T]] = {}
    found = []
    for each in choices:
        if isinstance(each, Plugin) and named.setdefault(each.name, each) != each:
            each = replace(each, name=f"{each.name}#{len(named) + 1}")
        found.append(named.setdefault(str(each), each))
    return found


def name_of(source: object) -> str:
    """Of a class or an instance. A name stays as it is."""
    if isinstance(source, str):
        return source
    kind = source if isinstance(source, type) else type(source)
    return f"{kind.__module__}.{kind.__qualname__}"


def failure(plugin: object, request: int | str, error: Exception) -> PluginError:
    """`request` is its row, or else says when it happened."""
    frames = traceback.extract_tb(error.__traceback__)
    # The first frame is our call; the second is the plug-in's method.
    own = [frame for frame in frames[1:] if frame.filename == frames[1].filename]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    when = request if isinstance(request, str) else f"request {request}"
    return PluginError(f"{name_of(plugin)} raised {error!r} at {when}{place}")


def illegal(plugin: object, request: int, answer: object, expected: str) -> PluginError:
    return PluginError(
        f"{name_of(plugin)} answered {answer!r} at request {request}; expected {expected}"
    )


def whole(answer: object) -> int:
    """The answer as an index, or -1."""
    try:
        return -1 if isinstance(answer, bool) else index(answer)  # type: ignore[arg-type]
    except TypeError:
        return -1


def number(plugin: object, request: int, answer: object) -> float:
    """The answer as a float that can be ordered."""
    if getattr(answer, "shape", None) == ():  # a NumPy scalar, or an array of no dimensions
        answer = getattr(answer, "item", lambda: None)()
    if isinstance(answer, float | int | Real):
        try:
            if not math.isnan(answer):
                return float(answer)
        except OverflowError:
            pass
    raise illegal(plugin, request, answer, "a number")
