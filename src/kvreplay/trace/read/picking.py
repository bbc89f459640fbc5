"""`--where`: the requests that have some values in some columns."""

from dataclasses import replace

import numpy as np

from kvreplay.errors import DataError, UsageError
from kvreplay.plugins.facts import Tag
from kvreplay.trace.model import Trace
from kvreplay.trace.options import MODEL_COLUMN
from kvreplay.trace.tools.subset import take
from kvreplay.words.formatting import first_few, listed
from kvreplay.words.notices import notice

UNNAMED = "none"


def labels_of(tag: Tag) -> dict[int, str]:
    """By code, the values that some request has."""
    values = ((code, tag.values[code]) for code in np.flatnonzero(np.bincount(tag.codes)).tolist())
    return {
        code: UNNAMED
        if value is None
        else str(value).lower()
        if tag.kind is bool
        else listed(value)
        for code, value in values
    }


def picked(trace: Trace, wanted: dict[str, list[str]]) -> Trace:
    """Those that have, in each column, one of its values."""
    keep = np.ones(len(trace), dtype=np.bool_)
    for column, values in wanted.items():
        if column != MODEL_COLUMN and column not in trace.tags:
            raise UsageError(f"the trace was read without {column!r}; give read_trace it as `keep`")
        tag = trace.models() if column == MODEL_COLUMN else trace.tags[column]
        labels = labels_of(tag)
        if unknown := [value for value in values if value not in labels.values()]:
            has = first_few(sorted(map(repr, labels.values())), 10)
            raise DataError(
                f"--where: no request has {unknown[0]!r} as its {column}; they have {has}"
            )
        keep &= np.isin(tag.codes, [code for code, label in labels.items() if label in values])
    if not keep.any():
        raise DataError("--where: no request has all of those values")
    if keep.all():
        return trace
    rows, (before, after) = np.flatnonzero(keep), trace.around_ns
    first, last, end = trace.arrival_ns[[rows[0], rows[-1], -1]].tolist()
    return replace(take(trace, rows), around_ns=(before + first, after + end - last))


def counting_models(trace: Trace) -> Trace:
    """With a warning if its requests name several, and only then."""
    if trace.model is None:
        return trace
    count = int(np.count_nonzero(np.bincount(trace.models().codes)[1:]))
    others = tuple(each for each in trace.notices if each.code != "several_models")
    return replace(trace, notices=others).noting(
        *[notice("several_models", count=count)] * (count > 1)
    )
