"""Gives a page's columns their meaning: lengths, ids, times and conversations."""

import re
from collections.abc import Mapping

import numpy as np

from kvreplay.arrays import Bools, Ints
from kvreplay.trace.columns import MISSING, Field
from kvreplay.trace.content import ContentReader
from kvreplay.trace.formats.layout import CONTENT, Format
from kvreplay.trace.limits import MAX_BLOCK_SIZE, MAX_DELAY_NS
from kvreplay.trace.log import FileLog
from kvreplay.trace.options import NS_PER_UNIT, TraceOptions
from kvreplay.trace.pages import Lists, as_list
from kvreplay.trace.prompts import DEFAULT_BLOCK_SIZE, Encoder
from kvreplay.trace.rows import Rows

_UNIT_SUFFIX = re.compile(r"(?:[_ (\[-](?i:(ns|us|ms|s|sec|secs|seconds))|[a-z](Ns|Us|Ms))[)\]]?$")
_NO_PARENT = -1
_SUBAGENT_ROUNDING = 1.0  # seconds: WEKA's requests are timed to the second, sub-agents finer


def unit_in_name(name: str) -> str | None:
    """The unit that a column's name ends in, as in `delay_ms` or `Time (s)`."""
    match = _UNIT_SUFFIX.search(name)
    unit = (match[1] or match[2]).lower() if match else None
    return "s" if unit and unit.startswith("sec") else unit


