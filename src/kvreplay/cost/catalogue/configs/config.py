"""Checked access to the settings in a checkpoint's config."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvreplay.errors import DataError

Fields = dict[str, Any]

MOST_LAYERS = 4096
_ABSENT = object()


@dataclass(frozen=True)
class ConfigKeys:
    """How a family's configs depart from the keys that the readers ask for."""

    # Other names for a key, which go before it. A dot leads into a table.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For keys that its checkpoints leave out, as Transformers has them.
    defaults: Mapping[str, object] = field(default_factory=dict)
    # Keys that must be there, if only as null: Transformers would take one particular model's.
    required: Collection[str] = ()


@dataclass(frozen=True)
class Config:
    """The language model's settings. It records which of them were asked for."""

    fields: Fields
    path: Path
    kind: str
    keys: ConfigKeys
    asked: set[str] = field(default_factory=set)

    def value(self, key: str) -> Any:
        """None if it is null or absent."""
        found = self._find(key)[1]
        return None if found is _ABSENT else found

    def count(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        """With `layer`, the config may also list a value for each layer."""
        name, value = self._find(key)
        if layer is not None and isinstance(value, list):
            value = self._for_each_layer(name, value)[layer]
        if value is None or (value is _ABSENT and key not in self.keys.required):
            value = default
        if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value <= 2**31:
            found = "it is missing" if value in (None, _ABSENT) else f"found {value!r:.80}"
            raise self.error(f"expected a whole number for {name} of a {self.kind} model; {found}")
        return value

    def positive(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        if value := self.count(key, default, layer):
            return value
        raise self.error(f"expected {self._find(key)[0]} to be at least 1, found 0")

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.value(key)
        if value is not None and value not in (True, False):
            raise self.error(f"expected true or false for {key!r}, found {value!r:.80}")
        return default if value is None else bool(value)

    def listed(self, key: str) -> list[Any]:
        value = self.value(key)
        if value is None or isinstance(value, list):
            return value or []
        raise self.error(f"expected a list for {key!r}, found {value!r:.80}")

    def numbers(self, key: str) -> set[int]:
        """A list of layer numbers."""
        numbers = self.listed(key)
        if not all(isinstance(number, int) for number in numbers):
            raise self.error(f"expected whole numbers in {key!r}, found {numbers!r:.80}")
        return set(numbers)

    def each_layer(self, key: str, known: Collection[object]) -> list[Any]:
        """A list or a string with one of the `known` entries for each layer; empty if absent."""
        name, value = self._find(key)
        entries = list(value) if isinstance(value, str) else self.listed(key)
        entries = self._for_each_layer(name, entries) if entries else []
        for entry in entries:
            if entry not in tuple(known):
                raise self.error(f"layers of type {entry!r:.80} in {name} are not supported")
        return entries

    @property
    def layers(self) -> range:
        count = self.positive("num_hidden_layers")
        if count > MOST_LAYERS:
            raise self.error(f"expected at most {MOST_LAYERS} 'num_hidden_layers', found {count}")
        return range(count)

    @property
    def max_context_tokens(self) -> int:
        """YaRN stretches the trained context, whether or not the config's own limit shows it."""
        limit = self.positive("max_position_embeddings")
        rope = self.value("rope_scaling") or self.value("rope_parameters")
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "yarn":
            trained = rope.get("original_max_position_embeddings", limit)
            factor = rope.get("factor")
            is_stretched = isinstance(factor, int | float) and 1 < factor < 2**20
            if is_stretched and isinstance(trained, int) and 0 < trained <= 2**31:
                return max(limit, int(trained * rope["factor"]))
        return limit

    def error(self, message: str) -> DataError:
        return DataError(f"{self.path}: {message}")

    def variant_error(self, key: str) -> DataError:
        return self.error(
            f"{key!r} makes this a variant of {self.kind} that is not supported. If its layers are "
            "of kinds that kvreplay has, describe it in a model file (see docs/models.md)."
        )

    def _find(self, key: str) -> tuple[str, Any]:
        """The key's name in this file, quoted for a message, and its value."""
        names = list(dict.fromkeys((*self.keys.spellings.get(key, ()), key)))
        self.asked.update(name.partition(".")[0] for name in names)
        values = [self._at(name) for name in names]
        for name, value in zip(names, values, strict=True):
            if value is not None and value is not _ABSENT:
                return repr(name), value
        unset = None if None in values else self.keys.defaults.get(key, _ABSENT)
        return " or ".join(map(repr, names)), unset

    def _at(self, dotted: str) -> Any:
        value: Any = self.fields
        for word in dotted.split("."):
            value = value.get(word, _ABSENT) if isinstance(value, dict) else _ABSENT
        return value

    def _for_each_layer(self, name: str, entries: list[Any]) -> list[Any]:
        """Without the entries of MTP layers, which some configs add at the end."""
        layers = len(self.layers)
        has_mtp = "num_nextn_predict_layers" in self.fields
        if len(entries) < layers or (len(entries) > layers and not has_mtp):
            raise self.error(f"{name} lists {len(entries)} layers, expected {layers}")
        return entries[:layers]
