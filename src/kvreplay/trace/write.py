"""Traces as files: our Parquet, and JSONL."""

import gzip
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import msgspec
import numpy as np

from kvreplay.files import whole_file
from kvreplay.trace.blocks import block_numbers
from kvreplay.trace.formats import mooncake, native
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.row import TraceRow

STDOUT = "-"


def write_parquet(trace: Trace, path: str, warnings: Sequence[str] = ()) -> None:
    """`warnings` are shown again whenever the file is read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {
        "request": np.arange(len(trace)),
        "arrival_ns": trace.arrival_ns,
        "input_length": trace.input_tokens,
        "output_length": trace.output_tokens,
        "conversation": trace.conversation,
        "previous_turn": trace.previous_turn,
    }
    facts = {"version": native.VERSION, "block_size": trace.block_size, "warnings": warnings}
    schema = pa.schema(
        [
            *((name, pa.int64()) for name in (*columns, "think_ns")),
            ("hash_ids", pa.list_(pa.int64())),
        ],
        metadata={native.METADATA_KEY: json.dumps(facts)},
    )
    # Numbers that count up take almost no room as differences.
    counting = ("request", "arrival_ns", "conversation", "hash_ids.list.element")
    settings = {
        "compression": "zstd",
        "use_dictionary": False,
        "column_encoding": dict.fromkeys(counting, "DELTA_BINARY_PACKED"),
        "write_page_checksum": True,
    }
    with whole_file(path) as temporary, pq.ParquetWriter(temporary, schema, **settings) as writer:
        for rows, ids in block_numbers(trace):
            offsets = np.concatenate([[0], np.cumsum(ids.counts)]).astype(np.int32)
            arrays = [
                *(column[rows] for column in columns.values()),
                pa.array(trace.think_ns[rows], mask=trace.think_ns[rows] == NONE),
                pa.ListArray.from_arrays(offsets, ids.items),
            ]
            writer.write_table(pa.table(arrays, schema=schema))


def mooncake_lines(trace: Trace) -> Iterator[bytes]:
    """Mooncake's four fields, and the block size where it is not Mooncake's."""
    size = trace.block_size
    stated = msgspec.UNSET if size is None or size == mooncake.FORMAT.usual_block_size else size
    for rows, ids in block_numbers(trace):
        columns = (trace.arrival_ns, trace.input_tokens, trace.output_tokens)
        numbers = zip(*(column[rows].tolist() for column in columns), ids.split(), strict=True)
        for arrival_ns, input_tokens, output_tokens, blocks in numbers:
            row = TraceRow(
                timestamp=arrival_ns / 10**6 if arrival_ns % 10**6 else arrival_ns // 10**6,
                input_length=input_tokens,
                output_length=output_tokens,
                block_size=stated,
                hash_ids=msgspec.UNSET if size is None else blocks.tolist(),
            )
            yield msgspec.json.encode(row) + b"\n"


def write_lines(lines: Iterable[bytes], path: str) -> None:
    """To standard output, or to a file, compressed if its name ends in .gz or .zst."""
    if path == STDOUT:
        sys.stdout.buffer.writelines(lines)
        sys.stdout.buffer.flush()
        return
    with whole_file(path) as temporary, ExitStack() as stack:
        file: Any = stack.enter_context(temporary.open("wb"))
        if path.lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        elif path.lower().endswith(".zst"):
            import zstandard

            compressor = zstandard.ZstdCompressor(write_checksum=True)
            file = stack.enter_context(compressor.stream_writer(file))
        for line in lines:
            file.write(line)
