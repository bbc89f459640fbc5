"""Which requests belong together, and which waited for which."""

import numpy as np

from kvreplay.arrays import MISSING, Ints, first_with
from kvreplay.trace.model import NONE
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import Rows
from kvreplay.words.notices import notice

# Logs round arrivals to the millisecond, so a turn sent at once can seem to overlap the one before.
_ROUNDING_NS = 10**6


def label_conversations(rows: Rows, log: Log) -> Ints:
    """For each row, one row that stands for its conversation: its session, or its tree of chats."""
    everyone = np.arange(len(rows["input"]))
    link = everyone
    if "parent" in rows:
        link = rows_named(rows, "parent", log)
        # Requests whose common parent is not in the trace still belong together.
        orphans = first_with(np.where(link == NONE, rows["parent"], MISSING))
        link = np.where(link == NONE, orphans, link)
    if "session" in rows:
        link = np.where(rows["session"] == MISSING, link, first_with(rows["session"]))
    if "parent" not in rows:
        return link
    # Each round doubles the distance climbed. `least` gives a loop of parents one label too.
    least = np.minimum(everyone, link)
    for _ in range(len(link).bit_length()):
        if (link == link[link]).all() and (least[link] == link).all():
            return link
        least, link = np.minimum(least, least[link]), link[link]
    return least[link]


def bridge_gaps(parent: Ints, skipped_parents: dict[int, int]) -> None:
    """In place: the child of a skipped request follows that request's own parent."""
    ancestors: dict[int, int] = {}
    for chat, above in skipped_parents.items():  # parents come first, so one look-up is enough
        ancestors[chat] = ancestors.get(above, above)
    orphans = np.isin(parent, list(ancestors))
    parent[orphans] = [ancestors[chat] for chat in parent[orphans].tolist()]


def rows_named(rows: Rows, key: str, log: Log) -> Ints:
    """The row whose chat id each row has under `key`, such as its parent's; or NONE."""
    parent = rows[key]
    if "chat" not in rows:
        return np.full(len(parent), NONE)
    chats, first, uses = np.unique(rows["chat"], return_index=True, return_counts=True)
    found = np.searchsorted(chats, parent).clip(max=len(chats) - 1)
    has_parent = (chats[found] == parent) & (parent != MISSING)
    if len(chats) < len(parent) and (unsure := int((has_parent & (uses[found] > 1)).sum())):
        log.warn(notice("parent_ambiguous", count=unsure))
    return np.where(has_parent, first[found], NONE)


def row_before(conversation: Ints) -> Ints:
    """The row before each one in its conversation, or NONE."""
    order = np.argsort(conversation, kind="stable")
    before = np.full(len(order), NONE)
    same = conversation[order[1:]] == conversation[order[:-1]]
    before[order[1:][same]] = order[:-1][same]
    return before


def previous_turns(rows: Rows, conversation: Ints, log: Log) -> Ints:
    """For rows in arrival order: the parent that a row names, or else the session's last row."""
    previous = np.full(len(conversation), NONE)
    if "session" in rows:
        previous = row_before(conversation)
    if "parent" in rows and "chat" in rows:
        parent = rows_named(rows, "parent", log)
        late = parent >= np.arange(len(parent))
        if late.any():
            log.warn(notice("parent_arrives_later", count=int(late.sum())))
        previous = np.where(rows["chat"] == MISSING, previous, np.where(late, NONE, parent))
    return previous


def think_times(rows: Rows, previous: Ints) -> tuple[Ints, Ints]:
    """`previous` without the turns that did not wait for it, and each turn's think time."""
    think = np.full(len(previous), NONE)
    delay = rows["delay"] if "delay" in rows else np.full(len(previous), MISSING)
    if "e2e" in rows:
        duration = np.where(previous == NONE, MISSING, rows["e2e"][previous])
        known = (duration != MISSING) & (delay == MISSING) & ~rows.get("states_waits", np.False_)
        gap = rows["time"] - rows["time"][previous] - np.where(known, duration, 0)
        waited = gap > -_ROUNDING_NS
        think = np.where(known & waited, np.maximum(gap, 0), NONE)
        previous = np.where(known & ~waited, NONE, previous)
    return previous, np.where((delay != MISSING) & (previous != NONE), delay, think)
