"""A recording's conversations and replies, and what its prompts share across APIs and recorders.

A line's marks are hashes of its text's prefixes. They are the same from every recorder with one
key, whereas block ids that were made from text are one process's, and unlike those of tokens.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from kvreplay.arrays import MISSING, Bools, Ints, Lists, counting_runs, numbered_by_first_row
from kvreplay.cache.replay import ceiling_blocks
from kvreplay.errors import DataError
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.read.columns import Field, values_of
from kvreplay.trace.read.conversations import label_conversations
from kvreplay.trace.read.formats.recording import BROKEN, CANCELLED, VERSION
from kvreplay.trace.read.log import FileLog, Log
from kvreplay.trace.read.rows import Rows, column_list
from kvreplay.trace.read.waits import settle_waits
from kvreplay.trace.tree.lineage import share_more
from kvreplay.trace.tree.replies import assume_replies, prompts_with_replies, repeating
from kvreplay.words.formatting import first_few
from kvreplay.words.notices import notice

_NAMES = ("reply_mark", "continues", "stored_as")
_ALIKE = 64  # requests with one prompt and reply, of which a turn follows the last to have ended
_EXACT = 2  # how sure token ids are; a counted length is 1, and an estimate 0


class RecordedLines:
    """The marks of all a trace's recorded lines. A row's `line` is its index here."""

    def __init__(self) -> None:
        self._marks: list[Ints] = []
        self._ends: list[Ints] = []
        self._files: dict[str, str] = {}  # the first with each key
        self._unfinished: Counter[str] = Counter()
        self._lost, self._has_estimates = 0, False

    @property
    def _has_marks(self) -> bool:
        """Version 1 has none."""
        return any(map(len, self._marks))

    def read(
        self, fields: Mapping[str, Field], rows: Rows, ids: Lists, file: FileLog, size: int | None
    ) -> Lists | None:
        """Adds to `rows`. Returns the ids of the full blocks of each prompt with its reply."""
        count = len(ids.counts)

        def values(name: str) -> list[object]:
            return values_of(fields, name, count)

        def lists(name: str) -> Lists:
            nothing = Lists(np.empty(0, np.int64), np.zeros(count, np.int64))
            return fields[name].id_lists() if name in fields else nothing

        if "kvreplay_record" in fields and fields["kvreplay_record"].counts().max() > VERSION:
            raise file.error("a later kvreplay recorded it; upgrade this one")
        self._files = dict.fromkeys(map(str, filter(None, values("key"))), file.name) | self._files
        self._unfinished.update(map(str, values("status")))
        self._lost += int(fields["lost"].counts().clip(0).sum()) if "lost" in fields else 0
        marks, ends, replies = map(lists, ("marks", "mark_ends", "reply_ids"))
        for row in np.flatnonzero(marks.counts != ends.counts).tolist():
            fields["input_length"].faults.setdefault(row, "marks and mark_ends differ in length")
        rows["line"] = len(self._marks) + np.arange(count)
        self._marks += marks.split()
        self._ends += ends.split()
        rows["from_tokens"] = np.array([each == "tokens" for each in values("ids_from")])
        rows["has_reasoning"] = np.array([each is True for each in values("has_reasoning")])
        rows["is_estimated"] = np.array([each is True for each in values("lengths_estimated")])
        rows["opening"] = (
            fields["opening"].keys() if "opening" in fields else np.full(count, MISSING)
        )
        rows |= {name: fields[name].keys() for name in _NAMES if name in fields}
        self._has_estimates |= bool(rows["is_estimated"].any())
        if not (size and replies.counts.any()):
            return None
        rows["reply_tokens"] = rows["output"]
        kept = np.minimum(rows["input"] // size, ids.counts).clip(0) * (replies.counts > 0)
        first = [np.cumsum(each.counts) - each.counts for each in (ids, replies)]
        starts = np.stack([first[0], len(ids.items) + first[1]], axis=1).ravel()
        places = counting_runs(starts, np.stack([kept, replies.counts], axis=1).ravel())
        return Lists(np.append(ids.items, replies.items)[places], kept + replies.counts)

    def check(self, keys_may_differ: bool, log: Log) -> None:
        if len(self._files) > 1 and not keys_may_differ:
            raise DataError(
                f"{first_few(list(dict.fromkeys(self._files.values())), 3)}: recorded with "
                f"{len(self._files)} keys, so what the requests share is not known. Record with "
                "one --key-file or, if they share no prefix, give --no-shared-ids"
            )
        if self._has_estimates:
            log.warn(notice("lengths_estimated"))
        if self._lost:
            log.warn(notice("requests_lost", count=self._lost))
        for status in (CANCELLED, BROKEN):
            if count := self._unfinished[status]:
                why = "each is replayed as far as it got"
                log.note(notice("unfinished", count=count, status=status), why)

    def link_turns(self, rows: Rows) -> None:
        """In place. A turn follows the request whose reply, or else whose prompt, it has."""
        if not self._has_marks:
            return
        count = len(rows["time"])
        reply, continues, stored = (column_list(rows, name) for name in _NAMES)
        time = rows["time"].tolist()
        ended = (rows["time"] + np.maximum(rows.get("e2e", 0), 0)).tolist()
        # The latest few: by the mark of a prompt with its reply or its stored name, and by its own.
        answered, asked = (
            defaultdict[int, deque[int]](partial(deque, maxlen=_ALIKE)) for _ in range(2)
        )
        parent, repeats = np.full(count, NONE), np.zeros(count, np.bool_)
        for row in np.argsort(time, kind="stable").tolist():
            marks = self._of(self._marks, rows, row)
            for place, mark in enumerate([continues[row], *reversed(marks)]):
                # Place 1 is the same prompt again: a retry or another sample, and no next turn.
                if alike := answered.get(mark) or (place > 1 and asked.get(mark)):
                    done = (each for each in reversed(alike) if ended[each] <= time[row] + 10**6)
                    parent[row], repeats[row] = next(done, alike[-1]), mark in answered
                    break
            for name in {reply[row], stored[row]} - {MISSING}:
                answered[name].append(row)
            if marks and reply[row] != MISSING:
                asked[marks[-1]].append(row)
        if (parent != NONE).any():
            is_own = rows["line"] != MISSING
            chat = rows["chat"] = np.where(is_own, 2**62 + rows["line"], rows.get("chat", MISSING))
            named = np.where(parent == NONE, MISSING, chat[parent])
            rows["parent"] = np.where(is_own, named, rows.get("parent", MISSING))
            rows["repeats_reply"] = repeats

    def joined(self, trace: Trace, rows: Rows, extended: Ints, log: Log) -> Trace:
        """`rows` are the trace's. `extended` is the turn that each goes on from, or NONE."""
        is_text = ~rows["from_tokens"]
        if not self._has_marks:
            trace = _replies_if_observed(trace, rows, log)
            if (is_text & (rows.get("ttft", MISSING) != MISSING)).any():
                log.warn(notice("ttft_may_be_late"))
        elif is_text.any():
            trace = share_more(trace, *self._shared_text(rows, extended))
            trace = _text_replies(trace, rows, extended, is_text)
        if trace.repeated_by is None and self._has_marks:
            # The marks show that no reply is repeated.
            nobody = np.full(len(trace), NONE)
            trace = replace(trace, repeated_by=nobody, repeated_tokens=np.zeros_like(nobody))
        return trace if trace.drawn_per_s else _turns_by_replies(trace, rows)

    def _shared_text(self, rows: Rows, extended: Ints) -> tuple[Ints, Ints]:
        """An earlier request with each one's longest known text, and the tokens of that.

        Where token ids were seen with that text, they say what a prompt with ids shares.
        """
        tokens, count = rows["input"], len(rows["input"])
        source, shared = np.full(count, NONE), np.zeros(count, np.int64)
        holders: dict[int, tuple[int, int, int]] = {}  # a request, the mark's end, and how sure
        sureness = np.where(rows["from_tokens"], _EXACT, ~rows["is_estimated"]).tolist()
        for row, sure in enumerate(sureness):
            marks, ends = (self._of(each, rows, row)[::-1] for each in (self._marks, self._ends))
            for mark, end in zip(marks, ends, strict=False):
                other, known_end, was_sure = holders.get(mark, (NONE, 0, -1))
                if other != NONE and source[row] == NONE and min(sure, was_sure) < _EXACT:
                    source[row], shared[row] = other, known_end
                if was_sure >= sure:
                    break
                holders[mark] = row, end, sure
        # A turn has all of the prompt that it goes on from, unless its instructions are others.
        is_turn = (extended != NONE) & ~(rows["from_tokens"] & rows["from_tokens"][extended])
        is_turn &= (tokens[extended] >= shared) & (rows["opening"] == rows["opening"][extended])
        source = np.where(is_turn, extended, source)
        shared = np.where(is_turn, tokens[extended], shared)
        return source, np.minimum(shared, np.minimum(tokens, tokens[source])).clip(0)

    @staticmethod
    def _of(lists: list[Ints], rows: Rows, row: int) -> list[int]:
        return [] if (line := rows["line"][row]) == MISSING else lists[line].tolist()


