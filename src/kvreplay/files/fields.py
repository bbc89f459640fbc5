"""Versioned TOML or JSON files, read into structs."""

import io
import json
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from kvreplay.config.checking import converted
from kvreplay.errors import DataError

Stored = TypeVar("Stored")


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
