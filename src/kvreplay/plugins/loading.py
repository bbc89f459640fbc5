"""Finds users' classes, and makes fresh instances of them."""

import ast
import copy
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from importlib import import_module
from inspect import isfunction, unwrap
from types import CodeType
from typing import Any, Generic, NamedTuple, TypeVar, cast

from kvreplay.errors import PluginError, UsageError, unknown_name

T = TypeVar("T")

ENTRY_POINT_GROUP = "kvreplay.plugins"

_ALIKE = 0.8  # a name that is so close to one of the base's is taken for a misspelling
# Ends the name of a plug-in that cannot be made again by loading its class by that name.
_MADE_IN_PYTHON = "(...)"
_UNLOADABLE = re.compile(rf"^__main__\.|\.<locals>\.|{re.escape(_MADE_IN_PYTHON)}")


@dataclass(frozen=True)
class Plugin(Generic[T]):
    name: str
    source: Any  # a class or an instance
    is_by_name: bool = field(default=False, compare=False)  # as the command line gives it
    shared: Any = field(default=None, compare=False)  # the user's own object, which is only copied
    shared_copy: "SharedCopy | None" = field(default=None, compare=False)  # of one simulation

    def __str__(self) -> str:
        return self.name

    def fresh(self) -> T:
        """An instance that has nothing in common with any other, but for `shared_copy`."""
        source, (common, parts) = self.source, self.shared_copy or copy_of_shared(self.shared)
        try:
            if common is None:
                made: T = source() if isinstance(source, type) else copy.deepcopy(source)
            elif isinstance(source, type):
                made = object.__new__(source)
                object.__setattr__(made, "shared", common)  # before its constructor runs
                cast(Any, made).__init__()
            else:
                made = copy.deepcopy(source, dict(parts))
                object.__setattr__(made, "shared", common)
        except Exception as error:
            raise PluginError(f"{self.name}: cannot make an instance: {error!r}") from error
        return made


class SharedCopy(NamedTuple):
    whole: Any
    parts: dict[int, Any]  # by the id of each part of the user's object, as `deepcopy` has them


def copy_of_shared(shared: object) -> SharedCopy:
    try:
        parts: dict[int, Any] = {}
        return SharedCopy(copy.deepcopy(shared, parts), parts)
    except Exception as error:
        raise PluginError(f"shared: each simulation needs a copy, and got {error!r}") from error


def shared_object(given: object) -> tuple[object, str | None]:
    """The `shared` object, from itself, a class or a dotted name; and its name in a command."""
    if given is None:
        return None, None
    name = given if isinstance(given, str) else name_of(given) + _MADE_IN_PYTHON
    if isinstance(given, str):
        given = load(given, "shared object")
    return Plugin[object](name, given).fresh() if isinstance(given, type) else given, name


def choose(
    given: object, base: type, built_in: Collection[str], shared: object = None
) -> str | Plugin[Any]:
    """A built-in name, or a plug-in from a dotted name, an entry point, a class or an instance.

    A name may be followed by the arguments of its class, as `:KEY=VALUE,...`.
    """
    if isinstance(given, str) and given.lower() in built_in:
        return given.lower()
    name = name_of(given)
    dotted, _, arguments = name.partition(":") if "=" in name else (name, "", "")
    source = load(dotted, base.__name__, built_in) if isinstance(given, str) else given
    if not (isinstance(source, base) or (isinstance(source, type) and issubclass(source, base))):
        raise UsageError(f"{name} is not a kvreplay.{base.__name__}: write a subclass of that")
    _check_spelling(name, source, base)
    if arguments:
        source = _with_arguments(dotted, source, arguments)
    methods = [each for each, value in vars(base).items() if isfunction(value)]
    if not any(overrides(source, base, each) for each in methods):
        raise PluginError(f"{name}: cannot make an instance: it has none of {', '.join(methods)}")
    if not isinstance(given, str) and (_has_state(source) or _is_misnamed(source)):
        name += _MADE_IN_PYTHON
    return Plugin(name, source, isinstance(given, str), shared)


def _with_arguments(name: str, source: Any, text: str) -> object:
    """A value is a Python literal, or else text."""
    arguments: dict[str, object] = {}
    for pair in re.split(r",(?=\s*[\w-]+\s*=)", text.rstrip(", ")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or (key := key.replace("-", "_")) in arguments:
            raise UsageError(f"{name}: expected KEY=VALUE,KEY=VALUE, each key once; got {text!r}")
        try:
            arguments[key] = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
        except (ValueError, SyntaxError, TypeError):
            arguments[key] = value
    try:
        return source(**arguments)
    except Exception as error:
        raise PluginError(f"{name}: cannot make an instance with {text}: {error!r}") from error


def _check_spelling(name: str, source: object, base: type) -> None:
    """A member that is nearly one of the base's, and is never used, would be ignored."""
    kind = source if isinstance(source, type) else type(source)
    own = [each for each in kind.__mro__ if each not in base.__mro__]
    used = {*vars(base)}.union(*map(names_used, own))
    for members in map(vars, own):
        unwritten = [each for each in vars(base) if each not in members and each[0] != "_"]
        for member in (each for each in members if each[0] != "_" and each not in used):
            if close := get_close_matches(member.lower(), unwritten, 1, _ALIKE):
                raise PluginError(
                    f"{name} has {member}, which nothing uses; did you mean {close[0]}? "
                    "If not, begin its name with _"
                )


def names_used(kind: type) -> set[str]:
    """The attributes and globals that a class's own methods name."""
    members = (getattr(v, "__func__", None) or getattr(v, "fget", v) for v in vars(kind).values())
    functions = (unwrap(each) for each in members if callable(each))
    return {name for each in functions if isfunction(each) for name in _names_in(each.__code__)}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def is_loadable(name: str) -> bool:
    """Whether another process can load a plug-in by this name, which a cache's size may follow."""
    return not _UNLOADABLE.search(name)


def _has_state(source: object) -> bool:
    """Whether it is an instance that may differ from what its class makes with no arguments."""
    if isinstance(source, type):
        return False
    classes = type(source).__mro__[:-1]
    has_constructor = any({"__init__", "__new__"} & vars(each).keys() for each in classes)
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


def load(name: str, kind: str, built_in: Collection[str] = ()) -> object:
    """Import what a dotted name or an entry point's name stands for."""
    from importlib.metadata import entry_points

    points = {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}
    module, _, attribute = name.rpartition(".")
    if name.lower() not in points and not module:
        raise unknown_name(kind, name, [*built_in, *points, "module.Class"])
    # As with `python -m`, a module in the working directory can be named; it shadows nothing.
    sys.path.append(os.getcwd())
    try:
        if name.lower() in points:
            return points[name.lower()].load()
        return getattr(import_module(module), attribute)
    except Exception as error:
        raise UsageError(
            f"cannot load the {kind} {name}, expected as module.Class: {error!r}"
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
    """The choices, with a number added to the name of a plug-in that repeats another's."""
    named: dict[str, str | Plugin[T]] = {}
    found = []
    for each in choices:
        if isinstance(each, Plugin) and named.setdefault(each.name, each) != each:
            each = replace(each, name=f"{each.name}#{len(named) + 1}")
        found.append(named.setdefault(str(each), each))
    return found


def name_of(source: object) -> str:
    """The dotted name of a class, or of an instance's class. A string stays as it is."""
    if isinstance(source, str):
        return source
    kind = source if isinstance(source, type) else type(source)
    return f"{kind.__module__}.{kind.__qualname__}"
