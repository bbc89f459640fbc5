"""Files and tables in, a Trace out. Each stage knows only what the ones before it found.

| stage | turns | into |
|---|---|---|
| sources | paths | files |
| containers/ | a file's bytes | pages of records |
| detection, formats/ | records | fields, by the format's names for them |
| reader, observed | fields | rows of numbers, and a tree of block ids |
| clock, block_size | each file's rows | rows in nanoseconds and in one block size |
| conversations, arrivals | all rows | conversations, in order of arrival |
"""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kvreplay.arrays import MISSING, Ints, numbered_by_first_row
from kvreplay.errors import DataError, UsageError
from kvreplay.progress import Progress, ignore_progress
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE, NONE, BlockTree, Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read import conversations
from kvreplay.trace.read.arrivals import check_ticks, place_arrivals
from kvreplay.trace.read.block_size import settle_block_size
from kvreplay.trace.read.clock import align_clocks, check_pace, settle_times
from kvreplay.trace.read.containers.opening import file_pages
from kvreplay.trace.read.containers.records import record_pages
from kvreplay.trace.read.detection import Detector
from kvreplay.trace.read.formats.native import NATIVE
from kvreplay.trace.read.log import FileLog, Log
from kvreplay.trace.read.reader import RowReader
from kvreplay.trace.read.repeats import merge_repeats
from kvreplay.trace.read.rows import FileRows, Rows, join, select
from kvreplay.trace.read.sources import STDIN, list_files
from kvreplay.trace.read.stored import MADE_UP, MADE_UP_KEY, unanswered
from kvreplay.trace.tree import lineage
from kvreplay.trace.tree.replies import link_replies
from kvreplay.words.formatting import counted, first_few, flag
from kvreplay.words.notices import notice, restored


def load_trace(given: Any, options: TraceOptions, progress: Progress | None = None) -> Trace:
    if isinstance(given, Trace):
        _refuse_changes(given, options)
        return given
    log = Log(options.skip_bad)
    reader = RowReader(options)
    everything = _read_files(given, reader, log, progress or ignore_progress)
    for source in _with_rows(everything, log):
        settle_times(source, options)
    block_size = settle_block_size(_with_rows(everything, log), options.block_size, log)
    files = _with_rows(everything, log)
    align_clocks(files, log)
    check_pace(files, log)
    if block_size:
        _check_id_scopes(files, options.shared_ids, log)
    _warn_of_mixtures(everything, reader, log)
    if any("lengths_estimated" in source.unused_columns for source in files):
        log.warn(notice("lengths_estimated"))
    if any(MADE_UP_KEY in source.unused_columns for source in files):
        log.stored.append(restored(MADE_UP))
    formats = dict.fromkeys(source.format.name for source in files if source.format)
    units = {unit for source in files for unit in source.time_units}

    rows = join([source.rows for source in files])
    del rows["place"]  # no row is refused from here on
    merge_repeats(rows, log)
    conversation = conversations.label_conversations(rows, log)
    drawn_per_s = place_arrivals(rows, conversation, options, log)
    if (np.diff(rows["time"]) < 0).any():
        order = np.argsort(rows["time"], kind="stable")
        select(rows, order)
        conversation = conversation[order]
        log.note(notice("rows_sorted"), "they were not in order of arrival")
    if "session" in rows or "parent" in rows:
        conversation = numbered_by_first_row(conversation)
    else:
        conversation = np.arange(len(conversation))
    previous = conversations.previous_turns(rows, conversation, log)
    if "delay" in rows and (previous == NONE).all() and (rows["delay"] > 0).any():
        log.warn(notice("delay_unused"))
    waited_for, think_ns = conversations.think_times(rows, previous)
    nodes = np.concatenate([rows.pop(key) for key in ("node", "reply_node") if key in rows])
    chains, parent, start = reader.chainer.cut(nodes)
    chain, reply_chain = np.split(chains, [len(conversation)])
    del reader.chainer, nodes
    trace = Trace(
        arrival_ns=check_ticks(rows["time"] - rows["time"][0], options.spread_ties, log),
        input_tokens=rows["input"],
        output_tokens=rows["output"],
        id_count=rows["id_count"],
        chain=chain,
        tree=BlockTree(parent, start),
        conversation=conversation,
        previous_turn=waited_for,
        think_ns=think_ns,
        source_row=rows["source_row"],
        tags=reader.tags.tags(rows),
        block_size=block_size,
        format="+".join(formats),
        skipped=log.bad.count + log.empty.count + log.left_out.total(),
        drawn_per_s=drawn_per_s,
        time_unit=units.pop() if len(units) == 1 else None,
    )
    trace = _with_replies(trace, rows, reply_chain, log)
    trace = _whole_prompts(trace, rows, previous, options, files[0].file)
    if block_size is None:
        may_extend = all(source.format and source.format.turns_extend for source in files)
        trace = _without_ids(trace, previous if may_extend else None, options.block_size, log)
    trace = reader.observed.attach(trace, rows, log)
    stored = unanswered(log.stored, options.to_dict())
    notices = dict.fromkeys([*log.skips(), *stored, *log.notices])
    return replace(trace, notices=tuple(notices), explanations=tuple(log.explanations))


