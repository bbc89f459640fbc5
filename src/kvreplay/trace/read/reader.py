"""Fields to rows, a page at a time: it chains each request's ids, and keeps a few numbers."""

from collections.abc import Iterable, Mapping

import numpy as np

from kvreplay.arrays import MISSING, Bools, Ints, Lists
from kvreplay.trace.limits import MAX_BLOCK_SIZE
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.columns import Field
from kvreplay.trace.read.content import ContentReader, Encoder
from kvreplay.trace.read.conversations import bridge_gaps
from kvreplay.trace.read.detection import FieldPage
from kvreplay.trace.read.formats.format import CONTENT, Format
from kvreplay.trace.read.formats.native import NATIVE
from kvreplay.trace.read.observed import ObservedReader
from kvreplay.trace.read.pages import as_list
from kvreplay.trace.read.rows import FileRows, Rows, join, select
from kvreplay.trace.read.spans import spans_ns
from kvreplay.trace.read.tags import TagReader
from kvreplay.trace.read.values import hash_bytes
from kvreplay.trace.tree.chaining import Chainer

_NO_PARENT = -1
_SUBAGENT_ROUNDING = 1.0  # seconds: WEKA's requests are timed to the second, sub-agents finer


class FieldReader:
    """Turns the fields of one file's pages into rows."""

    def __init__(
        self, source: FileRows, options: TraceOptions, encoder: Encoder, models: set[str]
    ) -> None:
        self.source = source
        self.options = options
        self.content = ContentReader(source.file, encoder, options.block_size or DEFAULT_BLOCK_SIZE)
        self.models = models

    def read(
        self, layout: Format, fields: Mapping[str, Field], places: Ints, faults: dict[int, str]
    ) -> tuple[Rows, Lists, Lists | None]:
        """The rows, each prompt's ids and, if the page has replies, those of prompt + reply."""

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
        with_replies = None
        if self.source.hashes_content or not fields.keys().isdisjoint(CONTENT):
            self.source.hashes_content, self.source.block_size = True, self.content.block_size
            ids, with_replies = self.content.read(fields, rows, faults)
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
        if "repeated_by" in rows:
            rows["repeated_tokens"] = counts("repeated_tokens")
        return rows, ids, with_replies

    def _check_block_sizes(self, field: Field, faults: dict[int, str]) -> None:
        sizes = field.counts()
        usable = (sizes >= 1) & (sizes <= MAX_BLOCK_SIZE)
        if self.source.block_size is None and usable.any():
            values, rows_with = np.unique(sizes[usable], return_counts=True)
            is_clear = 2 * rows_with.max() > usable.sum()
            self.source.block_size = int(
                values[rows_with.argmax()] if is_clear else sizes[usable][0]
            )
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
        rows: Rows = {
            key: fields[name].keys()
            for key, name in (names | {"scope": "scope", "repeated_by": "repeated_by"}).items()
            if name in fields
        }
        rows |= {name: fields[name].keys() for name in ("request_key", "follows") if name in fields}
        if "parent" in rows:
            rows["parent"] = np.where(rows["parent"] == _NO_PARENT, MISSING, rows["parent"])
        if "session" in rows and not layout.whole_prompts:
            rows["maybe_new"] = np.ones(len(rows["session"]), dtype=np.bool_)
        return rows


class _LeftOut:
    """The bad and empty requests of one file, so far."""

    def __init__(self) -> None:
        self.requests_read = 0
        self.rows: list[int] = []  # their numbers among those
        self.parents: dict[int, int] = {}  # by chat id


