"""Tables as CSV that is safe to open in a spreadsheet."""

import polars as pl

# A spreadsheet runs a cell that starts with one of these, even after blanks or inside quotes.
_FORMULA = r"^([\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])"


def to_csv(frame: pl.DataFrame) -> str:
    """Text that could be taken for a formula gets a leading apostrophe. Numbers are untouched.

    An unknown value is an empty cell, and a list is its items with spaces between.
    """
    names = pl.DataFrame({"name": frame.columns}, schema={"name": pl.String})
    safe_names = names.select(_inert(pl.col("name"))).to_series()
    cells = frame.select(_cells(pl.nth(i), kind) for i, kind in enumerate(frame.dtypes))
    header = pl.DataFrame([pl.Series(str(i), [name]) for i, name in enumerate(safe_names)])
    return header.write_csv(include_header=False) + cells.write_csv(include_header=False)


def _cells(column: pl.Expr, kind: pl.DataType) -> pl.Expr:
    if isinstance(kind, pl.List | pl.Array):
        return _inert(column.cast(pl.List(pl.String)).list.join(" "))
    if isinstance(kind, pl.Struct):
        return column.struct.json_encode()
    if isinstance(kind, pl.String | pl.Categorical | pl.Enum):
        return _inert(column.cast(pl.String))
    return column


def _inert(text: pl.Expr) -> pl.Expr:
    return text.str.replace(_FORMULA, "'${1}")
