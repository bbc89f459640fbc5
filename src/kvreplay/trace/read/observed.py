"""What a log saw happen to its requests. A value that cannot be read is unknown, with a warning."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from kvreplay.arrays import MISSING, Ints
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.read.columns import Field
from kvreplay.trace.read.log import FileLog, Log
from kvreplay.trace.read.rows import FileRows, Rows
from kvreplay.trace.read.spans import spans_ns
from kvreplay.words.notices import notice

_ROW_KEYS = {"ttft_ms": "ttft", "e2e_ms": "e2e", "cached_tokens": "cached", "replica": "replica"}


class ObservedReader:
    """Reads the observed fields of all of a trace's files: a replica's name is the same in each."""

    def __init__(self, time_unit: str | None) -> None:
        self._time_unit = time_unit
        self._replicas: dict[str, int] = {}

    def read(self, source: FileRows, fields: Mapping[str, Field], places: Ints) -> Rows:
        rows: Rows = {}
        for name, key in _ROW_KEYS.items():
            if (field := fields.get(name)) is None:
                continue
            if name == "replica":
                values = np.array(field.each(self._replica_number, MISSING), dtype=np.int64)
            elif not _settle_notation(field, source.file, places, name == "cached_tokens"):
                continue
            elif name == "cached_tokens":
                values = field.counts()
            else:
                values = spans_ns(field, source, self._time_unit)
                source.latency_columns[key] = field.name
            if field.faults:
                first = min(field.faults)
                example = f"{source.file.where(places[first])}: {field.faults[first]}"
                source.file.log.unreadable.add(len(field.faults), example)
                values = values.copy()
                values[list(field.faults)] = MISSING
            rows[key] = values
        return rows

    def _replica_number(self, name: Any) -> int:
        if isinstance(name, float) and math.isnan(name):
            return MISSING
        if isinstance(name, bool) or not isinstance(name, str | int | float):
            raise ValueError("a name or a number")
        if isinstance(name, float) and name.is_integer():
            name = int(name)
        text = str(name).strip().encode(errors="replace").decode()
        return self._replicas.setdefault(text, len(self._replicas))

    def attach(self, trace: Trace, rows: Rows, log: Log) -> Trace:
        """`rows` are the trace's, in its order."""
        ttft, e2e, cached, replica = (
            np.maximum(rows[key], NONE) if key in rows else None for key in _ROW_KEYS.values()
        )
        if cached is not None and (too_many := cached > trace.input_tokens).any():
            cached[too_many] = NONE
            log.warn(notice("cached_above_prompt", count=int(too_many.sum())))
        return replace(
            trace,
            observed_ttft_ns=ttft,
            observed_e2e_ns=e2e,
            observed_cached_tokens=cached,
            observed_replica=replica,
            replica_names=tuple(self._replicas),
        ).with_tidy_observations()


def _settle_notation(field: Field, file: FileLog, places: Ints, are_whole: bool) -> bool:
    """Whether the field's numbers can be read. They do not affect other columns' notation."""
    if not (isinstance(field.column, list) and str in map(type, field.column)):
        return True
    field.notation = deepcopy(field.notation)
    try:
        field.notation.observe(field.column, lambda row: file.within(places[row]), are_whole)
    except ValueError as error:
        file.log.unreadable.add(len(places), f"{file.name}: in {field.name}, {error}")
        return False
    if not file.notation.in_doubt:
        for warning in field.notation.warnings():
            file.log.warn(warning)
    return True