def _refuse_changes(trace: Trace, options: TraceOptions) -> None:
    harmless: dict[str, object] = {
        "seed": options.seed,
        "block_size": trace.block_size,
        "format": trace.format,
    }
    harmless["time_unit"] = trace.time_unit
    if lacking := [name for name in options.keep if name not in trace.tags]:
        raise UsageError(f"the trace was read without {lacking[0]!r}; give read_trace it as `keep`")
    harmless["keep"] = options.keep
    defaults = TraceOptions().to_dict()
    for name, value in options.to_dict().items():
        if value not in (defaults[name], harmless.get(name)):
            raise UsageError(
                f"{flag(name)} cannot change a trace that has been read; give it to read_trace"
            )


def _read_files(given: Any, reader: RowReader, log: Log, progress: Progress) -> list[FileRows]:
    polars = sys.modules.get("polars")  # whoever has a frame has imported it
    if polars and isinstance(given, polars.DataFrame | polars.LazyFrame):
        from kvreplay.trace.read.containers.frames import exportable

        given = exportable(given)
    if hasattr(given, "__arrow_c_stream__"):
        from kvreplay.trace.read.containers.arrow_pages import table_pages

        table = FileRows(FileLog("the table", log, unit="row"))
        reader.read(table, Detector(table, reader.options).fields(table_pages(given, table.file)))
        return [table]
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    items = list(given) if is_many else [given]
    if is_many and items and isinstance(items[0], Mapping):
        table = FileRows(FileLog("the list", log, unit="row"))
        reader.read(table, Detector(table, reader.options).fields(record_pages(items)))
        return [table]
    files, ignored = list_files(items)
    if ignored:
        log.warn(notice("skipped_files", count=len(ignored), names=first_few(ignored, 5)))
    real_paths = [os.path.realpath(file.path) for file in files]
    if len(set(real_paths)) < len(files):
        log.warn(notice("file_given_twice"))

    def report(index: int, done: float) -> None:
        progress("reading", (index + done) / len(files))

    sources = []
    for index, (path, directory) in enumerate(files):
        file = FileLog("standard input" if path == STDIN else path, log)
        source = FileRows(file, index, directory)
        detector = Detector(source, reader.options)
        pages = file_pages(path, file, detector, partial(report, index))
        reader.read(source, detector.fields(pages))
        sources.append(source)
        report(index, 1.0)
    return sources


def _with_rows(files: list[FileRows], log: Log) -> list[FileRows]:
    with_rows = [source for source in files if len(source.rows.get("place", ()))]
    if not with_rows:
        others = f", nor in {counted(len(files) - 1, 'other file')}" if len(files) > 1 else ""
        skips = "; ".join(map(str, log.skips()))
        why = skips or ("it has only a header" if files[0].format else "it is empty")
        if files[0].format and files[0].format.unpack and not skips:
            why = f"it has no {files[0].format.name} record of a request"
        raise files[0].file.error(f"no requests{others}: {why}")
    return with_rows


