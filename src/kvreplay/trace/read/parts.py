"""Whether several files are parts of one history: with one clock, and ids that mean the same.

Each is settled by the files' own evidence, or by the user. Neither is assumed.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from kvreplay.arrays import MISSING, Ints, counting_runs, first_with
from kvreplay.errors import DataError
from kvreplay.trace.limits import EPOCH_NS, MAX_TIME_NS
from kvreplay.trace.model import DATES, RELATIVE, Start
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.formats.native import NATIVE
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import FileRows, rekey
from kvreplay.words.formatting import first_few
from kvreplay.words.notices import notice

# Of the ids that two files have in common, the shares that may stand at different depths if they
# mean the same, and that must if they do not. Ids of a block's own content can recur anywhere.
_STRAY, _UNRELATED = 0.02, 0.25
_DENSE = 0.9  # of the numbers up to its highest, which a file that numbers afresh has used


def separate_conversions(files: Sequence[FileRows]) -> bool:
    """Whether the files were not all converted together. Each conversion has one time 0."""
    parts = [source for source in files if source.format is NATIVE]
    outputs = [source for source in parts if source.rows["time"].min() == 0]
    return len(outputs) > 1 or (bool(outputs) and len(parts) < len(files))


def align_clocks(files: Sequence[FileRows], options: TraceOptions, log: Log) -> Start | None:
    """Make the earliest time 0. Returns what that stands for, if they are all on one clock."""
    clocks: dict[str, list[tuple[int, int, FileRows]]] = {}
    clocked = [source for source in files if "unclocked" not in source.rows]
    is_one_output = all(s.format is NATIVE for s in files) and not separate_conversions(files)
    for source in clocked:
        time = source.rows["time"]
        first, last = int(time.min(where=time != MISSING, initial=MAX_TIME_NS)), int(time.max())
        clock, zero = source.start or (DATES if first >= EPOCH_NS[0] else RELATIVE, 0)
        _shift(source, -first)
        clocks.setdefault(clock, []).append((zero + first, zero + last, source))
    merge = (options.merge or "").lower()
    if merge == "append":
        for before, source in pairwise(clocked):
            time = before.rows["time"][before.rows["time"] != MISSING]
            _shift(source, int(time.max()) + int(np.ptp(time)) // max(len(time) - 1, 1))
        return None
    for spans in clocks.values():
        earliest = min(first for first, _, _ in spans)
        for first, _, source in spans:
            _shift(source, first - earliest)
    spans = sorted(clocks.get(RELATIVE, ()), key=lambda span: span[:2])
    overlaps = any(b[0] < a[1] or b[0] == a[0] for a, b in pairwise(spans))
    if not merge and (len(clocks) > 1 or (overlaps and not is_one_output)):
        log.warn(notice("clocks_unknown", names=_names(clocked)))
    return Start(next(iter(clocks)), earliest) if len(clocks) == 1 and clocked == files else None


def _shift(source: FileRows, by_ns: int) -> None:
    time = source.rows["time"]
    if abs(by_ns) >= MAX_TIME_NS:
        raise source.file.error("the arrivals span more than 146 years")
    source.rows["time"] = np.where(time == MISSING, MISSING, time + by_ns) if by_ns else time


def settle_ids(files: Sequence[FileRows], renumbered: bool, given: bool | None, log: Log) -> None:
    """Where each file's ids are its own, give its rows an `owner` and its sessions other keys."""
    owners = [source for source in files if source.has_own_ids]
    has_ids = any(source.rows["id_count"].any() for source in owners)
    if renumbered and (given or (given is None and has_ids and len(owners) > 1)):
        raise DataError(
            f"{_names(files)}: `kvreplay convert` gave each output block numbers of its own, so "
            "what they share is lost. Convert the originals together or, if they share no prefix, "
            "give --no-shared-ids"
        )
    if given or len(owners) < 2:
        return
    if given is None and not renumbered:
        shared = _ids_agree(owners) if has_ids else _sessions_agree(owners)
        if shared is None:
            raise DataError(
                f"{_names(owners)}: nothing shows whether an id means the same in each file. Give "
                "--shared-ids if they are parts of one trace, or --no-shared-ids if not"
            )
        if has_ids:
            why = "they are one numbering" if shared else "an id stands elsewhere in each"
            log.note(notice("files_share_ids" if shared else "files_have_own_ids"), why)
        if shared:
            return
    for number, source in enumerate(owners, 1):
        rekey(source.rows, f"file {number}")
        if has_ids:
            source.rows["owner"] = np.full(len(source.rows["input"]), number)


def _ids_agree(files: Sequence[FileRows]) -> bool | None:
    """An id stands for a whole prefix, so in one numbering it is always at the same depth."""
    samples = [_depths(source) for source in files]
    ids, depths = (np.concatenate(column) for column in zip(*samples, strict=True))
    _, first, group = np.unique(ids, return_index=True, return_inverse=True)
    file = np.repeat(np.arange(len(files)), [len(own) for own, _ in samples])
    is_common = first[group] != np.arange(len(ids))
    common = np.bincount(file, is_common)
    moved = np.bincount(file, depths != depths[first[group]])[common > 0] / common[common > 0]
    if not len(moved):  # only their sessions can be confused
        return _sessions_agree(files)
    if moved.min() > _UNRELATED:
        return False
    afresh = sum(_numbers_afresh(own) for own, _ in samples)
    return True if moved.max() <= _STRAY and afresh <= 1 else None


def _depths(source: FileRows) -> tuple[Ints, Ints]:
    """The file's first ids that stand at one depth only, in order, and those depths."""
    ids = np.concatenate([each.items for each in source.first_ids])
    counts = np.concatenate([each.counts for each in source.first_ids])
    depths = counting_runs(np.zeros_like(counts), counts)
    distinct, first, group = np.unique(ids, return_index=True, return_inverse=True)
    is_fixed = np.bincount(group, depths != depths[first[group]], len(distinct)) == 0
    return distinct[is_fixed], depths[first][is_fixed]


def _sessions_agree(files: Sequence[FileRows]) -> bool | None:
    """A chat id names one request, so files that give one to two each number their own."""

    def distinct(key: str) -> list[Ints]:
        columns = (source.rows[key] for source in files if key in source.rows)
        return [np.unique(column[column != MISSING]) for column in columns]

    def have_any_in_common(each: list[Ints]) -> bool:
        return len(each) > 1 and len(np.unique(keys := np.concatenate(each))) < len(keys)

    chats = [source.rows for source in files if "chat" in source.rows]
    if have_any_in_common(distinct("chat")):
        name, length = (np.concatenate([rows[key] for rows in chats]) for key in ("chat", "input"))
        return bool((length == length[first_with(name)]).all())  # then the files overlap
    sessions = distinct("session")
    if not have_any_in_common(sessions):
        return True
    # Files that each count their sessions from the first may or may not mean the same ones.
    return None if sum(map(_numbers_afresh, sessions)) > 1 else True


def _numbers_afresh(ids: Ints) -> bool:
    """Whether the ids, which are distinct and sorted, count up densely from 0 or 1."""
    return bool(len(ids) and 0 <= ids[0] <= 1 and len(ids) >= _DENSE * ids[-1])


def _names(files: Sequence[FileRows]) -> str:
    return first_few([source.file.name for source in files], 3)
