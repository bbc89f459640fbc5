"""Finished points on disk, each under a digest of everything that its figures depend on."""

import dataclasses
import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from kvreplay.analysis.executors.pickling import plugin_modules
from kvreplay.analysis.settings import Settings
from kvreplay.analysis.summary import SCHEMA_VERSION
from kvreplay.analysis.sweeps.points import Attachment
from kvreplay.analysis.sweeps.summary import Row
from kvreplay.errors import DataError
from kvreplay.files import write_whole
from kvreplay.plugins import Plugin
from kvreplay.trace.model import Trace
from kvreplay.version import VERSION

_PACKAGE = Path(__file__).parents[2]


class _Saved(msgspec.Struct, frozen=True):
    schema_version: int
    rows: list[Row]


class Store:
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

    def load(self, key: str) -> list[Row] | None:
        """A point that cannot be read, as after a power cut, is run again."""
        if self._folder is not None:
            with suppress(OSError, ValueError, msgspec.DecodeError):
                content = (self._folder / f"{key}.json").read_bytes()
                return msgspec.json.decode(content, type=_Saved).rows or None
        return None

    def save(self, key: str, rows: list[Row]) -> None:
        if self._folder is not None:
            content = msgspec.json.encode(_Saved(SCHEMA_VERSION, rows))
            write_whole(self._folder / f"{key}.json", content)


def trace_digest(trace: Trace) -> str:
    """Of the trace as read, which covers its files, its tokenizer and the options of reading."""
    digest = xxhash.xxh3_128()
    for field in dataclasses.fields(trace):
        value = getattr(trace, field.name)
        for part in value if field.name == "tree" else [value]:
            is_array = isinstance(part, np.ndarray)
            digest.update(repr(len(part) if is_array else part).encode())
            digest.update(np.ascontiguousarray(part).data if is_array else b"")
    return digest.hexdigest()


def point_key(trace: str, settings: Settings, attachments: tuple[Attachment, ...]) -> str:
    options = settings.to_dict()
    for option, given, content in attachments:
        options[option] = [given, xxhash.xxh3_128_hexdigest(content)]
    parts = (settings.router, settings.queue, settings.cost, settings.caches[0].policy)
    modules = [m for part in parts if isinstance(part, Plugin) for m in plugin_modules(part)]
    code = [_file_digest(getattr(module, "__file__", None)) for module in modules]
    text = json.dumps([VERSION, _own_digest(), trace, options, code], sort_keys=True)
    return xxhash.xxh3_128_hexdigest(text.encode())


def _file_digest(path: str | os.PathLike[str] | None) -> str | None:
    if path is None or not os.path.isfile(path):
        return None
    return xxhash.xxh3_128_hexdigest(Path(path).read_bytes())


@cache
def _own_digest() -> str:
    """Between releases, one version number covers many builds."""
    folders = ("analysis", "cache", "cost", "serving", "trace")
    files = sorted(path for folder in folders for path in (_PACKAGE / folder).rglob("*"))
    digests = [_file_digest(path) for path in files if path.suffix in (".py", ".toml", ".json")]
    return xxhash.xxh3_128_hexdigest(json.dumps(digests).encode())
