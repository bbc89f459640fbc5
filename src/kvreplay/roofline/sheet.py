"""The answer to a roofline question."""

from typing import Any, NamedTuple

import polars as pl

from kvreplay.version import VERSION
from kvreplay.words.notices import Notice

SCHEMA_VERSION = 1


class Roof(NamedTuple):
    """One GPU's datasheet limits, for the type that does the multiplying."""

    gpu: str
    dtype: str
    flops_per_s: float
    bytes_per_s: float
    gpus: int = 1  # that share the work in the tables

    @property
    def ridge(self) -> float:
        return self.flops_per_s / self.bytes_per_s

    def seconds(self, flops: float, moved_bytes: float) -> float:
        return max(flops / self.flops_per_s, moved_bytes / self.bytes_per_s)

    def bound(self, flops: float, moved_bytes: float) -> str:
        return "compute" if flops > self.ridge * moved_bytes else "memory"


class Sheet(NamedTuple):
    """Tables by name, with what they assume."""

    settings: dict[str, Any]
    roof: Roof
    tables: dict[str, pl.DataFrame]
    warnings: tuple[Notice, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            "version": VERSION,
            "settings": self.settings,
            "warnings": list(map(str, self.warnings)),
            "roof": self.roof._asdict() | {"ridge": self.roof.ridge},
            **{name: table.to_dicts() for name, table in self.tables.items()},
        }

    def to_frame(self) -> pl.DataFrame:
        """The one table; or all of them, one below the other, with a `table` column."""
        if len(self.tables) == 1:
            return next(iter(self.tables.values()))
        named = [t.select(pl.lit(n).alias("table"), pl.all()) for n, t in self.tables.items()]
        return pl.concat(named, how="diagonal_relaxed")
