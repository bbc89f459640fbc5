"""Finished points on disk, each under a digest of the trace, settings and code that made it."""

import dataclasses
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import numpy as np
import xxhash

from kvreplay.config.options import option_names
from kvreplay.errors import DataError, PluginError
from kvreplay.evaluate.summary import SCHEMA_VERSION
from kvreplay.executors.fingerprint import fingerprint
from kvreplay.executors.pickling import plugin_modules
from kvreplay.experiment.experiment import Experiment
from kvreplay.files.outputs import write_whole
from kvreplay.files.turns import turn_in
from kvreplay.plugins.loading import Plugin
from kvreplay.search.plan.options import PlanOptions
from kvreplay.search.plan.settings import SpaceSettings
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
    """Saved points by key. Nothing is kept without a folder, or without a key."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        if folder is None:
            return
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with turn_in(folder):
                for unfinished in folder.glob(".*.partial.*.json"):  # left by a SIGKILL
                    unfinished.unlink(missing_ok=True)
        except OSError as error:
            raise DataError(f"{folder}: cannot write: {error.strerror}") from error

    def load(self, key: str | None) -> list[SweepRow] | None:
        """A point that cannot be read, as after a power cut, is run again."""
        if self._folder is not None and key is not None:
            with suppress(OSError, ValueError, msgspec.DecodeError):
                content = (self._folder / f"{key}.json").read_bytes()
                return msgspec.json.decode(content, type=_SavedPoint).rows or None
        return None

    def save(self, key: str | None, rows: list[SweepRow]) -> None:
        if self._folder is not None and key is not None:
            content = msgspec.json.encode(_SavedPoint(SCHEMA_VERSION, rows))
            with turn_in(self._folder):
                write_whole(self._folder / f"{key}.json", content)


def trace_digest(trace: Trace) -> str:
    """A digest of the trace as read, which covers its files, tokenizer and reading options."""
    digest = xxhash.xxh3_128()
    for field in dataclasses.fields(trace):
        value = getattr(trace, field.name)
        # The `repr` of a long array leaves out its middle, so tuples of arrays are taken apart.
        parts = list(value) if isinstance(value, tuple) else [value]
        if field.name == "tags":
            parts = [part for name, tag in value.items() for part in (name, *tag)]
        digest.update(field.name.encode())
        for part in parts:
            is_array = isinstance(part, np.ndarray)
            digest.update(repr(len(part) if is_array else part).encode())
            digest.update(np.ascontiguousarray(part).data if is_array else b"")
    return digest.hexdigest()


def point_key(
    trace: str,
    settled: Experiment | tuple[SpaceSettings, PlanOptions],
    code: Sequence[str],
    metrics: Sequence[Plugin[Any]] = (),
) -> str | None:
    """A point's key, taken just before it starts. None if a plug-in may read undigested state.

    The options of reading are left out, as the trace's digest has their effect.
    """
    loaded: list[object]
    if isinstance(experiment := settled, Experiment):
        options = dict(experiment.options)
        loaded = [(p.deployment.model, p.deployment.gpu, p.profile) for p in experiment.pools]
    else:
        asked, own = experiment
        experiment, options, base = asked.base.experiment, asked.options | own.to_dict(), asked.base
        searched = (*asked.routers, *(each.policy for each in experiment.caches))
        if any(isinstance(each, Plugin) for each in searched):
            return None
        loaded = [
            (gpu, base.catalogue.profile(gpu, base.hardware.cost)) for gpu in asked.gpus.values()
        ]
        loaded.append(base.catalogue.model(base.hardware.model))
    if None in (plugins := (*plugin_states(experiment), *map(fingerprint, metrics))):
        return None
    options = {k: v for k, v in options.items() if k not in option_names(TraceOptions)}
    parts = [VERSION, trace, options, experiment.load.seed, experiment.load.resample, loaded, code]
    return xxhash.xxh3_128_hexdigest(
        msgspec.json.encode([*parts, plugins, [*map(str, metrics)]], order="sorted")
    )


def joined_key(keys: Sequence[str | None]) -> str | None:
    """The key of a point with several models."""
    return None if None in keys else xxhash.xxh3_128_hexdigest(str(keys).encode())


def code_digests(experiment: Experiment, metrics: Sequence[Plugin[Any]] = ()) -> tuple[str, ...]:
    """Digests of the code. Take them as plug-ins load: a later edit is not in what runs."""
    modules = [
        module for plugin in (*experiment.plugins, *metrics) for module in plugin_modules(plugin)
    ]
    return _own_digest(), *map(_module_digest, modules)


def plugin_states(experiment: Experiment) -> tuple[str | None, ...]:
    """The plug-ins' fingerprints now: a point run in this process can change a global."""
    return tuple(map(fingerprint, experiment.plugins))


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
