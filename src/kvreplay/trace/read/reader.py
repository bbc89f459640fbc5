"""Fields to rows, a page at a time: it chains each request's ids, and keeps a few numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kvreplay.arrays import MISSING, Bools, Ints, Lists, counting_runs, row_numbers
from kvreplay.tables.cells import is_null, plain_name
from kvreplay.trace.limits import MAX_BLOCK_SIZE
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE, PICTURE_COLUMNS
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.agents import place_in_spans, read_prompters
from kvreplay.trace.read.columns import Field, counts_of
from kvreplay.trace.read.content import ContentReader, Encoder
from kvreplay.trace.read.conversations import bridge_gaps
from kvreplay.trace.read.counts import read_counts, settle_counts
from kvreplay.trace.read.detection import NAME, FieldPage
from kvreplay.trace.read.formats.format import CACHE_KEYS, CONTENT, Format
from kvreplay.trace.read.formats.history import ResponseStore
from kvreplay.trace.read.formats.recording import LOST, RECORDING
from kvreplay.trace.read.formats.unpacking import FAILED, NOT_GENERATION
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.observed import ObservedReader
from kvreplay.trace.read.pages import as_list
from kvreplay.trace.read.recorded import RecordedLines
from kvreplay.trace.read.rows import FileRows, Rows, join, rekey, select, sizes_that_fit
from kvreplay.trace.read.spans import spans_ns
from kvreplay.trace.read.stated_waits import StatedWaits
from kvreplay.trace.read.tags import TagReader
from kvreplay.trace.room import TO_READ, require_room
from kvreplay.trace.tree.chaining import Chainer
from kvreplay.words.notices import notice

SAMPLE_IDS = 2**14  # of each file, to tell whether its ids mean the same as another's
_FIRST_OWN_ID = 2**61  # of the ids that we make up to pad a prompt
_MOST_OWN_IDS = 2**17  # for one prompt
_UNSERVED = (
    ("status", re.compile(r"^([45]\d\d(\.0)?|error|failed|failure)$", re.IGNORECASE), FAILED),
    ("endpoint", re.compile(r"/(embeddings|rerank|moderations)\b"), NOT_GENERATION),
)
_FAIR_SAMPLE = 200_000  # requests, from which those of a whole file are estimated
_NO_PARENT = -1
_SUBAGENT_ROUNDING = 1.0  # seconds: WEKA's requests are timed to the second, sub-agents finer


class FieldReader:
    """Turns the fields of one file's pages into rows."""

    def __init__(
        self, source: FileRows, options: TraceOptions, encoder: Encoder, models: dict[str, int]
    ) -> None:
        self.source = source
        self.options = options
        self.content = ContentReader(source.file, encoder, options.block_size or DEFAULT_BLOCK_SIZE)
        self.models = models
        self._renamed = options.renamed_fields()

    def read(
        self, layout: Format, fields: Mapping[str, Field], places: Ints, faults: dict[int, str]
    ) -> tuple[Rows, Lists, Lists | None]:
        """The rows, each prompt's ids and, if the page has replies, those of prompt + reply."""

        def refuse(which: Bools, cause: str) -> None:
            for row in np.flatnonzero(which).tolist():
                faults.setdefault(row, cause)

        def require(name: str, values: Ints) -> None:
            if name in fields:
                refuse(values == MISSING, f"{fields[name].name} is missing or null")
            else:
                usual = layout.columns(name)[0]
                refuse(values == MISSING, f"there is no {usual}; name it with --column {name}=NAME")

        rows: Rows = {"place": places}
        rows |= self._times(fields)
        rows |= read_counts(fields, len(places), self._renamed, layout.unpack is None)
        with_replies = None
        if self.source.hashes_content or not fields.keys().isdisjoint(CONTENT):
            self.source.hashes_content, self.source.block_size = True, self.content.block_size
            ids, with_replies = self.content.read(fields, rows, faults)
        else:
            require("input_length", rows["input"])
            if "output_length" in fields and layout.unpack is None:
                require("output_length", rows["output"])
            no_ids = Lists(np.empty(0, np.int64), np.zeros(len(places), np.int64))
            ids = fields["hash_ids"].id_lists() if "hash_ids" in fields else no_ids
            if "block_size" in fields:
                self._check_block_sizes(fields["block_size"], faults)
        rows |= self._conversations(layout, fields)
        if layout.name == "bailian" and not self.options.format:
            # Without it the row is Mooncake's, whose time is in another unit.
            require("chat_id", rows.get("chat", np.full(len(places), MISSING)))
        if "model" in fields:
            rows["model"] = self._model_numbers(as_list(fields["model"].column))
        if "picture_tokens" in fields:
            rows |= {name: counts_of(fields, name, len(places)) for name in PICTURE_COLUMNS}
            is_over = (rows["picture_tokens"] > rows["input"]) & (not self.source.hashes_content)
            refuse(is_over, f"{fields['picture_tokens'].name} is more than the prompt's tokens")
        if "repeated_by" in rows:
            rows["repeated_tokens"] = counts_of(fields, "repeated_tokens", len(places))
        if "output_estimate" in fields:
            rows["output_estimate"] = fields["output_estimate"].counts()
        names = fields.keys() & {"request_id", "inside", "prefix_group"}
        rows |= {name: fields[name].labels() for name in names}
        for name in fields:
            if name.startswith(NAME):
                rows["names"] = 3 * rows.get("names", 0) + fields[name].labels()
        # Ids that a trace gives are taken to be those of one model, whatever it names.
        salted_by = (*CACHE_KEYS, "model") if self.source.hashes_content else CACHE_KEYS
        for place, name in enumerate(salted_by):
            if name in fields:
                rows["salt"] = rows.get("salt", 0) + (2 * place + 1) * fields[name].labels()
        return rows, ids, with_replies

    def _model_numbers(self, cells: list[Any]) -> Ints:
        names = [cell if isinstance(cell, str) else "" for cell in cells]
        numbers = dict.fromkeys(names, MISSING)
        for name in numbers:
            if not is_null(name):
                tidy = name.strip().encode(errors="replace").decode()
                numbers[name] = self.models.setdefault(tidy, len(self.models))
        return np.array(list(map(numbers.__getitem__, names)), dtype=np.int64)

    def _check_block_sizes(self, field: Field, faults: dict[int, str]) -> None:
        sizes = field.counts()
        usable = (sizes >= 1) & (sizes <= MAX_BLOCK_SIZE)
        if self.source.block_size is None and usable.any():
            values, rows_with = np.unique(sizes[usable], return_counts=True)
            is_clear = 2 * rows_with.max() > usable.sum()
            size = values[rows_with.argmax()] if is_clear else sizes[usable][0]
            self.source.block_size = int(size)
        expected = (
            f"{self.source.block_size}, as in other rows"
            if self.source.block_size
            else f"1 to {MAX_BLOCK_SIZE:,}"
        )
        for row in np.flatnonzero((sizes != MISSING) & (sizes != self.source.block_size)).tolist():
            faults.setdefault(row, f"{field.name} is {sizes[row]}; expected {expected}")

    def _times(self, fields: Mapping[str, Field]) -> Rows:
        rows: Rows = {}
        if "timestamp" in fields:
            keys = ("time", "time_fraction", "time_is_ns")
            times = fields["timestamp"].times()
            rows = {key: part for key, part in zip(keys, times, strict=True) if part is not None}
        if "delay" in fields:
            rows["delay"] = spans_ns(fields["delay"], self.source, self.options.unit)
            name = fields["delay"].name
            is_guess = name in self.source.assumed_units and not self.options.unit
            if is_guess and plain_name(name) != "delay":  # which is AIPerf's, in milliseconds
                self.source.file.log.warn(notice("time_unit_unknown", column=name))
        if "origin" in fields and "time" in rows:
            starts = as_list(fields["origin"].column)
            time = rows["time"] + rows.get("time_fraction", 0.0)
            latest = np.array([start[-1] if start else 0.0 for start in starts])
            rows["origin"] = np.array([sum(start, 0.0) for start in starts])
            rows["early"] = (latest > 0) & ((time == 0) | (time < latest - _SUBAGENT_ROUNDING))
            rows["early"] &= rows["time"] != MISSING
        return rows

    def _conversations(self, layout: Format, fields: Mapping[str, Field]) -> Rows:
        names = {"session": "session_id", "chat": "chat_id", "parent": "parent_chat_id"}
        names |= {"parent_session": "parent_session_id", "not_before": "not_before"}
        if "wait_for" in fields and "chat_id" not in fields:
            names["chat"] = "request_id"
        rows: Rows = {
            key: fields[name].keys()
            for key, name in (names | {"scope": "scope", "repeated_by": "repeated_by"}).items()
            if name in fields
        }
        rows |= {name: fields[name].keys() for name in ("request_key", "follows") if name in fields}
        if "parent" in rows:
            rows["parent"] = np.where(rows["parent"] == _NO_PARENT, MISSING, rows["parent"])
        if "session" in rows and layout.prompts is None:
            rows["maybe_new"] = rows["session"] != MISSING
        return rows | read_prompters(fields) if rows or layout is RECORDING else rows


