"""Files and tables in, a Trace out."""

import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.errors import DataError, UsageError
from kvreplay.options import flag, reject_unknown
from kvreplay.progress import Progress, ignore_progress
from kvreplay.trace import conversations, lineage
from kvreplay.trace.arrivals import check_ticks, place_arrivals
from kvreplay.trace.block_size import settle_block_size
from kvreplay.trace.clock import align_clocks, settle_times
from kvreplay.trace.columns import MISSING
from kvreplay.trace.containers.opening import file_pages
from kvreplay.trace.formats import native
from kvreplay.trace.log import SKIPPED, FileLog, Log, counted
from kvreplay.trace.model import NONE, BlockTree, Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.prompts import Encoder
from kvreplay.trace.reader import Common, Reader
from kvreplay.trace.rows import Rows, join, select
from kvreplay.trace.sources import STDIN, list_files


def read_trace(source: Any, **options: Any) -> Trace:
    """Read requests into a `Trace`, which can be run many times.

    `source` is a file, a directory, a glob, `"-"` for standard input, a list of those, or a polars
    or Arrow table. The options are the command line's, with `_` for `-`: `format`, `block_size`,
    `time_unit`, `column`, `prompts`, `tokenizer`, `shared_ids`, `skip_bad`, `rate`, `spread_ties`
    and `seed`. Raises `DataError` for a bad file and `UsageError` for a bad option.
    """
    reject_unknown(options, TraceOptions)
    return load(source, TraceOptions.take(options))


def load(source: Any, options: TraceOptions, progress: Progress | None = None) -> Trace:
    if isinstance(source, Trace):
        _refuse_changes(source, options)
        return source
    log = Log(options.skip_bad)
    common = Common(options, Encoder(options.tokenizer))
    everything = _read_sources(source, common, log, progress or ignore_progress)
    for file in _with_rows(everything, log):
        settle_times(file)
    block_size = settle_block_size(_with_rows(everything, log), options.block_size, log)
    files = _with_rows(everything, log)
    align_clocks(files, log)
    if block_size:
        _check_id_scopes(files, options.shared_ids, log)
    _warn_of_mixtures(everything, common, log)
    formats = dict.fromkeys(file.layout.name for file in files if file.layout)
    units = {unit for file in files for unit in file.fields.units}

    rows = join([file.rows for file in files])
    conversation = conversations.label_conversations(rows, log)
    place_arrivals(rows, conversation, options, log)
    if (np.diff(rows["time"]) < 0).any():
        order = np.argsort(rows["time"], kind="stable")
        select(rows, order)
        conversation = conversation[order]
        log.note("rows sorted by time", "they were not in order of arrival")
    if "session" in rows or "parent" in rows:
        conversation = conversations.numbered_by_first_row(conversation)
    else:
        conversation = np.arange(len(conversation))
    previous = conversations.previous_turns(rows, conversation, log)
    if "delay" in rows and (previous == NONE).all() and (rows["delay"] > 0).any():
        log.warn("delay is not used: it counts from a session's previous turn, and there is none")
    waited_for, think_ns = conversations.think_times(rows, previous)
    chain, parent, start = common.chainer.cut(rows.pop("node"))
    del common.chainer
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
        block_size=block_size,
        format="+".join(formats),
        skipped=log.bad.count + log.empty.count,
        time_unit=units.pop() if len(units) == 1 else None,
    )
    trace = _whole_prompts(trace, rows, previous, options, files[0].file)
    return replace(
        trace,
        notes=tuple(log.notes),
        warnings=(*log.skip_warnings(), *log.warnings),
        explanations=tuple(log.explanations),
    )


def _refuse_changes(trace: Trace, options: TraceOptions) -> None:
    harmless = {"block_size": trace.block_size, "format": trace.format, "seed": options.seed}
    harmless["time_unit"] = trace.time_unit
    defaults = TraceOptions().to_dict()
    for name, value in options.to_dict().items():
        if value not in (defaults[name], harmless.get(name)):
            raise UsageError(
                f"{flag(name)} cannot change a trace that has been read; give it to read_trace"
            )


