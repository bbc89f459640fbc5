"""Which requests belong together."""

import numpy as np

from kvreplay.arrays import MISSING, Ints, Waits, first_with, row_numbers
from kvreplay.trace.model import NONE
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import Rows
from kvreplay.words.notices import notice


def label_conversations(rows: Rows, parent: Ints | None, stated: Waits | None) -> Ints:
    """For each row, the first of its conversation: all that sessions, parents and waits join."""
    everyone = row_numbers(0, len(rows["input"]))
    label = first_with(rows["session"]) if "session" in rows else everyone
    pairs = [(stated.request, stated.other)] if stated else []
    if parent is not None:
        pairs.append((everyone, _or_sibling(parent, rows.get("parent"))))
    if "parent_session" in rows and "session" in rows:
        above = first_named(rows["session"], rows["parent_session"])
        pairs.append((everyone, _or_sibling(above, rows["parent_session"])))
    if not pairs:
        return label
    one, other = map(np.concatenate, zip(*pairs, strict=True))
    while (apart := label[one] != label[other]).any():
        one, other, label = one[apart], other[apart], label.copy()
        ends = label[one], label[other]
        np.minimum.at(label, np.maximum(*ends), np.minimum(*ends))
        while (label != (above := label[label])).any():
            label = above
    return label


def _or_sibling(found: Ints, names: Ints | None) -> Ints:
    """Requests whose common parent is not in the trace still belong together."""
    orphans = np.where(found == NONE, MISSING if names is None else names, MISSING)
    return np.where(found == NONE, first_with(orphans), found)


def bridge_gaps(parent: Ints, skipped_parents: dict[int, int]) -> None:
    """In place: the child of a skipped request follows that request's own parent."""
    ancestors: dict[int, int] = {}
    for chat, above in skipped_parents.items():  # parents come first, so one look-up is enough
        ancestors[chat] = ancestors.get(above, above)
    orphans = np.isin(parent, list(ancestors))
    parent[orphans] = [ancestors[chat] for chat in parent[orphans].tolist()]


def first_named(keys: Ints, names: Ints) -> Ints:
    """The first row that has each name as its key, or NONE."""
    distinct, first = np.unique(keys, return_index=True)
    found = np.searchsorted(distinct, names).clip(max=len(distinct) - 1)
    return np.where((distinct[found] == names) & (names != MISSING), first[found], NONE)


def rows_named(rows: Rows, key: str, log: Log) -> Ints:
    """The row whose chat id each row has under `key`, such as its parent's; or NONE."""
    if "chat" not in rows:
        return np.full(len(rows[key]), NONE)
    found = first_named(rows["chat"], rows[key])
    chats = np.sort(rows["chat"])
    repeated = chats[1:][(chats[1:] == chats[:-1]) & (chats[1:] != MISSING)]
    if len(repeated) and (unsure := int(np.isin(rows[key], repeated).sum())):
        log.warn(notice("parent_ambiguous", count=unsure))
    return found


def named_parents(rows: Rows, log: Log) -> Ints | None:
    """The row that each names as the one that it follows, or NONE. None if they name none."""
    if "parent" in rows:
        parent = rows_named(rows, "parent", log)
        parent[parent == np.arange(len(parent))] = NONE  # some logs mark a first turn so
        return parent
    if not {"inside", "request_id", "e2e"} <= rows.keys():
        return None
    # A span's parent may be a request that had ended when it began.
    parent = first_named(rows["request_id"], np.where(rows["inside"], rows["inside"], MISSING))
    took = rows["e2e"][parent]
    return np.where((took > 0) & (rows["time"] - rows["time"][parent] >= took), parent, NONE)
