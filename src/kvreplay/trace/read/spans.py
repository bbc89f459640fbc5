"""A column of durations, such as delays or latencies, in nanoseconds."""

import numpy as np

from kvreplay.arrays import MISSING, Ints
from kvreplay.tables.cells import shown
from kvreplay.trace.limits import MAX_DELAY_NS
from kvreplay.trace.options import NS_PER_UNIT
from kvreplay.trace.read.columns import Field
from kvreplay.trace.read.formats.format import unit_in_name
from kvreplay.trace.read.formats.records import member
from kvreplay.trace.read.pages import as_list
from kvreplay.trace.read.rows import FileRows


def spans_ns(field: Field, source: FileRows, given_unit: str | None) -> Ints:
    """In the unit of the column's name, or its format's for it, or `given_unit`, or else ms."""
    assert source.format is not None
    whole, fraction, is_ns = field.times()
    unit = unit_in_name(field.name) or member(source.format.span_units, field.name)
    if unit is None:
        unit = given_unit or "ms"
        if is_ns is None or not is_ns.all():
            source.assumed_units[field.name] = unit
    scale = np.where(False if is_ns is None else is_ns, 1, NS_PER_UNIT[unit])
    bad = (whole != MISSING) & ((whole < 0) | (whole >= MAX_DELAY_NS // scale))
    if bad.any():
        values = as_list(field.column)
        for row in np.flatnonzero(bad).tolist():
            cause = f"{field.name} is {shown(values[row])}; expected 0 to 2 years, in {unit}"
            field.faults.setdefault(row, cause)
    rest = 0 if fraction is None else np.rint(fraction * scale).astype(np.int64)
    return np.where((whole == MISSING) | bad, MISSING, whole * scale + rest)
