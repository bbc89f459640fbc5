"""Requests that a log has more than once: a reply in parts, a copied history, a row or a file."""

import os
from collections.abc import Sequence

import numpy as np

from kvreplay.arrays import MISSING, Bools, Ints, first_with, times_seen
from kvreplay.errors import DataError
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import NAMING_KEYS, FileRows, Rows, select
from kvreplay.words.formatting import counted
from kvreplay.words.notices import notice

_FEWEST_ROWS = 3  # two files, or stretches of rows, with so many alike are copies
_STRETCH = 8  # requests in a row
_RARE = 0.05  # of the requests
_PLACEHOLDER = 4  # a count this many times smaller than its text's is no count
_SENT = ("time", "input", "output", "node", "session", "chat", "request_id")
_NOT_OF_THE_REQUEST = ("place", "source_row", "waits", "line")


def merge_repeats(rows: Rows, log: Log) -> None:
    """In place: keep each request's earliest row, with its longest output and its last end."""
    if (key := rows.pop("request_key", None)) is None:
        return
    time = rows["time"]
    order = np.argsort(time, kind="stable")
    kept = np.empty_like(order)
    kept[order] = order[first_with(key[order])]
    is_kept = kept == np.arange(len(kept))
    if is_kept.all():
        return
    for name in rows.keys() & {"output", "output_estimate"}:
        longest = rows[name].copy()
        np.maximum.at(longest, kept, rows[name])
        rows[name] = longest
    if "e2e" in rows and "session" in rows:
        # A copy in another session may have been given a new time.
        is_part = (rows["e2e"] != MISSING) & (rows["e2e"][kept] != MISSING)
        is_part &= rows["session"] == rows["session"][kept]
        e2e = rows["e2e"].copy()
        np.maximum.at(e2e, kept[is_part], (time - time[kept] + rows["e2e"])[is_part])
        rows["e2e"] = e2e
    select(rows, is_kept)
    merged = counted(int((~is_kept).sum()), "row")
    log.explain(f"{merged} merged into others", "they are parts or copies of the same request")


def key_by_request_id(rows: Rows, given: str, name: str) -> None:
    """One id and prompt on several rows may be a stream's chunks, two hops, or a retry."""
    if "request_id" not in rows:
        return
    compared = ("request_id", "input", "node", "session")
    key = _fingerprints({each: rows[each] for each in compared if each in rows})
    key[np.isin(rows["request_id"], (0, MISSING))] = MISSING
    again = int((first_with(key) != np.arange(len(key))).sum())
    if given == "drop":
        rows["request_key"] = key
    elif again > _RARE * len(key):
        raise DataError(
            f"{name}: {again:,} of {len(key):,} rows have the id and the prompt of another. Give "
            "--copies drop if such rows are one request, or --copies keep if each was served"
        )


def mend_placeholders(rows: Rows, log: Log) -> None:
    """Some releases of Claude Code log a reply's count as it was when the reply began."""
    if (estimate := rows.pop("output_estimate", None)) is not None:
        is_placeholder = estimate > _PLACEHOLDER * np.maximum(rows["output"], _PLACEHOLDER)
        if is_placeholder.any():
            rows["output"] = np.where(is_placeholder, estimate, rows["output"])
            log.warn(notice("outputs_from_text", count=int(is_placeholder.sum())))


def drop_nested(rows: Rows, log: Log) -> None:
    """A span around one other with its counts is the same request. Around several, it is their sum.

    The outer one of a pair is kept, as it is the client's and has the messages.
    """
    if (inside := rows.get("inside")) is None or not {"request_id", "e2e"} <= rows.keys():
        return
    names, first = np.unique(rows["request_id"], return_index=True)
    outer = first[np.searchsorted(names, inside).clip(max=len(names) - 1)]
    # Some traces name as its parent the span that a request follows.
    is_inner = (rows["request_id"][outer] == inside) & (inside != 0) & (inside != MISSING)
    is_inner &= rows["time"] - rows["time"][outer] < rows["e2e"][outer]
    spans = np.bincount(outer, is_inner, len(outer))
    is_sum = np.bincount(outer, np.where(is_inner, rows["output"], 0), len(outer)) == rows["output"]
    is_again = (is_inner & (is_sum & (spans == 1))[outer]) | (is_sum & (spans > 1))
    if is_again.any():
        select(rows, ~is_again)
        count = counted(int(is_again.sum()), "span")
        log.explain(f"{count} left out", "a span inside or around each has its request")


def without_copied_files(files: Sequence[FileRows], log: Log) -> list[FileRows]:
    kept: dict[object, FileRows] = {}
    for source in files:
        rows = source.rows
        mark: object = os.path.realpath(source.file.name)
        if len(files) > 1 and len(rows["input"]) >= _FEWEST_ROWS:
            keys = sorted(rows.keys() - _of_the_file(source))
            mark = source.start, _fingerprints({key: rows[key] for key in keys}).tobytes()
        if (first := kept.setdefault(mark, source)) is not source:
            log.warn(notice("skipped_copied_file", name=source.file.name, first=first.file.name))
    return list(kept.values())


