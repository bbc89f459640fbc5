"""A sweep's rows as one tidy table."""

from typing import Any, get_args, get_type_hints

import polars as pl

from kvreplay.analysis.sweeps.summary import Row, SweepSummary

_TYPES = {bool: pl.Boolean, int: pl.Int64, float: pl.Float64, str: pl.String}


def tidy_table(summary: SweepSummary) -> pl.DataFrame:
    """Column types come from the grid and from `Row`, whichever points failed."""
    columns = []
    for name, hint in get_type_hints(Row).items():
        cells = [getattr(row, name) for row in summary.rows]
        if name == "options":
            columns += [_axis(axis, values, cells) for axis, values in summary.grid.items()]
        else:
            columns.append(pl.Series(name, cells, _TYPES[(get_args(hint) or (hint,))[0]]))
    return pl.DataFrame(columns)


def _axis(axis: str, values: list[Any], rows: list[dict[str, Any]]) -> pl.Series:
    name = f"{axis}_option" if axis in Row.__struct_fields__ else axis
    kinds = {type(value) for value in values}
    kind = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else str
    if kind in (bool, int, float):
        return pl.Series(name, [kind(options[axis]) for options in rows], _TYPES[kind])
    return pl.Series(name, [as_text(options[axis]) for options in rows], pl.String)


def as_text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(value) or "none"
    return "default" if value is None else str(value)
