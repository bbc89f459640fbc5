"""Finished points on disk, each under a digest of the trace, settings and code that made it."""

import dataclasses
import marshal
import pickle
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import msgspec
import numpy as np
import xxhash

from kvreplay.config.options import option_names
from kvreplay.errors import DataError, PluginError
from kvreplay.evaluate.summary import SCHEMA_VERSION
from kvreplay.executors.pickling import plugin_modules
from kvreplay.experiment.experiment import Experiment
from kvreplay.files.outputs import write_whole
from kvreplay.plugins.loading import Plugin
from kvreplay.search.sweep.summary import SweepRow
from kvreplay.trace.model import Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.version import VERSION

_PACKAGE = Path(__file__).parents[2]
_ONLY_SHOW_FIGURES = ("cli", "library", "report")

# By name: a module's spec, which is new at each import or reload, and its file's digest then.
_imported: dict[str, tuple[object, str]] = {}


class _SavedPoint(msgspec.Struct, frozen=True):
    schema_version: int
    rows: list[SweepRow]


class PointStore:
    """With no folder, nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        if folder is None:
            return
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for unfinished in folder.glob(".*.partial.*.json"):  # left by a SIGKILL
                unfinished.unlink(missing_ok=True)
        except OSError as error:
            raise DataError(f"{folder}: cannot write: {error.strerror}") from error

    def load(self, key: str) -> list[SweepRow] | None:
        """A point that cannot be read, as after a power cut, is run again."""
        if self._folder is not None:
            with suppress(OSError, ValueError, msgspec.DecodeError):
                content = (self._folder / f"{key}.json").read_bytes()
                return msgspec.json.decode(content, type=_SavedPoint).rows or None
        return None

    def save(self, key: str, rows: list[SweepRow]) -> None:
        if self._folder is not None:
            content = msgspec.json.encode(_SavedPoint(SCHEMA_VERSION, rows))
            write_whole(self._folder / f"{key}.json", content)


def trace_digest(trace: Trace) -> str:
    """Of the trace as read, which covers its files, its tokenizer and the options of reading."""
    digest = xxhash.xxh3_128()
    for field in dataclasses.fields(trace):
        value = getattr(trace, field.name)
        parts = list(value) if field.name == "tree" else [value]
        if field.name == "tags":
            parts = [part for name, tag in value.items() for part in (name, *tag)]
        for part in parts:
            is_array = isinstance(part, np.ndarray)
            digest.update(repr(len(part) if is_array else part).encode())
            digest.update(np.ascontiguousarray(part).data if is_array else b"")
    return digest.hexdigest()


def point_key(trace: str, experiment: Experiment, code: Sequence[str]) -> str:
    """The options of reading are left out, as the trace's digest has their effect."""
    options = {k: v for k, v in experiment.options.items() if k not in option_names(TraceOptions)}
    loaded = [(p.deployment.model, p.deployment.gpu, p.profile) for p in experiment.pools]
    parts = [VERSION, trace, options, experiment.load.seed, experiment.load.resample, loaded, code]
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts, order="sorted"))


def code_digests(experiment: Experiment) -> tuple[str, ...]:
    """Take these as the plug-ins load: an edit made later is not in the code that runs."""
    parts = (experiment.router, experiment.queue, experiment.cost, experiment.caches[0].policy)
    plugins = [part for part in parts if isinstance(part, Plugin)]
    modules = [module for plugin in plugins for module in plugin_modules(plugin)]
    return _own_digest(), *map(_module_digest, modules), *map(_class_digest, plugins)


def _class_digest(plugin: Plugin[Any]) -> str:
    """Of its methods and plain attributes, which may have been set after its module was read."""
    kind = plugin.source if isinstance(plugin.source, type) else type(plugin.source)
    members = [member for each in kind.__mro__ for member in sorted(vars(each).items())]
    parts = [(name, getattr(value, "__code__", value)) for name, value in members]
    plain = [part for part in parts if type(part[1]) in (CodeType, str, int, float, bool)]
    code = marshal.dumps(plain, 2)  # later formats vary with refcounts
    return xxhash.xxh3_128_hexdigest(code + _state(plugin.source))


def _state(source: object) -> bytes:
    """An instance's attributes. Where they cannot be pickled, its points are never reused."""
    try:
        return b"" if isinstance(source, type) else pickle.dumps(source.__getstate__())
    except Exception:
        return secrets.token_bytes()


def _module_digest(module: ModuleType) -> str:
    """Code typed into a notebook or a prompt has no file, so its points are never reused."""
    digest = _file_digest(Path(getattr(module, "__file__", None) or ""))
    if not digest or (module.__name__ == "__main__" and sys.flags.inspect):
        return secrets.token_hex()
    spec, earlier = _imported.get(module.__name__, (None, digest))
    if spec is module.__spec__ and earlier != digest:
        raise PluginError(
            f"{module.__file__} has changed since it was imported, so its old code would run; "
            "reload it, or restart Python"
        )
    _imported[module.__name__] = module.__spec__, digest
    return digest


@cache
def _own_digest() -> str:
    """Between releases, one version number covers many builds."""
    digests = [
        _file_digest(path)
        for path in sorted(_PACKAGE.rglob("*"))
        if path.suffix in (".py", ".toml", ".json")
        and path.relative_to(_PACKAGE).parts[0] not in _ONLY_SHOW_FIGURES
    ]
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())


def _file_digest(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes()) if path.is_file() else ""
