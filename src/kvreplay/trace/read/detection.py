"""Which format a file is in, and which of its columns holds each field."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.errors import DataError, UnknownFormatError
from kvreplay.tables.cells import plain_name
from kvreplay.trace.model import Start
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.columns import Field
from kvreplay.trace.read.formats.format import (
    CACHE_KEYS,
    CONTENT,
    FIELDS,
    NO_COLUMN,
    OBSERVED,
    Format,
    unit_in_name,
)
from kvreplay.trace.read.formats.history import ResponseStore
from kvreplay.trace.read.formats.native import NATIVE
from kvreplay.trace.read.formats.records import Record, first_given, member, nested
from kvreplay.trace.read.formats.table import FORMATS
from kvreplay.trace.read.formats.unpacking import SOURCES, Unpacking
from kvreplay.trace.read.formats.usage import Counts, count_columns
from kvreplay.trace.read.log import PER_ITEM
from kvreplay.trace.read.matching import detect, locate_fields
from kvreplay.trace.read.pages import Page, page_of_records
from kvreplay.trace.read.paths import (
    Path,
    conflicts,
    fetch,
    find_paths,
    merged,
    paths_in,
    sums_among,
    with_sums,
)
from kvreplay.trace.read.rows import FileRows
from kvreplay.trace.read.stored import METADATA_KEY, read_facts
from kvreplay.trace.read.tags import TAG
from kvreplay.trace.read.unread import is_a_name, likely_time, suspects_in, why_unsure
from kvreplay.words.formatting import first_few
from kvreplay.words.notices import notice, restored

NAME = "name "  # before a column of ids that no field is read from
_ONE_LIFETIME = re.compile(r"[^+]*cache[^+]*(5_?m|1_?h)[^+]*$", re.IGNORECASE)
_ROWS_TO_NAME = 20
_PROMPT_FIELDS = ("input_length", *CONTENT)
_COUNT_FIELDS = (*Counts._fields[:2], *Counts._fields[3:-1], "prefix_length", "block_size")
_TIME_FIELDS = ("timestamp", "delay")
_UNIT_FIELDS = (*_TIME_FIELDS, "ttft_ms", "e2e_ms")


class FieldPage(NamedTuple):
    """Some consecutive requests, with their values by field and still unchecked."""

    format: Format
    fields: dict[str, Field]
    places: Ints
    faults: dict[int, str]  # by row
    broken: list[tuple[int, str]]  # places that held no request at all, and why


class Detector:
    """Settles one file's format at its first page, and finds the fields of each page."""

    def __init__(self, source: FileRows, options: TraceOptions, responses: ResponseStore) -> None:
        self.source = source
        self.file = source.file
        self.options = options
        self.given_format = options.format
        named = options.renamed_fields()
        self.renamed = {name: column for name, column in named.items() if column != NO_COLUMN}
        self._absent = named.keys() - self.renamed.keys()
        if not self._absent.isdisjoint(("hash_ids", *CONTENT)):
            self._absent |= {"hash_ids", *CONTENT}.difference(self.renamed)
        warn = self.file.log.warn
        self._unpacking = Unpacking(
            source.number, warn, frozenset(self.renamed), responses, bool(options.format)
        )
        source.spans = self._unpacking.spans
        self._unread: dict[tuple[str, ...], list[str]] = {}  # by the names of a page
        self._suspects: dict[tuple[str, ...], list[str]] = {}  # columns or paths, likewise
        self._unseen: dict[str, DataError] = {}  # fields whose --column no row has had so far
        self._kept = {name: name for name in options.keep}  # the column of each tag
        self._own_names: dict[str, None] = {}  # that --keep could give, if records are unpacked
        self._stored_tags: set[str] = set()  # in our own Parquet, those columns hold no field
        self._paths: dict[tuple[str, ...], dict[str, list[Path]]] = {}

    def is_header(self, names: Sequence[str]) -> bool:
        names = [*names, *sums_among(self.renamed.values(), names)]
        if (name := self.given_format) is None:
            return detect(names, self.renamed) is not None
        layout = FORMATS[name.lower()]
        if layout.unpack and any(find_paths(each, names) for mark in layout.marks for each in mark):
            return True
        return not locate_fields(layout, names, self.renamed).keys().isdisjoint(_PROMPT_FIELDS)

    def columns_to_read(self, sample: Page, metadata: dict[bytes, bytes]) -> Sequence[str]:
        if METADATA_KEY in metadata:
            facts = read_facts(metadata[METADATA_KEY], self.file)
            self._kept |= facts.tags
            self._stored_tags = set(facts.tags.values())
            self.source.block_size = max(facts.block_size or 0, 0) or None
            self.source.start = Start(facts.clock, facts.start_ns)
            self.file.log.stored += map(restored, facts.notices)
        if sums_among(self.renamed.values(), sample.names):
            return sample.names
        layout = self._choose_format(sample)
        if layout.unpack:
            return sample.names
        used = {path[0] for paths in self._field_paths(layout, sample).values() for path in paths}
        if "timestamp" not in self._field_paths(layout, sample):
            self.source.likely_time = likely_time(sample, self._unread[tuple(sample.names)])
        suspects = self._suspects[tuple(sample.names)]
        used |= {path[0] for name in suspects for path in find_paths(name, sample.names)}
        return [name for name in sample.names if name in used]

    def fields(self, pages: Iterable[Page]) -> Iterator[FieldPage]:
        """The pages that hold requests. They are held back while the notation is in doubt."""
        waiting = []
        for page in self._field_pages(pages):
            self._observe(page)
            waiting.append(page)
            if not self.file.notation.in_doubt:
                yield from waiting
                waiting.clear()
        if self._own_names:  # another file may have the field, as one with sub-agents does
            tags = [name for name in self._unseen if name.startswith(TAG)]
            self.source.unseen_tags = {name: self._unseen.pop(name) for name in tags}
        self._refuse_unseen()
        yield from waiting
        self.file.log.left_out += self._unpacking.left_out
        for warning in self.file.notation.warnings():
            self.file.log.warn(warning)

    def _observe(self, page: FieldPage) -> None:
        def place(row: int) -> str:
            return self.file.within(page.places[row])

        for name in (*_TIME_FIELDS, *_COUNT_FIELDS):
            column = page.fields[name].column if name in page.fields else None
            if isinstance(column, list) and str in map(type, column):
                try:
                    self.file.notation.observe(column, place, are_whole=name in _COUNT_FIELDS)
                except ValueError as error:
                    raise self.file.error(str(error)) from None

    def _field_pages(self, pages: Iterable[Page]) -> Iterator[FieldPage]:
        for page in pages:
            if len(page.places) or page.names:
                page = self._unwrapped(page) if self.file.container == "JSON" else page
                page = with_sums(page, self.renamed.values())
                layout = self._choose_format(page)
                page = self._unpacked(page, layout.unpack) if layout.unpack else page
                if len(page.places):
                    faults: dict[int, str] = {}
                    fields = self._fetch_fields(layout, page, faults)
                    yield FieldPage(layout, fields, page.places, faults, page.broken)
                    continue
            self.file.reject_all(page.broken)

    def _unwrapped(self, page: Page) -> Page:
        """The rows of a file such as {"data": [rows]}."""
        if len(page.places) != 1 or detect(page.names, self.renamed, page):
            return page
        wrapper = page.records()[0]
        lists = [v for v in wrapper.values() if isinstance(v, list) and v]
        lists = [rows for rows in lists if all(isinstance(row, dict) for row in rows)]
        if len(lists) != 1 or (self.source.format and self.source.format.unpack):
            return page
        places = page.places[0] % PER_ITEM + PER_ITEM * np.arange(1, len(lists[0]) + 1)
        stated = {key: value for key, value in wrapper.items() if key.lower() == "block_size"}
        inner = page_of_records([stated | row for row in lists[0]], places, page.broken)
        return inner if detect(inner.names, self.renamed, inner) else page

    def _choose_format(self, page: Page) -> Format:
        if self.source.format is not None:
            return self.source.format
        if (given := self.given_format) is None:
            found = detect(page.names, self.renamed, page)
        else:
            layout = FORMATS[given.lower()]
            fits = layout.unpack is not None or self.is_header(page.names)
            found = (layout, "from --format") if fits else None
        if found is None:
            self.file.reject_all(page.broken)
            raise self.unknown_format(page)
        self.source.format, evidence = found
        self.file.log.explain(f"format {self.source.format.name}", evidence)
        return self.source.format

    def unknown_format(self, page: Page) -> DataError:
        place = page.places[0] if len(page.places) else 1
        self._require_renamed(page, place)
        given = self.given_format
        error = self.file.error(
            f"these fields {f'are not those of {given}' if given else 'fit no known format'}: "
            f"{_listed(page.names)}. Name yours, as in --column input_length=NAME "
            "--column output_length=NAME --column timestamp=NAME",
            place,
        )
        return UnknownFormatError(*error.args)

    def _require_renamed(self, page: Page, place: int) -> None:
        """A column must be on the first page. A path into one, or a tag, may come later."""
        kept = {TAG + name: column for name, column in self._kept.items()}
        for name, column in (self.renamed | kept).items():
            paths = find_paths(name if name in kept and self._own_names else column, page.names)
            if paths and len(paths[0]) == 1:
                continue
            known = list(dict.fromkeys(paths_in(page.records()[:100])))
            known = list(self._own_names) if name in kept and self._own_names else known
            if plain_name(column) in map(plain_name, known):
                continue
            nearest = get_close_matches(column.lower(), map(str.lower, known), n=1)
            hint = "".join([f". Did you mean {one!r}?" for one in known if one.lower() in nearest])
            option = (
                f"--keep, --where or --class-by {column}"
                if name in kept
                else f"--column {name}={column}"
            )
            cause = f"{option}: no such column among {_listed(known)}{hint}"
            self._unseen[name] = self.file.error(cause, place)
            if not (paths or name in kept):
                raise self._unseen[name]

    def _refuse_unseen(self) -> None:
        for error in self._unseen.values():
            raise error

    def _unpacked(
        self, page: Page, unpack: Callable[[Record, Unpacking], Iterable[Record]]
    ) -> Page:
        rows: list[Record] = []
        places: list[int] = []
        # A record's own observations, and whatever --column names in it, go with its requests.
        salts = (name for key in CACHE_KEYS for name in (key, *FIELDS[key]))
        wanted = (*OBSERVED, *salts, *self.renamed.values())
        carried = [path[0] for name in wanted for path in find_paths(name, page.names)]
        for record, place in zip(page.records(), page.places.tolist(), strict=True):
            self._unpacking.number += 1
            try:
                found = list(unpack(record, self._unpacking))
            except ValueError as error:
                page.broken.append((place, str(error)))
                continue
            for row in found:
                row |= {name: record.get(name) for name in carried if row.get(name) is None}
                sources = (*row.pop(SOURCES, ()), row, record)
                if self._kept and not self._paths and len(rows) < _ROWS_TO_NAME:
                    self._own_names |= dict.fromkeys(paths_in(sources[:-2] or [record]))
                for name, column in self._kept.items():
                    if (value := _first_value(sources, column)) is not None:
                        row[TAG + name] = value
            rows += found
            numbered = range(place % PER_ITEM + PER_ITEM, (len(found) + 1) * PER_ITEM, PER_ITEM)
            places += numbered if len(found) > 1 else [place] * len(found)
        return page_of_records(rows, np.array(places, dtype=np.int64), page.broken)

    def _field_paths(self, layout: Format, page: Page) -> dict[str, list[Path]]:
        names = tuple(page.names)
        if names not in self._paths:
            if not self._paths:
                self._require_renamed(page, page.places[0])
            elif not (layout.unpack or self.given_format):
                self._refuse_another_clock(layout, page)
            free = [name for name in names if name not in self._stored_tags]
            places = self._paths[names] = locate_fields(layout, free, self.renamed)
            for name, column in self._kept.items():
                if paths := find_paths(TAG + name if layout.unpack else column, names)[:1]:
                    places[TAG + name] = paths
            if "hash_ids" in places and self.renamed.keys().isdisjoint(CONTENT):
                for name in CONTENT:
                    places.pop(name, None)
            used = {path[0] for paths in places.values() for path in paths}
            unused = [name for name in free if name not in used]
            self.source.unused_columns.update(dict.fromkeys(unused))
            is_read = re.compile(layout.also_reads or "$^", re.IGNORECASE).match
            known = count_columns(dict.fromkeys(unused)) if layout.unpack else ()
            self._unread[names] = [n for n in unused if not (is_read(n) or n in known)]
            read = [".".join(path) for paths in places.values() for path in paths]
            judged = self._unread[names] if layout.unpack else free
            self._suspects[names] = suspects_in(page, judged, read) if self._judges(layout) else []
            if "request_id" not in places and self._judges(layout):
                places |= {NAME + n: [(n,)] for n in unused if is_a_name(n) and names.count(n) == 1}
            for name in self._absent:
                places.pop(name, None)
        return self._paths[names]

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
        for name, paths in self._field_paths(layout, page).items():
            try:
                found = fetch(page, paths)
            except DataError as error:  # such as two columns of one name
                if name not in (*OBSERVED, "request_id") or name in self.renamed:
                    raise
                self.file.log.warn(notice("skipped_column", field=name, why=str(error)))
                continue
            if not found:
                continue
            self._unseen.pop(name, None)
            label = found[0][0]
            if name == "timestamp":
                self._check_time_column(label)
            if name in _UNIT_FIELDS:
                # Columns in other units cannot fill the first one's gaps.
                found = [one for one in found if unit_in_name(one[0]) == unit_in_name(label)]
            own_faults = {} if name in (*OBSERVED, "request_id") else faults
            for row, cause in conflicts(found):
                own_faults.setdefault(row, cause)
            column = merged([column for _, column in found])
            fields[name] = Field(label, column, own_faults, self.file.notation)
        has_lengths = "input_length" in fields and "output_length" in fields
        if not (has_lengths or fields.keys() & CONTENT or self.file.log.skip_bad):
            self._refuse_unseen()  # rather than each row, for what it lacks
        self._check_unread(layout, page, fields)
        return fields

    def _check_unread(self, layout: Format, page: Page, fields: Mapping[str, Field]) -> None:
        unread, times = self._unread[tuple(page.names)], fields.get("timestamp")
        if unread and times is None and "timestamp" not in self._absent:
            self.source.likely_time = self.source.likely_time or likely_time(page, unread)
        if self.given_format or not (suspects := self._suspects[tuple(page.names)]):
            return
        has_all_times = times and not (isinstance(times.column, list) and None in times.column)
        # Anthropic counts the writes of each time to live apart, and one of them is not all.
        settled = {name for name, field in fields.items() if not _ONE_LIFETIME.match(field.name)}
        settled |= self._absent
        if why := why_unsure(page, suspects, settled, bool(has_all_times), layout.name):
            raise self.file.error(why, page.places[0])

    def _judges(self, layout: Format) -> bool:
        """Whether the format's rows keep the user's own columns, which may then be suspect."""
        return layout is not NATIVE and (layout.unpack is None or layout.also_reads is not None)

    def _check_time_column(self, name: str) -> None:
        """Columns that stand in for each other, from page to page, must count in the same unit."""
        first = self.source.time_column = self.source.time_column or name
        if unit_in_name(name) != unit_in_name(first):
            raise self.file.error(f"the time is first in {first}, then in {name}")


def _first_value(sources: Sequence[object], column: str) -> object:
    """A name with dots may be one key, as a span's attributes are."""
    return first_given(*(first_given(member(e, column), nested(e, column)) for e in sources))


def _listed(names: Sequence[str]) -> str:
    return first_few([repr(name[:40]) for name in names], 20) or "(none)"
