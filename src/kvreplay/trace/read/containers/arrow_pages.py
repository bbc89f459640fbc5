"""Parquet and Arrow files, and tables in memory, as pages."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kvreplay.arrays import Lists
from kvreplay.tables.streams import MAX_RECORD_BYTES
from kvreplay.trace.read.log import FileLog
from kvreplay.trace.read.packing import LARGE_ID_MASK
from kvreplay.trace.read.pages import Column, Page

PAGE_VALUES = 2**18
PAGE_BYTES = 8 * PAGE_VALUES
# What pyarrow raises for a damaged file, besides its own errors.
_DAMAGE = (pa.ArrowException, OSError, ValueError, OverflowError, KeyError)


@contextmanager
def _reading(file: FileLog, kind: str, row: int | None = None) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = " ".join(str(error).split())[:200]
        raise file.error(f"the {kind} is damaged or cut off ({reason})", row) from None


def parquet_pages(
    path: str,
    file: FileLog,
    choose: Callable[[Page, dict[bytes, bytes]], Sequence[str]],
    report: Callable[[float], None],
) -> Iterator[Page]:
    """`choose` sees the first rows and the file's metadata, and names the columns to read."""
    with _reading(file, "Parquet file"):
        try:
            parquet = _open_parquet(path)
        except pa.ArrowNotImplementedError:  # such as polars' 128-bit integers
            from kvreplay.trace.read.containers.frames import copy_parquet

            # The copy stays readable while it is open.
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                copy_parquet(path, copy := os.path.join(folder, "trace"))
                parquet = _open_parquet(copy)
        facts = parquet.metadata
        values_in = _values_by_column(facts, file)
        sample = next(parquet.iter_batches(8, use_threads=False), None)
        if sample is None:
            return
        names = choose(_page(sample, 1, file), facts.metadata or {})
        values = sum(values_in[name.partition(".")[0]] for name in names)
        rows = max(1, PAGE_VALUES * facts.num_rows // max(values, 1))
        batches = parquet.iter_batches(rows, columns=names, use_threads=False)
    with closing(_read_ahead(batches)) as ahead:
        for page in _pages(ahead, file, "Parquet file"):
            yield page
            report(page.places[-1] / max(facts.num_rows, 1))


def _open_parquet(path: str) -> Any:
    import pyarrow.parquet as pq

    # Through a Python file, every read would wait for the GIL.
    source = pa.OSFile(os.fsencode(path))
    return pq.ParquetFile(
        source, pre_buffer=False, buffer_size=2**20, page_checksum_verification=True
    )


def _values_by_column(facts: Any, file: FileLog) -> Counter[str]:
    """The size of each column once decoded, in 8-byte values, from the file's footer alone."""
    values_in: Counter[str] = Counter()
    for group in map(facts.row_group, range(facts.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            values = max(chunk.num_values, chunk.total_uncompressed_size // 8)
            if 8 * values > MAX_RECORD_BYTES * max(group.num_rows, 1):
                raise file.error(f"rows pass the limit of {MAX_RECORD_BYTES // 2**20} MiB each")
            values_in[chunk.path_in_schema.partition(".")[0]] += values
    return values_in


def ipc_pages(path: str, file: FileLog, is_stream: bool) -> Iterator[Page]:
    def batches() -> Iterator[Any]:
        source = pa.OSFile(os.fsencode(path))
        if is_stream:
            yield from pa.ipc.open_stream(source)
        else:
            reader = pa.ipc.open_file(source)
            yield from map(reader.get_batch, range(reader.num_record_batches))

    def checked(batch: Any) -> Any:
        batch.validate(full=True)  # the file's offsets are used as they are
        return batch

    return _pages(_sliced(map(checked, batches())), file, "Arrow file")


def table_pages(table: Any, file: FileLog) -> Iterator[Page]:
    """`table` is anything with Arrow's stream interface, such as a polars or pandas frame."""

    def batches() -> Iterator[Any]:
        yield from pa.RecordBatchReader.from_stream(table)

    return _pages(_sliced(batches()), file, "table")


def _sliced(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        rows = max(1, PAGE_BYTES * len(batch) // max(batch.get_total_buffer_size(), 1))
        for start in range(0, len(batch), rows):
            yield batch.slice(start, rows)


def _read_ahead(batches: Iterator[Any]) -> Generator[Any, None, None]:
    """pyarrow decodes without the GIL, so the next batches are read while this one is chained."""
    with ThreadPoolExecutor(1) as reader:
        coming = [reader.submit(next, batches, None) for _ in range(3)]
        while (batch := coming.pop(0).result()) is not None:
            coming.append(reader.submit(next, batches, None))
            yield batch


def _pages(batches: Iterator[Any], file: FileLog, kind: str) -> Iterator[Page]:
    row = 1
    while True:
        with _reading(file, kind, row):
            batch = next(batches, None)
            if batch is None:
                return
            page = _page(batch, row, file)
        if len(batch):
            yield page
        row += len(batch)


def _page(batch: Any, first_row: int, file: FileLog) -> Page:
    names = batch.schema.names

    def column(name: str) -> Column:
        if names.count(name) > 1:
            raise file.error(f"there is more than one column {name!r}")
        with _reading(file, f"column {name!r}", first_row):
            array = batch.column(name)
            if _has_rounded_ids(array):
                raise file.error(f"column {name!r} holds ids as floats too narrow for their digits")
            return _column(array)

    def records() -> Any:
        with _reading(file, "table", first_row):
            return batch.to_pylist()

    return Page(names, np.arange(first_row, first_row + len(batch)), column, records)


def _has_rounded_ids(array: Any) -> bool:
    item_type = str(getattr(array.type, "value_type", ""))
    exact_up_to = {"halffloat": 2**11, "float": 2**24}.get(item_type)
    if exact_up_to is None:
        return False
    return any(abs(value or 0) >= exact_up_to for value in array.flatten().to_pylist())


def _column(array: Any) -> Column:
    """Numbers without nulls become arrays. The rest become Python values, to be read one by one."""
    kind, types = array.type, pa.types
    if types.is_timestamp(kind) or types.is_duration(kind):
        # Python's datetime would drop the nanoseconds.
        ticks = array.view(pa.int64())
        if types.is_duration(kind):
            unit = f"timedelta64[{kind.unit}]"
            return [None if n is None else np.array(n, unit)[()] for n in ticks.to_pylist()]
        if not array.null_count:
            return _numbers(ticks).view(f"datetime64[{kind.unit}]")
        return [None if n is None else str(np.datetime64(n, kind.unit)) for n in ticks.to_pylist()]
    if not array.null_count and len(array):
        if types.is_signed_integer(kind):
            return _numbers(array).astype(np.int64, copy=False)
        if types.is_unsigned_integer(kind) and (numbers := _numbers(array)).max() < 2**63:
            return numbers.astype(np.int64)
        if types.is_float64(kind):
            return _numbers(array)
        if (types.is_list(kind) or types.is_large_list(kind)) and types.is_integer(kind.value_type):
            offsets = _numbers(array.offsets).astype(np.int64)
            values = array.values.slice(offsets[0], offsets[-1] - offsets[0])
            if len(values) and not values.null_count:
                return Lists(_ids(_numbers(values)), np.diff(offsets))
    return list(array.to_pylist())


def _numbers(array: Any) -> NDArray[Any]:
    # Array.to_numpy would import pandas where it is installed, which takes longer than the read.
    kind = np.dtype("float64" if pa.types.is_float64(array.type) else str(array.type))
    return np.frombuffer(array.buffers()[1], kind, len(array), array.offset * kind.itemsize)


def _ids(numbers: NDArray[Any]) -> NDArray[np.int64]:
    ids = numbers.astype(np.int64, copy=False)
    return np.where(ids < 0, ids ^ LARGE_ID_MASK, ids) if numbers.dtype == np.uint64 else ids
