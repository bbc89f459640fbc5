"""Traces as files: our Parquet, and JSONL."""

import gzip
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from kvreplay.arrays import Ints
from kvreplay.files.outputs import output_file
from kvreplay.trace.limits import MAX_BLOCK_SIZE, MAX_TOKENS
from kvreplay.trace.model import NONE, OBSERVED_COLUMNS, PICTURE_COLUMNS, REQUEST_COLUMNS, Trace
from kvreplay.trace.read.clock import likelier_unit
from kvreplay.trace.read.formats.format import FIELDS
from kvreplay.trace.read.formats.mooncake import MOONCAKE
from kvreplay.trace.read.stored import METADATA_KEY, facts_of
from kvreplay.trace.tree.blocks import block_numbers
from kvreplay.trace.tree.sharing import names_conversations

STDOUT = "-"
PARQUET_MARK = rb'\{"version": \d+, "block_size": '  # of the facts in its metadata
# Fields that do not change how a Mooncake row is read.
_MAY_BE_TAGS = (
    *("model", "lora", "cache_salt", "system", "tools", "text", "messages"),
    *("request_id", "status", "endpoint", "stop_reason"),
)
# The Parquet's columns that a line of JSONL has under Mooncake's names, or in milliseconds.
_IN_EVERY_ROW = (
    *("arrival_ns", "input_length", "output_length", "model", *PICTURE_COLUMNS),
    *(each.stored_as for each in REQUEST_COLUMNS if each.name in OBSERVED_COLUMNS),
)

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Milliseconds = Annotated[float, Meta(ge=0)]


class Wait(Struct, gc=False):
    """A wait with a delay of its own."""

    request_id: int | str
    delay_ns: Annotated[int, Meta(ge=0)]
    trigger: Annotated[
        Literal["completion", "dispatch"],
        Meta(description="Whether the delay counts from that request's end or from its sending."),
    ] = "completion"


class TraceRow(Struct, kw_only=True, gc=False):
    """One request: a line of a JSONL trace. Other keys are allowed."""

    chat_id: Annotated[
        int | str | UnsetType, Meta(description="Names this request, and makes the row Bailian's.")
    ] = UNSET
    parent_chat_id: Annotated[
        int | str | UnsetType, Meta(description="The request that this one follows; -1 for none.")
    ] = UNSET
    timestamp: Annotated[
        float | str,
        Meta(description="Arrival: milliseconds, or seconds in a row with a chat_id; or a date."),
    ]
    input_length: Annotated[Tokens, Meta(description="Tokens in the whole prompt.")]
    output_length: Annotated[Tokens, Meta(description="Tokens generated.")]
    type: Annotated[str | UnsetType, Meta(description="The kind of traffic. Not used.")] = UNSET
    turn: Annotated[int | UnsetType, Meta(description="Counts from 1. Not used.")] = UNSET
    session_id: Annotated[int | str | UnsetType, Meta(description="Names the conversation.")] = (
        UNSET
    )
    block_size: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_BLOCK_SIZE)] | UnsetType,
        Meta(description="Tokens that one id stands for; inferred if absent."),
    ] = UNSET
    hash_ids: Annotated[
        list[int | str] | UnsetType,
        Meta(description="An id for each block of the prompt; a partial last block may have one."),
    ] = UNSET
    wait_for: Annotated[
        list[int | str | Wait] | UnsetType,
        Meta(description="The requests that it waits for, by chat_id or else request_id."),
    ] = UNSET
    delay_ms: Annotated[
        Milliseconds | UnsetType, Meta(description="From the last reply that it waits for.")
    ] = UNSET
    stop_reason: Annotated[
        str | UnsetType, Meta(description="One that names a tool makes the next wait a tool's.")
    ] = UNSET
    ttft_ms: Annotated[
        Milliseconds | UnsetType | None, Meta(description="Observed: arrival to the first token.")
    ] = UNSET
    e2e_ms: Annotated[
        Milliseconds | UnsetType | None, Meta(description="Observed: arrival to the reply's end.")
    ] = UNSET
    cached_tokens: Annotated[
        Tokens | UnsetType | None, Meta(description="Observed: prompt tokens that were cached.")
    ] = UNSET
    replica: Annotated[
        str | float | UnsetType | None, Meta(description="Observed: names the one that prefilled.")
    ] = UNSET
    arrival_made_up: Annotated[
        bool | UnsetType, Meta(description="`convert` drew the timestamp: no log observed it.")
    ] = UNSET
    timestamp_in_ms: Annotated[
        bool | UnsetType, Meta(description="The timestamp is milliseconds, whatever its pace.")
    ] = UNSET


def _stored_columns(trace: Trace) -> dict[str, Ints]:
    arrays = trace.columns()
    stored = (each for each in REQUEST_COLUMNS if each.name in arrays)
    own = {each.stored_as: arrays[each.name] for each in stored if each.stored_as}
    return {"request": np.arange(len(trace))} | own


def _other_waits(trace: Trace) -> dict[int, list[Any]]:
    """The `wait_for` of each request that has one."""
    waits = trace.also_waits.by_request() if trace.also_waits else {}
    return {
        request: msgspec.to_builtins(
            [Wait(other, ns, "dispatch" if is_sent else "completion") for other, ns, is_sent in own]
        )
        for request, own in waits.items()
    }


