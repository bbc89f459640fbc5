"""Reads one source, a page at a time, chaining its ids and keeping a few numbers for each row."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.errors import DataError
from kvreplay.trace.binding import Path, bind, conflicts, detect, fetch, find, first_given
from kvreplay.trace.chaining import Chainer
from kvreplay.trace.columns import MISSING, Field
from kvreplay.trace.conversations import bridge_gaps
from kvreplay.trace.fields import FieldReader, unit_in_name
from kvreplay.trace.formats import native
from kvreplay.trace.formats.layout import CONTENT, Format, Record
from kvreplay.trace.formats.table import FORMATS
from kvreplay.trace.log import PER_ITEM, FileLog
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.pages import Page, page_of_records
from kvreplay.trace.prompts import Encoder
from kvreplay.trace.rows import Rows, join, select
from kvreplay.trace.values import hash_bytes

_PROMPT_FIELDS = ("input_length", *CONTENT)


@dataclass
class Common:
    """What the readers of one trace share."""

    options: TraceOptions
    encoder: Encoder
    chainer: Chainer = field(default_factory=Chainer)
    scopes: dict[object, int] = field(default_factory=dict)
    models: set[str] = field(default_factory=set)

    def scope(self, owner: object) -> int:
        """A number for whatever has ids of its own. 0 is for ids that are global."""
        if self.options.shared_ids or owner is None:
            return 0
        return self.scopes.setdefault(owner, len(self.scopes) + 1)


class Reader:
    def __init__(
        self, file: FileLog, common: Common, number: int = 0, directory: str | None = None
    ) -> None:
        self.number = number  # among the trace's sources
        self.file = file
        self.common = common
        self.directory = directory
        self.renamed = common.options.renamed_fields()
        self.fields = FieldReader(file, common.options, common.encoder, common.models)
        self.layout: Format | None = None
        self.container = ""
        self.rows: Rows = {}
        self.id_owner: int | str | None = number
        self._records = 0
        self._skipped_parents: dict[int, int] = {}  # of the chats that were left out
        self._bound: dict[tuple[str, ...], dict[str, list[Path]]] = {}

    def is_header(self, names: Sequence[str]) -> bool:
        if (name := self.common.options.format) is None:
            return detect(names, self.renamed) is not None
        return (
            not bind(FORMATS[name.lower()], names, self.renamed).keys().isdisjoint(_PROMPT_FIELDS)
        )

    def columns_to_read(self, sample: Page, metadata: dict[bytes, bytes]) -> Sequence[str]:
        if native.METADATA_KEY in metadata:
            self._read_metadata(metadata[native.METADATA_KEY])
        layout = self._choose_format(sample)
        if layout.unpack:
            return sample.names
        used = {path[0] for paths in self._bind(layout, sample).values() for path in paths}
        return [name for name in sample.names if name in used]

    def read(self, pages: Iterable[tuple[str, Page]]) -> None:
        pieces = []
        for self.container, page in pages:
            if len(page.places) or page.names:
                page = self._unwrapped(page)
                layout = self._choose_format(page)
                page = self._unpacked(page, layout.unpack) if layout.unpack else page
                if len(page.places):
                    pieces.append(self._read_page(layout, page))
                    continue
            self._reject(page.broken)
        pieces = [piece for piece in pieces if len(piece["place"])]
        self.rows = join(pieces) if pieces else {}
        if self._skipped_parents and "parent" in self.rows:
            bridge_gaps(self.rows["parent"], self._skipped_parents)

    def _read_metadata(self, text: bytes) -> None:
        try:
            facts = json.loads(text)
            version, size = int(facts["version"]), int(facts.get("block_size") or 0)
            caveats = list(map(str, facts.get("warnings", [])))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise self.file.error("its kvreplay metadata is damaged") from None
        if version > native.VERSION:
            raise self.file.error(
                f"written in version {version} of kvreplay's Parquet format, and this kvreplay "
                f"reads up to version {native.VERSION}; upgrade it"
            )
        self.fields.block_size = size if size > 0 else None
        for caveat in caveats:
            self.file.log.warn(caveat)

    def _unwrapped(self, page: Page) -> Page:
        """The rows of a file such as {"data": [rows]}."""
        if (
            len(page.places) != 1
            or not self.container.endswith("JSON")
            or detect(page.names, self.renamed, page)
        ):
            return page
        wrapper = page.records()[0]
        lists = [v for v in wrapper.values() if isinstance(v, list) and v]
        lists = [rows for rows in lists if all(isinstance(row, dict) for row in rows)]
        if len(lists) != 1 or (self.layout and self.layout.unpack):
            return page
        places = page.places[0] % PER_ITEM + PER_ITEM * np.arange(1, len(lists[0]) + 1)
        stated = {key: value for key, value in wrapper.items() if key.lower() == "block_size"}
        inner = page_of_records([stated | row for row in lists[0]], places, page.broken)
        return inner if detect(inner.names, self.renamed, inner) else page

    def _choose_format(self, page: Page) -> Format:
        if self.layout is not None:
            return self.layout
        if (given := self.common.options.format) is None:
            found = detect(page.names, self.renamed, page)
        else:
            layout = FORMATS[given.lower()]
            fits = layout.unpack is not None or self.is_header(page.names)
            found = (layout, "from --format") if fits else None
        if found is None:
            self._reject(page.broken)
            raise self._unknown_layout(page)
        self.layout, evidence = found
        self.file.log.explain(f"format {self.layout.name}", evidence)
        return self.layout

    def _unknown_layout(self, page: Page) -> DataError:
        place = page.places[0] if len(page.places) else 1
        self._require_renamed(page, place)
        given = self.common.options.format
        return self.file.error(
            f"these fields {f'are not those of {given}' if given else 'fit no known format'}: "
            f"{_listed(page.names)}. Name yours, as in --column input_length=NAME "
            "--column output_length=NAME --column timestamp=NAME",
            place,
        )

    def _require_renamed(self, page: Page, place: int) -> None:
        for name, column in self.renamed.items():
            if not find(column, page.names):
                cause = f"--column {name}={column}: no such column among {_listed(page.names)}"
                raise self.file.error(cause, place)

    def _unpacked(self, page: Page, unpack: Callable[[Record, int], Iterable[Record]]) -> Page:
        rows: list[Record] = []
        places: list[int] = []
        for record, place in zip(page.records(), page.places.tolist(), strict=True):
            self._records += 1
            try:
                found = list(unpack(record, self._records))
            except ValueError as error:
                page.broken.append((place, str(error)))
                continue
            rows += found
            numbered = range(place % PER_ITEM + PER_ITEM, (len(found) + 1) * PER_ITEM, PER_ITEM)
            places += numbered if len(found) > 1 else [place] * len(found)
        return page_of_records(rows, np.array(places, dtype=np.int64), page.broken)

    def _bind(self, layout: Format, page: Page) -> dict[str, list[Path]]:
        names = tuple(page.names)
        if names not in self._bound:
            if not self._bound:
                self._require_renamed(page, page.places[0])
            elif not (layout.unpack or self.common.options.format):
                self._refuse_another_clock(layout, page)
            places = self._bound[names] = bind(layout, names, self.renamed)
            if "hash_ids" in places and self.renamed.keys().isdisjoint(CONTENT):
                for name in CONTENT:
                    places.pop(name, None)
            used = {path[0] for paths in places.values() for path in paths}
            self.fields.unused.update(dict.fromkeys(name for name in names if name not in used))
        return self._bound[names]

    def _refuse_another_clock(self, layout: Format, page: Page) -> None:
        other, evidence = detect(page.names, self.renamed, page) or (layout, "")
        if other.time_unit and layout.time_unit not in (None, other.time_unit):
            raise self.file.error(
                f"the file began as {layout.name}, but near here it turns into {other.name} "
                f"({evidence}), whose time is in another unit; split it, or give --format",
                page.places[0],
            )

    def _fetch_fields(self, layout: Format, page: Page, faults: dict[int, str]) -> dict[str, Field]:
        fields = {}
        for name, paths in self._bind(layout, page).items():
            if not (found := fetch(page, paths)):
                continue
            label = found[0][0]
            if name == "timestamp":
                self.fields.time_is_in(label)
            if name in ("timestamp", "delay", "duration"):
                # Columns in other units cannot fill the first one's gaps.
                found = [one for one in found if unit_in_name(one[0]) == unit_in_name(label)]
            for row, cause in conflicts(found):
                faults.setdefault(row, cause)
            column = first_given([column for _, column in found])
            fields[name] = Field(label, column, faults, page.decimal_comma)
        return fields

    def _read_page(self, layout: Format, page: Page) -> Rows:
        faults: dict[int, str] = {}
        fields = self._fetch_fields(layout, page, faults)
        rows, ids = self.fields.read(layout, fields, page.places, faults)
        self._reject(page.broken + [(int(page.places[row]), why) for row, why in faults.items()])

        is_sound = np.ones(len(page.places), dtype=np.bool_)
        is_sound[list(faults)] = False
        if len(empty := page.places[is_sound & (rows["input"] == 0)]):
            self.file.log.empty.add(len(empty), self.file.where(empty[0]))
        keep = is_sound & (rows["input"] > 0)
        scopes = self._scopes(layout, rows)
        if not keep.all():
            if "chat" in rows and "parent" in rows:
                gone = ~keep & (rows["chat"] != MISSING) & (rows["parent"] != MISSING)
                chats, parents = rows["chat"][gone].tolist(), rows["parent"][gone].tolist()
                self._skipped_parents.update(zip(chats, parents, strict=True))
            select(rows, keep)
            ids, scopes = ids.where(keep), scopes[keep]
        rows["id_count"] = ids.counts
        rows["node"] = self.common.chainer.add(ids.items, ids.counts, scopes)
        return rows

    def _scopes(self, layout: Format, rows: Rows) -> Ints:
        """Each row's id scope. Also makes the keys of its session and chats distinct."""
        # WEKA numbers its conversations within the file, and gives each row's scope.
        numbers = rows.pop("scope", None)
        if layout.global_ids or self.fields.hashes_content or numbers is not None:
            self.id_owner = None
        elif self.directory and self.container.endswith("Parquet") and layout is not native.FORMAT:
            self.id_owner = self.directory
        scope = self.common.scope(self.id_owner)
        salt = hash_bytes(f"scope {scope}".encode() if numbers is None else b"%d" % self.number)
        for name in rows.keys() & {"session", "chat", "parent"}:
            rows[name] = np.where(rows[name] == MISSING, MISSING, rows[name] ^ salt)
        if numbers is None:
            return np.full(len(rows["place"]), scope)
        owners = [(self.number, number) if number else None for number in numbers.tolist()]
        return np.array(list(map(self.common.scope, owners)), dtype=np.int64)

    def _reject(self, faults: list[tuple[int, str]]) -> None:
        for place, cause in sorted(faults, key=lambda fault: divmod(fault[0], PER_ITEM)[::-1]):
            self.file.reject(place, cause)


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:20])
    return (shown or "(none)") + (", ..." if len(names) > 20 else "")
