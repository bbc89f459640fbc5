"""A steady load: so many users, each holding one of the trace's conversations after another."""

from dataclasses import replace

import numpy as np

from kvreplay.arrays import Bools, Ints, times_seen
from kvreplay.errors import DataError, UsageError
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.tools.copies import MAX_REQUESTS, copied
from kvreplay.trace.tree.blocks import counting_runs
from kvreplay.trace.tree.sharing import common_depths, families
from kvreplay.words.notices import notice

LONGEST_GAP_NS = 300 * 10**9  # a user who is away for longer is no longer in a session
RUN_UP_NS = 60 * 10**9  # of warm-up at the full load, so that replies are under way at the start


class _Conversations:
    """Their requests end to end on one clock, with long gaps cut, and the mean gap between two."""

    def __init__(self, trace: Trace, family: Ints) -> None:
        self.rows = np.argsort(family, kind="stable")
        is_turn = np.diff(family[self.rows]) == 0
        gaps = np.minimum(np.diff(trace.arrival_ns[self.rows]), LONGEST_GAP_NS)
        if not gaps[is_turn].any():
            raise DataError(
                "--sessions needs conversations with time between their turns, and the trace has "
                "none: name them with --column session_id=NAME, or use --concurrency"
            )
        self.gap_ns = max(1, round(float(gaps[is_turn].mean())))
        self.time_ns = np.cumsum(np.concatenate(([0], np.where(is_turn, gaps, self.gap_ns))))
        self.first = np.flatnonzero(np.concatenate(([True], ~is_turn)))
        self.start_ns = self.time_ns[self.first]
        self.length_ns = np.diff(self.start_ns, append=self.time_ns[-1] + self.gap_ns)
        self.end = np.append(self.first[1:], len(self.rows))

    def drawn(
        self, users: int, until_ns: int, generator: "np.random.Generator"
    ) -> tuple[Ints, Ints]:
        """Each conversation that someone holds between 0 and then, and when it starts."""
        # Moments spread evenly over that clock find each conversation as often as it is long.
        whole_ns = int(self.length_ns.sum())
        moment = ((np.arange(users) + generator.random(users)) * (whole_ns / users)).astype(int)
        which = np.searchsorted(self.start_ns, moment, side="right") - 1
        start_ns = self.start_ns[which] - moment
        found = []
        while len(which):
            found.append((which, start_ns))
            start_ns = start_ns + self.length_ns[which]
            start_ns = start_ns[start_ns < until_ns]
            which = generator.integers(len(self.first), size=len(start_ns))
        which, start_ns = map(np.concatenate, zip(*found, strict=True))
        return which, start_ns


def steady_sessions(trace: Trace, users: int, duration_s: float, seed: int) -> Trace:
    """Its `lead_in` is the latest turn of each conversation under way, and then a run-up."""
    common_depth = common_depths(trace)
    talks = _Conversations(trace, families(trace, common_depth))
    until_ns = RUN_UP_NS + round(duration_s * 1e9)
    if users * (1 + until_ns / talks.gap_ns) > MAX_REQUESTS:
        raise UsageError(f"--sessions and --duration give more than {MAX_REQUESTS:,} requests")
    which, start_ns = talks.drawn(users, until_ns, np.random.default_rng([seed, 2]))
    shift_ns = start_ns - talks.start_ns[which]
    # From the last request before the run-up: in a steady state, its prompt would be cached.
    low = np.maximum(np.searchsorted(talks.time_ns, -shift_ns) - 1, talks.first[which])
    high = np.minimum(np.searchsorted(talks.time_ns, until_ns - shift_ns), talks.end[which])
    place, draw = counting_runs(low, high - low), np.repeat(np.arange(len(which)), high - low)
    time_ns = talks.time_ns[place] + shift_ns[draw]
    if not (time_ns >= RUN_UP_NS).any():
        raise UsageError("no request arrives in that --duration: raise it, or --sessions")
    copy, row = times_seen(which)[draw], talks.rows[place]
    fill_ns = _fill_ns(trace.input_tokens[row], draw, time_ns < 0, until_ns)
    order = np.lexsort((row, copy))
    arrival_ns = np.where(time_ns < 0, 0, time_ns + fill_ns)[order]
    steady = copied(trace, common_depth, copy[order], row[order], arrival_ns)
    # No turn waits for one that only fills the caches.
    previous = np.where(steady.previous_turn < (time_ns < 0).sum(), NONE, steady.previous_turn)
    think_ns = np.where(previous == NONE, NONE, np.minimum(steady.think_ns, LONGEST_GAP_NS))
    lead_in = int((time_ns < RUN_UP_NS).sum())
    warmup_s = float(steady.arrival_ns[lead_in] / 1e9)
    return replace(steady, previous_turn=previous, think_ns=think_ns, lead_in=lead_in).noting(
        notice("sessions", users=users, seed=seed, gap_min=LONGEST_GAP_NS / 6e10, warmup_s=warmup_s)
    )


def _fill_ns(tokens: Ints, draw: Ints, is_earlier: Bools, until_ns: int) -> int:
    """The time in which the steady load brings as many new tokens as the earlier turns have."""
    grown = np.where(np.diff(draw, prepend=NONE) == 0, np.diff(tokens, prepend=0), tokens)
    new_tokens = int(np.where(grown < 0, tokens, grown)[~is_earlier].sum())
    return min(until_ns * int(tokens[is_earlier].sum()) // max(1, new_tokens), 3600 * 10**9)
