"""Files and tables in, a Trace out. Each stage knows only what the ones before it found.

| stage | turns | into |
|---|---|---|
| inputs, sources | paths | files |
| containers/ | a file's bytes | pages of records |
| detection, unread, formats/ | records | fields, by the format's names for them |
| reader, counts, observed | fields | rows of numbers, and a tree of block ids |
| evidence, clock, block_size | each file's rows | rows in nanoseconds and in one block size |
| parts, repeats | several files' rows | one history, with each request once |
| conversations, arrivals, waits, agents, assumed | all rows | conversations, in order of arrival |
"""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from kvreplay.arrays import MISSING, Ints, Waits, narrowed, numbered_by_first_row, row_numbers
from kvreplay.errors import DataError, UsageError
from kvreplay.progress import Progress, ignore_progress
from kvreplay.trace.model import DATES, NONE, BlockTree, Start, Trace
from kvreplay.trace.options import MODEL_COLUMN, TraceOptions
from kvreplay.trace.read import conversations
from kvreplay.trace.read.agents import settle_prompters
from kvreplay.trace.read.arrivals import check_ticks, place_arrivals
from kvreplay.trace.read.assumed import assume_prefixes
from kvreplay.trace.read.block_size import settle_block_size
from kvreplay.trace.read.clock import check_pace, settle_times
from kvreplay.trace.read.evidence import (
    check_cached_tokens,
    hits_far_above_ceiling,
    settle_latencies,
)
from kvreplay.trace.read.formats.mooncake import AIPERF_TURNS
from kvreplay.trace.read.formats.native import NATIVE, NATIVE_JSONL
from kvreplay.trace.read.inputs import read_files
from kvreplay.trace.read.log import FileLog, Log
from kvreplay.trace.read.parts import align_clocks, separate_conversions, settle_ids
from kvreplay.trace.read.picking import counting_models, not_kept, picked
from kvreplay.trace.read.pictures import picture_columns
from kvreplay.trace.read.reader import RowReader
from kvreplay.trace.read.repeats import (
    drop_copied_rows,
    drop_nested,
    key_by_request_id,
    mend_placeholders,
    merge_repeats,
    without_copied_files,
)
from kvreplay.trace.read.rows import FileRows, RowFaults, Rows, join, select
from kvreplay.trace.read.stored import MADE_UP, MADE_UP_KEY, ONLY_PREFILL, unanswered
from kvreplay.trace.read.waits import Turns, settle_waits
from kvreplay.trace.tree import lineage
from kvreplay.trace.tree.blocks import parted, recut
from kvreplay.trace.tree.replies import link_replies, repeating
from kvreplay.words.formatting import counted, flag
from kvreplay.words.notices import notice, restored

_CANCELLED = 0.05  # of the requests, which may well have ended before their output was counted


def load_trace(given: Any, options: TraceOptions, progress: Progress | None = None) -> Trace:
    wanted = options.wanted()
    if isinstance(given, Trace):
        _refuse_changes(given, structs.replace(options, where=()))
        return counting_models(picked(given, wanted)) if wanted else given
    more = [name for name in wanted if name not in (MODEL_COLUMN, *options.keep)]
    trace = _read(given, structs.replace(options, keep=(*options.keep, *more)), progress)
    trace = counting_models(picked(trace, wanted) if wanted else trace)
    return replace(trace, tags={name: tag for name, tag in trace.tags.items() if name not in more})