class FieldReader:
    """Reads the pages of one file, and remembers what holds for the whole of it."""

    def __init__(
        self, file: FileLog, options: TraceOptions, encoder: Encoder, models: set[str]
    ) -> None:
        self.file = file
        self.options = options
        self.content = ContentReader(file, encoder, options.block_size or DEFAULT_BLOCK_SIZE)
        self.models = models
        self.block_size: int | None = None  # that the file states, or that we hashed with
        self.hashes_content = False
        self.time_name: str | None = None
        self.units: set[str] = set()  # of the columns that --time-unit would apply to
        self.unused: dict[str, None] = {}

    def suggest(self, field: str, likely_name: str) -> None:
        """Warn of a column that was passed over, and may hold a field that the file lacks."""
        for name in self.unused:
            if re.search(likely_name, name, re.IGNORECASE):
                self.file.log.warn(
                    f"there is no {field}, and {name[:40]!r} is not read; if it is that, "
                    f"give --column {field}={name[:40]}"
                )
                return

    def time_is_in(self, name: str) -> None:
        """Columns that stand in for each other, from page to page, must count in the same unit."""
        self.time_name = self.time_name or name
        if unit_in_name(name) != unit_in_name(self.time_name):
            raise self.file.error(f"the time is first in {self.time_name}, then in {name}")

    def read(
        self, layout: Format, fields: Mapping[str, Field], places: Ints, faults: dict[int, str]
    ) -> tuple[Rows, Lists]:
        def refuse(which: Bools, cause: str) -> None:
            for row in np.flatnonzero(which).tolist():
                faults.setdefault(row, cause)

        def counts(name: str) -> Ints:
            return fields[name].counts() if name in fields else np.full(len(places), MISSING)

        def require(name: str, values: Ints) -> None:
            if name in fields:
                refuse(values == MISSING, f"{fields[name].name} is missing or null")
            else:
                usual = layout.columns(name)[0]
                refuse(values == MISSING, f"there is no {usual}; name it with --column {name}=NAME")

        rows: Rows = {"place": places}
        rows |= self._times(fields)
        rows["input"], rows["output"] = counts("input_length"), counts("output_length")
        if self.hashes_content or not fields.keys().isdisjoint(CONTENT):
            self.hashes_content, self.block_size = True, self.content.block_size
            ids = self.content.read(fields, rows, faults)
        else:
            require("input_length", rows["input"])
            require("output_length", rows["output"])
            no_ids = Lists(np.empty(0, np.int64), np.zeros(len(places), np.int64))
            ids = fields["hash_ids"].id_lists() if "hash_ids" in fields else no_ids
            if "block_size" in fields:
                self._check_block_sizes(fields["block_size"], faults)
        rows |= self._conversations(layout, fields)
        if layout.name == "bailian" and not self.options.format:
            # Without it the row is Mooncake's, whose time is in another unit.
            require("chat_id", rows.get("chat", np.full(len(places), MISSING)))
        if "model" in fields and len(self.models) < 100:
            self.models.update(m for m in as_list(fields["model"].column) if isinstance(m, str))
        return rows, ids

    def _check_block_sizes(self, field: Field, faults: dict[int, str]) -> None:
        sizes = field.counts()
        usable = (sizes >= 1) & (sizes <= MAX_BLOCK_SIZE)
        if self.block_size is None and usable.any():
            values, rows_with = np.unique(sizes[usable], return_counts=True)
            is_clear = 2 * rows_with.max() > usable.sum()
            self.block_size = int(values[rows_with.argmax()] if is_clear else sizes[usable][0])
        expected = f"{self.block_size}, as in other rows" if self.block_size else "1 to 1,048,576"
        for row in np.flatnonzero((sizes != MISSING) & (sizes != self.block_size)).tolist():
            faults.setdefault(row, f"{field.name} is {sizes[row]}; expected {expected}")

    def _times(self, fields: Mapping[str, Field]) -> Rows:
        rows: Rows = {}
        if "timestamp" in fields:
            keys = ("time", "time_fraction", "time_is_ns")
            times = fields["timestamp"].times()
            rows = {key: part for key, part in zip(keys, times, strict=True) if part is not None}
        for name in ("delay", "duration"):
            if name in fields:
                rows[name] = self._span_ns(fields[name])
        if "origin" in fields and "time" in rows:
            starts = as_list(fields["origin"].column)
            time = rows["time"] + rows.get("time_fraction", 0.0)
            latest = np.array([start[-1] if start else 0.0 for start in starts])
            rows["origin"] = np.array([sum(start, 0.0) for start in starts])
            rows["early"] = (latest > 0) & ((time == 0) | (time < latest - _SUBAGENT_ROUNDING))
            rows["early"] &= rows["time"] != MISSING
        return rows

    def _span_ns(self, field: Field) -> Ints:
        whole, fraction, is_ns = field.times()
        if (unit := unit_in_name(field.name)) is None:
            unit = self.options.unit or "ms"
            self.units.add(unit)
            if not self.options.unit and (is_ns is None or not is_ns.all()):
                self.file.log.note(f"{field.name} in ms", "as in AIPerf; --time-unit sets the unit")
        scale = np.where(False if is_ns is None else is_ns, 1, NS_PER_UNIT[unit])
        bad = (whole != MISSING) & ((whole < 0) | (whole >= MAX_DELAY_NS // scale))
        for row in np.flatnonzero(bad).tolist():
            field.faults.setdefault(
                row,
                f"{field.name} is {as_list(field.column)[row]}; expected 0 to 2 years, in {unit}",
            )
        rest = 0 if fraction is None else np.rint(fraction * scale).astype(np.int64)
        return np.where((whole == MISSING) | bad, MISSING, whole * scale + rest)

    def _conversations(self, layout: Format, fields: Mapping[str, Field]) -> Rows:
        names = {"session": "session_id", "chat": "chat_id", "parent": "parent_chat_id"}
        rows: Rows = {
            key: fields[name].keys()
            for key, name in (names | {"scope": "scope"}).items()
            if name in fields
        }
        if "parent" in rows:
            rows["parent"] = np.where(rows["parent"] == _NO_PARENT, MISSING, rows["parent"])
        if "session" in rows and not layout.whole_prompts:
            rows["maybe_new"] = np.ones(len(rows["session"]), dtype=np.bool_)
        return rows
