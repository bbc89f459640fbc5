"""How a conversation's requests follow each other: their waits, their pauses and their tasks."""

from dataclasses import replace

import numpy as np

from kvreplay.arrays import Ints, Waits, first_with, numbered_by_first_row, row_before
from kvreplay.trace.model import NONE, Trace
from kvreplay.words.notices import notice


def parents(trace: Trace) -> Ints:
    """Each request's previous turn, or else the last that it waits for in its conversation."""
    if (waits := trace.also_waits) is None:
        return trace.previous_turn
    waits = waits.where(trace.conversation[waits.request] == trace.conversation[waits.other])
    others = np.full(len(trace), NONE)
    np.maximum.at(others, waits.request, waits.other)
    return np.where(trace.previous_turn == NONE, others, trace.previous_turn)


def task_numbers(trace: Trace) -> Ints:
    """A person's input begins a task, and every other request is in that of its parent."""
    if trace.from_person is None:
        return trace.conversation
    parent = parents(trace)
    before = np.where(parent == NONE, row_before(trace.conversation), parent)
    first = np.where((before == NONE) | (trace.from_person == 1), np.arange(len(trace)), before)
    return numbered_by_root(first)


def numbered_by_root(parent: Ints) -> Ints:
    """Each row's tree, numbered by first row. A root is its own `parent`."""
    while (parent != (above := parent[parent])).any():
        parent = above
    return numbered_by_first_row(parent)


def pauses_ns(trace: Trace) -> tuple[Ints, Ints]:
    """Each request's gap from the one before in its conversation, and the idle part of that."""
    before = row_before(trace.conversation)
    gap = np.where(before == NONE, 0, trace.arrival_ns - trace.arrival_ns[before])
    return gap, np.where(trace.think_ns == NONE, gap, np.minimum(gap, trace.think_ns))


def with_short_pauses(trace: Trace, most_ns: int) -> Trace:
    """No think time is longer than this. The arrivals stay: `cut_ns` says how they would move."""
    (gap, idle), waits = pauses_ns(trace), trace.also_waits
    # A long think time beside another branch's requests leaves no idle time, and is only marked.
    excess = np.maximum(idle - most_ns, np.minimum(gap, trace.think_ns > most_ns))
    if not (excess.any() or trace.think_ns.max() > most_ns):
        return trace
    order = np.argsort(trace.conversation, kind="stable")
    cut = np.empty_like(excess)
    cut[order] = np.cumsum(excess[order])
    cut -= cut[first_with(trace.conversation)]
    if waits:
        between = np.maximum(waits.delay - (cut[waits.request] - cut[waits.other]), 0)
        delay = np.where(waits.from_send, between, np.minimum(waits.delay, most_ns))
        waits = waits._replace(delay=delay)
    return replace(
        trace,
        think_ns=np.minimum(trace.think_ns, most_ns),
        also_waits=waits,
        cut_ns=cut,
    ).noting(notice("think_cut", cap_s=most_ns / 1e9))


def paced_ns(trace: Trace) -> Ints:
    """The arrivals at the log's pace, with the pauses cut."""
    return trace.arrival_ns if trace.cut_ns is None else trace.arrival_ns - trace.cut_ns


def all_waits(trace: Trace, keeps_gaps: bool) -> Waits | None:
    """Waits for every request but a conversation's first, so that none depends on the clock.

    A turn without a think time comes when the reply has ended and, if it `keeps_gaps`, no sooner
    after the turn before than it did. One that waits for nothing keeps its place in the
    conversation.
    """
    time, previous, stated = paced_ns(trace), trace.previous_turn, trace.also_waits
    first = first_with(trace.conversation)
    is_loose = (previous == NONE) & (first != np.arange(len(trace)))
    if stated:
        is_loose[stated.request[stated.from_send]] = False
    turns, loose = np.flatnonzero(previous != NONE), np.flatnonzero(is_loose)
    untimed = turns[(trace.think_ns[turns] == NONE) & keeps_gaps]
    return Waits.joined(
        Waits.of(turns, previous[turns], np.maximum(trace.think_ns[turns], 0)),
        Waits.of(untimed, previous[untimed], (time - time[previous])[untimed], from_send=True),
        Waits.of(loose, first[loose], (time - time[first])[loose], from_send=True),
        stated,
    )


def clock_waits(trace: Trace) -> Waits | None:
    """The waits that send each request at its time in `paced_ns`, whatever the replies."""
    time, before = paced_ns(trace), row_before(trace.conversation)
    later = np.flatnonzero(before != NONE)
    return Waits.joined(Waits.of(later, before[later], (time - time[before])[later], True))
