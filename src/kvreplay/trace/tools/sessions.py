"""A steady load: so many users, each holding one of the trace's conversations after another."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvreplay.arrays import (
    Bools,
    Floats,
    Ints,
    Waits,
    counting_runs,
    row_before,
    times_seen,
    widened,
)
from kvreplay.errors import DataError, UsageError
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.room import TO_COPY, require_room
from kvreplay.trace.tools.copies import MAX_REQUESTS, copied
from kvreplay.trace.tools.turns import all_waits, paced_ns, pauses_ns, with_short_pauses
from kvreplay.trace.tree.sharing import common_depths, families, names_conversations
from kvreplay.words.notices import notice

_SAMPLED_USERS = 4000  # from whom the requests of more are estimated
# No reply is taken to be faster than this, so that users' requests last until the load ends.
_LEAST_REPLY_NS, _LEAST_TOKEN_NS = 5 * 10**6, 10**6


class _Holdings(NamedTuple):
    """An element for each conversation that a user holds."""

    which: Ints
    shift_ns: Ints  # from the conversations' clock to the load's
    end: Ints  # the place of the first request that even the fastest cluster would not reach
    before: Ints  # the same user's draw before it, or NONE


class _Conversations:
    """A trace's conversations end to end on one clock, with the mean gap between them.

    A second clock has them at their fastest, with replies as fast as any can be.
    """

    def __init__(self, trace: Trace, speedup: float) -> None:
        self.rows = np.argsort(trace.conversation, kind="stable")
        is_turn = np.diff(trace.conversation[self.rows], prepend=NONE) == 0
        gaps, idle = (each[self.rows] for each in pauses_ns(trace))
        if not gaps.any():
            raise DataError(
                "--sessions needs conversations with time between their turns, and the trace has "
                "none: name them with --column session_id=NAME, or use --concurrency"
            )
        self.gap_ns = max(1, round(float(gaps[is_turn].mean())))
        self.pause_ns = round(float(idle[is_turn].mean()))
        gaps = np.append(np.where(is_turn, gaps, self.gap_ns), self.gap_ns)
        self.time_ns = np.cumsum(gaps) - gaps[0]
        least_ns = (_LEAST_REPLY_NS + _LEAST_TOKEN_NS * widened(trace.output_tokens)) * speedup
        # Without a think time, the idle part of a gap has the reply in it.
        reply_ns = np.roll(least_ns[self.rows], 1) * (trace.think_ns[self.rows] != NONE)
        fast: Floats = np.where(is_turn, idle + reply_ns, 0.0)
        in_series_ns = np.bincount(trace.conversation[self.rows], fast)
        fast *= _longest_path_shares(trace, least_ns, in_series_ns)
        fast = np.append(np.where(is_turn, fast, self.pause_ns), self.pause_ns)
        self.fast_ns = np.cumsum(np.minimum(np.ceil(fast).astype(np.int64), gaps) + 1)
        self.first = np.flatnonzero(~is_turn)
        self.end = np.append(self.first[1:], len(self.rows))

    @property
    def most_per_ns(self) -> float:
        """The highest mean rate of one user's requests."""
        return len(self.rows) / int(self.fast_ns[-1] - self.fast_ns[0])

    def drawn(self, users: int, until_ns: int, generator: "np.random.Generator") -> _Holdings:
        """Each conversation that a user may hold between 0 and `until_ns`."""
        # Moments spread evenly over that clock find each conversation as often as it is long.
        whole_ns = int(self.time_ns[-1])
        moment = ((np.arange(users) + generator.random(users)) * (whole_ns / users)).astype(int)
        which = np.searchsorted(self.time_ns[self.first], moment, side="right") - 1
        # Until its next request, a user keeps to the log's pace.
        following = np.searchsorted(self.time_ns, moment)
        shift_ns, before = -moment, np.full(users, NONE)
        fast_shift_ns = self.time_ns[following] - moment - self.fast_ns[following]
        found, count, user = [], 0, np.arange(users)
        while len(which):
            # It ends with one request more, which shows that its task has not.
            beyond = np.searchsorted(self.fast_ns, until_ns - fast_shift_ns) + 1
            end, goes_on = self.end[which], beyond > self.end[which]
            found.append((which, shift_ns, np.minimum(beyond, end), before))
            before, count = count + np.flatnonzero(goes_on), count + len(which)
            # All draw, so that what one holds does not depend on how far the others go.
            user, end = user[goes_on], end[goes_on]
            which = generator.integers(len(self.first), size=users)[user]
            first = self.first[which]
            shift_ns = shift_ns[goes_on] + self.time_ns[end] - self.time_ns[first]
            fast_shift_ns = fast_shift_ns[goes_on] + self.fast_ns[end] - self.fast_ns[first]
        return _Holdings(*map(np.concatenate, zip(*found, strict=True)))


def _longest_path_shares(trace: Trace, took_ns: np.ndarray, in_series_ns: np.ndarray) -> Floats:
    """For rows sorted by conversation: the share of `in_series_ns` left as branches overlap."""
    conversation, shares = trace.conversation, np.ones(len(in_series_ns))
    branches = np.isin(conversation, conversation[trace.previous_turn != row_before(conversation)])
    if branches.any() and (waits := all_waits(trace, keeps_gaps=True)):
        sent_ns, took = [0.0] * len(trace), took_ns.tolist()
        for row, own in waits.where(branches[waits.request]).by_request().items():
            sent_ns[row] = max(sent_ns[n] + took[n] * (not is_sent) + ns for n, ns, is_sent in own)
        longest_ns = np.zeros(len(shares))
        np.maximum.at(longest_ns, conversation, sent_ns)
        # Half of it, since the branches are not spread evenly over a conversation.
        branching = conversation[branches]
        shares[branching] = (longest_ns / (1 + 2 * in_series_ns))[branching]
    return shares[np.sort(conversation)]