def _of_the_file(source: FileRows) -> set[str]:
    """The keys of rows that differ between a file and its copy."""
    assert source.format is not None
    keys = {*_NOT_OF_THE_REQUEST}
    if source.format.unpack:  # it may name a session by the file's number
        keys.update(NAMING_KEYS)
    if source.format.short_ids or "padded" in source.rows:  # some ids are the file's alone
        keys |= {"node", "reply_node"}
    return keys


def drop_copied_rows(rows: Rows, is_dated: bool, given: str, name: str, log: Log) -> None:
    """In place. Twins are alike in every field. They are copies unless a client may have sent both.

    `given` is the value of --copies.
    """
    node = rows["node"]
    maybe = np.flatnonzero(_is_repeated(node))
    some = {key: rows[key][maybe] for key in rows if key not in _NOT_OF_THE_REQUEST}
    has_request_id = ~np.isin(some.get("request_id", 0), (0, MISSING))
    is_named = has_request_id | (some.get("chat", MISSING) != MISSING)
    # Two exports of one named request need not have the same observations.
    key = _fingerprints({k: v if k in _SENT else np.where(is_named, 0, v) for k, v in some.items()})
    in_order = np.sort(key)
    twinned = maybe[np.isin(key, in_order[1:][in_order[1:] == in_order[:-1]])]
    # Without dates or names, only a stretch of twins can be copies.
    length = min(_STRETCH, len(node)) - 1
    has_stretch = length and (twinned[length:] - twinned[:-length] == length).any()
    may_be_single = given or is_dated or not rows.keys().isdisjoint(("request_id", "chat"))
    if not (len(twinned) and (has_stretch or may_be_single)):
        return
    first, rank = np.arange(len(node)), np.zeros(len(node), np.int64)
    first[maybe], rank[maybe] = maybe[first_with(key)], times_seen(key)
    twins = np.bincount(first, minlength=len(first))  # of the first of each, itself included
    copies = twins if given == "drop" else _copies_of_each(rows, first, twins, is_dated)
    has_id = np.zeros(len(node), np.bool_)
    has_id[maybe] = is_named
    is_copy = (rank >= (twins // np.maximum(copies, 1))[first]) | (has_id & (rank > 0))
    if not is_copy.any():
        return
    # A made-up trace may repeat its rows on purpose, and a client may sample a prompt many times.
    if not (given or has_id[is_copy].all() or (is_dated and copies.max() <= 2)):
        raise DataError(
            f"{name}: {is_copy.sum():,} of {len(rank):,} requests are copies of others, down to "
            "the time and the output's length. Give --copies drop if they were logged again, or "
            "--copies keep if they were all sent"
        )
    select(rows, ~is_copy)
    log.left_out["that are copies of others (--copies keep counts them)"] += int(is_copy.sum())


def _is_repeated(node: Ints) -> Bools:
    """Whether another row may have the same prompt. A node of NONE indexes the spare slot."""
    row = np.empty(int(node.max()) + 2, np.int32)
    row[node] = numbers = np.arange(len(node), dtype=np.int32)
    has_several = np.zeros(len(row), np.bool_)
    has_several[node[row[node] != numbers]] = True
    return has_several[node]


def _copies_of_each(rows: Rows, first: Ints, twins: Ints, is_dated: bool) -> Ints:
    """For the first of each set of twins: how many times over its requests were logged.

    A benchmark that repeats a prompt has one output length, or a new one each time. Only copying
    gives a stretch of unlike requests that each come again with the same output, or much later
    in the file.
    """
    copies, time, output = np.ones_like(twins), rows["time"], rows["output"]
    distinct = np.flatnonzero((twins > 0) & (time != MISSING))
    distinct = distinct[np.argsort(time[distinct], kind="stable")]
    last = np.zeros_like(first)
    last[first] = np.arange(len(first))
    has_twin: Bools = twins[distinct] > 1
    edges = np.flatnonzero(np.diff(has_twin, prepend=False, append=False)).reshape(-1, 2)
    for start, end in edges[np.diff(edges)[:, 0] >= min(_STRETCH, len(distinct))].tolist():
        stretch = distinct[start:end]
        outputs, prompts = (len(np.unique(rows[key][stretch])) for key in ("output", "input"))
        is_far = np.median((last[stretch] - stretch) / (twins[stretch] - 1)) >= _STRETCH
        if (outputs >= _FEWEST_ROWS or is_far) and prompts >= min(len(stretch) / 2, _STRETCH**2):
            copies[stretch] = twins[stretch].min()
    if is_dated and (np.diff(time[distinct]) == 0).sum() < _RARE * len(distinct):
        # On a clock so fine that requests hardly ever tie, a single pair is no chance either.
        _, group, alike = np.unique(output[distinct], return_inverse=True, return_counts=True)
        copies[distinct[(twins[distinct] == 2) & (alike[group] < _RARE * len(distinct))]] = 2
    return copies


def _fingerprints(rows: Rows) -> Ints:
    """A number for each row, equal where the rows are."""
    mixed = np.zeros(len(rows["input"]), np.int64)
    for column in rows.values():
        mixed = (mixed ^ (mixed >> 29) ^ column.astype(np.int64)) * 0x2545F4914F6CDD1D
        mixed += mixed >> 32
    return mixed