def write_parquet(trace: Trace, path: str, force: bool = False) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrays, columns, waits = trace.columns(), _stored_columns(trace), _other_waits(trace)
    wait = pa.struct({"request_id": pa.int64(), "delay_ns": pa.int64(), "trigger": pa.string()})
    observed = [each for each in REQUEST_COLUMNS if each.name in arrays.keys() & OBSERVED_COLUMNS]
    unknown = {each.stored_as: arrays[each.name] == NONE for each in observed}
    unknown["think_ns"] = trace.think_ns == NONE
    if trace.observed_replica is not None:
        columns["replica"] = np.array(trace.replica_names, dtype=object)[trace.observed_replica]
    if trace.model is not None:
        columns["model"] = np.array([*trace.model_names, None], dtype=object)[trace.model]
    tags = trace.tag_columns([*columns, "hash_ids", *["wait_for"] * bool(waits)])
    kinds = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
    schema = pa.schema(
        [
            *(
                (name, pa.string() if name in ("replica", "model") else pa.int64())
                for name in columns
            ),
            ("hash_ids", pa.list_(pa.int64())),
            *[("wait_for", pa.list_(wait))] * bool(waits),
            *((tags[name], kinds[tag.kind]) for name, tag in trace.tags.items()),
        ],
        metadata={METADATA_KEY: facts_of(trace, tags)},
    )
    # Numbers that count up take almost no room as differences.
    counting = ("request", "arrival_ns", "conversation", "hash_ids.list.element")
    settings = {
        "compression": "zstd",
        "use_dictionary": False,
        "column_encoding": dict.fromkeys(counting, "DELTA_BINARY_PACKED"),
        "write_page_checksum": True,
    }
    with (
        output_file(path, PARQUET_MARK, force) as temporary,
        pq.ParquetWriter(temporary, schema, **settings) as writer,
    ):
        for rows, ids in block_numbers(trace):
            offsets = np.concatenate([[0], np.cumsum(ids.counts)]).astype(np.int32)
            cells = [
                pa.array(column[rows], mask=unknown[name][rows] if name in unknown else None)
                for name, column in columns.items()
            ]
            cells.append(pa.ListArray.from_arrays(offsets, ids.items))
            if waits:
                cells.append(pa.array(map(waits.get, range(len(trace))[rows]), pa.list_(wait)))
            cells += [pa.array(tag.listed(rows), kinds[tag.kind]) for tag in trace.tags.values()]
            writer.write_table(pa.table(cells, schema=schema))


def mooncake_lines(trace: Trace) -> Iterator[bytes]:
    """Mooncake's four fields, a block size that is not Mooncake's, and all else that is known."""
    observed: dict[str, list[Any]] = trace.observations()
    size = trace.block_size
    turns, waits = {}, _other_waits(trace)
    if names_conversations(trace) or trace.repeats_replies:
        stored = _stored_columns(trace).items()
        turns = {name: column.tolist() for name, column in stored if name not in _IN_EVERY_ROW}
    tags = trace.tag_columns([*(name for name in FIELDS if name not in _MAY_BE_TAGS), *turns])
    if trace.model is not None:
        turns["model"] = trace.models().listed(slice(None))
    turns |= {
        name: each.tolist() for name, each in trace.columns().items() if name in PICTURE_COLUMNS
    }
    is_made_up = trace.has_notice("arrivals_made_up")
    looks_otherwise = likelier_unit(trace.arrival_ns, "ms") is not None
    stated = msgspec.UNSET if size is None or size == MOONCAKE.usual_block_size else size
    for rows, ids in block_numbers(trace):
        columns = (trace.arrival_ns, trace.input_tokens, trace.output_tokens)
        numbers = zip(*(column[rows].tolist() for column in columns), ids.split(), strict=True)
        for request, fields in enumerate(numbers, rows.start):
            arrival_ns, input_tokens, output_tokens, blocks = fields
            row = TraceRow(
                timestamp=arrival_ns / 10**6 if arrival_ns % 10**6 else arrival_ns // 10**6,
                input_length=input_tokens,
                output_length=output_tokens,
                block_size=stated,
                arrival_made_up=is_made_up or msgspec.UNSET,
                timestamp_in_ms=looks_otherwise or msgspec.UNSET,
                hash_ids=msgspec.UNSET if size is None else blocks.tolist(),
                **{field: values[request] for field, values in observed.items()},
            )
            own = {name: column[request] for name, column in turns.items()}
            if own.get("think_ns") == NONE:
                del own["think_ns"]
            own |= {"wait_for": waits[request]} if request in waits else {}
            own |= {tags[name]: tag.values[tag.codes[request]] for name, tag in trace.tags.items()}
            yield msgspec.json.encode(msgspec.to_builtins(row) | own if own else row) + b"\n"


def write_lines(lines: Iterable[bytes], path: str, force: bool = False) -> None:
    """To standard output, or to a file, compressed if its name ends in .gz or .zst."""
    if path == STDOUT:
        sys.stdout.buffer.writelines(lines)
        sys.stdout.buffer.flush()
        return
    with output_file(path, force=force) as temporary, ExitStack() as stack:
        file: Any = stack.enter_context(temporary.open("wb"))
        if path.lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        elif path.lower().endswith(".zst"):
            import zstandard

            compressor = zstandard.ZstdCompressor(write_checksum=True)
            file = stack.enter_context(compressor.stream_writer(file))
        for line in lines:
            file.write(line)
