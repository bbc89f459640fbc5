"""The busiest part of a trace."""

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.evaluate.windows import busiest
from kvreplay.experiment.target import USUAL_WINDOW_S
from kvreplay.experiment.traffic import Traffic


def peak_rows(traffic: Traffic) -> range:
    """The five minutes (a quarter of a short trace) with the most tokens to compute, as rows."""
    trace, measured = traffic.trace, traffic.measured
    tokens = trace.input_tokens - traffic.tokens(traffic.ceiling) + trace.output_tokens
    first, end = busiest(trace.arrival_ns[measured], tokens[measured], peak_length_ns(traffic))
    return range(traffic.warmup + first, traffic.warmup + end)


def peak_length_ns(traffic: Traffic) -> int:
    """The length of the peak, by the trace's own clock."""
    span_ns = int(np.ptp(traffic.trace.arrival_ns[traffic.measured]))
    return min(round(USUAL_WINDOW_S * 1e9 * traffic.load.speedup), span_ns // 4)


def sample_rows(traffic: Traffic, count: int) -> tuple[Ints, Ints]:
    """A lead-in, and so many requests after it: from the peak on, unless the load is steady."""
    if steady := traffic.trace.lead_in:
        lead_in = max(steady // 5, min(steady, count))  # a minute of the run-up, at least
        end = min(steady + count, traffic.end)
        return np.arange(steady - lead_in, steady), np.arange(steady, end)
    return rows_from(traffic, peak_rows(traffic).start, count)


def rows_from(traffic: Traffic, first: int, count: int) -> tuple[Ints, Ints]:
    """A lead-in, and so many requests after it: from `first` on, or the last ones."""
    first = max(0, min(first, len(traffic.trace) - count))
    return np.arange(max(0, first - count // 2), first), np.arange(first, first + count)