class RowReader:
    """Reads the files of one trace, which share a tokenizer and a tree of prefixes."""

    def __init__(self, options: TraceOptions) -> None:
        self.options = options
        self.encoder = Encoder(options.tokenizer)
        self.chainer = Chainer()
        self.observed = ObservedReader(options.unit)
        self.tags = TagReader()
        self.models: set[str] = set()
        self._scopes: dict[object, int] = {}
        self._requests = 0

    def read(self, source: FileRows, pages: Iterable[FieldPage]) -> None:
        """Fill `source.rows`."""
        fields = FieldReader(source, self.options, self.encoder, self.models)
        left_out = _LeftOut()
        pieces = [self._read_page(source, fields, page, left_out) for page in pages]
        if pieces := [piece for piece in pieces if len(piece["place"])]:
            source.rows = rows = join(pieces)
            numbers = np.arange(self._requests, self._requests + left_out.requests_read)
            rows["source_row"] = np.delete(numbers, left_out.rows) if left_out.rows else numbers
            if left_out.parents and "parent" in rows:
                bridge_gaps(rows["parent"], left_out.parents)
        self._requests += left_out.requests_read

    def _read_page(
        self, source: FileRows, fields: FieldReader, page: FieldPage, left_out: _LeftOut
    ) -> Rows:
        file, places, faults = source.file, page.places, page.faults
        rows, ids, with_replies = fields.read(page.format, page.fields, places, faults)
        rows |= self.observed.read(source, page.fields, places)
        rows |= self.tags.read(source, page.fields)
        if "e2e" in rows and page.format.states_waits:
            rows["states_waits"] = np.ones(len(places), dtype=np.bool_)
        file.reject_all(page.broken + [(int(places[row]), why) for row, why in faults.items()])
        is_sound = np.ones(len(places), dtype=np.bool_)
        is_sound[list(faults)] = False
        if len(empty := places[is_sound & (rows["input"] == 0)]):
            file.log.empty.add(len(empty), file.where(empty[0]))
        keep = is_sound & (rows["input"] > 0)
        scopes = self._id_scopes(source, page.format, rows)
        if not keep.all():
            if "chat" in rows and "parent" in rows:
                gone = ~keep & (rows["chat"] != MISSING) & (rows["parent"] != MISSING)
                chats, parents = rows["chat"][gone].tolist(), rows["parent"][gone].tolist()
                left_out.parents.update(zip(chats, parents, strict=True))
            left_out.rows += (left_out.requests_read + np.flatnonzero(~keep)).tolist()
            select(rows, keep)
            ids, scopes = ids.where(keep), scopes[keep]
            with_replies = with_replies and with_replies.where(keep)
        left_out.requests_read += len(places)
        rows["id_count"] = ids.counts
        rows["node"] = self.chainer.add(ids.items, ids.counts, scopes)
        if with_replies:
            rows["reply_blocks"] = with_replies.counts
            rows["reply_node"] = self.chainer.add(*with_replies, scopes)
        return rows

    def _id_scopes(self, source: FileRows, layout: Format, rows: Rows) -> Ints:
        """Each row's id scope. Also makes the keys of its session and chats distinct."""
        # WEKA numbers its conversations within the file, and gives each row's scope.
        numbers = rows.pop("scope", None)
        is_dataset = source.file.container == "Parquet" and layout is not NATIVE
        if layout.global_ids or source.hashes_content or numbers is not None:
            source.id_owner = None
        else:
            source.id_owner = source.directory if source.directory and is_dataset else source.number
        scope = self._scope(source.id_owner)
        salt = hash_bytes(f"scope {scope}".encode() if numbers is None else b"%d" % source.number)
        for name in rows.keys() & {"session", "chat", "parent", "repeated_by"}:
            rows[name] = np.where(rows[name] == MISSING, MISSING, rows[name] ^ salt)
        if numbers is None:
            return np.full(len(rows["place"]), scope)
        owners = [(source.number, number) if number else None for number in numbers.tolist()]
        return np.array(list(map(self._scope, owners)), dtype=np.int64)

    def _scope(self, owner: object) -> int:
        """A number for whatever has ids of its own. 0 is for ids that are global."""
        if self.options.shared_ids or owner is None:
            return 0
        return self._scopes.setdefault(owner, len(self._scopes) + 1)
