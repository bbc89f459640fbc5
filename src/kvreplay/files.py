"""Files: outputs that appear whole or not at all, and versioned TOML or JSON read into structs."""

import glob
import io
import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from kvreplay.checking import converted
from kvreplay.errors import DataError

Stored = TypeVar("Stored")


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary path to write to, which takes the place of `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise DataError(f"{os.fspath(path)}: cannot write: it is not a regular file")
    temporary = target.with_name(f".{os.urandom(4).hex()}.partial.{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        for leftover in target.parent.glob(f".{'[0-9a-f]' * 8}.partial.{glob.escape(target.name)}"):
            leftover.unlink(missing_ok=True)  # of a process that was killed
        yield temporary
        temporary.replace(target)
    except OSError as error:
        raise DataError(f"{os.fspath(path)}: cannot write: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_whole(path: str | os.PathLike[str], content: str | bytes) -> None:
    with whole_file(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def read_fields(path: Path, kind: str) -> dict[str, Any]:
    """The file's top-level table. It is JSON if it opens with a brace, else TOML."""
    try:
        content = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        fields = json.loads(text) if is_json else tomllib.loads(text)
    except OSError as error:
        raise DataError(f"{path}: cannot read the {kind} file: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: expected a {kind} file in TOML or JSON: {error}") from None
    if not isinstance(fields, dict):
        raise DataError(f"{path}: expected a {kind}'s fields, found a {type(fields).__name__}")
    return fields


def convert_fields(
    fields: dict[str, Any], struct: type[Stored], newest: int, path: Path, kind: str
) -> Stored:
    version = fields.get("version", 1)
    if isinstance(version, int) and version > newest:
        raise DataError(
            f"{path}: this {kind} file is version {version}, and this kvreplay reads up to "
            f"version {newest}. Upgrade kvreplay."
        )
    try:
        stored: Stored = converted(fields, struct)
    except ValueError as error:
        raise DataError(f"{path}: not a valid {kind} file: {error}") from None
    return stored