def steady_sessions(
    trace: Trace,
    users: int,
    run_up_s: float,
    duration_s: float,
    seed: int,
    most_think_ns: int | None,
    speedup: float,
) -> Trace:
    """A load with arrivals at the log's pace, and waits that put each user's requests in series.

    Its `lead_in` is the latest turn of each conversation under way, and then a run-up.
    """
    common_depth = common_depths(trace)
    if not names_conversations(trace):
        family = families(trace, common_depth)
        trace = replace(trace, conversation=family, previous_turn=row_before(family))
    trace = trace if most_think_ns is None else with_short_pauses(trace, most_think_ns)
    trace = replace(trace, arrival_ns=paced_ns(trace), cut_ns=None, moved_ns=trace.cut_ns)
    talks, run_up_ns = _Conversations(trace, speedup), round(run_up_s * 1e9)
    until_ns = run_up_ns + round(duration_s * 1e9)
    if users * (2 + until_ns * talks.most_per_ns) > MAX_REQUESTS:
        raise UsageError(f"--sessions and --duration give more than {MAX_REQUESTS:,} requests")
    sampled = min(users, _SAMPLED_USERS)
    for count in dict.fromkeys([sampled, users]):  # drawing them all takes much memory itself
        draws = talks.drawn(count, until_ns, np.random.default_rng([seed, 2]))
        # From the last request before the run-up: in a steady state, its prompt would be cached.
        before = np.searchsorted(talks.time_ns, -draws.shift_ns) - 1
        low = np.maximum(before, talks.first[draws.which])
        counts = np.maximum(draws.end - low, 1)
        requests = int(counts.sum()) * users / count
        require_room(requests, TO_COPY, "--sessions and --duration give", "Lower one of them")
    place, draw = counting_runs(low, counts), np.repeat(np.arange(len(low)), counts)
    time_ns, row = talks.time_ns[place] + draws.shift_ns[draw], talks.rows[place]
    lead_in, spare = int((time_ns < run_up_ns).sum()), int((time_ns >= until_ns).sum())
    if lead_in + spare == len(row):
        raise UsageError("no request arrives in that --duration: raise it, or --sessions")
    is_due = time_ns < until_ns
    fill_ns = _fill_ns(trace.input_tokens[row[is_due]], draw[is_due], time_ns[is_due] < 0, until_ns)
    copy = times_seen(draws.which)[draw]
    order = np.lexsort((row, copy))
    arrival_ns = np.where(time_ns < 0, 0, time_ns + fill_ns)[order]
    steady = copied(trace, common_depth, copy[order], row[order], arrival_ns)
    draw = draw[order][np.argsort(arrival_ns, kind="stable")]
    steady = _in_series(steady, draw, draws.before, talks.pause_ns)
    steady = replace(_after_fill(steady, int((time_ns < 0).sum())), lead_in=lead_in, spare=spare)
    warmup_s = float(steady.arrival_ns[lead_in] / 1e9)
    return steady.noting(notice("sessions", users=users, seed=seed, warmup_s=warmup_s))


def _in_series(trace: Trace, draw: Ints, before: Ints, pause_ns: int) -> Trace:
    """A user's next conversation waits for every loose end of the last."""
    after, later = np.full(len(before), NONE), np.flatnonzero(before != NONE)
    after[before[later]] = np.unique(draw, return_index=True)[1][later]
    is_end = after[draw] != NONE
    is_end[trace.previous_turn[trace.previous_turn != NONE]] = False
    ends = np.flatnonzero(is_end)
    series = Waits.of(after[draw[ends]], ends, pause_ns)
    return replace(trace, also_waits=Waits.joined(trace.also_waits, series))


def _after_fill(trace: Trace, filling: int) -> Trace:
    """What follows one of the first requests, which only fill the caches, keeps to the clock."""
    think_ns = np.where(trace.previous_turn < filling, NONE, trace.think_ns)
    if (waits := trace.also_waits) is None:
        return replace(trace, think_ns=think_ns)
    is_first = waits.other < filling
    request, other, _, _ = waits.where(is_first)
    waits = waits._replace(delay=np.where(is_first, 0, waits.delay))
    by_clock = Waits.of(request, other, trace.arrival_ns[request], from_send=True)
    return replace(trace, think_ns=think_ns, also_waits=Waits.joined(waits, by_clock))


def _fill_ns(tokens: Ints, draw: Ints, is_earlier: Bools, until_ns: int) -> int:
    """The time in which the steady load brings as many new tokens as the earlier turns have."""
    grown = np.where(np.diff(draw, prepend=NONE) == 0, np.diff(tokens, prepend=0), tokens)
    new_tokens = int(np.where(grown < 0, tokens, grown)[~is_earlier].sum())
    return min(until_ns * int(tokens[is_earlier].sum()) // max(1, new_tokens), 3600 * 10**9)