def _read_sources(source: Any, common: Common, log: Log, progress: Progress) -> list[Reader]:
    polars = sys.modules.get("polars")  # whoever has a frame has imported it
    if polars and isinstance(source, polars.DataFrame | polars.LazyFrame):
        from kvreplay.trace.containers.frames import exportable

        source = exportable(source)
    if hasattr(source, "__arrow_c_stream__"):
        from kvreplay.trace.containers.arrow_pages import table_pages

        reader = Reader(FileLog("the table", log, unit="row"), common)
        reader.read(("table", page) for page in table_pages(source, reader.file))
        return [reader]

    is_many = isinstance(source, Iterable) and not isinstance(source, str | bytes | dict)
    files, ignored = list_files(source if is_many else [source])
    if ignored:
        names = ", ".join(ignored[:5])
        more = ", ..." if len(ignored) > 5 else ""
        log.warn(f"{SKIPPED}{counted(len(ignored), 'file')} with no trace suffix: {names}{more}")
    real_paths = [os.path.realpath(file.path) for file in files]
    if len(set(real_paths)) < len(files):
        log.warn("a file is given more than once, and is read each time")

    def report(index: int, done: float) -> None:
        progress("reading", (index + done) / len(files))

    readers = []
    for index, (path, directory) in enumerate(files):
        file = FileLog("standard input" if path == STDIN else path, log)
        reader = Reader(file, common, index, directory)
        share: Callable[[float], None] = partial(report, index)
        reader.read(file_pages(path, file, reader, share))
        readers.append(reader)
        share(1.0)
    return readers


def _with_rows(files: list[Reader], log: Log) -> list[Reader]:
    with_rows = [file for file in files if len(file.rows.get("place", ()))]
    if not with_rows:
        others = f", nor in {counted(len(files) - 1, 'other file')}" * (len(files) > 1)
        why = "; ".join(log.skip_warnings()) or (
            "it has only a header" if files[0].layout else "it is empty"
        )
        if files[0].layout and files[0].layout.unpack and not log.skip_warnings():
            why = f"it has no {files[0].layout.name} record of a request"
        raise files[0].file.error(f"no requests{others}: {why}")
    return with_rows


def _check_id_scopes(files: list[Reader], shared_ids: bool, log: Log) -> None:
    # `convert` numbers blocks from 0. Of the parts that its output is cut into, one starts at 0.
    parts = [file for file in files if file.layout is native.FORMAT]
    outputs = [file for file in parts if file.rows["time"].min() == 0]
    renumbered = len(outputs) > 1 or (bool(outputs) and len(parts) < len(files))
    if shared_ids and renumbered:
        raise outputs[-1].file.error(
            "--shared-ids cannot hold, as `kvreplay convert` gave this file block numbers of its "
            "own; convert the originals together"
        )
    if not shared_ids and len({file.id_owner for file in files} - {None}) > 1:
        remedy = (
            "convert the originals together if they share prefixes"
            if renumbered
            else "--shared-ids says that they are parts of one trace"
        )
        log.warn(f"each file has its own block ids, so nothing is shared between files; {remedy}")


def _warn_of_mixtures(files: list[Reader], common: Common, log: Log) -> None:
    if empty := [file.file.name for file in files if not file.rows]:
        log.warn(f"{SKIPPED}{counted(len(empty), 'file')} with no requests, the first {empty[0]}")
    if len(common.models) > 1:
        log.warn(
            f"the requests name {len(common.models)} models, and are all replayed as one, "
            "with one cache"
        )
    if common.options.tokenizer and not any(file.fields.hashes_content for file in files):
        log.warn("--tokenizer is not used: the trace holds no text")


def _whole_prompts(
    trace: Trace, rows: Rows, previous: Ints, options: TraceOptions, file: FileLog
) -> Trace:
    if "logged" in rows:
        logged = np.where(rows["logged"] == MISSING, trace.input_tokens, rows["logged"])
        if (logged != trace.input_tokens).any():
            if not 0.5 <= (ratio := logged.sum() / trace.input_tokens.sum()) <= 2:
                file.log.warn(
                    f"the logged prompt lengths are {ratio:.3g} times the text's, so the text "
                    "says little about what prompts share; is it cut short or redacted?"
                )
            trace = lineage.rescale_to_logged(trace, logged)
            file.log.note("prompt lengths as logged", "the text only says what prompts share")
    if options.prompts is not None:
        if options.prompts.lower() == "whole":
            return trace
        if (previous == NONE).all():
            file.log.warn("--prompts new changes nothing: no request follows another in a session")
        file.log.note(
            "rows are new tokens", "from --prompts; a prompt is the one before, its reply and those"
        )
        return lineage.accumulate_turns(trace, previous)
    if "maybe_new" in rows and (unsure := rows["maybe_new"] & (previous != NONE)).any():
        if not lineage.extends_previous(trace, previous, unsure):
            raise DataError(
                f"{file.name}: a session's later rows may hold whole prompts or only each turn's "
                "new tokens; say which with --prompts whole or --prompts new"
            )
        file.log.note("rows are whole prompts", "later turns begin with the same block as earlier")
    return trace
