"""Builds the large traces that the benchmarks read, once, in benchmarks/data/.

`python benchmarks/big.py` builds them all. They are made from the public traces in ../shared.
`python benchmarks/big.py N` prints N times BIG instead, for a pipe.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvreplay.files.outputs import whole_file

DATA = Path(__file__).resolve().parent / "data"
TRACES = Path(__file__).resolve().parents[2] / "shared" / "traces"
CONVERSATION = TRACES / "mooncake" / "conversation_trace.jsonl"
BIG_COPIES = 84
TICK_MS = 3000  # of the conversation trace's clock


def big_jsonl(copies: int = BIG_COPIES, output_scale: int = 1) -> Path:
    """BIG: the conversation trace over and over, with ids and times shifted."""
    rows = (row for copy in _copies(copies) for row in copy)
    if output_scale == 1:
        return _write_lines(DATA / f"big{copies}.jsonl", rows)
    longer = (row | {"output_length": row["output_length"] * output_scale} for row in rows)
    return _write_lines(DATA / f"big{copies}x{output_scale}.jsonl", longer)


def print_big(times: int) -> None:
    import polars as pl

    frame = pl.DataFrame(_conversation())
    id_span, time_span = _spans(frame.to_dicts())
    for copy in range(times * BIG_COPIES):
        shifted = pl.col("timestamp") + copy * time_span, pl.col("hash_ids") + copy * id_span
        sys.stdout.write(frame.with_columns(shifted).write_ndjson())


def big_flat() -> Path:
    """BIG's block references in libCacheSim's binary form: time, id, size and next use."""
    import numpy as np

    path = DATA / "big.oracleGeneral"
    if not path.exists():
        with whole_file(path) as temporary, temporary.open("wb") as file:
            for copy in _copies(BIG_COPIES):
                blocks = [(0, block, 1, -1) for row in copy for block in row["hash_ids"]]
                file.write(np.array(blocks, dtype="<u4,<u8,<u4,<i8").tobytes())
    return path


def big_parquet(copies: int = BIG_COPIES) -> Path:
    """BIG with Mooncake's four columns, as pyarrow writes it by default, a row group a copy."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    path = DATA / f"big{copies}.parquet"
    if not path.exists():
        schema = pa.Table.from_pylist(_conversation()).schema
        with whole_file(path) as temporary, pq.ParquetWriter(temporary, schema) as writer:
            for copy in _copies(copies):
                writer.write_table(pa.Table.from_pylist(copy, schema))
    return path


def conversation_16() -> Path:
    """The conversation trace with each 512-token block cut into 16-token ones."""

    def rows() -> Iterator[dict]:
        for row in _conversation():
            ids = [block * 32 + part for block in row["hash_ids"] for part in range(32)]
            yield row | {"hash_ids": ids[: -(-row["input_length"] // 16)]}

    return _write_lines(DATA / "conversation16.jsonl", rows())


def weka_tiled(block_references: int = 100_000_000) -> Path:
    """The WEKA conversations, one a line, repeated until they name this many blocks."""

    def references(agent: dict) -> int:
        return len(agent.get("hash_ids", ())) + sum(map(references, agent.get("requests", ())))

    def conversations() -> Iterator[dict]:
        originals = [json.loads(path.read_bytes()) for path in sorted(TRACES.glob("weka/*.json"))]
        # Their ids are local to a conversation, so the copies share nothing.
        return iter(originals * -(-block_references // sum(map(references, originals))))

    return _write_lines(DATA / f"weka{block_references // 10**6}m.jsonl", conversations())


def _conversation() -> list[dict]:
    return [json.loads(line) for line in CONVERSATION.read_bytes().splitlines()]


def _spans(rows: list[dict]) -> tuple[int, int]:
    """By which each copy's ids and times are shifted."""
    last_id, last_ms = max(max(r["hash_ids"]) for r in rows), max(r["timestamp"] for r in rows)
    return 1 + last_id, TICK_MS + last_ms


def _copies(copies: int) -> Iterator[list[dict]]:
    rows = _conversation()
    id_span, time_span = _spans(rows)
    for copy in range(copies):
        yield [
            row
            | {
                "timestamp": row["timestamp"] + copy * time_span,
                "hash_ids": [block + copy * id_span for block in row["hash_ids"]],
            }
            for row in rows
        ]


def _write_lines(path: Path, rows: Iterable[dict]) -> Path:
    if not path.exists():
        import msgspec

        with whole_file(path) as temporary, temporary.open("wb") as file:
            file.writelines(msgspec.json.encode(row) + b"\n" for row in rows)
    return path


if __name__ == "__main__":
    if sys.argv[1:]:
        print_big(int(sys.argv[1]))
    else:
        for build in (big_jsonl, big_parquet, conversation_16, weka_tiled):
            print(build())