def _text_replies(trace: Trace, rows: Rows, extended: Ints, is_text: Bools) -> Trace:
    """Without token ids, a reply is repeated if its text is, and it had no reasoning before it."""
    repeats = rows.get("repeats_reply", np.False_) & ~rows["has_reasoning"][extended]
    repeats &= rows["opening"] == rows["opening"][extended]
    repeats &= trace.input_tokens >= (trace.input_tokens + trace.output_tokens)[extended]
    return repeating(trace, np.where(repeats & (is_text | is_text[extended]), extended, NONE))


def _replies_if_observed(trace: Trace, rows: Rows, log: Log) -> Trace:
    """Version 1 has no replies, but its cached tokens may show that next turns hit them."""
    if "cached" not in rows or trace.repeated_by is not None or trace.block_size is None:
        return trace
    assumed, cached = assume_replies(trace), rows["cached"] // trace.block_size
    without, with_replies = (ceiling_blocks(prompts_with_replies(t)) for t in (trace, assumed))
    telling = (with_replies > without) & (cached >= without)
    if 2 * (cached > without)[telling].sum() <= telling.sum():
        return trace
    log.note(notice("replies_assumed"), "more was cached than the prompts alone share")
    return assumed


def _turns_by_replies(trace: Trace, rows: Rows) -> Trace:
    """Without marks of messages, as in completions, a turn follows the reply that it has."""
    if trace.repeated_by is None:
        return trace
    earlier = np.flatnonzero(trace.repeated_by != NONE)
    later = trace.repeated_by[earlier]
    is_first = np.isin(later, np.unique(trace.conversation, return_index=True)[1])
    is_first &= rows.get("reply_mark", np.full(len(trace), MISSING))[earlier] == MISSING
    if not is_first.any():
        return trace
    parent = np.full(len(trace), NONE)
    parent[later[is_first]] = earlier[is_first]
    plain: Rows = {key: rows[key] for key in ("input", "time", "e2e") if key in rows}
    conversation = label_conversations(plain | {"session": trace.conversation}, parent, None)
    turns = settle_waits(plain, conversation, parent, None)
    return replace(
        trace,
        conversation=numbered_by_first_row(conversation),
        previous_turn=np.where(parent == NONE, trace.previous_turn, turns.previous),
        think_ns=np.where(parent == NONE, trace.think_ns, turns.think_ns),
    )