def _check_id_scopes(files: list[FileRows], shared_ids: bool, log: Log) -> None:
    # `convert` numbers blocks from 0. Of the parts that its output is cut into, one starts at 0.
    parts = [source for source in files if source.format is NATIVE]
    outputs = [source for source in parts if source.rows["time"].min() == 0]
    renumbered = len(outputs) > 1 or (bool(outputs) and len(parts) < len(files))
    if shared_ids and renumbered:
        raise outputs[-1].file.error(
            "--shared-ids cannot hold, as `kvreplay convert` gave this file block numbers of its "
            "own; convert the originals together"
        )
    if not shared_ids and len({source.id_owner for source in files} - {None}) > 1:
        log.warn(notice("ids_per_converted_file" if renumbered else "ids_per_file"))


def _warn_of_mixtures(files: list[FileRows], reader: RowReader, log: Log) -> None:
    if empty := [source.file.name for source in files if not source.rows]:
        log.warn(notice("skipped_empty_files", count=len(empty), first=empty[0]))
    if len(reader.models) > 1:
        log.warn(notice("several_models", count=len(reader.models)))
    if reader.options.tokenizer and not any(source.hashes_content for source in files):
        log.warn(notice("tokenizer_unused"))


def _with_replies(trace: Trace, rows: Rows, reply_chain: Ints, log: Log) -> Trace:
    if "repeated_by" in rows:
        repeated_by = conversations.rows_named(rows, "repeated_by", log)
        tokens = np.maximum(rows["repeated_tokens"], 0)
        trace = replace(trace, repeated_by=repeated_by, repeated_tokens=tokens)
    if "reply_blocks" in rows:
        blocks = np.maximum(rows["reply_blocks"], 0)
        trace = link_replies(trace, reply_chain, blocks, rows["reply_tokens"])
    if trace.repeats_replies:
        log.note(notice("replies_cached"), "the trace has them, and later prompts repeat them")
    return trace


def _without_ids(trace: Trace, previous: Ints | None, block_size: int | None, log: Log) -> Trace:
    """Where there are only lengths, a turn that is longer than the one before extends it."""
    if previous is not None and (later := previous != NONE).any():
        grows = later & (trace.input_tokens > trace.input_tokens[previous])
        if grows.any():
            log.note(
                notice("turns_extend"),
                f"the trace has conversations but no prompts; {grows.sum():,} of {later.sum():,} "
                "later turns are longer than the one before, and the others, as after a "
                "compaction, share nothing",
            )
            log.warn(notice("hits_assumed"))
            extended = np.where(grows, previous, NONE)
            return lineage.extend_turns(trace, extended, block_size or DEFAULT_BLOCK_SIZE)
    log.explain("hit rates unknown", "the trace has no block ids")
    if block_size is not None:
        log.warn(notice("block_size_unused"))
    return trace


def _whole_prompts(
    trace: Trace, rows: Rows, previous: Ints, options: TraceOptions, file: FileLog
) -> Trace:
    if "logged" in rows:
        logged = np.where(rows["logged"] == MISSING, trace.input_tokens, rows["logged"])
        if (logged != trace.input_tokens).any():
            if not 0.5 <= (ratio := logged.sum() / trace.input_tokens.sum()) <= 2:
                file.log.warn(notice("text_unlike_lengths", ratio=float(ratio)))
            trace = lineage.rescale_to_logged(trace, logged)
            file.log.note(notice("lengths_as_logged"), "the text only says what prompts share")
    if options.prompts is not None:
        if options.prompts.lower() == "whole":
            return trace
        if (previous == NONE).all():
            file.log.warn(notice("prompts_new_unused"))
        file.log.note(
            notice("rows_are_new_tokens"),
            "from --prompts; a prompt is the one before, its reply and those",
        )
        return lineage.accumulate_turns(trace, previous)
    if "maybe_new" in rows and (unsure := rows["maybe_new"] & (previous != NONE)).any():
        if trace.block_size is None and lineage.mostly_grow(trace, previous, unsure):
            file.log.note(
                notice("rows_are_whole_prompts"), "nearly every turn is longer than the last"
            )
            return trace
        if not lineage.extends_previous(trace, previous, unsure):
            raise DataError(
                f"{file.name}: a session's later rows may hold whole prompts or only each turn's "
                "new tokens; say which with --prompts whole or --prompts new"
            )
        file.log.note(
            notice("rows_are_whole_prompts"), "later turns begin with the same block as earlier"
        )
    return trace
