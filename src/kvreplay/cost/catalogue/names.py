"""Which model of the catalogue a request names. A name from a trace is never opened or fetched."""

import re
import tomllib
from functools import cache
from typing import Any

from kvreplay.cost.catalogue.lookup import DATA, model_names


@cache
def checkpoint_fields() -> dict[str, Any]:
    return tomllib.loads((DATA / "checkpoints.toml").read_text("utf-8"))


def known_model(name: str) -> str | None:
    """By its own name or its checkpoint's, after any provider's, and before any `:adapter`."""
    whole = name[:200].rpartition("/")[2]
    found = (_models().get(_plain(each)) for each in (whole, whole.rpartition(":")[0]))
    return next(filter(None, found), None)


@cache
def _models() -> dict[str, str]:
    checkpoints = {
        own["name"].rpartition("/")[2]: name for name, own in checkpoint_fields().items()
    }
    named = {**dict(reversed(checkpoints.items())), **{name: name for name in model_names()}}
    return {_plain(each): name for each, name in named.items()}


def _plain(name: str) -> str:
    return re.sub(r"^meta-|-(instruct|it)(-hf)?$|[-_ :]", "", name.strip().lower())
