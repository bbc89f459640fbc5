"""More traffic of the same kind: copies of a trace's conversations, at its own rate over time."""

import math
from dataclasses import replace

import numpy as np

from kvreplay.errors import UsageError
from kvreplay.trace.model import Trace
from kvreplay.trace.room import TO_COPY, require_room
from kvreplay.trace.tools.copies import MAX_REQUESTS, copied
from kvreplay.trace.tools.starts import Starts
from kvreplay.trace.tools.subset import sample_groups
from kvreplay.trace.tree.sharing import common_depths, families
from kvreplay.words.notices import notice

_LESS = "Grow less, or grow only the trace's peak: `kvreplay convert --start --end` cuts it out"


def grow(trace: Trace, factor: float, seed: int = 0) -> Trace:
    """About `factor` times the conversations, in the same time.

    A copy has fresh blocks, except for prefixes that are common to conversations. The fraction in
    `factor` is met by a random share of whole conversations; below 1 that thins the trace.
    """
    if not 0 < factor * len(trace) <= MAX_REQUESTS and factor != 1:
        raise UsageError(
            f"--growth: expected a factor above 0 that gives at most {MAX_REQUESTS:,} requests, "
            f"got {factor:g}"
        )
    if factor == 1:
        return trace
    require_room(factor * len(trace), TO_COPY, f"--growth {factor:g} gives", _LESS)
    copies, generator = math.ceil(factor), np.random.default_rng(seed)
    common_depth = common_depths(trace)
    family = families(trace, common_depth)
    keep = np.ones((copies, len(trace)), dtype=np.bool_)
    keep[-1] = sample_groups(family, factor - (copies - 1), generator)
    if not keep.any():
        raise UsageError(f"--growth {factor:g} leaves none of the trace's conversations")

    starts = Starts(trace, family)
    arrivals = [trace.arrival_ns, *(starts.arrivals_ns(generator) for _ in range(copies - 1))]
    copy, row = np.nonzero(keep)
    arrival_ns = np.array(arrivals)[keep]
    lead_in = min(int((arrival_ns < trace.arrival_ns[trace.lead_in]).sum()), len(row) - 1)
    grown = replace(copied(trace, common_depth, copy, row, arrival_ns), lead_in=lead_in)
    return grown.noting(notice("grown", factor=factor, seed=seed))
