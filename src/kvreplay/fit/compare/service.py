"""How each request was served, in one form for what a log observed and what was simulated."""

from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Floats, Ints
from kvreplay.evaluate.intervals import open_at, open_time
from kvreplay.serving.clock import TICKS_PER_MS
from kvreplay.serving.spec import Outcome
from kvreplay.trace.model import NONE, Trace

LATENCY_METRICS = ("ttft_ms", "tpot_ms", "e2e_ms")
COMPARED_METRICS = (*LATENCY_METRICS, "cached_tokens")


class Service(NamedTuple):
    """An element a request. NaN stands for what is unknown."""

    sent_ms: Floats
    ttft_ms: Floats
    tpot_ms: Floats
    e2e_ms: Floats
    cached_tokens: Floats
    replica: Ints  # NONE where unknown

    @classmethod
    def observed(cls, trace: Trace) -> "Service":
        def known(column: Ints | None, least: int) -> Floats:
            if column is None:
                return np.full(len(trace), np.nan)
            return np.where(column >= least, column, np.nan)

        # Logs write a time of 0 for one that they did not measure.
        ttft, e2e = (known(ns, 1) / 1e6 for ns in (trace.observed_ttft_ns, trace.observed_e2e_ns))
        replica = trace.observed_replica
        return cls(
            trace.arrival_ns / 1e6,
            ttft,
            _tpot_ms(ttft, e2e, trace.output_tokens),
            e2e,
            known(trace.observed_cached_tokens, 0),
            np.full(len(trace), NONE) if replica is None else replica,
        )

    @classmethod
    def simulated(cls, outcome: Outcome, trace: Trace) -> "Service":
        served = outcome.completed
        ttft, e2e = (
            np.where(served, (ticks - outcome.arrival) / TICKS_PER_MS, np.nan)
            for ticks in (outcome.first_token, outcome.finish)
        )
        return cls(
            outcome.arrival / TICKS_PER_MS,
            ttft,
            _tpot_ms(ttft, e2e, trace.output_tokens),
            e2e,
            np.where(served & (trace.block_size is not None), outcome.cached_tokens, np.nan),
            outcome.replica,
        )

    def of(self, metric: str) -> Floats:
        values: Floats = getattr(self, metric)
        return values

    def in_flight(self) -> Ints:
        """The requests on all replicas as each is sent, itself included."""
        timed = ~np.isnan(self.e2e_ms)
        starts = self.sent_ms[timed]
        ends = starts + self.e2e_ms[timed] * (1 - 1e-6)  # a next turn may be sent at that instant
        return open_at(starts, ends, self.sent_ms) + ~timed

    def others_before_first_token(self, phase: str) -> Floats:
        """How many others on its replica await a first token, on average over a request's phase.

        The phase is `prefill`, up to its own first token, or `decode`. Requests whose replica is
        unknown count as being on one.
        """
        first_ms, found = self.sent_ms + self.ttft_ms, np.full(len(self.sent_ms), np.nan)
        begin, end = self.sent_ms, first_ms
        if phase == "decode":
            begin, end = first_ms, self.sent_ms + self.e2e_ms
        for replica in np.unique(self.replica):
            here = (self.replica == replica) & ~np.isnan(first_ms)
            waits, asked = (self.sent_ms[here], first_ms[here]), here & (end > begin)
            waited = open_time(*waits, end[asked]) - open_time(*waits, begin[asked])
            found[asked] = waited / (end - begin)[asked] - (phase == "prefill")
        others: Floats = np.maximum(found, 0.0).round(3)  # a long log's sums lose their last digits
        return others


def _tpot_ms(ttft_ms: Floats, e2e_ms: Floats, output_tokens: Ints) -> Floats:
    """Each request's TPOT; NaN for a reply that came all at once."""
    gaps = output_tokens - 1
    each_ms: Floats = (e2e_ms - ttft_ms) / np.maximum(gaps, 1)
    each_ms[(gaps < 1) | (each_ms <= 0)] = np.nan
    return each_ms
