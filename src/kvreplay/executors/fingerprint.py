"""A digest of all that a plug-in can read, or None where that cannot be known.

The walk starts at the class or the instance, and follows attributes, methods, defaults, closures
and the globals that the code names. It takes live values, so it does not matter where they came
from. It ends at plain data and at library functions that depend only on their arguments. Anything
else, such as `open`, `os.environ` or another package, could give a different answer next time.
"""

import dis
import marshal
import sys
from collections.abc import Iterator
from functools import cached_property
from types import (
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import numpy as np
import xxhash

from kvreplay.executors.pickling import is_users, plugin_modules
from kvreplay.plugins.loading import Plugin

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)
_PURE_MODULES = {
    *("abc", "array", "bisect", "builtins", "cmath", "collections", "collections.abc", "copy"),
    *("copyreg", "dataclasses", "enum", "fractions", "functools", "hashlib", "heapq", "itertools"),
    *("math", "operator", "statistics", "typing", "zlib", "kvreplay.plugins.interfaces"),
    *("numpy", "numpy.linalg", "numpy._core.multiarray", "numpy._core.numeric"),
    *("numpy.random._pickle", "numpy.random.bit_generator"),
}
# Of these, only the generators: a function draws from a state that the whole process shares.
_RANDOM_MODULES = {"random", "numpy.random"}
_NEW_GENERATORS = {"Random", "Generator", "PCG64", "RandomState", "default_rng"}
_LIBRARIES = {module.partition(".")[0] for module in _PURE_MODULES | _RANDOM_MODULES}
# Functions of the pure modules that read what they are not given.
_IMPURE = {
    *("open", "input", "eval", "exec", "compile", "__import__", "breakpoint"),
    *("globals", "locals", "vars", "id", "hash"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap"),
}
_BACK_DOORS = {"__globals__", "__builtins__", "__subclasses__", "__annotations__", "f_globals"}
# What Python notes in a class for its own use.
_BOOKKEEPING = {
    *("_abc_impl", "__abstractmethods__", "__slotnames__", "__annotations__", "__orig_bases__"),
    *("__parameters__", "__dataclass_fields__", "__dataclass_params__"),
}


class _UnknowableError(Exception):
    pass


def fingerprint(plugin: Plugin[Any]) -> str | None:
    """Two plug-ins with one fingerprint behave alike, in this process or in a worker."""
    # A worker is sent these modules' values. It imports any other, and may find other values there.
    sent = {m.__name__ for m in plugin_modules(plugin) if is_users(m) or m.__name__ == "__main__"}
    walk = _Walk(sent)
    try:
        walk.add(sys.version, np.__version__, plugin.source, plugin.shared)
    except Exception:  # also an object that cannot be taken apart, or is nested too deeply
        return None
    return walk.digest.hexdigest()


class _Walk:
    def __init__(self, sent_modules: set[str]) -> None:
        self.digest = xxhash.xxh3_128()
        self._sent_modules = sent_modules
        self._seen: dict[int, tuple[int, object]] = {}  # holds each object, so no id is used again

    def add(self, *values: Any) -> None:
        self.digest.update(b"(%d" % len(values))
        for value in values:
            if type(value) in _PLAIN or type(value) is CodeType:
                self.digest.update(marshal.dumps(value, 2))  # later formats vary with refcounts
            elif type(value) is tuple:
                self.add(*value)
            elif id(value) in self._seen:
                self.digest.update(b"@%d;" % self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self._seen), value
                self.digest.update(b"*")
                self.add(*self._parts(value))

    def _parts(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if value is NotImplemented:
            return ("NotImplemented",)
        if kind in (list, set, frozenset):
            return kind.__name__, *value
        if kind is dict:
            return "dict", *value.items()
        if kind in (staticmethod, classmethod):
            return kind.__name__, value.__func__
        if kind is property:
            return "property", value.fget, value.fset, value.fdel
        if kind is cached_property:
            return "cached_property", value.func
        if kind is CellType:
            return "cell", value.cell_contents
        if kind is FunctionType and value.__globals__.get("__name__") in self._sent_modules:
            return self._function_parts(value)
        if isinstance(value, type) and value.__module__ in self._sent_modules:
            return "class", value.__qualname__, kind, value.__bases__, *_members(value)
        if name := _pure_name(value):
            settings = vars(value).items() if name.startswith("kvreplay.") else ()
            return "library", name, *((k, v) for k, v in settings if type(v) in _PLAIN)
        if isinstance(value, type | FunctionType | ModuleType):
            raise _UnknowableError
        return _object_parts(value)

    def _function_parts(self, function: FunctionType) -> tuple[Any, ...]:
        code, defaults = function.__code__, (function.__defaults__, function.__kwdefaults__)
        named = _globals_read(code, vars(sys.modules["builtins"]) | function.__globals__)
        return "function", code, defaults, function.__closure__, vars(function), *named


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    for name, member in vars(kind).items():
        if name in _BOOKKEEPING or isinstance(member, GetSetDescriptorType | MemberDescriptorType):
            continue
        home = getattr(member, "__globals__", {}).get("__name__")
        if home in ("dataclasses", "reprlib"):  # as the guard around a generated `__repr__`
            member = getattr(member, "__wrapped__", member.__qualname__)
        yield name, member


def _object_parts(value: Any) -> tuple[Any, ...]:
    """What a copy is made from, and the attributes that the object's own pickling may leave out."""
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, str):  # only a name, as of a function with a cache
        raise _UnknowableError
    parts = (tuple(part) if isinstance(part, Iterator) else part for part in recipe)
    return "object", object.__getstate__(value), *parts


def _pure_name(value: Any) -> str | None:
    """The name of a library's class or function whose result follows from its arguments."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    if getattr(sys.modules.get(module), name, None) is not value:
        return None
    if name in _IMPURE:
        raise _UnknowableError
    home = module.lstrip("_")  # `_heapq` has the functions of `heapq`
    is_generator = ".".join(home.split(".")[:2]) in _RANDOM_MODULES and name in _NEW_GENERATORS
    return f"{module}.{name}" if home in _PURE_MODULES or is_generator else None


def _globals_read(code: CodeType, names: dict[str, Any]) -> Iterator[Any]:
    """`module.name` counts as that one value. A module that is used whole stays a module."""
    if _BACK_DOORS & set(code.co_names):
        raise _UnknowableError
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            raise _UnknowableError
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            value = names[step.argval]
            for later in steps[place + 1 :]:
                is_attribute = later.opname in ("LOAD_ATTR", "LOAD_METHOD")
                if not (isinstance(value, ModuleType) and is_attribute):
                    break
                if value.__name__.partition(".")[0] not in _LIBRARIES and not is_users(value):
                    raise _UnknowableError
                value = getattr(value, later.argval)
            yield value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant, names)
