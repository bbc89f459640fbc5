"""polars holds integers from 2^63 up in 128 bits, which Arrow lacks. As text they stay exact."""

from typing import Any

import polars as pl


def exportable(frame: pl.DataFrame | pl.LazyFrame) -> pl.DataFrame:
    return _without_wide_integers(frame.lazy()).collect()


def copy_parquet(path: str, target: str) -> None:
    """A file that polars wrote, as one that pyarrow opens. A ValueError says why not."""
    try:
        with open(path, "rb") as source:  # polars would take a path for a glob or a URL
            _without_wide_integers(pl.scan_parquet(source)).sink_parquet(target)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(str(error)) from None


def _without_wide_integers(frame: pl.LazyFrame) -> pl.LazyFrame:
    kinds = frame.collect_schema().items()
    return frame.cast({name: _narrowed(kind) for name, kind in kinds if _narrowed(kind) != kind})


def _narrowed(kind: Any) -> Any:
    if isinstance(kind, pl.List | pl.Array) and (inner := _narrowed(kind.inner)) != kind.inner:
        return pl.List(inner)
    if isinstance(kind, pl.Struct):
        return pl.Struct({field.name: _narrowed(field.dtype) for field in kind.fields})
    return pl.String if str(kind) in ("Int128", "UInt128") else kind
