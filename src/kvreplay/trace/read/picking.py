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

    def label(value: object) -> str:
        if value is None:
            return UNNAMED
        return str(value).lower() if tag.kind is bool else listed(value)

    used = np.flatnonzero(np.bincount(tag.codes)).tolist()
    return {code: label(tag.values[code]) for code in used}


def not_kept(column: str) -> UsageError:
    return UsageError(f"the trace was read without {column!r}; give read_trace it as `keep`")


def picked(trace: Trace, wanted: dict[str, list[str]]) -> Trace:
    """The requests that have, in each column, one of its wanted values."""
    keep = np.ones(len(trace), dtype=np.bool_)
    for column, values in wanted.items():
        if column != MODEL_COLUMN and column not in trace.tags:
            raise not_kept(column)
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
    """The trace, with the `several_models` warning only if its requests name several."""
    if trace.model is None:
        return trace
    count = int(np.count_nonzero(np.bincount(trace.models().codes)[1:]))
    others = tuple(each for each in trace.notices if each.code != "several_models")
    trace = replace(trace, notices=others)
    return trace.noting(notice("several_models", count=count)) if count > 1 else trace


def model_labels(trace: Trace) -> dict[int, str]:
    """`labels_of` its models, with no pass over a trace that names none."""
    return {0: UNNAMED} if trace.model is None else labels_of(trace.models())
