"""Which model of the catalogue a request names. A name from a trace is never opened or fetched."""

import re
import tomllib
from functools import cache
from typing import Any

from kvreplay.cost.catalogue.lookup import DATA, model_names

# After a colon, these name a quantization, as in Ollama's tags, and not an adapter.
_QUANTIZED = re.compile(r"(i?q\d|(mx|nv)?fp\d|int\d|awq|gptq|gguf)", re.IGNORECASE)


@cache
def checkpoint_fields() -> dict[str, Any]:
    return tomllib.loads((DATA / "checkpoints.toml").read_text("utf-8"))


def known_model(name: str) -> str | None:
    """The catalogue's name for `[provider/]model[:adapter]`. A checkpoint's name counts too."""
    return _parts(name)[0]


def adapter_of(name: str) -> str:
    """The adapter in `model:adapter`; empty if there is none, or the model is unknown."""
    return _parts(name)[1]


def is_variant(name: str) -> bool:
    """Whether the name starts with a known model's, as a quantized checkpoint's does."""
    return _plain(_without_provider(name)).startswith(tuple(_models()))


def _without_provider(name: str) -> str:
    return name[:200].rpartition("/")[2]


def _parts(name: str) -> tuple[str | None, str]:
    whole = _without_provider(name)
    base, _, adapter = whole.rpartition(":")
    if (model := _models().get(_plain(whole))) or _QUANTIZED.match(adapter):
        return model, ""
    model = _models().get(_plain(base))
    return model, adapter if model else ""


@cache
def _models() -> dict[str, str]:
    checkpoints = {
        own["name"].rpartition("/")[2]: name for name, own in checkpoint_fields().items()
    }
    named = {**dict(reversed(checkpoints.items())), **{name: name for name in model_names()}}
    return {_plain(each): name for each, name in named.items()}


def _plain(name: str) -> str:
    return re.sub(r"^meta-|-(instruct|it)(-hf)?$|[-_ :]", "", name.strip().lower())
