"""Whatever the user gave, as the rows of each file or table in it."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any

from kvreplay.errors import DataError
from kvreplay.progress import Progress
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.containers.opening import file_pages
from kvreplay.trace.read.containers.records import record_pages
from kvreplay.trace.read.detection import Detector
from kvreplay.trace.read.formats.history import ResponseStore
from kvreplay.trace.read.log import FileLog, Log
from kvreplay.trace.read.reader import RowReader
from kvreplay.trace.read.rows import FileRows
from kvreplay.trace.read.sources import STDIN, list_files
from kvreplay.words.formatting import first_few
from kvreplay.words.notices import notice

_PAGES_TO_JUDGE = 4


def read_files(given: Any, reader: RowReader, log: Log, progress: Progress) -> list[FileRows]:
    polars = sys.modules.get("polars")  # whoever has a frame has imported it
    if polars and isinstance(given, polars.DataFrame | polars.LazyFrame):
        from kvreplay.trace.read.containers.frames import exportable

        given = exportable(given)
    if hasattr(given, "__arrow_c_stream__"):
        from kvreplay.trace.read.containers.arrow_pages import table_pages

        table = FileRows(FileLog("the table", log, unit="row"))
        detector = Detector(table, reader.options, reader.responses)
        reader.read(table, detector.fields(table_pages(given, table.file)))
        return [table]
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    items = list(given) if is_many else [given]
    if is_many and items and isinstance(items[0], Mapping):
        table = FileRows(FileLog("the list", log, unit="row"))
        detector = Detector(table, reader.options, reader.responses)
        reader.read(table, detector.fields(record_pages(items)))
        return [table]
    files, ignored = list_files(items, partial(_is_trace, reader.options))
    if ignored:
        log.warn(notice("skipped_files", count=len(ignored), names=first_few(ignored, 5)))

    def report(source: FileRows, done: float) -> None:
        source.share_read = done
        progress("reading", (source.number + done) / len(files))

    sources = []
    for index, path in enumerate(files):
        file = FileLog("standard input" if path == STDIN else path, log)
        source = FileRows(file, index)
        detector = Detector(source, reader.options, reader.responses)
        # Left to the collector after an error, a reader's thread could be joined from any other.
        with closing(file_pages(path, file, detector, partial(report, source))) as pages:
            reader.read(source, detector.fields(pages))
        sources.append(source)
        report(source, 1.0)
    return sources


def _is_trace(options: TraceOptions, path: str) -> bool:
    """Whether the file's first records are in a known format."""
    source = FileRows(FileLog(path, Log(skip_bad=True)))
    with suppress(DataError), closing(ResponseStore()) as responses:
        detector = Detector(source, options, responses)
        pages = file_pages(path, source.file, detector, lambda done: None)
        with closing(pages):
            next(detector.fields(islice(pages, _PAGES_TO_JUDGE)), None)
    return source.format is not None