def _read(given: Any, options: TraceOptions, progress: Progress | None) -> Trace:
    log = Log(options.skip_bad)
    reader = RowReader(options)
    with closing(reader.responses):
        everything = read_files(given, reader, log, progress or ignore_progress)
    reader.chainer.close()
    _warn_of_mixtures(everything, reader, log)
    for key, error in (pair for source in everything for pair in source.unseen_tags.items()):
        if not any(key in source.rows for source in everything):
            raise error
    files, block_size, first = _settle_files(everything, options, log)
    formats = [source.format for source in files if source.format]
    units = {unit for source in files for unit in source.time_units}

    faults = RowFaults(files)
    rows = faults.rows = files[0].rows if len(files) == 1 else join(f.rows for f in files)
    if rows.keys().isdisjoint(("parent", "waits", "inside", "line")):
        del rows["place"]  # no row can be refused from here on
    _count_each_once(rows, first, options, files[0].file)
    _settle_outputs(rows, options, log)
    if "line" in rows:
        reader.recorded.check(options.shared_ids is False, log)
        reader.recorded.link_turns(rows)
    conversation, turns, drawn_per_s = _in_conversations(rows, reader, faults)
    previous = turns.extended
    if "delay" in rows and (rows["delay"] > 0).any() and previous.max() == NONE:
        log.warn(notice("delay_unused"))
    nodes = rows.pop("node")
    if "reply_node" in rows:
        nodes = np.concatenate([nodes, np.maximum(rows.pop("reply_node"), NONE)])
    chains, parent, start = reader.chainer.cut(nodes)
    chain, reply_chain = np.split(chains, [len(conversation)])
    del reader.chainer, nodes
    rows["time"] -= rows["time"][0]
    trace = Trace(
        arrival_ns=check_ticks(rows["time"], options.spread_ties, log),
        input_tokens=rows["input"],
        output_tokens=narrowed(rows["output"]),
        id_count=rows["id_count"],
        chain=chain,
        tree=BlockTree(parent, start),
        conversation=conversation,
        previous_turn=turns.previous,
        think_ns=turns.think_ns,
        also_waits=turns.also_waits,
        source_row=rows["source_row"],
        tags=reader.tags.tags(rows),
        model=np.maximum(rows["model"], NONE) if reader.models else None,
        model_names=tuple(reader.models),
        block_size=block_size,
        format="+".join(dict.fromkeys(each.name for each in formats)),
        start=None if drawn_per_s else first,
        skipped=log.bad.count + log.empty.count + log.left_out.total(),
        drawn_per_s=drawn_per_s,
        time_unit=units.pop() if len(units) == 1 else None,
    )
    prompters: dict[str, Any] = settle_prompters(rows, turns.previous) | picture_columns(rows)
    trace = _with_replies(replace(trace, **prompters), rows, reply_chain, log)
    if "line" in rows:
        trace = reader.recorded.joined(trace, rows, previous, log)
    if trace.repeats_replies and not trace.has_notice("replies_assumed"):
        log.note(notice("replies_cached"), "the trace has them, and later prompts repeat them")
    if log.left_out:  # the tree was cut as if those requests were there
        trace = recut(trace)
    if "owner" in rows:
        trace = parted(trace, np.maximum(rows["owner"], 0))
    prompts = options.prompts or ("new" if {each.prompts for each in formats} == {"new"} else None)
    trace = _whole_prompts(trace, rows, previous, prompts, files[0].file)
    if AIPERF_TURNS in formats and (prompts or "").lower() == "new":
        trace = repeating(trace, previous)
    if (options.prompts or "").lower() == "new" and (previous == NONE).all():
        log.warn(notice("prompts_new_unused"))
    trace = reader.observed.attach(trace, rows, log)
    if block_size is None:
        extended = previous if all(each.turns_extend for each in formats) else None
        trace = assume_prefixes(trace, rows, extended, options.block_size, log)
    # A converted trace may be a sample that has the whole trace's hits.
    elif NATIVE not in formats and NATIVE_JSONL not in formats:
        _check_hits(trace, files[0].file)
    stored = [each for each in log.stored if not (drawn_per_s and each.code == MADE_UP.code)]
    has_turns = int(conversation.max()) + 1 < len(conversation)
    notices = unanswered([*log.skips(), *stored, *log.notices], options.to_dict(), has_turns)
    return replace(
        trace, notices=tuple(dict.fromkeys(notices)), explanations=tuple(log.explanations)
    )


def _settle_files(
    everything: list[FileRows], options: TraceOptions, log: Log
) -> tuple[list[FileRows], int | None, Start | None]:
    """The files that have requests, their block size, and when the first request arrived."""
    for source in _with_rows(everything, log):
        settle_latencies(source, options)
        check_cached_tokens(source)
        settle_times(source, options)
        output = source.rows["output"]
        if output.size and output.max() <= 0:  # no output was counted, as in Baseten's exports
            source.rows["output"] = np.full(len(output), MISSING)
    block_size = settle_block_size(_with_rows(everything, log), options.block_size, log)
    files = _with_rows(everything, log)
    if (options.copies or "").lower() != "keep":
        files = without_copied_files(files, log)
    settle_ids(files, separate_conversions(files), options.shared_ids, log)
    start = align_clocks(files, options, log)
    check_pace(files, log)
    if any("lengths_estimated" in source.unused_columns for source in files):
        log.warn(notice("lengths_estimated"))
    if any(MADE_UP_KEY in source.unused_columns for source in files):
        log.stored.append(restored(MADE_UP))
    return files, block_size, start


def _in_conversations(
    rows: Rows, reader: RowReader, faults: RowFaults
) -> tuple[Ints, Turns, float | None]:
    """Sorts the rows by arrival. Also returns the rate of the starts, if they were drawn."""
    stated = reader.stated_waits.resolve(rows, faults.error)
    parent = conversations.named_parents(rows, faults.log)
    conversation = conversations.label_conversations(rows, parent, stated)
    named = stated
    if parent is not None:
        child = np.flatnonzero(parent != NONE)
        delay = rows["delay"][child] if "delay" in rows else MISSING
        named = Waits.joined(Waits.of(child, parent[child], delay), stated)
    drawn_per_s = place_arrivals(rows, conversation, named, reader.options, faults)
    del named
    rows.pop("place", None)
    if (rows["time"][1:] < rows["time"][:-1]).any():
        order = np.argsort(rows["time"], kind="stable")
        select(rows, order)
        conversation = conversation[order]
        faults.log.note(notice("rows_sorted"), "they were not in order of arrival")
        if parent is not None or stated:
            place = np.append(np.argsort(order), NONE)
            parent = None if parent is None else place[parent[order]]
            if stated:
                stated = stated._replace(request=place[stated.request], other=place[stated.other])
    if "session" in rows or parent is not None or stated:
        conversation = narrowed(numbered_by_first_row(conversation))
    else:
        conversation = row_numbers(0, len(conversation))
        if np.array_equal(conversation, rows["source_row"]):
            conversation = rows["source_row"]  # held once
    return conversation, settle_waits(rows, conversation, parent, stated), drawn_per_s


