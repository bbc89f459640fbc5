"""Finished points on disk, each under a digest of everything that its figures depend on."""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from kvreplay.analysis.settings import Settings
from kvreplay.analysis.summary import SCHEMA_VERSION
from kvreplay.analysis.sweeps.points import Setup
from kvreplay.analysis.sweeps.summary import Row
from kvreplay.errors import DataError
from kvreplay.files import write_whole
from kvreplay.trace.model import Trace
from kvreplay.version import VERSION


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


def point_key(trace: str, settings: Settings, setup: Setup) -> str:
    options = settings.to_dict()
    for option, given, content in setup.attachments:
        options[option] = [given, xxhash.xxh3_128_hexdigest(content)]
    text = json.dumps([VERSION, trace, options, setup.code], sort_keys=True)
    return xxhash.xxh3_128_hexdigest(text.encode())