def _unserved(fields: Mapping[str, Field], log: Log) -> set[int]:
    """The rows of calls that failed or generate nothing, which this counts."""
    rows: set[int] = set()
    for name, pattern, why in _UNSERVED:
        if name in fields:
            values = list(map(str, as_list(fields[name].column)))
            fitting = set(filter(pattern.search, set(values)))
            found = {row for row, value in enumerate(values) if value in fitting} - rows
            log.left_out += Counter({why: len(found)})
            rows |= found
    return rows


class _LeftOut:
    """The bad and empty requests of one file, so far."""

    def __init__(self) -> None:
        self.requests_read = 0
        self.rows: list[int] = []  # their numbers among the requests read
        self.parents: dict[int, int] = {}  # by chat id


class RowReader:
    """Reads the files of one trace, which share a tokenizer and a tree of prefixes."""

    def __init__(self, options: TraceOptions) -> None:
        self.options = options
        self.encoder = Encoder(options.tokenizer)
        self.chainer = Chainer()
        self.observed = ObservedReader(options.unit)
        self.tags = TagReader()
        self.stated_waits = StatedWaits()
        self.recorded = RecordedLines()
        self.models: dict[str, int] = {}
        self.responses = ResponseStore()
        self._scopes: dict[object, int] = {}
        self._next_own_id = _FIRST_OWN_ID
        self._requests = 0

    def read(self, source: FileRows, pages: Iterable[FieldPage]) -> None:
        """Fill `source.rows`."""
        fields = FieldReader(source, self.options, self.encoder, self.models)
        left_out = _LeftOut()
        pieces = (self._read_page(source, fields, page, left_out) for page in pages)
        if rows := join(piece for piece in pieces if len(piece["place"])):
            source.rows = rows
            numbers = row_numbers(self._requests, self._requests + left_out.requests_read)
            rows["source_row"] = np.delete(numbers, left_out.rows) if left_out.rows else numbers
            if left_out.parents and "parent" in rows:
                bridge_gaps(rows["parent"], left_out.parents)
            self.stated_waits.end_file(rows)
            place_in_spans(rows, source.spans)
            settle_counts(source)
        self._requests += left_out.requests_read

    def _read_page(
        self, source: FileRows, fields: FieldReader, page: FieldPage, left_out: _LeftOut
    ) -> Rows:
        file, places, faults = source.file, page.places, page.faults
        rows, ids, with_replies = fields.read(page.format, page.fields, places, faults)
        if page.format is RECORDING:
            with_replies = self.recorded.read(page.fields, rows, ids, file, source.block_size)
        rows |= self.observed.read(source, page.fields, places)
        if (read := rows.pop("cache_read", None)) is not None:
            rows["cached"] = np.maximum(read, rows.get("cached", MISSING))
        rows |= self.tags.read(source, page.fields)
        if page.format.states_waits:
            rows["states_waits"] = np.ones(len(places), dtype=np.bool_)
        if page.format.clock_step_ns:
            rows["slack"] = np.full(len(places), page.format.clock_step_ns)
        unnamed = np.broadcast_to(MISSING, len(places))
        if "wait_for" in page.fields:
            chat = rows.setdefault("chat", unnamed)
            rows["waits"] = self.stated_waits.read(page.fields["wait_for"], chat)
        unserved = _unserved(page.fields, file.log)
        if page.format is RECORDING and "status" in page.fields:
            statuses = enumerate(as_list(page.fields["status"].column))
            unserved |= {row for row, status in statuses if status == LOST}
        faults = {row: why for row, why in faults.items() if row not in unserved}
        file.reject_all(page.broken + [(int(places[row]), why) for row, why in faults.items()])
        is_sound = np.ones(len(places), dtype=np.bool_)
        is_sound[[*faults, *unserved]] = False
        if len(empty := places[is_sound & (rows["input"] == 0)]):
            file.log.empty.add(len(empty), file.where(empty[0]))
        keep = is_sound & (rows["input"] > 0)
        scopes = self._id_scopes(source, page.format, rows)
        if not keep.all():
            if "chat" in rows and "parent" in rows:
                gone = ~keep & (rows["chat"] != MISSING) & (rows["parent"] != MISSING)
                chats, parents = rows["chat"][gone].tolist(), rows["parent"][gone].tolist()
                left_out.parents.update(zip(chats, parents, strict=True))
            if "chat" in rows:
                self.stated_waits.leave_out(rows["chat"][~keep], rows.get("waits", unnamed)[~keep])
            left_out.rows += (left_out.requests_read + np.flatnonzero(~keep)).tolist()
            select(rows, keep)
            ids, scopes = ids.where(keep), scopes[keep]
            with_replies = with_replies and with_replies.where(keep)
        left_out.requests_read += len(places)
        is_fair_sample = left_out.requests_read > _FAIR_SAMPLE and source.share_read > 0
        self._check_room(left_out.requests_read / (source.share_read if is_fair_sample else 1))
        if source.has_own_ids and sum(len(each.items) for each in source.first_ids) < SAMPLE_IDS:
            source.first_ids.append(ids.first(SAMPLE_IDS))
        if source.block_size and (source.hashes_content or page.format.short_ids):
            ids = self._padded(ids, rows, source.block_size)
        rows["id_count"] = ids.counts
        rows["node"] = self.chainer.add(ids.items, ids.counts, scopes)
        if with_replies:
            rows["reply_blocks"] = with_replies.counts
            rows["reply_node"] = self.chainer.add(*with_replies, scopes)
        return rows

    def _check_room(self, requests_in_file: float) -> None:
        remedy = "Read a part of it, or use a larger machine"
        require_room(self._requests + requests_in_file, TO_READ, "the trace has", remedy)

    def _padded(self, ids: Lists, rows: Rows, block_size: int) -> Lists:
        """What no id covers of a prompt is shared with nothing, as in AIPerf's replay."""
        lacking = np.maximum(rows["input"] // block_size - ids.counts, 0)
        lacking[lacking > _MOST_OWN_IDS] = 0
        if not lacking.any():
            return ids
        least, greatest = sizes_that_fit(rows["input"], ids.counts)
        if ids.counts.min() > 1 and 1 << (int(least.max()) - 1).bit_length() <= greatest.min():
            return ids  # they cover every prompt, so it is the stated block size that is wrong
        rows["padded"], counts = lacking > 0, ids.counts + lacking
        items = self._next_own_id + np.arange(counts.sum())
        items[counting_runs(np.cumsum(counts) - counts, ids.counts)] = ids.items
        self._next_own_id += len(items)
        return Lists(items, counts)

    def _id_scopes(self, source: FileRows, layout: Format, rows: Rows) -> Ints:
        """A number for each row. Rows of different scopes share no prefix, whatever their ids.

        Files with ids of their own are one scope for now: `parts.py` may part them later.
        """
        # WEKA numbers its conversations within the file, and gives each row's scope.
        numbers, salts = rows.pop("scope", None), rows.get("salt")
        source.has_own_ids = not (layout.global_ids or source.hashes_content or numbers is not None)
        is_own = source.has_own_ids and not self.options.shared_ids
        if numbers is not None:
            rekey(rows, f"file {source.number}")
        size = len(rows["place"])
        if numbers is None and salts is None:
            return np.full(size, self._scope((is_own, 0)))
        owners: list[object] = [is_own] * size
        if numbers is not None and not self.options.shared_ids:
            owners = [(source.number, number) if number else False for number in numbers.tolist()]
        keys = zip(owners, [0] * size if salts is None else salts.tolist(), strict=True)
        return np.array(list(map(self._scope, keys)), dtype=np.int64)

    def _scope(self, key: object) -> int:
        return self._scopes.setdefault(key, len(self._scopes))