def _count_each_once(rows: Rows, start: Start | None, options: TraceOptions, file: FileLog) -> None:
    if (copies := (options.copies or "").lower()) != "keep":
        is_dated = start is not None and start.clock == DATES
        if "request_key" not in rows:  # the format says which rows are one
            drop_copied_rows(rows, is_dated, copies, file.name, file.log)
            key_by_request_id(rows, copies, file.name)
    merge_repeats(rows, file.log)
    drop_nested(rows, file.log)
    if "padded" in rows and rows["padded"].any():
        file.log.warn(notice("prompts_in_part", count=int(rows["padded"].sum())))


def _settle_outputs(rows: Rows, options: TraceOptions, log: Log) -> None:
    mend_placeholders(rows, log)
    output = rows["output"]
    if output.min() > 0:
        return
    unknown = int((output == MISSING).sum())
    rows["output"] = np.maximum(output, 0)
    if unknown and (options.only_prefill or ONLY_PREFILL.code in (n.code for n in log.stored)):
        log.note(notice("only_prefill"), "from --only-prefill")
    elif any(each.code == "outputs_unknown" for each in log.stored):
        return
    elif unknown > _CANCELLED * len(output):
        log.warn(notice("outputs_unknown", count=unknown, requests=len(output)))
    elif unknown:
        log.warn(notice("few_outputs_unknown", count=unknown))


def _check_hits(trace: Trace, file: FileLog) -> None:
    cached = trace.observed_cached_tokens
    if cached is not None and (why := hits_far_above_ceiling(trace, cached)):
        raise file.error(
            f"{why}. So the prompts are not as the server saw them, or the log lacks the requests "
            "that warmed its cache. Give --column hash_ids=none to take the hits from the log, or "
            "--column cached_tokens=none to take them from the prompts"
        )


def _refuse_changes(trace: Trace, options: TraceOptions) -> None:
    if lacking := [name for name in options.keep if name not in trace.tags]:
        raise not_kept(lacking[0])
    harmless: dict[str, object] = {
        "seed": options.seed,
        "keep": options.keep,
        "block_size": trace.block_size,
        "format": trace.format,
        "time_unit": trace.time_unit,
    }
    defaults = TraceOptions().to_dict()
    for name, value in options.to_dict().items():
        if value not in (defaults[name], harmless.get(name)):
            raise UsageError(
                f"{flag(name)} cannot change a trace that has been read; give it to read_trace"
            )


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


def _warn_of_mixtures(files: list[FileRows], reader: RowReader, log: Log) -> None:
    if empty := [source.file.name for source in files if not source.rows]:
        log.warn(notice("skipped_empty_files", count=len(empty), first=empty[0]))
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
    return trace


def _whole_prompts(
    trace: Trace, rows: Rows, previous: Ints, prompts: str | None, file: FileLog
) -> Trace:
    if "logged" in rows:
        logged = np.where(rows["logged"] == MISSING, trace.input_tokens, rows["logged"])
        if (logged != trace.input_tokens).any():
            if not 0.5 <= (ratio := logged.sum() / trace.input_tokens.sum()) <= 2:
                file.log.warn(notice("text_unlike_lengths", ratio=float(ratio)))
            trace = lineage.rescale_to_logged(trace, logged)
            file.log.note(notice("lengths_as_logged"), "the text only says what prompts share")
    if prompts is not None:
        if prompts.lower() == "whole" or (previous == NONE).all():
            return trace
        if any(each.code == "outputs_unknown" for each in file.log.notices):
            raise file.error(
                "its rows hold only each turn's new tokens, so a prompt has the replies before it, "
                "and their lengths are unknown; give --column output_length=NAME"
            )
        why = "a prompt is the one before, its reply and those"
        file.log.note(notice("rows_are_new_tokens"), why)
        again = np.maximum(rows.get("prefix", 0), 0) * (previous != NONE)
        trace = replace(trace, input_tokens=trace.input_tokens - again)
        return lineage.accumulate_turns(trace, previous)
    if "maybe_new" in rows and (unsure := rows["maybe_new"] & (previous != NONE)).any():
        if trace.block_size is None and lineage.mostly_grow(trace, previous, unsure):
            why = "nearly every turn is longer than the last"
        elif lineage.extends_previous(trace, previous, unsure):
            why = "later turns begin with the same block as earlier"
        else:
            raise DataError(
                f"{file.name}: a session's later rows may hold whole prompts or only each turn's "
                "new tokens; say which with --prompts whole or --prompts new"
            )
        file.log.note(notice("rows_are_whole_prompts"), why)
    return trace
